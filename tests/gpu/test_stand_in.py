"""The GPU paths, on a stand-in for the card. tests/gpu/test_card.py runs them on a real one."""

from dataclasses import fields
from unittest import mock

import pytest
import ray
import torch
from ray.rllib.env.env_context import EnvContext

import rlops
from rlops.envs import messages
from rlops.envs.build import EnvShard, build_env, build_model
from rlops.models.assignment import new_policy_set
from rlops.models.network import make_policy
from rlops.plan.model import Node
from rlops.rllib.stock import _stock_config
from rlops.rllib.stock_env import StockEnv
from rlops.sampling.sampler import Sampler
from tests.algorithms.rigs import trainer_of
from tests.commands import ROOT
from tests.gpu.stand_in import stand_in_gpu
from tests.workers.support import NETWORK, WALK, planned

ONE_CARD = (Node(2, gpus=1),)
ENV = "env=batched env.target=tests.gpu.envs:{} parallel.envs_per_worker=8"
MASKED = ENV.format("MaskedCounter")
REPLAY = "algo.num_steps_sampled_before_learning_starts=0 algo.train_batch_size=16 algo.training_intensity=2"


def test_the_stand_in_refuses_mixed_operands_and_counts_waits():
    with stand_in_gpu() as card:
        values = torch.ones(3, device="cuda") * torch.tensor(2.0)
        assert values.is_cuda and not card.waits
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            values.numpy()
        assert values.cpu().is_cpu and values[values > 0].sum().item() == 6 and values.any()
    assert card.waits.total() == 4


def rollouts(env, device, *more):
    config, _ = planned(env, *more)
    built = build_env(config, EnvShard(8, seed=0, device=device))
    saved = new_policy_set(config, built.agents, False, None)
    policies = {name: make_policy(each) for name, each in saved.policies.items()}
    sampler = Sampler(built, policies, saved.assignment, 0)
    messages.take()
    results = []
    for rollout in (sampler.sample(7), sampler.sample(11)):
        (transitions,) = rollout.transitions.values()
        assert transitions.last.device.type == device
        parts = {each.name: getattr(transitions, each.name) for each in fields(transitions)}
        episodes = rollout.episodes
        results.append([parts, episodes.returns, episodes.lengths, episodes.slots, episodes.infos["steps"]])
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, results), messages.take()


@pytest.mark.parametrize(
    "args",
    [
        (ENV.format("Counter"),),
        (MASKED,),
        (MASKED, "policy=lstm"),
        (ENV.format("SelfResetting"),),
        (ENV.format("SelfResetting"), "+env.kwargs.gives_final=false"),
    ],
)
def test_resets_on_the_card_give_the_rollouts_of_the_cpu(args):
    env, *more = args
    expected, notes = rollouts(env, "cpu", *more)
    with stand_in_gpu():
        found, notes_on_card = rollouts(env, "cuda", *more)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    assert notes_on_card == notes
    _, _, lengths, slots, steps = found[0]
    assert lengths.tolist() == steps.tolist() == [min(5, 3 + slot % 4) for slot in slots]


def waits_of(folder, *args):
    """Of a steady iteration with everything on the card."""
    with stand_in_gpu() as card:
        config, plan = planned("gpu=all", *args, nodes=ONE_CARD)
        with trainer_of(config, plan, folder) as job:
            job.iterate()
            before = job.learner.gradient_steps
            card.waits.clear()
            curves = job.iterate()
            assert all(each.is_cuda for each in job.modules["agent"].parameters())
            assert curves["gpu/learner_peak_mb"] == 1 and job.learner.gradient_steps > before
    # RLlib's way to find a card would have started a Ray, which takes SIGTERM for itself.
    assert not ray.is_initialized()
    return card.waits


@pytest.mark.parametrize(
    ("args", "steps"),
    [
        (f"{MASKED} algo.minibatch_size=16 algo.num_epochs=2 algo.kl_coeff=0.1", "train_batch_size"),
        (f"{MASKED} algo.minibatch_size=16 algo.num_epochs=2 policy=lstm", "train_batch_size"),
        (f"{ENV.format('SelfResetting')} algo.minibatch_size=16 algo.num_epochs=2", "train_batch_size"),
        (f"{MASKED} algo=dqn {REPLAY} algo.prioritized_alpha=0.5", "steps_per_round"),
        (f"{MASKED} algo={ROOT}/examples/rnd.py:RND algo.minibatch_size=16", "train_batch_size"),
        (f"{MASKED} algo={ROOT}/examples/td3.py:TD3 {REPLAY} +env.kwargs.continuous=true", "steps_per_round"),
        (f"{MASKED} algo=sac {REPLAY} +env.kwargs.continuous=true", "steps_per_round"),
    ],
)
def test_no_step_or_minibatch_waits_for_the_card(tmp_path, args, steps):
    short, long = (waits_of(tmp_path, args, f"algo.{steps}={count}") for count in (128, 256))
    assert long == short


def test_an_env_that_resets_by_indices_waits_at_each_step(tmp_path):
    args = ENV.format("Counter"), "algo.minibatch_size=64 algo.num_epochs=1"
    short, long = (waits_of(tmp_path, *args, f"algo.train_batch_size={count}") for count in (128, 256))
    assert long.total() >= short.total() + 16


@pytest.mark.parametrize("choice", ["learner", "env", "all", "auto"])
@pytest.mark.parametrize("args", ["env=batched", "env=multi_agent algo=appo policy=lstm"])
def test_each_choice_trains_and_its_state_is_saved(tmp_path, choice, args):
    sizes = "algo.train_batch_size=128 algo.minibatch_size=64 algo.num_epochs=1"
    with stand_in_gpu():
        config, plan = planned(f"gpu={choice}", args, sizes, nodes=ONE_CARD)
        with trainer_of(config, plan, tmp_path) as job:
            job.iterate()
            job.learners.write_state(tmp_path)
            job.learners.read_state(tmp_path, 128)
            assert job.iterate()["env_steps"] == 256
            assert job.learner.device.type == ("cpu" if choice == "env" else "cuda")


def test_each_worker_keeps_a_cuda_seed_of_its_own():
    config, _ = planned(WALK, NETWORK)
    seeds = []
    for first_slot in (0, 2):
        with mock.patch("torch.cuda.manual_seed_all") as seed_cards:
            build_env(config, EnvShard(2, seed=7, first_slot=first_slot), build_model(config, "cpu")).close()
        seeds.append(seed_cards.call_args.args[0])
    assert seeds == [7, 9]


def test_a_stock_runner_reserves_the_envs_card_and_tells_the_env():
    layout = "sampler=rllib gpu=env parallel=workers parallel.workers=2"
    config, plan = planned("env.target=tests.gpu.envs:ToldItsDevice", layout, nodes=ONE_CARD)
    agents = build_env(config, EnvShard(1, seed=0)).agents
    settings = _stock_config(
        config, plan, 0, new_policy_set(config, agents, False, None).policies["agent"].spec
    )
    assert settings.num_gpus_per_env_runner == 0.5
    assert StockEnv(EnvContext(settings.env_config, worker_index=0, num_workers=2)).env.device == "cuda"


def test_evaluation_gives_the_env_the_card_that_it_had_in_training(project):
    args = MASKED, "algo.train_batch_size=128 algo.minibatch_size=128 stop.env_steps=128"
    run = rlops.train(*" ".join(args).split())
    saved = run.dir / "config.yaml"
    saved.write_text(saved.read_text().replace("  name: none\n  learner: 0", "  name: env\n  learner: 0"))
    saved.write_text(
        saved.read_text().replace("  env: 0.0\n", "  env: auto\n").replace("  env: 0\n", "  env: auto\n")
    )
    with pytest.raises(rlops.ConfigError, match="device=cuda: torch finds no GPU"):
        run.evaluate(device="cuda")
    on_cpu = run.evaluate("+env.kwargs.needs=cpu", episodes=8, slots=8)
    card = mock.Mock(is_available=lambda: True)
    with stand_in_gpu(), mock.patch("rlops.workers.services.torch", cuda=card):
        on_card = run.evaluate("+env.kwargs.needs=cuda", episodes=8, slots=8)
    assert on_card["return_mean"] == on_cpu["return_mean"] == (6 + 10 + 15 + 15) / 4

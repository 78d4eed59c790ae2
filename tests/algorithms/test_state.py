"""Whatever an algorithm keeps on `self` is trained, saved and restored, without being listed."""

import threading
from collections import Counter, deque, namedtuple

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import rlops
from rlops.algorithms.base import algorithm_of
from rlops.config.algos import BUILT_IN, make_algo
from rlops.config.loading import load_config
from rlops.errors import ConfigError
from rlops.learning.state import _decode, _encode, without_optimizers
from tests.algorithms.rigs import job_of
from tests.commands import ROOT

SMALL = ("algo.train_batch_size=128", "algo.minibatch_size=64", "algo.num_epochs=2")
Pair = namedtuple("Pair", "low high")


class Tally:
    def __init__(self, owner):
        self.owner, self.total, self.net = owner, np.zeros(2), torch.nn.Linear(4, 1)


class Hoarder(rlops.PPO):
    weight: float = 0.1
    first_temperature: float = 1

    def setup(self, module):
        super().setup(module)
        self.head, self.scale = torch.nn.Linear(4, 1), torch.ones(3, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.scale], lr=0.1, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.tally, self.part, self.dice = Tally(self), module.pi, np.random.default_rng(0)
        self.recent, self.counts, self.range = deque(maxlen=3), Counter(), Pair(0, 0.0)
        self.temperature, self.twice, self.activation = self.first_temperature, 2 * self.weight, torch.tanh

    def loss(self, module, batch, outputs):
        mine = self.head(batch["obs"]).square() + self.tally.net(batch["obs"]).square()
        return super().loss(module, batch, outputs) | {
            "mine": self.weight * mine,
            "scale": self.scale.square(),
        }

    def update(self, module, batch):
        super().update(module, batch)
        self.scheduler.step()
        self.temperature /= 2
        self.tally.total += self.dice.random(2)
        self.recent.append(batch["obs"].mean(0))
        self.counts[(len(self.recent), "rows")] += len(batch["obs"])
        self.range, self.late = Pair(1, np.float32(0.5)), {"steps": [self.env_steps]}


def visible(algorithm):
    """Read from the live objects, and not by the code under test."""
    nets = [algorithm.head.weight, algorithm.tally.net.weight, algorithm.scale]
    momentum = algorithm.optimizer.state[algorithm.scale]["momentum_buffer"]
    tensors = [each.tolist() for each in (*nets, momentum, *algorithm.recent, algorithm.tally.total)]
    rates = algorithm.optimizer.param_groups[0]["lr"], algorithm.scheduler.last_epoch
    kinds = [
        type(each) for each in (algorithm.counts, algorithm.range, algorithm.range.high, algorithm.recent)
    ]
    numbers = (
        algorithm.temperature,
        algorithm.counts,
        algorithm.range,
        algorithm.late,
        algorithm.recent.maxlen,
    )
    return tensors, rates, kinds, numbers, algorithm.dice.bit_generator.state


def test_all_that_it_keeps_is_trained_and_comes_back(tmp_path):
    args = f"algo={__name__}:Hoarder", *SMALL
    with job_of(tmp_path, *args) as job:
        algorithm = job.learner.algorithm
        first = [
            each.clone() for each in (algorithm.head.weight, algorithm.tally.net.weight, algorithm.scale)
        ]
        curves = [job.iterate() for _ in range(2)][-1]
        now = algorithm.head.weight, algorithm.tally.net.weight, algorithm.scale
        assert not any(map(torch.equal, first, now)) and curves["learner/mine"] > 0
        job.learners.write_state(tmp_path)
        before = visible(algorithm)
    assert before[1] == (0.025, 2) and before[3][0] == 0.25
    with job_of(tmp_path, *args, "seed=1") as job:
        weights = job.learners.weights()
        job.learners.read_state(tmp_path, 256)
        algorithm = job.learner.algorithm
        assert visible(algorithm) == before
        assert algorithm.tally.owner is algorithm and algorithm.part is job.learner.module.pi
        np.testing.assert_equal(job.learners.weights(), weights)
        job.iterate()
        assert algorithm.scale.tolist() != before[0][2]

    # A changed setting starts anew the numbers that it gave, and no others.
    with job_of(tmp_path, *args, "algo.weight=0.3") as job:
        job.learners.read_state(tmp_path, 256)
        assert (job.learner.algorithm.twice, job.learner.algorithm.temperature) == (0.6, 0.25)
    with job_of(tmp_path, *args, "algo.first_temperature=8", "algo.lr=0.02") as job:
        job.learners.read_state(tmp_path, 256)
        shared = job.learner.optimizers["default_optimizer"].param_groups[0]
        assert (job.learner.algorithm.temperature, shared["lr"]) == (8, 0.02)


def test_after_a_lost_learner_the_targets_start_at_the_weights_and_the_rest_is_kept(tmp_path):
    args = "algo=sac env.id=Pendulum-v1 algo.num_steps_sampled_before_learning_starts=0"
    with job_of(tmp_path, *args.split(), "algo.training_intensity=8") as job:
        job.iterate()
        state = job.learners.state()["agent"]
        job.iterate()
        job.learners.load_state({"agent": without_optimizers(state)})
        assert job.learner.algorithm.log_alpha == state["state"]["log_alpha"] != 0
        assert not any(each.state for each in job.learner.optimizers.values())
        for online, target in job.learner.module.get_target_network_pairs():
            torch.testing.assert_close(target.state_dict(), online.state_dict())


def test_an_adapted_rate_ends_with_the_adaptation(tmp_path):
    with job_of(tmp_path, *SMALL, "algo.adaptive_lr=true", "algo.kl_target=100") as job:
        assert job.iterate()["learner/lr"] == pytest.approx(0.00225)
        job.learners.write_state(tmp_path)
    for adaptive, rate in (("true", 0.00225 * 2.25), ("false", 0.001)):
        with job_of(tmp_path, *SMALL, f"algo.adaptive_lr={adaptive}", "algo.kl_target=100") as job:
            job.learners.read_state(tmp_path, 128)
            assert job.iterate()["learner/lr"] == pytest.approx(rate)


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
keys = st.text(max_size=3) | st.integers() | st.tuples(st.integers(), st.text(max_size=2))
values = st.recursive(
    leaves | st.sets(st.integers(), max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.lists(inner, max_size=3).map(deque)
        | st.dictionaries(keys, inner, max_size=3)
    ),
)


@given(values)
@settings(derandomize=True, deadline=None)
def test_any_plain_value_comes_back_equal(value):
    assert _decode(_encode(value, "self.value", ()), None, torch.device("cpu")) == value


class Locks(rlops.PPO):
    def setup(self, module):
        self.tools = {"lock": threading.Lock()}


class Grafts(rlops.PPO):
    def setup(self, module):
        module.extra = torch.nn.Linear(1, 1)


class Widens(rlops.PPO):
    width: int = 2

    def setup(self, module):
        super().setup(module)
        self.head = torch.nn.Linear(self.width, 1)


class ChangesAKey(rlops.PPO):
    def update(self, module, batch):
        self.lambda_ = 0.5


class CountsOnTheWorker(rlops.PPO):
    def batch(self, rollout):
        self.batches = 1


class WrongBonus(rlops.PPO):
    def bonus(self, module, batch):
        return batch["obs"]


@pytest.mark.parametrize(
    "name, error, message",
    [
        ("Locks", ConfigError, r"self.tools\['lock'\] of the algorithm is a lock, which a checkpoint cannot"),
        ("Grafts", ConfigError, "adds extra.weight to the module in setup"),
        ("ChangesAKey", AttributeError, "algo.lambda_ is a setting"),
        ("CountsOnTheWorker", AttributeError, "self.batches would be lost"),
        ("WrongBonus", ConfigError, r"bonus has the shape \[128, 4\]"),
    ],
)
def test_state_that_would_be_lost_is_refused(tmp_path, name, error, message):
    with pytest.raises(error, match=message), job_of(tmp_path, f"algo={__name__}:{name}", *SMALL) as job:
        job.iterate()


def test_a_key_may_not_hide_a_method():
    with pytest.raises(ConfigError, match="Mine has the key bonus"):

        class Mine(rlops.PPO):
            bonus: float = 0.1


def test_state_of_another_shape_is_named(tmp_path):
    with job_of(tmp_path, f"algo={__name__}:Widens") as job:
        job.learners.write_state(tmp_path)
    other = job_of(tmp_path, f"algo={__name__}:Widens", "algo.width=3")
    with other as job, pytest.raises(ConfigError, match=r"does not fit self\.head"):
        job.learners.read_state(tmp_path, 0)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_subclass_starts_from_the_defaults_in_the_yaml(name):
    assert load_config([f"algo={name}"]).algo == make_algo({"name": name})
    assert yaml.safe_load((ROOT / "conf" / "algo" / f"{name}.yaml").read_text())["name"] == name


class PPO(rlops.PPO):
    pass


def test_an_unchanged_subclass_trains_as_its_base_does(tmp_path):
    def weights(algo):
        with job_of(tmp_path, f"algo={algo}", *SMALL, "stop.env_steps=384") as job:
            job.train()
            assert job.policies.policies["agent"].reward_moments.count == 384
            return job.learners.weights()

    np.testing.assert_equal(weights(f"{__name__}:PPO"), weights("ppo"))
    assert algorithm_of(load_config([f"algo={__name__}:PPO"])).name == "own_ppo"


class Pays(rlops.PPO):
    seen = None

    def bonus(self, module, batch):
        return batch["rewards"]

    def update(self, module, batch):
        self.seen = batch


@pytest.mark.parametrize("policy", ["mlp", "lstm"])
def test_a_bonus_gives_the_advantages_that_the_same_reward_would(tmp_path, policy):
    args = *SMALL, f"policy={policy}", "env.max_episode_steps=13"
    with job_of(tmp_path, f"algo={__name__}:Pays", "algo.normalize_rewards=false", *args) as job:
        job.iterate()
        found = job.learner.algorithm.seen
    with job_of(tmp_path, f"algo={__name__}:PPO", "algo.reward_scale=2", *args) as job:
        doubled = job.batch()
    for key in ("rewards", "advantages", "value_targets"):
        torch.testing.assert_close(found[key], doubled[key], rtol=1e-5, atol=1e-5)

import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Discrete, Tuple

from rlops.config.loading import load_config
from rlops.envs.build import EnvShard, build_env, build_model
from rlops.errors import ConfigError, Failure
from rlops.sampling.tasks import TaskRequest
from tests.envs.zoo import BatchedWalk, Walk, box
from tests.sampling.rigs import SEED, env_of, sampler_of, zoo


def here(name):
    return f"env.target={__name__}:{name}"


class Curious(Walk):
    def __init__(self, config, seed, device, size=1):
        super().__init__()
        self.got = (
            dict(config),
            config.worker_index,
            config.vector_index,
            config.num_workers,
            seed,
            device,
            size,
        )
        self.network = torch.nn.Linear(2, 2)


class Short(Walk):
    def step(self, action):
        return self.buffer, 0, False


class Misshapen(Walk):
    observation_space = box(4)


def five_slots():
    return BatchedWalk(5)


def test_a_target_gets_what_its_signature_names():
    env = env_of(
        here("Curious"),
        "+env.kwargs.size=3",
        "+env.kwargs.more=4",
        first_slot=6,
        worker_index=3,
        num_workers=4,
    )
    assert env.user_env(2).got == ({"size": 3, "more": 4}, 3, 2, 4, SEED + 8, "cpu", 3)


class Holder(Walk):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts


def test_objects_among_the_kwargs_are_built_for_each_env():
    parts = (
        "{space: {_target_: gymnasium.spaces.Tuple, spaces: [{_target_: gymnasium.spaces.Discrete, n: 3}]},"
        " nets: [{_target_: torch.nn.Linear, _args_: [2, 2]}],"
        f" box: {{_target_: {__name__}:box, _partial_: true}},"
        " plain: {_target_: types.SimpleNamespace, text: '\\${x}', sizes: [1]},"
        " half: {_target_: fractions.Fraction.from_float, f: 0.5}}"
    )
    env = env_of(here("Holder"), f"+env.kwargs.parts={parts}")
    first, second = env.user_env(0).parts, env.user_env(1).parts
    assert (first["space"], first["box"](2), first["half"]) == (Tuple([Discrete(3)]), box(2), 0.5)
    assert repr(first["plain"]) == "namespace(text='${x}', sizes=[1])"
    assert first["nets"][0] is not second["nets"][0]
    assert torch.equal(first["nets"][0].weight, second["nets"][0].weight)


def test_objects_among_the_models_kwargs_are_built():
    layer = "{_target_: torch.nn.Linear, in_features: 2, out_features: 5}"
    config = load_config(
        ["env.model.target=torch.nn.utils.parametrizations:weight_norm", f"+env.model.kwargs.module={layer}"]
    )
    assert build_model(config, "cpu")(torch.ones(2)).shape == (5,)


def test_an_object_that_raises_is_named():
    with pytest.raises(
        Failure, match=r"(?s)env.kwargs.a._target_=fractions:Fraction raised.*ZeroDivisionError"
    ):
        env_of("+env.kwargs.a={_target_: fractions.Fraction, _args_: [1, 0]}")


def test_a_network_made_at_random_is_the_same_in_every_worker():
    first, second = (env_of(here("Curious"), first_slot=slot).user_env(1).network for slot in (0, 3))
    assert torch.equal(first.weight, second.weight)


@pytest.mark.parametrize(
    "args, message",
    [
        (["env=batched", here("five_slots")], "has 5 slots, but parallel.envs_per_worker is 3"),
        (
            ["env=batched", zoo("BatchedWalk"), "+env.kwargs.num_envs=9"],
            "is 9 slots, but parallel.envs_per_worker is 3",
        ),
        (["env=batched", zoo("Walk")], "Use env=single"),
        ([zoo("BatchedWalk")], "Use env=batched"),
        ([zoo("Turns")], "Use env=multi_agent"),
        (["env=multi_agent", zoo("Walk")], "has one agent"),
        ([zoo("Spot"), "+env.kwargs.shap=1"], "Did you mean shape"),
        ([zoo("Spot"), "+env.kwargs.api_key=hunter2"], r"env.kwargs.api_key=\*\*\*: Spot has no such"),
        (
            ["+env.kwargs.a=[{_target_:nowhere.Thing}]"],
            "env.kwargs.a.0._target_=nowhere:Thing: there is no module",
        ),
        (["+env.kwargs.a={_target_:torch.nn.ReLU,size:1}"], "env.kwargs.a._target_=torch.nn:ReLU: .*'size'"),
        (["env.id=CartPol-v1"], "Did you mean: `CartPole`"),
        (["env.id=CartPole-v1", "+env.kwargs.size=1"], "unexpected keyword argument 'size'"),
        (["env=batched", zoo("vector_walk"), "env.max_episode_steps=3"], "resets its own slots"),
        (["env.id=CartPole-v1", "tasks=round_robin", "+tasks.pool.a.lenght=1"], "Did you mean length"),
        (
            ["env.id=CartPole-v1", "tasks=round_robin", "+tasks.pool.a.id=Acrobot-v1"],
            "Tasks must share spaces",
        ),
    ],
)
def test_bad_settings_name_their_remedy(args, message):
    with pytest.raises(ConfigError, match=message):
        env_of(*args)


def test_an_env_that_breaks_its_contract_is_named():
    with pytest.raises(ConfigError, match="a step must return"):
        sampler_of(env_of(here("Short"))).sample(1)
    with pytest.raises(Failure, match=r"observation of shape \(5,\), which does not fit Box"):
        sampler_of(env_of(here("Misshapen"))).sample(1)


@pytest.mark.parametrize("kind", ["single", "batched"])
def test_tasks_set_a_third_party_envs_attributes_and_put_them_back(kind):
    pool = ["+tasks.pool.long.length=2", "+tasks.pool.heavy.gravity=20"]
    env = env_of(f"env={kind}", "env.id=CartPole-v1", "tasks=round_robin", *pool)
    for task, expected in [(0, (2, 9.8)), (1, (0.5, 20))]:
        env.restart(np.arange(3), np.full(3, task))
        cartpole = env.user_env(0).unwrapped
        assert (cartpole.length, cartpole.gravity) == expected


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_task_can_be_another_env():
    env = env_of(
        "env.id=CartPole-v1", "tasks=round_robin", "+tasks.pool.a.length=0.5", "+tasks.pool.b.id=CartPole-v0"
    )
    env.restart(np.arange(3), np.array([0, 1, 0]))
    assert [env.user_env(slot).spec.id for slot in range(3)] == ["CartPole-v1", "CartPole-v0", "CartPole-v1"]
    assert len(sampler_of(env).sample(60, TaskRequest((0, 1))).episodes.tasks) > 4


@pytest.mark.parametrize("args", [["env.id=CartPole-v1"], [zoo("Walk")], ["env=batched", zoo("BatchedWalk")]])
def test_the_time_limit_can_be_set(args):
    assert sampler_of(env_of(*args, "env.max_episode_steps=3")).sample(20).episodes.lengths.max() == 3


def test_the_world_model_predicts_the_real_cartpole_in_one_pass_per_step():
    config = load_config(["env=batched"])
    model, passes = build_model(config, "cpu"), []
    model.register_forward_hook(lambda *call: passes.append(len(call[2])))
    transitions = sampler_of(build_env(config, EnvShard(16, 0), model)).sample(10).transitions["agent"]
    assert passes == [16] * 10
    real = CartPoleEnv()
    predicted = transitions.following("obs", torch.arange(160))
    for obs, action, prediction in zip(
        transitions.rows["obs"], transitions.rows["actions"], predicted, strict=True
    ):
        real.reset()
        real.state = obs.double().numpy()
        np.testing.assert_allclose(prediction, real.step(int(action))[0], atol=0.01)

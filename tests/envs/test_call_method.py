import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from pettingzoo.utils import OrderEnforcingWrapper, aec_to_parallel

from rlops.errors import Failure
from tests.envs.zoo import BatchedRelay, BatchedWalk, Relay, Turns, Walk, rllib_relay
from tests.sampling.rigs import env_of


class Windy:
    wind, number = 0, "all"

    def add_wind(self, speed, times=1):
        self.wind += speed * times
        return self.number, self.wind


def numbered(base, number, *args):
    env = type("WindyEnv", (Windy, base), {"metadata": {"is_parallelizable": True}, "render_mode": None})(
        *args
    )
    env.number = number
    return env


def gym_env(config):
    return numbered(Walk, config.vector_index)


def wrapped_gym_env(config):
    return gymnasium.wrappers.ClipReward(gymnasium.wrappers.TimeLimit(gym_env(config), 5), 0, 1)


def parallel_env(config):
    return numbered(Relay, config.vector_index, config)


def aec_env(config):
    return OrderEnforcingWrapper(numbered(Turns, config.vector_index))


def converted_env(config):
    return aec_to_parallel(aec_env(config))


def rllib_env(config):
    return numbered(type(rllib_relay(config)), config.vector_index)


def sub_envs(count):
    return [lambda slot=slot: gymnasium.Wrapper(numbered(Walk, slot)) for slot in range(count)]


def sync_vector(num_envs):
    return VectorWrapper(SyncVectorEnv(sub_envs(num_envs)))


def async_vector(num_envs):
    return AsyncVectorEnv(sub_envs(num_envs))


def own_vector(num_envs):
    return VectorWrapper(numbered(SyncVectorEnv, "all", [Walk] * num_envs))


def batched(num_envs):
    return numbered(BatchedWalk, "all", num_envs)


def batched_agents(num_envs):
    return numbered(BatchedRelay, "all", num_envs)


@pytest.mark.parametrize(
    ("kind", "factory", "numbers"),
    [
        ("single", gym_env, [0, 1, 2]),
        ("single", wrapped_gym_env, [0, 1, 2]),
        ("multi_agent", parallel_env, [0, 1, 2]),
        ("multi_agent", aec_env, [0, 1, 2]),
        ("multi_agent", converted_env, [0, 1, 2]),
        ("multi_agent", rllib_env, [0, 1, 2]),
        ("batched", sync_vector, [0, 1, 2]),
        ("batched", async_vector, [0, 1, 2]),
        ("batched", own_vector, ["all"]),
        ("batched", batched, ["all"]),
        ("multi_agent", batched_agents, ["all"]),
    ],
)
def test_every_env_is_called_once_and_answers_in_slot_order(kind, factory, numbers):
    env = env_of(f"env={kind}", f"env.target={__name__}:{factory.__name__}")
    try:
        with pytest.raises(Failure, match="has no method add_wnd") as caught:
            env.call_method("add_wnd", (), {})
        # The sub-envs of an AsyncVectorEnv are in other processes, so their names are not at hand.
        if factory is not async_vector:
            assert str(caught.value) == "call_envs: WindyEnv has no method add_wnd. Did you mean add_wind?"
        assert env.call_method("add_wind", (2,), {"times": 3}) == [(number, 6) for number in numbers]
        assert env.call_method("add_wind", (1,), {}) == [(number, 7) for number in numbers]
    finally:
        env.close()


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_slot_with_several_envs_calls_all_and_answers_for_the_current_one():
    tasks = ["tasks=round_robin", "+tasks.pool.a.length=0.5", "+tasks.pool.b.id=CartPole-v0"]
    env = env_of("env.id=CartPole-v1", *tasks)
    env.restart(np.arange(3), np.array([0, 1, 0]))
    specs = env.call_method("get_wrapper_attr", ("spec",), {})
    assert [spec.id for spec in specs] == ["CartPole-v1", "CartPole-v0", "CartPole-v1"]
    env.call_method("set_wrapper_attr", ("gravity", 3), {})
    env.restart(np.arange(3), np.array([1, 0, 1]))
    assert env.call_method("get_wrapper_attr", ("gravity",), {}) == [3, 3, 3]

import gymnasium
import pytest
import torch

from rlops.envs.build import EnvShard, build_env
from rlops.envs.contract import derive_seed
from rlops.envs.fault_origin import fault_outside_env
from rlops.sampling.columns import concatenate
from rlops.sampling.random_play import try_out
from tests.config.support import load


class Buggy(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {}["observation"]


def blamed(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    # Without this function's own frame, as where rlops catches it.
    error = caught.value.with_traceback(caught.value.__traceback__.tb_next)
    return str(fault_outside_env(error) or "the env")


def test_each_error_is_put_down_to_the_code_that_raised_it():
    env = build_env(load(f"env.target={__name__}:Buggy"), EnvShard(1, 0))
    assert blamed(try_out, env, 0, None) == "the env"
    misfits = [{"obs": torch.zeros(1, 2)}, {"obs": torch.zeros(1, 3)}]
    assert blamed(concatenate, misfits).startswith("rlops raised, and not the env")
    assert blamed(derive_seed, None, object()).startswith("rlops could not handle")
    assert blamed(lambda: 1 / 0).startswith("An error was raised outside the env")

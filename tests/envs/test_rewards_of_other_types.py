import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlops
from rlops.config.loading import load_config
from rlops.envs.build import EnvShard, build_env
from rlops.envs.contract import ShapeMismatch


class Pays(rlops.BatchedEnv):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    rewards = None

    def reset_slots(self, slots):
        return np.zeros((len(slots), 1), np.float32)

    def step_slots(self, actions):
        return self.reset_slots(actions), self.rewards, np.zeros(self.num_envs, bool)


@pytest.mark.parametrize("rewards", [[1.0, None], ["1", "2"]])
def test_an_array_of_rewards_that_are_not_numbers_is_refused(rewards):
    env = build_env(load_config(["env=batched", f"env.target={__name__}:Pays"]), EnvShard(2, 0))
    env.restart(np.arange(2), None)
    env.user_env(0).rewards = np.array(rewards)
    with pytest.raises(ShapeMismatch, match="rewards"):
        env.step([torch.zeros(2, dtype=torch.int64)])

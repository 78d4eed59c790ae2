"""A VectorEnv of two-agent worlds. Red and blue each get an LSTM, and the loss gets a term of one's own.

rlops launch env=multi_agent env.target=examples/red_blue.py:Worlds policy=lstm \
    +algo.losses.small_logits=examples/red_blue.py:small_logits
"""

from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.vector_env import VectorEnv


class Doors(MultiAgentEnv):
    """Red wins a round by picking blue's door. Each sees the other's last pick."""

    def __init__(self):
        self._agent_ids = {"red", "blue"}
        self.observation_space = self.action_space = spaces.Discrete(3)
        super().__init__()

    def reset(self):
        self.round = 0
        return {"red": 0, "blue": 0}

    def step(self, actions):
        self.round += 1
        caught = float(actions["red"] == actions["blue"])
        observations = {"red": actions["blue"], "blue": actions["red"]}
        return observations, {"red": caught, "blue": -caught}, {"__all__": self.round == 8}, {}


class Worlds(VectorEnv):
    def __init__(self, env_config):
        self.worlds = [Doors() for _ in range(env_config.get("worlds", 8))]
        super().__init__(self.worlds[0].observation_space, self.worlds[0].action_space, len(self.worlds))

    def vector_reset(self):
        return [world.reset() for world in self.worlds]

    def reset_at(self, index):
        return self.worlds[index].reset()

    def vector_step(self, actions):
        results = [world.step(own) for world, own in zip(self.worlds, actions, strict=True)]
        return [list(column) for column in zip(*results, strict=True)]


def small_logits(module, batch, outputs):
    return 0.01 * outputs["action_dist_inputs"].square().mean()

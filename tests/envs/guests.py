"""Envs that need something of their own: a habit, a space, an id or a wrapper."""

import argparse
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rlops

UNIT = spaces.Box(0, 1, (1,))


class Timer(gymnasium.Env):
    """Pays 2 at each of 6 steps, and shows the time."""

    observation_space, action_space = spaces.Box(0, 6, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), self.info()

    def step(self, action):
        self.t += 1
        return self.look(), self.pay(action), self.t == 6, False, self.info()

    def look(self):
        return np.float32([self.t])

    def pay(self, action):
        return 2.0

    def info(self):
        return {}


class ParsesArguments(Timer):
    def __init__(self, required=False):
        parser = argparse.ArgumentParser()
        parser.add_argument("--pay", type=float, default=2, required=required)
        self.amount = parser.parse_args().pay

    def pay(self, action):
        return self.amount


class Differentiates(Timer):
    def pay(self, action):
        x = torch.ones(1, requires_grad=True)
        x.square().sum().backward()
        return x.grad.item()


class InDoubles(Timer):
    def __init__(self):
        torch.set_default_dtype(torch.float64)

    def pay(self, action):
        return torch.zeros(1).element_size() / 4


class ReadsFile(Timer):
    def __init__(self):
        self.amount = float(Path("pay.txt").read_text())

    def pay(self, action):
        return self.amount


class TakesPort(Timer):
    """Fails if another live env has its indices."""

    def __init__(self, env_config):
        self.port = Path(env_config["ports"], f"{env_config.worker_index}-{env_config.vector_index}")
        self.port.touch(exist_ok=False)

    def close(self):
        self.port.unlink()


class StartsOnce(Timer):
    started = False

    def __init__(self):
        if StartsOnce.started:
            raise RuntimeError("the engine is running")
        StartsOnce.started = True


class Logs(Timer):
    def pay(self, action):
        import mlflow

        mlflow.log_metric("fuel", 3.5)
        return 2.0


class Reports(Timer):
    def info(self):
        return {"is_success": self.t == 6, "parts": {"time": self.t}, "text": "no", "map": np.zeros(9)}


class OwnMasks(Timer):
    """Pays only for the one legal action."""

    action_space = spaces.Discrete(7)

    def __init__(self, empty=False):
        self.empty = empty

    def action_masks(self):
        return (np.arange(7) == self.t) & (not self.empty)

    def pay(self, action):
        return 2.0 * (action == self.t - 1)


class Shows(Timer):
    SPACES = {"cell": spaces.Discrete(3), "image": spaces.Box(0, 255, (2, 3), np.uint8)}  # noqa: RUF012

    def __init__(self, space, value):
        self.observation_space, self.value = self.SPACES[space], np.array(value)

    def look(self):
        return self.value


class WithText(Timer):
    observation_space = spaces.Dict(time=Timer.observation_space, task=spaces.Dict(words=spaces.Text(9)))

    def look(self):
        return {"time": super().look(), "task": {"words": "wait"}}


class LifeLost(gymnasium.Wrapper):
    """Ends an episode at every second step, and resets the env only once its game is over."""

    game_over = True

    def reset(self, **options):
        return self.env.reset(**options) if self.game_over else (self.unwrapped.look(), {})

    def step(self, action):
        obs, reward, self.game_over, truncated, info = self.env.step(action)
        return obs, reward, self.game_over or self.unwrapped.t % 2 == 0, truncated, info


class Recall(Timer):
    """Shows a bit at the start, and pays for it at the second step."""

    def look(self):
        self.bit = self.np_random.integers(2) if self.t == 0 else self.bit
        return np.float32([1 + self.bit if self.t == 0 else 0])

    def step(self, action):
        self.t += 1
        return self.look(), float(self.t == 2 and action == self.bit), self.t == 2, False, {}


class Privileged(gymnasium.Env):
    """The critic's part alone tells the reward, and which action earns more."""

    observation_space, action_space = spaces.Dict(policy=UNIT, critic=UNIT), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {key: self.np_random.random(1, np.float32) for key in ("policy", "critic")}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(self.seen["critic"][0] * (1 + action[0] / 10)), True, False, {}


class Camera(gymnasium.Env):
    """Pays for naming the bright half of the image, and as much for repeating the vector."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 3), np.uint8), switch=spaces.MultiBinary(1)
    )
    action_space = spaces.Dict(side=spaces.Discrete(2), switch=spaces.MultiBinary(1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, switch = self.np_random.integers(2, size=2)
        self.seen = {"image": np.zeros((8, 8, 3), np.uint8), "switch": np.int8([switch])}
        self.seen["image"][4 * self.side : 4 * self.side + 4] = 255
        return self.seen, {}

    def step(self, action):
        hits = int(action["side"] == self.side) + int(action["switch"][0] == self.seen["switch"][0])
        return self.seen, hits / 2, True, False, {}


class ReadsTheDict(TorchRLModule, ValueFunctionAPI):
    nested_observations = True

    def setup(self):
        self.heads = torch.nn.Linear(self.observation_space["image"].shape[0] + 1, 5)

    def outputs(self, obs):
        assert obs["image"].shape[1:] == (8, 8, 3) and obs["image"].max() <= 1
        return self.heads(torch.cat([obs["image"][:, :, 0, 0], obs["switch"]], dim=1))

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.outputs(batch["obs"])[:, :4]}

    def compute_values(self, batch, embeddings=None):
        return self.outputs(batch["obs"])[:, 4]


class Aim(gymnasium.Env):
    """The best action is 2."""

    observation_space = UNIT

    def __init__(self, low, high, whole=False):
        self.action_space = spaces.Box(float(low), float(high), (1,), np.int64 if whole else np.float32)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -abs(float(action[0]) - 2), True, False, {}


class Circle(Timer):
    """Each switch_task() moves to the next of three rates of pay."""

    position = 0

    def switch_task(self):
        self.position = (self.position + 1) % 3

    def pay(self, action):
        return 10.0**self.position


class Arrivals(MultiAgentEnv):
    """A guest with a new id arrives at each of 8 steps, and stays for 6. Each action pays 1: 33 in all."""

    def __init__(self):
        super().__init__()
        self.possible_agents = ["guest_0"]
        self.observation_space, self.action_space = UNIT, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"guest_0": UNIT.low}, {}

    def step(self, actions):
        self.t += 1
        ended = {guest: self.t - int(guest[6:]) == 6 for guest in actions} | {"__all__": self.t == 8}
        seen = dict.fromkeys([*actions, f"guest_{self.t}"], UNIT.low)
        return seen, dict.fromkeys(actions, 1.0), ended, {}, {}


class Returns(MultiAgentEnv):
    """`host` acts at all 6 steps. `guest` acts at steps 1 and 2, leaves, and is back for 5 and 6."""

    def __init__(self):
        super().__init__()
        self._agent_ids = {"host", "guest"}
        self.observation_space, self.action_space = UNIT, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(self._agent_ids, UNIT.low), {}

    def step(self, actions):
        self.t += 1
        seen = dict.fromkeys(["host"] if self.t == 3 else self._agent_ids, UNIT.low)
        ended = {"guest": True} if self.t == 2 else {}
        return seen, dict.fromkeys(actions, 1.0), ended | {"__all__": self.t == 6}, {}, {}


class PaysAll(rlops.BatchedMultiAgentEnv):
    """One array pays every agent 1, though `early` ends at the first of 4 steps."""

    observation_spaces = dict.fromkeys(("early", "late"), UNIT)
    action_spaces = dict.fromkeys(("early", "late"), spaces.Discrete(2))
    max_episode_steps = 4

    def reset_slots(self, slots):
        return {agent: self.random(slots, 1) for agent in self.action_spaces}

    def step_slots(self, actions):
        ones = np.ones(self.num_envs)
        return self.reset_slots(None), ones, {"early": ones > 0, "late": ones < 0}

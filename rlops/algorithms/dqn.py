"""Deep Q-learning, with RLlib's loss."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rlops.algorithms.base import ReplayAlgorithm
from rlops.config.schema import Config, PolicyConfig
from rlops.config.types import Schedule
from rlops.errors import ConfigError

if TYPE_CHECKING:
    from rlops.envs.contract import AgentSpec

_DISTRIBUTIONAL = {"num_atoms": 1, "v_min": -10, "v_max": 10}


class DQN(ReplayAlgorithm):
    """`algo=dqn`. conf/algo/dqn.yaml has the defaults, and what each key means."""

    name: Literal["dqn"]
    epsilon: Schedule
    double_q: bool
    dueling: bool

    module_family = "dqn"
    rllib_config = "ray.rllib.algorithms.dqn:DQNConfig"
    rllib_learner = "ray.rllib.algorithms.dqn.torch.dqn_torch_learner:DQNTorchLearner"
    rllib_keys = ("td_error_loss_fn", *_DISTRIBUTIONAL)
    curves: ClassVar = {"q_loss": "qf_loss", "q_mean": "qf_mean"}
    fixed_on_resume = ("dueling", "double_q")

    def limits(self, config: Config) -> Iterator[str]:
        yield from super().limits(config)
        if max(value for _, value in self._epsilon_points) > 1:
            yield f"algo.epsilon={self.epsilon} is a probability. Keep it between 0 and 1."

    def model_config(self, agent: AgentSpec, network: PolicyConfig) -> dict[str, Any]:
        from gymnasium.spaces import Discrete

        if not isinstance(space := agent.action.space, Discrete):
            raise ConfigError(f"algo=dqn needs Discrete actions, and the env has {space}. Use algo=ppo.")
        distributional = {key: self.rllib.get(key, default) for key, default in _DISTRIBUTIONAL.items()}
        return self.pick("double_q", "dueling", "epsilon") | distributional

    def rllib_settings(self, stock_sampler: bool) -> dict[str, Any]:
        return super().rllib_settings(stock_sampler) | self.pick("double_q", "dueling", "epsilon")

    def epsilon_at(self, env_steps: int) -> float:
        import numpy as np

        steps, values = zip(*self._epsilon_points, strict=True)
        return float(np.interp(env_steps, steps, values))

    def mask_outputs(self, batch: dict[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
        """The loss takes its next action from these, and may not bootstrap from an illegal one."""
        if (legal := batch.get("next_action_mask")) is None:
            return outputs
        from rlops.sampling.distributions import apply_mask

        legal = legal | ~legal.any(1, keepdim=True)
        next_values = outputs.keys() & {"qf_next_preds", "qf_target_next_preds"}
        return outputs | {key: apply_mask(outputs[key], legal) for key in next_values}

    @property
    def _epsilon_points(self) -> list[tuple[int, float]]:
        return self.epsilon if isinstance(self.epsilon, list) else [(0, self.epsilon)]

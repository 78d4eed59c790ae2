"""Soft actor-critic, with RLlib's loss.

Each term of that loss reaches only its own network, so one backward pass through their sum gives the
gradients that RLlib gets from four. A test holds the two equal.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rlops.algorithms.base import ReplayAlgorithm
from rlops.config.schema import PolicyConfig
from rlops.config.types import Positive
from rlops.errors import ConfigError

if TYPE_CHECKING:
    from rlops.algorithms.learner import ColumnLearner
    from rlops.envs.contract import AgentSpec

_LEARNING_RATES = ("actor_lr", "critic_lr", "alpha_lr")


class SAC(ReplayAlgorithm):
    """`algo=sac`. conf/algo/sac.yaml has the defaults, and what each key means."""

    name: Literal["sac"]
    initial_alpha: Positive
    twin_q: bool

    module_family = "sac"
    rllib_config = "ray.rllib.algorithms.sac:SACConfig"
    rllib_learner = "ray.rllib.algorithms.sac.torch.sac_torch_learner:SACTorchLearner"
    rllib_keys = (*_LEARNING_RATES, "target_entropy")
    curves: ClassVar = {
        "q_loss": "qf_loss",
        "q_mean": "qf_mean",
        "policy_loss": "policy_loss",
        "alpha": "alpha_value",
    }
    fixed_on_resume = ("twin_q",)

    def model_config(self, agent: AgentSpec, network: PolicyConfig) -> dict[str, Any]:
        action = agent.action
        if action.choices or not action.bounded:
            raise ConfigError(
                f"algo=sac needs a bounded Box of actions, and the env has {agent.action.space}. "
                "Use algo=ppo, or env.action_bounds=literal if the bounds are only very large."
            )
        # RLlib's critics join observation and action in these layers, which would otherwise be 2 x 256.
        fusion = {"fusionnet_hiddens": network.hidden[-1:], "fusionnet_activation": network.activation}
        return self.pick("twin_q") | fusion

    def rllib_settings(self, stock_sampler: bool) -> dict[str, Any]:
        rates = dict.fromkeys(_LEARNING_RATES, self.lr) | {"lr": None}
        return super().rllib_settings(stock_sampler) | self.pick("initial_alpha", "twin_q") | rates

    def after_step(self, learner: ColumnLearner, timesteps: dict[str, int]) -> None:
        """RLlib reloads each target's state dict, which takes a fifth of a small network's update."""
        if learner.is_subclassed:
            return super().after_step(learner, timesteps)
        import torch
        from ray.rllib.core.learner.learner import Learner

        Learner.after_gradient_based_update(learner, timesteps=timesteps)
        now = max(timesteps.values())
        for module_id, module in learner.module.items():
            if now - learner.last_update_ts_by_mid[module_id] < self.target_network_update_freq:
                continue
            learner.last_update_ts_by_mid[module_id] = now
            for main, target in module.get_target_network_pairs():
                with torch.no_grad():
                    torch._foreach_lerp_(list(target.parameters()), list(main.parameters()), self.tau)
                for target_buffer, main_buffer in zip(target.buffers(), main.buffers(), strict=True):
                    target_buffer.copy_(main_buffer)

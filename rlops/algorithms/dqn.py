"""Deep Q-learning, with a leaner form of RLlib's loss. A test holds the two equal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rlops.algorithms.base import ReplayAlgorithm, value_at
from rlops.config.schema import Config, PolicyConfig
from rlops.config.types import Fraction, Schedule
from rlops.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

    from rlops.algorithms.learner import ColumnLearner
    from rlops.envs.contract import AgentSpec
    from rlops.sampling.columns import Columns

_DISTRIBUTIONAL = {"num_atoms": 1, "v_min": -10, "v_max": 10}
_BETA = 0.4


class DQN(ReplayAlgorithm):
    """`algo=dqn`. conf/algo/dqn.yaml has the defaults, and what each key means."""

    name: Literal["dqn"]
    epsilon: Schedule
    double_q: bool
    dueling: bool
    prioritized_alpha: Fraction = 0
    prioritized_beta: Fraction = _BETA

    module_family = "dqn"
    rllib_config = "ray.rllib.algorithms.dqn:DQNConfig"
    rllib_learner = "ray.rllib.algorithms.dqn.torch.dqn_torch_learner:DQNTorchLearner"
    rllib_keys = ("td_error_loss_fn", *_DISTRIBUTIONAL)
    curves: ClassVar = {"q_loss": "qf_loss", "q_mean": "qf_mean"}
    search_space: ClassVar = {
        "lr": "tag(log,interval(3e-5,3e-3))",
        "gamma": "choice(0.95,0.98,0.99,0.995)",
        "target_network_update_freq": "choice(256,1024,4096)",
        "training_intensity": "choice(4,16,64)",
    }
    fixed_on_resume = ("dueling", "double_q", *(f"rllib.{key}" for key in _DISTRIBUTIONAL))

    @property
    def expects_raw_rewards(self) -> bool:
        return super().expects_raw_rewards or self.rllib.get("num_atoms", 1) != 1

    @property
    def priority_exponents(self) -> tuple[float, float] | None:
        return (self.prioritized_alpha, self.prioritized_beta) if self.prioritized_alpha else None

    def limits(self, config: Config) -> Iterator[str]:
        yield from super().limits(config)
        if self.prioritized_beta != _BETA and not self.prioritized_alpha:
            yield "algo.prioritized_beta would be ignored with algo.prioritized_alpha=0. Raise that to 0.6."
        if self.prioritized_alpha and "replay_buffer_config" in self.rllib:
            yield "algo.prioritized_alpha and algo.rllib.replay_buffer_config both set the buffer. Keep one."
        points = self.epsilon if isinstance(self.epsilon, list) else [(0, self.epsilon)]
        if max(value for _, value in points) > 1:
            yield f"algo.epsilon={self.epsilon} is a probability. Keep it between 0 and 1."

    def model_config(self, agent: AgentSpec, network: PolicyConfig) -> dict[str, Any]:
        from gymnasium.spaces import Discrete

        if not isinstance(space := agent.action.space, Discrete):
            raise ConfigError(f"algo=dqn needs Discrete actions, and the env has {space}. Use algo=ppo.")
        distributional = {key: self.rllib.get(key, default) for key, default in _DISTRIBUTIONAL.items()}
        return self.pick("double_q", "dueling", "epsilon") | distributional

    def rllib_settings(self, stock_sampler: bool) -> dict[str, Any]:
        settings = super().rllib_settings(stock_sampler) | self.pick("double_q", "dueling", "epsilon")
        settings["td_error_loss_fn"] = "huber" if self.q_loss == "huber" else "mse"
        if stock_sampler and self.prioritized_alpha:
            exponents = {"alpha": self.prioritized_alpha, "beta": self.prioritized_beta}
            settings["replay_buffer_config"] |= {"type": "PrioritizedEpisodeReplayBuffer", **exponents}
        return settings

    def epsilon_at(self, env_steps: int) -> float:
        return value_at(self.epsilon, env_steps)

    def is_lean(self, learner: ColumnLearner, module_id: str) -> bool:
        return super().is_lean(learner, module_id) and learner.config.num_atoms == 1

    def lean_loss(
        self, learner: ColumnLearner, module_id: str, batch: Columns, report: bool
    ) -> tuple[Tensor, Columns]:
        import torch
        from torch.nn import functional

        network = learner.networks[module_id]
        values = network.outputs(batch["obs"], None)[0].float().gather(1, batch["actions"][:, None])[:, 0]
        with torch.no_grad():
            scores = network.target_q_values(batch["new_obs"]).float()
            ranks = network.outputs(batch["new_obs"], None)[0].float() if self.double_q else scores
            best = self.mask_outputs(batch, {"qf_next_preds": ranks})["qf_next_preds"].argmax(1, keepdim=True)
            targets = self.td_target(batch, scores.gather(1, best)[:, 0])
        error = functional.huber_loss if learner.config.td_error_loss_fn == "huber" else functional.mse_loss
        loss = (batch["weights"] * error(values, targets, reduction="none")).mean()
        if not report:
            return loss, {}
        values = values.detach()
        return loss, {"q_loss": loss.detach(), "q_mean": values.mean(), "td_error": (values - targets).abs()}

    def mask_outputs(self, batch: dict[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
        """The loss takes its next action from these, and may not bootstrap from an illegal one."""
        if (legal := batch.get("next_action_mask")) is None:
            return outputs
        from rlops.sampling.distributions import apply_mask

        legal = legal | ~legal.any(1, keepdim=True)
        next_values = outputs.keys() & {"qf_next_preds", "qf_target_next_preds"}
        return outputs | {key: apply_mask(outputs[key], legal) for key in next_values}

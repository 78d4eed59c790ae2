"""Soft actor-critic, with a leaner form of RLlib's loss.

Each term of that loss reaches only its own network, so one backward pass through their sum gives the
gradients that RLlib gets from four. Tests hold the two equal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rlops.algorithms.base import ReplayAlgorithm
from rlops.config.schema import Config, PolicyConfig
from rlops.config.types import Positive
from rlops.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

    from rlops.algorithms.learner import ColumnLearner
    from rlops.envs.contract import AgentSpec
    from rlops.sampling.columns import Columns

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
    search_space: ClassVar = {
        "lr": "tag(log,interval(1e-4,3e-3))",
        "gamma": "choice(0.95,0.98,0.99,0.995)",
        "tau": "tag(log,interval(2e-3,5e-2))",
        "initial_alpha": "tag(log,interval(0.05,1))",
    }
    fixed_on_resume = ("twin_q",)

    def limits(self, config: Config) -> Iterator[str]:
        yield from super().limits(config)
        if self.q_loss == "mse" and config.sampler == "rllib":
            yield "sampler=rllib does not work with algo.q_loss=mse: RLlib's SAC has Huber's. Set it to auto."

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

    def amended_loss(
        self,
        learner: ColumnLearner,
        module_id: str,
        loss: Tensor,
        batch: dict[str, Any],
        outputs: dict[str, Any],
    ) -> Tensor:
        """RLlib's critics always have Huber's loss, so this adds the difference to the squared error."""
        if self.q_loss == "huber":
            return loss
        from torch.nn.functional import huber_loss

        entropy_term = learner.curr_log_alpha[module_id].exp() * outputs["logp_next_resampled"]
        targets = self.td_target(batch, outputs["q_target_next"] - entropy_term).detach()
        taken = [outputs[key] for key in ("qf_preds", "qf_twin_preds")[: 1 + self.twin_q]]
        squared = [(batch["weights"] * (each - targets).square()).mean() for each in taken]
        hubers = [(batch["weights"] * huber_loss(each, targets, reduction="none")).mean() for each in taken]
        learner.metrics.log_value((module_id, self.curves["q_loss"]), squared[0].detach(), window=1)
        return loss + sum(squared) - sum(hubers)

    def lean_loss(
        self, learner: ColumnLearner, module_id: str, batch: Columns, report: bool
    ) -> tuple[Tensor, Columns]:
        import torch
        from torch.nn.functional import huber_loss, mse_loss

        network, log_alpha = learner.networks[module_id], learner.curr_log_alpha[module_id]
        alpha, module = log_alpha.detach().exp(), network.module
        obs, new_obs = network.spec.module_input(batch["obs"]), network.spec.module_input(batch["new_obs"])
        actions, logp = network.distribution.rsample(network.outputs(batch["obs"], None)[0].float())
        with torch.no_grad():
            following = network.outputs(batch["new_obs"], None)[0].float()
            next_actions, next_logp = network.distribution.rsample(following)
            next_values = module.forward_target({"obs": new_obs, "actions": next_actions}).float()
            targets = self.td_target(batch, next_values - alpha * next_logp)
        critics = [(module.qf_encoder, module.qf)]
        critics += [(module.qf_twin_encoder, module.qf_twin)] if self.twin_q else []
        taken = [_q_values(*each, {"obs": obs, "actions": batch["actions"]}) for each in critics]
        error = huber_loss if self.q_loss == "huber" else mse_loss
        q_losses = [(batch["weights"] * error(each, targets, reduction="none")).mean() for each in taken]
        frozen = [(_frozen(encoder), _frozen(head)) for encoder, head in critics]
        chosen = [_q_values(*each, {"obs": obs, "actions": actions}) for each in frozen]
        values = chosen[0].minimum(chosen[1]) if self.twin_q else chosen[0]
        policy_loss = (alpha * logp - values).mean()
        alpha_loss = -(log_alpha * (logp.detach() + learner.target_entropy[module_id])).mean()
        terms = {
            "q_loss": q_losses[0],
            "q_mean": values.mean(),
            "policy_loss": policy_loss,
            "alpha": alpha[0],
        }
        return sum(q_losses, policy_loss + alpha_loss), {key: each.detach() for key, each in terms.items()}


def _q_values(encoder: Any, head: Any, inputs: dict[str, Any]) -> Tensor:
    return head(encoder(inputs)["encoder_out"])[:, 0].float()


def _frozen(model: Any) -> Callable[[Any], Any]:
    """The model as a function whose gradient reaches its input, and not its weights."""
    from torch.func import functional_call

    weights = {name: each.detach() for name, each in model.named_parameters()}
    return lambda inputs: functional_call(model, weights, (inputs,))

"""RLlib's PPO learner with a leaner loss. A test holds its value and gradients to the stock loss."""

import torch
from ray.rllib.algorithms.ppo.ppo import LEARNER_RESULTS_KL_KEY
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from torch import Tensor

from rlops.algorithms.learners.base import ColumnLearner, clock
from rlops.sampling.columns import Columns, length
from rlops.sampling.distributions import apply_mask, scored_distribution

_TERMS = ("policy_loss", "value_loss", "entropy", "kl")
# So that an action which was rare when it was sampled cannot take over the gradient.
_MOST_WEIGHT = 2


class PPOColumnLearner(ColumnLearner, PPOTorchLearner):
    def build(self) -> None:
        super().build()
        self._distributions = {
            name: scored_distribution(spec.agent.action) for name, spec in self._specs.items()
        }

    def row_losses(self, name: str, batch: Columns, report: bool) -> tuple[Tensor, Tensor | None]:
        """The loss of each row. To report, also [4, ...] with its terms."""
        config, distribution = self.config, self._distributions[name]
        inputs, values = self.networks[name].outputs_and_values(batch["obs"], batch.get("state"))
        inputs = apply_mask(inputs, batch.get("action_mask"))
        logp, entropy = distribution.logp_and_entropy(inputs, batch["actions"])
        ratio = (logp - batch["action_logp"]).exp()
        clipped = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
        surrogate = torch.minimum(batch["advantages"] * ratio, batch["advantages"] * clipped)
        value_loss = (values - batch["value_targets"]).square()
        if config.vf_clip_param < torch.inf:
            value_loss = value_loss.clamp(max=config.vf_clip_param)
        losses = config.vf_loss_coeff * value_loss - surrogate
        if entropy_coeff := self.entropy_coeff_schedulers_per_module[name].get_current_value():
            losses = losses - entropy_coeff * entropy
        if not (report or config.use_kl_loss):
            return losses, None
        kl = distribution.kl(batch["action_dist_inputs"], inputs)
        if config.use_kl_loss:
            losses = losses + self.curr_kl_coeffs_per_module[name] * kl
        return losses, torch.stack([-surrogate, value_loss, entropy, kl]).detach() if report else None

    @torch.no_grad()
    def caught_up(self, name: str, batch: Columns) -> Columns:
        """A batch from the policy before the last update, weighted as if this one had sampled it.

        Clipping around that older policy would hold each update back, or undo the one before.
        """
        network, outputs = self.networks[name], []
        for part in self._minibatches(batch, None):
            inputs, _ = network.outputs_and_values(part["obs"], part.get("state"))
            outputs.append(apply_mask(inputs, part.get("action_mask")))
        inputs = torch.cat(outputs)
        logp, _ = self._distributions[name].logp_and_entropy(inputs, batch["actions"])
        weights = (logp - batch["action_logp"]).exp().clamp(max=_MOST_WEIGHT)
        return batch | {
            "action_logp": logp,
            "action_dist_inputs": inputs,
            "advantages": batch["advantages"] * weights,
        }

    def _learn(
        self, batches: dict[str, Columns], steps_before: int, steps_after: int, generator: torch.Generator
    ) -> dict[str, dict[str, float]]:
        metrics = {name: self._learn_policy(name, batch, generator) for name, batch in batches.items()}
        if self.config.use_kl_loss:
            for name, values in metrics.items():
                self.metrics.log_value((name, LEARNER_RESULTS_KL_KEY), values["kl"], window=1)
                values["kl_coeff"] = float(self.curr_kl_coeffs_per_module[name])
        self.after_gradient_based_update(timesteps=clock(steps_after))
        return metrics

    def _learn_policy(self, name: str, batch: Columns, generator: torch.Generator) -> dict[str, float]:
        real = batch.get("loss_mask", ...)
        advantages, targets = batch["advantages"][real], batch["value_targets"][real]
        spread = advantages.std(correction=0)
        batch = batch | {"advantages": (batch["advantages"] - advantages.mean()) / spread.clamp(min=1e-4)}
        if self.config.learner_config_dict["overlap"]:
            batch = self.caught_up(name, batch)
        totals = torch.zeros(len(_TERMS), device=self.device)
        for epochs_left in reversed(range(self.config.num_epochs)):
            for minibatch in self._minibatches(batch, generator):
                rows = minibatch["loss_mask"].sum() if "loss_mask" in minibatch else length(minibatch)
                share = self._own_share(minibatch)
                losses, terms = self.row_losses(name, share, report=not epochs_left)
                self._descend(name, _sum_real(losses, share) / rows)
                if terms is not None:
                    totals += torch.stack([_sum_real(each, share) for each in terms])
        if self.config.num_learners > 1:
            torch.distributed.all_reduce(totals)
        metrics = dict(zip(_TERMS, (totals / len(targets)).tolist(), strict=True))
        explained = 1 - spread**2 / targets.var(correction=0).clamp(min=1e-8)
        return metrics | {"explained_variance": float(explained.clamp(min=-1))}

    def _own_share(self, minibatch: Columns) -> Columns:
        """All learners shuffle alike and each takes a part, so together they make the step that one would."""
        learners = self.config.num_learners
        if learners <= 1:
            return minibatch
        rank = torch.distributed.get_rank()
        return {key: values.tensor_split(learners)[rank] for key, values in minibatch.items()}


def _sum_real(values: Tensor, batch: Columns) -> Tensor:
    return (values.where(batch["loss_mask"], 0) if "loss_mask" in batch else values).sum()

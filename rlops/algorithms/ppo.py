"""Proximal policy optimisation, with a leaner form of RLlib's loss. A test holds the two equal."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rlops.algorithms.base import OnPolicyAlgorithm
from rlops.config.schema import Config
from rlops.config.types import Fraction, NonNegative, Positive, Schedule

if TYPE_CHECKING:
    from torch import Tensor

    from rlops.algorithms.learner import ColumnLearner
    from rlops.sampling.batches import BatchBuilder
    from rlops.sampling.columns import Columns

_TERMS = ("policy_loss", "value_loss", "entropy", "kl")
# So that an action which was rare when it was sampled cannot take over the gradient.
_MAX_IMPORTANCE_WEIGHT = 2


class PPO(OnPolicyAlgorithm):
    """`algo=ppo`. conf/algo/ppo.yaml has the defaults, and what each key means."""

    name: Literal["ppo"]
    lambda_: Fraction
    clip_param: Positive
    entropy_coeff: Schedule
    vf_loss_coeff: NonNegative
    vf_clip_param: Positive | None
    kl_coeff: NonNegative
    kl_target: Positive

    rllib_config = "ray.rllib.algorithms.ppo:PPOConfig"
    rllib_learner = "ray.rllib.algorithms.ppo.torch.ppo_torch_learner:PPOTorchLearner"
    rllib_keys = ("use_kl_loss", "shuffle_batch_per_epoch")
    curves: ClassVar = {"policy_loss": "policy_loss", "value_loss": "vf_loss", "entropy": "entropy"}
    splits_batches = True

    def limits(self, config: Config) -> Iterator[str]:
        yield from super().limits(config)
        if self.minibatch_size % max(1, self.num_learners):
            yield (
                f"algo.minibatch_size={self.minibatch_size} does not divide among "
                f"algo.num_learners={self.num_learners}. Make it a multiple of {self.num_learners}."
            )

    def rllib_settings(self, stock_sampler: bool) -> dict[str, Any]:
        own = self.pick("lambda_", "clip_param", "entropy_coeff", "vf_loss_coeff", "kl_coeff", "kl_target")
        own |= {"use_kl_loss": self.kl_coeff > 0, "vf_clip_param": self.vf_clip_param or math.inf}
        return super().rllib_settings(stock_sampler) | own

    def batch(self, rollout: BatchBuilder) -> Columns:
        return rollout.with_advantages(self.gamma, self.lambda_)

    def update(self, learner: ColumnLearner, batches: dict[str, Columns]) -> None:
        for module_id, batch in batches.items():
            curves = self._update_module(learner, module_id, batch)
            if learner.config.use_kl_loss:
                # RLlib's learner adapts the coefficient to what is logged under this name.
                learner.metrics.log_value((module_id, "mean_kl_loss"), curves["kl"], window=1)
                curves["kl_coeff"] = float(learner.curr_kl_coeffs_per_module[module_id])
            learner.log(module_id, curves)
        learner.after_gradient_based_update(timesteps=learner.timesteps())

    def _update_module(self, learner: ColumnLearner, module_id: str, batch: Columns) -> dict[str, float]:
        real = batch.get("loss_mask", ...)
        advantages, targets = batch["advantages"][real], batch["value_targets"][real]
        std = advantages.std(correction=0)
        batch = batch | {"advantages": (batch["advantages"] - advantages.mean()) / std.clamp(min=1e-4)}
        if learner.overlap:
            batch = self.reweighted(learner, module_id, batch)
        totals = std.new_zeros(len(_TERMS))
        for epochs_left in reversed(range(self.num_epochs)):
            for minibatch in learner.minibatches(batch, self.minibatch_size):
                shard, report = learner.own_shard(minibatch), not epochs_left
                if not (extended := learner.is_extended(module_id)) or report:
                    losses, terms = self.row_losses(learner, module_id, shard, report)
                    for index, term in enumerate(terms):
                        totals[index] += _sum_real(term.detach(), shard)
                if extended:
                    # A learner with no sequence of this minibatch must still join the others' step.
                    loss = learner.loss(module_id, shard if _rows(shard) else minibatch) * _rows(shard)
                else:
                    loss = _sum_real(losses, shard)
                learner.step(module_id, loss / _rows(minibatch))
        curves = dict(zip(_TERMS, (learner.sum_over_learners(totals) / len(targets)).tolist(), strict=True))
        explained = 1 - std**2 / targets.var(correction=0).clamp(min=1e-8)
        return curves | {"explained_variance": float(explained.clamp(min=-1))}

    def row_losses(
        self, learner: ColumnLearner, module_id: str, batch: Columns, report: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The loss of each row. To report, also its terms, in the order of `_TERMS`."""
        network, use_kl = learner.networks[module_id], learner.config.use_kl_loss
        inputs, values = network.outputs_and_values(batch)
        logp, entropy = network.distribution.logp_and_entropy(inputs, batch["actions"])
        ratio = (logp - batch["action_logp"]).exp()
        clipped = ratio.clamp(1 - self.clip_param, 1 + self.clip_param)
        surrogate = (batch["advantages"] * ratio).minimum(batch["advantages"] * clipped)
        value_loss = (values - batch["value_targets"]).square()
        if self.vf_clip_param:
            value_loss = value_loss.clamp(max=self.vf_clip_param)
        losses = self.vf_loss_coeff * value_loss - surrogate
        if entropy_coeff := learner.entropy_coeff_schedulers_per_module[module_id].get_current_value():
            losses = losses - entropy_coeff * entropy
        if not (report or use_kl):
            return losses, ()
        kl = network.distribution.kl(batch["action_dist_inputs"], inputs)
        if use_kl:
            losses = losses + learner.curr_kl_coeffs_per_module[module_id] * kl
        return losses, (-surrogate, value_loss, entropy, kl) if report else ()

    def reweighted(self, learner: ColumnLearner, module_id: str, batch: Columns) -> Columns:
        """A batch from the policy before the last update, weighted as if this one had sampled it.

        Clipping around that older policy would hold each update back, or undo the one before.
        """
        import torch

        network = learner.networks[module_id]
        with torch.no_grad():
            parts = learner.minibatches(batch, self.minibatch_size, shuffle=False)
            inputs = torch.cat([network.outputs_and_values(part)[0] for part in parts])
        logp, _ = network.distribution.logp_and_entropy(inputs, batch["actions"])
        weights = (logp - batch["action_logp"]).exp().clamp(max=_MAX_IMPORTANCE_WEIGHT)
        advantages = batch["advantages"] * weights
        return batch | {"action_logp": logp, "action_dist_inputs": inputs, "advantages": advantages}


def _rows(batch: Columns) -> Tensor | int:
    return batch["loss_mask"].sum() if "loss_mask" in batch else len(batch["obs"])


def _sum_real(values: Tensor, batch: Columns) -> Tensor:
    return (values.where(batch["loss_mask"], 0) if "loss_mask" in batch else values).sum()

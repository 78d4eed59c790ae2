"""Proximal policy optimisation, with a leaner form of RLlib's loss. A test holds the two equal."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rlops.algorithms.base import OnPolicyAlgorithm, value_at
from rlops.config.policies import recurrent_choices
from rlops.config.schema import Config
from rlops.config.types import Fraction, NonNegative, Positive, PositiveSchedule, Schedule
from rlops.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

    from rlops.algorithms.learner import ColumnLearner
    from rlops.sampling.batches import BatchBuilder
    from rlops.sampling.columns import Columns
    from rlops.sampling.moments import Moments

_TERMS = ("policy_loss", "value_loss", "entropy", "kl")
# So that an action which was rare when it was sampled cannot take over the gradient.
_MAX_IMPORTANCE_WEIGHT = 2
# An undiscounted return that never terminates has no size of its own.
_LONGEST_HORIZON = 1000
_LR_FACTOR, _LOWEST_LR, _HIGHEST_LR = 1.5, 1e-6, 1e-2
_NO_MEMORY = (
    "algo.recompute_advantages=true does not work with {}: the values after each sequence would need its "
    "recurrent state. Turn it off."
)


class PPO(OnPolicyAlgorithm):
    """`algo=ppo`. conf/algo/ppo.yaml has the defaults, and what each key means."""

    name: Literal["ppo"]
    lambda_: Fraction
    clip_param: PositiveSchedule
    entropy_coeff: Schedule
    vf_loss_coeff: NonNegative
    vf_clip_param: Positive | None
    kl_coeff: NonNegative
    kl_target: Positive
    adaptive_lr: bool = False
    early_stop_kl: Positive | None = None
    recompute_advantages: bool = False

    rllib_config = "ray.rllib.algorithms.ppo:PPOConfig"
    rllib_learner = "ray.rllib.algorithms.ppo.torch.ppo_torch_learner:PPOTorchLearner"
    rllib_keys = ("use_kl_loss", "shuffle_batch_per_epoch")
    curves: ClassVar = {"policy_loss": "policy_loss", "value_loss": "vf_loss", "entropy": "entropy"}
    search_space: ClassVar = {
        "lr": "tag(log,interval(3e-5,1e-2))",
        "gamma": "choice(0.95,0.98,0.99,0.995)",
        "num_epochs": "choice(2,4,10)",
        "lambda_": "interval(0.8,0.99)",
        "entropy_coeff": "tag(log,interval(1e-5,3e-2))",
    }
    annealable = ("lr", "clip_param", "entropy_coeff")
    splits_batches = True
    has_lean_loss = True

    @property
    def expects_raw_rewards(self) -> bool:
        return super().expects_raw_rewards or self.vf_clip_param is not None

    def limits(self, config: Config) -> Iterator[str]:
        yield from super().limits(config)
        if self.minibatch_size % max(1, self.num_learners):
            yield (
                f"algo.minibatch_size={self.minibatch_size} does not divide among "
                f"algo.num_learners={self.num_learners}. Make it a multiple of {self.num_learners}."
            )
        if self.adaptive_lr and self._is_scheduled("lr"):
            yield "algo.adaptive_lr=true sets the rate itself. Give algo.lr one number, and do not anneal it."
        if self.recompute_advantages:
            yield from map(_NO_MEMORY.format, recurrent_choices(config))
        own = [key for key in ("adaptive_lr", "early_stop_kl", "recompute_advantages") if getattr(self, key)]
        own += ["clip_param as a schedule"] if self._is_scheduled("clip_param") else []
        for key in own if config.sampler == "rllib" else ():
            yield f"sampler=rllib does not work with algo.{key}: RLlib's PPO lacks it. Use sampler=array."

    def rllib_settings(self, stock_sampler: bool) -> dict[str, Any]:
        own = self.pick("lambda_", "entropy_coeff", "vf_loss_coeff", "kl_coeff", "kl_target")
        own["clip_param"] = value_at(self.clip_param, 0)
        own |= {"use_kl_loss": self.kl_coeff > 0, "vf_clip_param": self.vf_clip_param or math.inf}
        return super().rllib_settings(stock_sampler) | own

    def batch(self, rollout: BatchBuilder) -> Columns:
        if not self.recompute_advantages:
            return rollout.with_advantages(self.gamma, self.lambda_)
        if rollout.max_seq_len:
            raise ConfigError(_NO_MEMORY.format("a module with memory"))
        batch = replace(rollout, with_outcomes=True).with_advantages(self.gamma, self.lambda_)
        return batch | {"last": rollout.transitions.last}

    def prepare(self, learner: ColumnLearner) -> None:
        learner.clip_param = learner.config.clip_param
        if self.adaptive_lr:
            import torch

            learner.adapted_lrs = {name: torch.tensor(self.lr, dtype=torch.float64) for name in learner.specs}

    def update(self, learner: ColumnLearner, batches: dict[str, Columns]) -> None:
        import torch

        if self._is_scheduled("clip_param"):
            # RLlib's loss, which a user's additions go through, reads it there.
            learner.config.clip_param = value_at(self.clip_param, learner.sampled_at)
            # A compiled step takes a new tensor as it comes, and would be compiled again for a new float.
            learner.clip_param = torch.tensor(learner.config.clip_param, device=learner.device)
        for module_id, batch in batches.items():
            curves = self._update_module(learner, module_id, batch)
            if learner.config.use_kl_loss:
                # RLlib's learner adapts the coefficient to what is logged under this name.
                learner.metrics.log_value((module_id, "mean_kl_loss"), curves["kl"], window=1)
                curves["kl_coeff"] = float(learner.curr_kl_coeffs_per_module[module_id])
            learner.log(module_id, curves)
        learner.after_gradient_based_update(timesteps=learner.timesteps())

    def reward_size(self, moments: Moments, dense_critic: bool = True) -> float:
        """Returns the geometric mean of the sizes of a reward and of a discounted return.

        In the return's own unit, one step's advantage is lost in the noise of the critic's updates. That unit
        stays for a shared or recurrent critic, whose gradient would then drown the actor's, and for a policy
        that was saved with it.
        """
        from rlops.sampling.reward_moments import RewardMoments

        size = self._return_size(moments)
        if not dense_critic or not isinstance(moments, RewardMoments):
            return size
        return math.sqrt(size * min(size, super().reward_size(moments)))

    def _return_size(self, moments: Moments) -> float:
        """The root mean square of the discounted return, if rewards and terminations were independent."""
        mean, _, terminated = moments.mean
        steps, squared = (
            1 / max(1 - discount * (1 - terminated), 1 / _LONGEST_HORIZON)
            for discount in (self.gamma, self.gamma**2)
        )
        return math.sqrt((mean * steps) ** 2 + moments.variance[0] * squared)

    def _is_scheduled(self, key: str) -> bool:
        return key in self.anneal or isinstance(getattr(self, key), list)

    def _update_module(self, learner: ColumnLearner, module_id: str, batch: Columns) -> dict[str, float]:
        real = batch.get("loss_mask", ...)
        rows, means, deviations = learner.moments(batch["advantages"][real], batch["value_targets"][real])
        batch = batch | {"advantages": _standardised(batch["advantages"], means[0], deviations[0])}
        if learner.overlap:
            batch = self.reweighted(learner, module_id, batch)
        watches_kl = self.adaptive_lr or self.early_stop_kl is not None
        for epoch in range(1, self.num_epochs + 1):
            if self.recompute_advantages and epoch > 1:
                batch = self.recomputed(learner, module_id, batch)
            if self.adaptive_lr:
                for _, optimizer in learner.get_optimizers_for_module(module_id):
                    optimizer.param_groups[0]["lr"] = float(learner.adapted_lrs[module_id])
            if not (watches_kl or epoch == self.num_epochs):
                self._epoch(learner, module_id, batch, report=False)
                continue
            totals = learner.sum_over_learners(self._epoch(learner, module_id, batch, report=True))
            curves = dict(zip(_TERMS, (totals / rows).tolist(), strict=True))
            if self.adaptive_lr:
                self._adapt(learner.adapted_lrs[module_id], curves["kl"])
                curves["lr"] = float(learner.adapted_lrs[module_id])
            if self.early_stop_kl is not None:
                curves["epochs"] = epoch
                if curves["kl"] > self.early_stop_kl:
                    break
        explained = 1 - deviations[0].square() / deviations[1].square().clamp(min=1e-8)
        return curves | {"explained_variance": float(explained.clamp(min=-1))}

    def _epoch(self, learner: ColumnLearner, module_id: str, batch: Columns, report: bool) -> Tensor:
        """One pass. To report, it returns this learner's sum of each of `_TERMS`."""
        totals = batch["advantages"].new_zeros(len(_TERMS))
        lean_loss = None if learner.is_extended(module_id) else self.lean_loss
        for minibatch in learner.epoch(module_id, batch, self.minibatch_size):
            if report and not lean_loss and len(minibatch["obs"]):
                totals += self.lean_loss(learner, module_id, minibatch, report)[1]["sums"]
            terms = learner.train_on(module_id, minibatch, lean_loss, report)
            if report and terms:
                totals += terms["sums"]
        return totals

    def lean_loss(
        self, learner: ColumnLearner, module_id: str, batch: Columns, report: bool
    ) -> tuple[Tensor, Columns]:
        import torch

        from rlops.sampling.columns import real_rows

        losses, terms = self.row_losses(learner, module_id, batch, report)
        sums = {"sums": torch.stack([_sum_real(each.detach(), batch) for each in terms])} if report else {}
        return _sum_real(losses, batch) / real_rows(batch), sums

    def _adapt(self, lr: Tensor, kl: float) -> None:
        if kl > 2 * self.kl_target:
            lr.div_(_LR_FACTOR).clamp_(min=_LOWEST_LR)
        elif kl < self.kl_target / 2:
            lr.mul_(_LR_FACTOR).clamp_(max=_HIGHEST_LR)

    def row_losses(
        self, learner: ColumnLearner, module_id: str, batch: Columns, report: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The loss of each row. To report, also its terms, in the order of `_TERMS`."""
        network, use_kl = learner.networks[module_id], learner.config.use_kl_loss
        inputs, values = network.outputs_and_values(batch)
        logp, entropy = network.distribution.logp_and_entropy(inputs, batch["actions"])
        ratio = (logp - batch["action_logp"]).exp()
        clipped = ratio.clamp(1 - learner.clip_param, 1 + learner.clip_param)
        surrogate = (batch["advantages"] * ratio).minimum(batch["advantages"] * clipped)
        value_loss = (values - batch["value_targets"]).square()
        if self.vf_clip_param:
            value_loss = value_loss.clamp(max=self.vf_clip_param)
        losses = self.vf_loss_coeff * value_loss - surrogate
        if self.entropy_coeff:
            coefficient = learner.entropy_coeff_schedulers_per_module[module_id].get_current_value()
            losses = losses - coefficient * entropy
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
        weighted = {"advantages": batch["advantages"] * weights, "importance": weights}
        return batch | weighted | {"action_logp": logp, "action_dist_inputs": inputs}

    def recomputed(self, learner: ColumnLearner, module_id: str, batch: Columns) -> Columns:
        """With the advantages and value targets that the critic gives now."""
        import torch

        from rlops.sampling.transitions import estimate_advantages

        network, last = learner.networks[module_id], batch["last"]
        with torch.no_grad():
            ends = {"obs": batch["new_obs"][last]}
            if "global_index" in batch:
                ends["global_index"] = batch["next_global_index"][last]
            values, end_values = (
                torch.cat(
                    [
                        network.values(network.rows(part["obs"], part.get("global_index")), None)
                        for part in learner.minibatches(rows, self.minibatch_size, shuffle=False)
                    ]
                )
                for rows in (batch, ends)
            )
        end_values = end_values.masked_fill(batch["terminateds"][last], 0)
        advantages = estimate_advantages(batch["rewards"], values, last, end_values, self.gamma, self.lambda_)
        _, (mean,), (deviation,) = learner.moments(advantages)
        scaled = _standardised(advantages, mean, deviation) * batch.get("importance", 1)
        return batch | {"advantages": scaled, "value_targets": advantages + values}


def _standardised(values: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    return (values - mean) / deviation.clamp(min=1e-4)


def _sum_real(values: Tensor, batch: Columns) -> Tensor:
    return (values.where(batch["loss_mask"], 0) if "loss_mask" in batch else values).sum()

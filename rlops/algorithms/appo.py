"""Asynchronous PPO, or IMPACT (Luo et al., 2020), with V-trace (Espeholt et al., 2018).

It runs in step with the sampler. `parallel.overlap` gives it stale batches.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from rlops.algorithms.base import Algorithm, Batch, Outputs, Terms
from rlops.algorithms.on_policy import OnPolicyAlgorithm
from rlops.algorithms.ppo import adaptation
from rlops.config.schema import Config
from rlops.config.types import NonNegative, Positive, Schedule

if TYPE_CHECKING:
    from torch import Tensor

    from rlops.sampling.batches import BatchBuilder
    from rlops.sampling.columns import Columns

VTRACE_STEPS = 32
"""How far V-trace looks ahead for a policy without memory."""


class APPO(OnPolicyAlgorithm):
    """PPO with V-trace and a target network, `algo=appo`. It tolerates stale samples."""

    train_batch_size: int = 1024
    minibatch_size: int = 512
    num_epochs: int = 2
    grad_clip: float | None = 40
    clip_param: Positive = 0.4
    entropy_coeff: Schedule = 0.005
    vf_loss_coeff: NonNegative = 0.05

    module_family = "appo"
    annealable = ("lr", "entropy_coeff")
    curves = ("policy_loss", "value_loss", "entropy_loss", "kl_loss", "entropy", "kl")
    search_space: ClassVar = {
        "lr": "tag(log,interval(3e-5,1e-2))",
        "gamma": "choice(0.95,0.98,0.99,0.995)",
        "num_epochs": "choice(1,2,4)",
        "entropy_coeff": "tag(log,interval(1e-5,3e-2))",
    }
    reward_size = Algorithm.reward_size

    def batch(self, rollout: BatchBuilder) -> Columns:
        """Returns sequences, each followed by the observation that it bootstraps from."""
        return rollout.vtrace_sequences(VTRACE_STEPS)

    def setup(self, module: Any) -> None:
        """Creates the target network and the weight of the KL penalty."""
        import torch

        module.make_target_networks()
        self.target_updated_at = 0
        self.kl_weight = torch.tensor(float(self.rllib.get("kl_coeff", 1)))

    def loss(self, module: Any, batch: Batch, outputs: Outputs) -> Terms:
        """Returns PPO's terms, clipped around the target network, with V-trace's advantages and targets."""
        inputs, target_inputs = outputs["action_dist_inputs"], outputs["target_network_action_dist_inputs"]
        logp, entropy = self.distribution.logp_and_entropy(inputs, batch["actions"])
        target_logp, _ = self.distribution.logp_and_entropy(target_inputs, batch["actions"])
        values, sampled_logp = outputs["vf_preds"], batch["action_logp"]
        targets, advantages = self._vtrace(batch, values.detach(), (target_logp - sampled_logp).exp())
        ratio = (sampled_logp - target_logp).exp().clamp(max=2) * (logp - sampled_logp).exp()
        clipped = ratio.clamp(1 - self.clip_param, 1 + self.clip_param)
        value_error = (values - targets).square() / 2
        self.log(value_loss=value_error, entropy=entropy)
        terms = {
            "policy_loss": -(ratio * advantages).minimum(clipped * advantages),
            "value_loss": self.vf_loss_coeff * value_error,
            "entropy_loss": -self.current("entropy_coeff") * entropy,
        }
        if self.rllib.get("use_kl_loss"):
            self.log(kl=(kl := self.distribution.kl(target_inputs, inputs)))
            terms["kl_loss"] = self.kl_weight * kl
        return terms

    def update(self, module: Any, batch: Columns) -> None:
        """Makes its passes, and then moves the target network, which so lags by one batch."""
        super().update(module, batch)
        period = self.rllib.get("target_network_update_freq", 1) * self.train_batch_size
        if self.env_steps - self.target_updated_at >= period:
            self.target_updated_at = self.env_steps
            for online, target in module.get_target_network_pairs():
                self.move_target(target, online, self.rllib.get("tau", 1))
        if self.rllib.get("use_kl_loss"):
            goal = self.rllib.get("kl_target", 0.01)
            self.kl_weight *= adaptation(self.curve("kl"), goal, if_high=1.5, if_low=0.5)

    def _vtrace(self, batch: Batch, values: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
        """Returns value targets and advantages. `rho` is 0 past a sequence's end, where values stand."""
        import torch

        shape, steps = values.shape, values.shape[1] if "state_in" in batch else VTRACE_STEPS + 1
        discounts = self.gamma * (batch["loss_mask"] & ~batch["terminateds"])
        rewards, discounts, values, rho = (
            each.reshape(-1, steps) for each in (batch["rewards"], discounts, values, rho)
        )
        for_values, for_policy = (
            rho.clamp(max=self.rllib.get(key, 1) or torch.inf)
            for key in ("vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold")
        )
        deltas = for_values * (rewards + discounts * values.roll(-1, 1) - values)
        decays, sums = discounts * rho.clamp(max=1), [torch.zeros_like(deltas[:, 0])]
        for step in reversed(range(steps)):
            sums.append(deltas[:, step] + decays[:, step] * sums[-1])
        targets = values + torch.stack(sums[:0:-1], dim=1)
        advantages = for_policy * (rewards + discounts * targets.roll(-1, 1) - values)
        return targets.reshape(shape), advantages.reshape(shape)

    def limits(self, config: Config) -> Iterator[str]:
        yield from super().limits(config)
        if self.num_learners > 1 and config.sampler == "rllib":
            yield (
                f"sampler=rllib does not work with algo=appo and algo.num_learners={self.num_learners}. "
                "Set it to 0 or 1, or use sampler=array."
            )

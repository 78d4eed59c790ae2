"""RLlib's APPO loss, in step with the sampler. `parallel.overlap` gives it stale batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rlops.algorithms.base import OnPolicyAlgorithm
from rlops.config.schema import Config
from rlops.config.types import NonNegative, Positive, Schedule
from rlops.plan.traits import learns_in_workers

if TYPE_CHECKING:
    from rlops.algorithms.learner import ColumnLearner
    from rlops.sampling.batches import BatchBuilder
    from rlops.sampling.columns import Columns

# How far V-trace looks ahead for a policy without memory.
_VTRACE_STEPS = 32


class APPO(OnPolicyAlgorithm):
    """`algo=appo`. conf/algo/appo.yaml has the defaults, and what each key means."""

    name: Literal["appo"]
    clip_param: Positive
    entropy_coeff: Schedule
    vf_loss_coeff: NonNegative

    module_family = "appo"
    rllib_config = "ray.rllib.algorithms.appo:APPOConfig"
    rllib_learner = "ray.rllib.algorithms.appo.torch.appo_torch_learner:APPOTorchLearner"
    rllib_keys = (
        *("use_kl_loss", "kl_coeff", "kl_target", "tau", "target_network_update_freq"),
        *("vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold", "shuffle_batch_per_epoch"),
    )
    search_space: ClassVar = {
        "lr": "tag(log,interval(3e-5,1e-2))",
        "gamma": "choice(0.95,0.98,0.99,0.995)",
        "num_epochs": "choice(1,2,4)",
        "entropy_coeff": "tag(log,interval(1e-5,3e-2))",
    }
    annealable = ("lr", "entropy_coeff")
    curves: ClassVar = {"policy_loss": "policy_loss", "value_loss": "vf_loss", "entropy": "entropy"}

    def limits(self, config: Config) -> Iterator[str]:
        yield from super().limits(config)
        if self.rllib.get("use_kl_loss") and learns_in_workers(config):
            yield (
                "parallel=data_parallel does not work with algo=appo and algo.rllib.use_kl_loss: each "
                "worker would adapt the penalty to its own steps. Use parallel=workers, or algo=ppo."
            )

    def rllib_settings(self, stock_sampler: bool) -> dict[str, Any]:
        settings = super().rllib_settings(stock_sampler)
        settings |= self.pick("clip_param", "entropy_coeff", "vf_loss_coeff")
        # RLlib counts the target network's age in passes over this buffer; it then lags by one batch.
        settings |= {"circular_buffer_num_batches": 1, "circular_buffer_iterations_per_batch": 1}
        settings["target_network_update_freq"] = 1
        if not stock_sampler:
            settings |= {"rollout_fragment_length": _VTRACE_STEPS + 1, "num_gpu_loader_threads": 0}
        return settings

    def module_class(self, plain: type) -> type:
        return type(plain.__name__, (_MaskedTarget, plain), {})

    def batch(self, rollout: BatchBuilder) -> Columns:
        return rollout.vtrace_sequences(_VTRACE_STEPS)

    def prepare(self, learner: ColumnLearner) -> None:
        # Ends the thread in which RLlib's learner would poll for batches.
        learner.shutdown()
        learner.last_update_ts_by_mid = {}

    def update(self, learner: ColumnLearner, batches: dict[str, Columns]) -> None:
        for module_id, batch in batches.items():
            # RLlib adapts the KL coefficient only of a module that this says has been trained.
            rows = int(batch["loss_mask"].sum())
            learner.metrics.log_value((module_id, "num_module_steps_trained"), rows, reduce="sum")
        super().update(learner, batches)
        for module_id in batches:
            # For the checkpoint, under the name that RLlib's other learners give it.
            if (updated_at := learner.metrics.peek((module_id, "last_target_update_ts"), default=0)) > 0:
                learner.last_update_ts_by_mid[module_id] = updated_at


class _MaskedTarget:
    """A mixin that masks the target network's logits, which RLlib's loss computes by itself."""

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Any]:
        from ray.rllib.core.rl_module.apis import TARGET_NETWORK_ACTION_DIST_INPUTS

        from rlops.sampling.distributions import apply_mask

        inputs = super().forward_target(batch)[TARGET_NETWORK_ACTION_DIST_INPUTS]  # type: ignore[misc]
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: apply_mask(inputs, batch.get("action_mask"))}

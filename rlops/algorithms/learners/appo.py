"""RLlib's APPO learner and its loss, in step with the sampler. `parallel.overlap` gives it stale batches."""

from dataclasses import replace
from typing import Any

import torch
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.core.columns import Columns as Key
from ray.rllib.core.rl_module.apis import TARGET_NETWORK_ACTION_DIST_INPUTS
from ray.rllib.utils.metrics import NUM_MODULE_STEPS_TRAINED
from torch import Tensor

from rlops.algorithms.learners.base import ColumnLearner, clock
from rlops.models.policy_set import PolicySpec
from rlops.sampling.columns import Columns
from rlops.sampling.distributions import apply_mask

_LOGGED = {"policy_loss": "policy_loss", "value_loss": "vf_loss", "entropy": "entropy"}


class APPOColumnLearner(ColumnLearner, APPOTorchLearner):
    def build(self) -> None:
        super().build()
        # Ends the thread that would poll for batches.
        self.shutdown()

    def loss(self, name: str, columns: Columns) -> Tensor:
        """Of [B, T, ...] sequences."""
        columns = dict(columns)
        state = columns.pop("state", None)
        if state is None:
            columns = {key: values.flatten(0, 1) for key, values in columns.items()}
        else:
            columns[Key.SEQ_LENS] = columns["loss_mask"].sum(dim=1)
        batch = columns | self.networks[name].batch(columns["obs"], state)
        outputs = self.networks[name].forward_train(batch)
        outputs[Key.ACTION_DIST_INPUTS] = apply_mask(
            outputs[Key.ACTION_DIST_INPUTS], batch.get("action_mask")
        )
        return self.compute_loss_for_module(module_id=name, config=self.config, batch=batch, fwd_out=outputs)

    def _learn(
        self, batches: dict[str, Columns], steps_before: int, steps_after: int, generator: torch.Generator
    ) -> dict[str, dict[str, float]]:
        for name, batch in batches.items():
            for _ in range(self.config.num_epochs):
                for minibatch in self._minibatches(batch, generator):
                    self._descend(name, self.loss(name, minibatch))
            self.metrics.log_value(
                (name, NUM_MODULE_STEPS_TRAINED), int(batch["loss_mask"].sum()), reduce="sum"
            )
        self.after_gradient_based_update(timesteps=clock(steps_after))
        return {name: self._logged(name, _LOGGED) for name in batches}

    def _module_spec_of(self, spec: PolicySpec) -> Any:
        plain = super()._module_spec_of(spec)
        return replace(
            plain, module_class=type(plain.module_class.__name__, (_MaskedTarget, plain.module_class), {})
        )


class _MaskedTarget:
    """The loss calls the target network itself, so its mask cannot be applied from outside."""

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Any]:
        inputs = super().forward_target(batch)[TARGET_NETWORK_ACTION_DIST_INPUTS]  # type: ignore[misc]
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: apply_mask(inputs, batch.get("action_mask"))}

"""What the learners share: modules built from policy specs, and a lean gradient step.

RLlib's `update` slices, shuffles, converts and logs in Python around every minibatch, which on a small
network costs more than the arithmetic. `learn` takes its place.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule, MultiRLModuleSpec
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME, NUM_ENV_STEPS_TRAINED_LIFETIME
from ray.rllib.utils.torch_utils import clip_gradients
from torch import Tensor

from rlops.algorithms.learners.state import weights_of
from rlops.models.modules import module_spec
from rlops.models.network import ModuleNetwork
from rlops.models.policy_set import PolicySpec
from rlops.sampling.columns import Arrays, Columns, length, take, to_tensors
from rlops.utils import keep_freed_memory


@dataclass(frozen=True)
class LearnerResult:
    metrics: dict[str, dict[str, float]]
    """By policy."""
    weights: dict[str, Arrays]
    peak_gpu_bytes: int


def policy_id(index: int) -> str:
    """RLlib refuses many of the characters that agents' names have."""
    return f"policy_{index}"


class ColumnLearner(TorchLearner):
    """`learner_config_dict["policies"]` holds the specs, by module id."""

    def build(self) -> None:
        keep_freed_memory()
        super().build()
        self.networks = {name: ModuleNetwork(spec, self.module[name]) for name, spec in self._specs.items()}

    def learn(self, batches: dict[str, Any], steps_before: int, steps_after: int, seed: int) -> LearnerResult:
        """Every learner gets the same arguments. The step counts are the run's, around this batch."""
        columns = {name: to_tensors(batch, self.device) for name, batch in batches.items()}
        self.before_gradient_based_update(timesteps=clock(steps_before))
        metrics = self._learn(columns, steps_before, steps_after, torch.Generator().manual_seed(seed))
        # Some of RLlib's metrics grow until they are reduced.
        self.metrics.reduce()
        for name, values in metrics.items():
            values["lr"] = float(self.get_optimizers_for_module(name)[0][1].param_groups[0]["lr"])
        peak = torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else 0
        return LearnerResult(metrics, weights_of(self), peak)

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        parameters = self.get_parameters(self.module[module_id].to(self.device))
        optimizer = torch.optim.Adam(parameters, fused=True)
        self.register_optimizer(
            module_id=module_id, optimizer=optimizer, params=parameters, lr_or_lr_schedule=config.lr
        )

    def _learn(
        self, batches: dict[str, Columns], steps_before: int, steps_after: int, generator: torch.Generator
    ) -> dict[str, dict[str, float]]:
        raise NotImplementedError

    @property
    def _specs(self) -> dict[str, PolicySpec]:
        return self.config.learner_config_dict["policies"]

    def _module_spec_of(self, spec: PolicySpec) -> Any:
        return module_spec(spec)

    def _make_module(self) -> MultiRLModule:
        specs = {name: self._module_spec_of(spec) for name, spec in self._specs.items()}
        self._module_spec = MultiRLModuleSpec(rl_module_specs=specs)
        return super()._make_module()

    def _make_modules_ddp_if_necessary(self) -> None:
        """`_descend` sums the learners' gradients itself, in one message."""

    def _descend(self, name: str, loss: Tensor) -> None:
        optimizer = self.get_optimizer(name)
        parameters = optimizer.param_groups[0]["params"]
        for parameter in parameters:
            parameter.grad = None
        loss.backward()
        if self.config.num_learners > 1:
            _sum_over_learners([each.grad for each in parameters if each.grad is not None])
        self._clip_and_step(optimizer)

    def _clip_and_step(self, optimizer: torch.optim.Optimizer) -> None:
        limit, parameters = self.config.grad_clip, optimizer.param_groups[0]["params"]
        if limit and self.config.grad_clip_by == "global_norm":
            gradients = [each.grad for each in parameters if each.grad is not None]
            norm = torch.cat([each.reshape(-1) for each in gradients]).norm()
            torch._foreach_mul_(gradients, limit / (norm + 1e-6).clamp_(min=limit))
        elif limit:
            by_parameter = {each: each.grad for each in parameters}
            clip_gradients(by_parameter, grad_clip=limit, grad_clip_by=self.config.grad_clip_by)
            for parameter, gradient in by_parameter.items():
                parameter.grad = gradient
        optimizer.step()

    def _minibatches(self, batch: Columns, generator: torch.Generator | None) -> Iterator[Columns]:
        """One epoch, in parts of nearly equal size, and in order without a generator.

        Sequences count by their real rows.
        """
        count = length(batch)
        rows = int(batch["loss_mask"].sum()) if "loss_mask" in batch else count
        parts = min(count, max(1, round(rows / self.config.learner_config_dict["minibatch_size"])))
        if generator and self.config.shuffle_batch_per_epoch and parts > 1:
            batch = take(batch, torch.randperm(count, generator=generator).to(self.device))
        for columns in zip(*(each.tensor_split(parts) for each in batch.values()), strict=True):
            yield dict(zip(batch, columns, strict=True))

    def _logged(self, name: str, keys: dict[str, str]) -> dict[str, float]:
        """The newest values that RLlib's loss has logged. `keys` maps our names to its own."""
        return {ours: self.metrics.peek((name, theirs)).item() for ours, theirs in keys.items()}


def clock(env_steps: int) -> dict[str, int]:
    return {NUM_ENV_STEPS_SAMPLED_LIFETIME: env_steps, NUM_ENV_STEPS_TRAINED_LIFETIME: env_steps}


def _sum_over_learners(gradients: list[Tensor]) -> None:
    flat = torch.cat([each.reshape(-1) for each in gradients])
    torch.distributed.all_reduce(flat)
    for gradient, total in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(total.view_as(gradient))

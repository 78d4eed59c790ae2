"""RLlib's learner, given whole columns and a lean gradient step.

RLlib's `update` slices, shuffles, converts and logs in Python around every minibatch, which on a small
network costs more than the arithmetic. `learn` takes its place.
"""

import logging
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from ray.rllib.core import ALL_MODULES
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.apis import SelfSupervisedLossAPI, TargetNetworkAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.utils.metrics import (
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
    NUM_ENV_STEPS_TRAINED_LIFETIME,
    TD_ERROR_KEY,
)
from ray.rllib.utils.torch_utils import clip_gradients
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlops.algorithms.base import Algorithm, ReplayAlgorithm
from rlops.algorithms.compiling import (
    CannotCompile,
    CompiledSteps,
    Objective,
    RecordedMetrics,
    why_not_compiled,
)
from rlops.algorithms.peers import Peers, own_minibatches, pack, unpack
from rlops.algorithms.settings import logged_by_user
from rlops.config.targets import load_target
from rlops.errors import ConfigError
from rlops.models.modules import module_spec
from rlops.models.network import ModuleNetwork
from rlops.models.policy_set import PolicySpec
from rlops.sampling.columns import Arrays, Columns, length, real_rows, take, to_arrays, to_tensors
from rlops.sampling.moments import Moments
from rlops.utils import keep_freed_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LearnerResult:
    """What one iteration's updates gave. The dicts are by module id."""

    curves: dict[str, dict[str, float]]
    user_curves: dict[str, float]
    """What the user's learner or module logged, by its path in RLlib's metrics."""
    weights: dict[str, Arrays]
    peak_gpu_bytes: int
    td_errors: Arrays
    """With prioritised replay: of each replayed row, in order."""
    compile_seconds: float = 0
    """Since the learner was built."""
    compile_problem: str = ""
    """Why the update is not compiled, although it was to be."""


class ColumnLearner(TorchLearner):
    """The part of a learner that all algorithms share. `learner_class` joins it to a loss."""

    algorithm: ClassVar[Algorithm]
    specs: ClassVar[dict[str, PolicySpec]]
    """By module id."""
    overlap: ClassVar[bool]
    """Batches come from the policy before the last update."""
    is_subclassed: ClassVar[bool]
    own_device: ClassVar[str | None]
    """Of a learner that is no actor of RLlib's. To find it a GPU, RLlib would start a Ray of its own."""
    metrics: Any
    peers: Peers | None = None
    gradient_steps = 0
    """The watchdog's sign that a long update gets on."""

    def __init__(self, *, config: Any, **_: Any) -> None:
        # Made here and not sent, since this process may have to import the user's module from its file.
        plain = {module_id: module_spec(spec) for module_id, spec in self.specs.items()}
        specs = {
            module_id: replace(spec, module_class=self.algorithm.module_class(spec.module_class))
            for module_id, spec in plain.items()
        }
        super().__init__(config=config, module_spec=MultiRLModuleSpec(rl_module_specs=specs))

    def build(self) -> None:
        keep_freed_memory()
        # Seeding, RLlib has made torch deterministic, which by default also fills each new tensor with NaN.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        super().build()
        self.networks = {name: ModuleNetwork(spec, self.module[name]) for name, spec in self.specs.items()}
        self._extra_losses = {
            name: load_target(target, f"algo.losses.{name}") for name, target in self.algorithm.losses.items()
        }
        self._checked_terms: set[str] = set()
        self._logged: list[tuple[str, Mapping[str, Any]]] = []
        self._stepped: set[str] = set()
        self._compiled: CompiledSteps | None = None
        self._compile_problem = ""
        self.td_errors: dict[str, list[Tensor]] = defaultdict(list)
        """Of each update of this iteration, from a lean loss. RLlib's logs them."""
        if self.config.num_learners > 1:
            self.peers = Peers(has_whole_batch=True)
        for module_id in self.specs:
            for _, optimizer in self.get_optimizers_for_module(module_id):
                if type(optimizer) is torch.optim.Adam:
                    optimizer.param_groups[0]["fused"] = True
        self.algorithm.prepare(self)

    def learn(
        self,
        batches: dict[str, Any],
        steps_before: int,
        steps_after: int,
        seed: int,
        global_states: Mapping[str, Any] = MappingProxyType({}),
        global_moments: Mapping[str, Moments | None] = MappingProxyType({}),
        compiled: bool = False,
    ) -> LearnerResult:
        """The step counts are the run's, around this batch. All learners get the same ones, and seed."""
        table = to_tensors(global_states, self.device).get("table")
        for module_id, network in self.networks.items():
            if network.critic_input and module_id in batches:
                if "global_index" not in batches[module_id]:
                    raise ConfigError(
                        "policy.critic=central needs the column global_index, which the algorithm's "
                        "batch(rollout) leaves out. Start from rollout.with_advantages(), and keep it."
                    )
                network.global_states = table
                network.critic_input.set_moments(global_moments[module_id], self.device)
        self._steps, self._generator = (steps_before, steps_after), torch.Generator().manual_seed(seed)
        self._logged.clear()
        self.td_errors.clear()
        self._places: dict[str, tuple[int, int, int]] = {}
        self.before_gradient_based_update(timesteps=self.timesteps(0))
        on_device = {name: to_tensors(batch, self.device) for name, batch in batches.items()}
        with self._compiling(compiled), _flushing_denormals():
            self.algorithm.update(self, on_device)
        curves = {module_id: self._curves_of(module_id) for module_id in batches}
        td_errors = self._td_errors(batches)
        # Some of RLlib's metrics grow until they are reduced.
        is_extended = any(map(self.is_extended, batches))
        logged = self.metrics.reduce(compile=is_extended)
        logged.pop(ALL_MODULES, None)
        peak = torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else 0
        user_curves = logged_by_user(logged) if is_extended else {}
        seconds = self._compiled.seconds if self._compiled else 0
        return LearnerResult(
            curves, user_curves, weights_of(self), peak, td_errors, seconds, self._compile_problem
        )

    def is_extended(self, module_id: str) -> bool:
        """The user has added to the loss, so an algorithm's shortcut around `loss` would drop that."""
        has_own = isinstance(self.module[module_id], SelfSupervisedLossAPI)
        return has_own or self.is_subclassed or bool(self._extra_losses)

    @property
    def is_compiling(self) -> bool:
        return bool(self._compiled and self._compiled.compiling_since)

    def minibatches(self, batch: Columns, size: int, shuffle: bool = True) -> Iterator[Columns]:
        """One pass over `batch`, in parts of nearly equal size. Sequences count by their real rows."""
        order, parts = self._order(length(batch), int(real_rows(batch)), size, shuffle)
        batch = batch if order is None else take(batch, order.to(self.device))
        for columns in zip(*(each.tensor_split(parts) for each in batch.values()), strict=True):
            yield dict(zip(batch, columns, strict=True))

    def epoch(self, module_id: str, batch: Columns, size: int) -> Iterator[Columns]:
        """This learner's part of each minibatch. All shuffle alike, and a part may be empty."""
        if self.peers is None:
            return self.minibatches(batch, size)
        if self.peers.has_whole_batch:
            return map(self.peers.equal_part, self.minibatches(batch, size))
        if module_id not in self._places:
            self._places[module_id] = self.peers.locate(length(batch), int(real_rows(batch)))
        start, entries, rows = self._places[module_id]
        order, parts = self._order(entries, rows, size, True)
        return own_minibatches(
            batch, start, (torch.arange(entries) if order is None else order).tensor_split(parts)
        )

    def moments(self, *columns: Tensor) -> tuple[int, Sequence[Tensor], Sequence[Tensor]]:
        """The rows of the whole batch, and the mean and standard deviation of each of these columns of it."""
        if self.peers and not self.peers.has_whole_batch:
            count, means, deviations = self.peers.moments(torch.stack(columns))
            return count, means.unbind(), deviations.unbind()
        return (
            len(columns[0]),
            [each.mean() for each in columns],
            [each.std(correction=0) for each in columns],
        )

    def train_on(
        self, module_id: str, minibatch: Columns, lean_loss: Objective | None = None, report: bool = False
    ) -> Columns:
        """One gradient step, on `loss` or on an algorithm's shortcut around it. Returns what that reports."""
        if not length(minibatch):
            self.step(module_id, None, 0)
            return {}
        objective = lean_loss or _full_loss
        if self.algorithm.precision == "bf16":
            objective = partial(_in_bfloat16, objective)
        # A first step makes what RLlib makes on demand, and gives the user's errors their usual form.
        if self._compiled and module_id in self._stepped:
            try:
                return self._compiled_step(self._compiled, module_id, minibatch, objective)
            except CannotCompile as error:
                self._compiled, self._compile_problem = None, str(error)
        self._stepped.add(module_id)
        loss, terms = objective(self, module_id, minibatch, report)
        self.step(module_id, loss, real_rows(minibatch) if self.peers else 1)
        return terms

    def loss(self, module_id: str, minibatch: Columns) -> Tensor:
        """RLlib's loss, or the module's or subclass's in its place, and then `algo.losses`."""
        network = self.networks[module_id]
        batch = network.training_batch(minibatch)
        outputs = network.forward_train(batch)
        if self.algorithm.precision == "bf16":
            outputs = tree_map_only(Tensor, _as_float32, outputs)
        masked = self.algorithm.mask_outputs(batch, outputs)
        total = self.compute_losses(fwd_out={module_id: masked}, batch={module_id: batch})[module_id]
        for name, function in self._extra_losses.items():
            total = total + self.add_term(module_id, name, function(network.module, batch, outputs), batch)
        if self.is_extended(module_id):
            self.log(module_id, {"total_loss": total.detach()})
        return total

    def add_term(self, module_id: str, name: str, value: Any, batch: Mapping[str, Any]) -> Tensor:
        """A user's loss as one number, for its curve too. A value per row is averaged over real rows."""
        if not isinstance(value, Tensor | Real):
            raise ConfigError(f"The loss {name} returned {type(value).__name__}. Return a tensor.")
        term = torch.as_tensor(value, dtype=torch.float32, device=self.device)
        mask = batch.get("loss_mask")
        if mask is not None and term.shape[: mask.ndim] == mask.shape:
            term = term.reshape(*mask.shape, -1).mean(-1).where(mask, 0).sum() / mask.sum()
        term = term.mean()
        if name not in self._checked_terms:
            self._checked_terms.add(name)
            if not term.requires_grad:
                log.warning(
                    f"The loss {name} has no gradient, so it changes nothing. Compute it from the module."
                )
        self.log(module_id, {name: term.detach()})
        return term

    def step(self, module_id: str, loss: Tensor | None, rows: Tensor | int = 1) -> None:
        """One step of each of the module's optimisers. Among several learners, `loss` weighs as `rows`."""
        self.gradient_steps += 1
        optimizers = [optimizer for _, optimizer in self.get_optimizers_for_module(module_id)]
        groups = [[each for group in one.param_groups for each in group["params"]] for one in optimizers]
        for parameters in groups:
            for parameter in parameters:
                parameter.grad = None
        if loss is not None:
            loss.backward()
        if self.peers:
            trained = [each for parameters in groups for each in parameters if each.requires_grad]
            total = self.peers.sum(pack(trained, [each.grad for each in trained], rows))
            if self._compiled:
                # All learners must round alike.
                return self._compiled.apply(self, module_id, total)
            for parameter, gradient in zip(trained, unpack(trained, total), strict=True):
                parameter.grad = gradient
        for optimizer, parameters in zip(optimizers, groups, strict=True):
            if gradients := [each.grad for each in parameters if each.grad is not None]:
                if self.config.grad_clip:
                    self._clip(parameters, gradients)
                optimizer.step()

    def log(self, module_id: str, values: Mapping[str, Any]) -> None:
        """A curve's point is the mean of its values in this iteration."""
        self._logged.append((module_id, values))

    @property
    def sampled_at(self) -> int:
        """The run's env steps before this batch."""
        return self._steps[0]

    def timesteps(self, done: int = 1, of: int = 1) -> dict[str, int]:
        """The run's env steps as RLlib's schedules take them, `done` parts of the way through this batch."""
        before, after = self._steps
        return as_timesteps(before + (after - before) * done // of)

    def sum_over_learners(self, values: Tensor) -> Tensor:
        return self.peers.sum(values) if self.peers else values

    def _make_module(self) -> Any:
        if self.own_device:
            self._device = torch.device(self.own_device)
        return super()._make_module()

    def _make_modules_ddp_if_necessary(self) -> None:
        """One of RLlib's marked override points. `step` sums the gradients itself, in one message."""

    def _order(self, entries: int, rows: int, size: int, shuffle: bool) -> tuple[Tensor | None, int]:
        """A shuffled order of the entries, if they are to be shuffled, and the number of minibatches."""
        parts = max(1, min(entries, round(rows / size)))
        if shuffle and self.config.shuffle_batch_per_epoch and parts > 1:
            return torch.randperm(entries, generator=self._generator), parts
        return None, parts

    def _compiling(self, is_wanted: bool) -> AbstractContextManager[None]:
        if is_wanted and not (self._compiled or self._compile_problem):
            optimizers = [each for name in self.specs for _, each in self.get_optimizers_for_module(name)]
            self._compile_problem = why_not_compiled(optimizers, self.config)
            if not self._compile_problem:
                self._compiled = CompiledSteps(self.device, self.config.grad_clip)
        return self._compiled.iteration(len(self.specs)) if self._compiled else nullcontext()

    def _compiled_step(
        self, compiled: CompiledSteps, module_id: str, minibatch: Columns, objective: Objective
    ) -> Columns:
        # A graph is compiled again whenever a list that it adds to has another length.
        earlier, self._logged = self._logged, []
        self.metrics = recorded = RecordedMetrics(self.metrics)
        try:
            terms = compiled.step(self, module_id, minibatch, objective, self.peers)
        finally:
            self.metrics, logged, self._logged = recorded.logger, self._logged, earlier
        recorded.replay()
        self.gradient_steps += 1
        if self.device.type != "cpu":
            # A CUDA graph writes its next results over these.
            terms, logged = tree_map_only(Tensor, Tensor.clone, (terms, logged))
        self._logged += logged
        return terms

    def _clip(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        limit = self.config.grad_clip
        if self.config.grad_clip_by == "global_norm":
            norm = torch.cat([each.reshape(-1) for each in gradients]).norm()
            torch._foreach_mul_(gradients, limit / (norm + 1e-6).clamp_(min=limit))
            return
        by_parameter = {each: each.grad for each in parameters}
        clip_gradients(by_parameter, grad_clip=limit, grad_clip_by=self.config.grad_clip_by)
        for parameter, gradient in by_parameter.items():
            parameter.grad = gradient

    def _td_errors(self, batches: dict[str, Any]) -> Arrays:
        if not (isinstance(self.algorithm, ReplayAlgorithm) and self.algorithm.priority_exponents):
            return {}
        errors = {}
        for module_id, batch in batches.items():
            logged = self.td_errors[module_id] or self.metrics.peek((module_id, TD_ERROR_KEY), default=[])
            if len(logged) != len(batch["rewards"]):
                raise ConfigError(
                    f"algo.prioritized_alpha needs the loss to log {TD_ERROR_KEY} once in each update, as "
                    "RLlib's does. Call that from yours, or set algo.prioritized_alpha=0."
                )
            errors[module_id] = torch.cat([torch.as_tensor(each) for each in logged])
        return to_arrays(errors)

    def _curves_of(self, module_id: str) -> dict[str, float]:
        series = defaultdict(list)
        for owner, values in self._logged:
            for name, value in values.items() if owner == module_id else ():
                series[name].append(value)
        curves = {name: float(sum(each)) / len(each) for name, each in series.items()}
        for name, key in self.algorithm.curves.items():
            if name not in curves and (module_id, key) in self.metrics:
                curves[name] = torch.as_tensor(self.metrics.peek((module_id, key))).item()
        return {"lr": float(self.get_optimizers_for_module(module_id)[0][1].param_groups[0]["lr"])} | curves


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Adam's averages for a dead ReLU unit decay into the denormal numbers, on which a CPU is slow."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def _full_loss(learner: ColumnLearner, module_id: str, minibatch: Columns, _: bool) -> tuple[Tensor, Columns]:
    return learner.loss(module_id, minibatch), {}


def _in_bfloat16(objective: Objective, learner: ColumnLearner, *arguments: Any) -> tuple[Tensor, Columns]:
    with torch.autocast(learner.device.type, torch.bfloat16):
        return objective(learner, *arguments)


def _as_float32(values: Tensor) -> Tensor:
    return values.float() if values.dtype == torch.bfloat16 else values


def as_timesteps(env_steps: int) -> dict[str, int]:
    return {NUM_ENV_STEPS_SAMPLED_LIFETIME: env_steps, NUM_ENV_STEPS_TRAINED_LIFETIME: env_steps}


def weights_of(learner: Learner) -> dict[str, Arrays]:
    """Copies, without the target networks. It works on any of RLlib's torch learners."""
    weights = {}
    for module_id, module in learner.module.items():
        targets = [target.state_dict(keep_vars=True) for _, target in target_pairs(module)]
        skipped = {id(each) for target in targets for each in target.values()}
        tensors = module.unwrapped().state_dict(keep_vars=True)
        weights[module_id] = to_arrays(
            {key: each.clone() for key, each in tensors.items() if id(each) not in skipped}
        )
    return weights


def target_pairs(module: Any) -> list[tuple[Any, Any]]:
    module = module.unwrapped()
    return module.get_target_network_pairs() if isinstance(module, TargetNetworkAPI) else []

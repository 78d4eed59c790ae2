"""A whole gradient step under `torch.compile`: the loss, its gradient, clipping and Adam, as one graph.

Python that cannot be traced, such as a user's loss that prints, splits the graph and still runs at each step.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlops.config.algos import AlgoConfig
from rlops.learning.gradient_sync import Peers, pack, unpack
from rlops.sampling.columns import Columns, real_rows

Objective = Callable[[Columns], tuple[Tensor, Columns]]
"""Gives a minibatch's mean loss, and what to report of it."""

# Shapes and masks change a few times in a run. A loss that never settles is then left uncompiled.
_GRAPHS_PER_OPTIMIZER = 8
# Random numbers are drawn as without compiling. More threads would only start idle processes.
_OPTIONS = {"fallback_random": True, "compile_threads": 1}
_ON_CPU = {"cpp_wrapper": True, "cpp.use_decompose_tanh": True}
_ON_GPU = {"triton.cudagraphs": True, "triton.cudagraph_skip_dynamic_graphs": True}


class _Adam(NamedTuple):
    """A torch Adam's own tensors, one of each per parameter, and its settings."""

    parameters: list[Tensor]
    steps: list[Tensor]
    averages: list[Tensor]
    squares: list[Tensor]
    lr: Tensor
    betas: tuple[float, float]
    eps: float


class CompiledSteps:
    """Takes a learner's gradient steps, on the parameters and the state of its own optimisers."""

    def __init__(self, algorithm: AlgoConfig, optimizers: Sequence[Any], device: torch.device) -> None:
        self.problem = _why_not(algorithm, optimizers)
        """Why it takes no steps, in one line."""
        self.seconds = 0.0
        """Spent compiling, in all."""
        self.compiling_since: float | None = None
        self._grad_clip = algorithm.grad_clip
        self._graph_limit = _GRAPHS_PER_OPTIMIZER * len(optimizers)
        self._is_on_cpu = device.type == "cpu"
        self._functions: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._adams: dict[Any, _Adam] = {}
        self._rates: dict[Any, tuple[float, Tensor]] = {}

    @contextmanager
    def iteration(self) -> Iterator[None]:
        """Around the steps. Between two iterations, a checkpoint or a callback may replace tensors."""
        self._adams.clear()
        with ExitStack() as stack:
            patch, callback_handler = torch._dynamo.config.patch, torch._dynamo.callback_handler
            if not self.problem:
                stack.enter_context(patch(trace_autograd_ops=True, recompile_limit=self._graph_limit))
                callback_handler.register_start_callback(self._on_start)
                stack.callback(callback_handler.remove_start_callback, self._on_start)
                callback_handler.register_end_callback(self._on_end)
                stack.callback(callback_handler.remove_end_callback, self._on_end)
            yield

    def step(
        self, objective: Objective, minibatch: Columns, optimizers: Sequence[Any], peers: Peers | None
    ) -> Columns | None:
        """Returns what `objective` reports, or None if the step was not taken."""
        if self.problem:
            return None
        adams = self._adams_of(optimizers)
        try:
            if peers is None:
                means = self._compiled(_whole_step)(objective, minibatch, adams, self._grad_clip)
            else:
                # A learner's part of a minibatch has another size each time.
                for values in minibatch.values():
                    torch._dynamo.maybe_mark_dynamic(values, 0)
                message, means = self._compiled(_own_gradient)(objective, minibatch, adams)
        except torch._dynamo.exc.TorchDynamoException as error:
            self.problem = str(error).strip().partition("\n")[0]
            return None
        # A CUDA graph writes its next results over these.
        means = means if self._is_on_cpu else {name: each.clone() for name, each in means.items()}
        if peers:
            self.apply(optimizers, peers.sum(message))
        return means

    def apply(self, optimizers: Sequence[Any], total: Tensor) -> None:
        """Steps along the sum of all learners' messages."""
        arguments = self._adams_of(optimizers), total, self._grad_clip
        try:
            self._compiled(_shared_step)(*arguments)
        except torch._dynamo.exc.TorchDynamoException:
            # The others have this gradient already, so the step cannot be taken again from its start.
            self._functions[_shared_step] = _shared_step
            _shared_step(*arguments)

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self._functions:
            options = _OPTIONS | (_ON_CPU if self._is_on_cpu else _ON_GPU)
            settings: dict[str, Any] = {"options": options, "isolate_recompiles": True}
            self._functions[function] = torch.compile(function, **settings)
        return self._functions[function]

    def _adams_of(self, optimizers: Sequence[Any]) -> list[_Adam]:
        for optimizer in optimizers:
            if optimizer not in self._adams:
                self._adams[optimizer] = self._adam(optimizer)
            before, rate = self._rates[optimizer]
            if (now := float(optimizer.param_groups[0]["lr"])) != before:
                self._rates[optimizer] = now, rate.fill_(now)
        return [self._adams[each] for each in optimizers]

    def _adam(self, optimizer: torch.optim.Adam) -> _Adam:
        (group,) = optimizer.param_groups
        if optimizer not in self._rates:
            self._rates[optimizer] = 0, group["params"][0].new_zeros(())
        parameters = [each for each in group["params"] if each.requires_grad]
        for each in parameters:
            if not optimizer.state[each]:
                blank = {key: torch.zeros_like(each) for key in ("exp_avg", "exp_avg_sq")}
                optimizer.state[each] = {"step": each.new_zeros(()), **blank}
        state = [
            [optimizer.state[each][key] for each in parameters] for key in ("step", "exp_avg", "exp_avg_sq")
        ]
        steps, averages, squares = state
        # A CUDA graph may change only tensors that stay where they are.
        for each in () if group["params"][0].is_cpu else (*parameters, *steps, *averages, *squares):
            torch._dynamo.mark_static_address(each)
        return _Adam(
            parameters, steps, averages, squares, self._rates[optimizer][1], group["betas"], group["eps"]
        )

    def _on_start(self, _: object) -> None:
        self.compiling_since = time.perf_counter()

    def _on_end(self, _: object) -> None:
        self.seconds += time.perf_counter() - (self.compiling_since or time.perf_counter())
        self.compiling_since = None


def _why_not(algorithm: AlgoConfig, optimizers: Sequence[Any]) -> str:
    """Returns nothing if `CompiledSteps` takes the step that these optimisers and the clipping would."""
    if algorithm.grad_clip and (by := algorithm.rllib.get("grad_clip_by", "global_norm")) != "global_norm":
        return f"it clips by the global norm, and algo.rllib.grad_clip_by is {by}"
    for each in optimizers:
        is_plain = type(each) is torch.optim.Adam and len(each.param_groups) == 1
        if not is_plain or any(each.param_groups[0][key] for key in ("weight_decay", "amsgrad", "maximize")):
            return "it steps plain Adam, and the run has another optimiser"
    return "" if torch.__version__ >= "2.13" else f"it needs PyTorch 2.13, and this is {torch.__version__}"


def _whole_step(objective: Objective, minibatch: Columns, adams: list[_Adam], clip: Any) -> Columns:
    loss, means = objective(minibatch)
    _apply(adams, torch.autograd.grad(loss, _parameters(adams), allow_unused=True), clip)
    return means


def _own_gradient(objective: Objective, minibatch: Columns, adams: list[_Adam]) -> tuple[Tensor, Columns]:
    loss, means = objective(minibatch)
    gradients = torch.autograd.grad(loss, _parameters(adams), allow_unused=True)
    return pack(_parameters(adams), gradients, real_rows(minibatch)), means


def _shared_step(adams: list[_Adam], total: Tensor, clip: float | None) -> None:
    _apply(adams, unpack(_parameters(adams), total), clip)


def _parameters(adams: list[_Adam]) -> list[Tensor]:
    return [each for adam in adams for each in adam.parameters]


@torch.no_grad()
def _apply(adams: list[_Adam], gradients: Sequence[Tensor | None], clip: float | None) -> None:
    """Clips and steps as a plain step does. Tracing torch's own Adam would split the graph."""
    start = 0
    for adam in adams:
        own = gradients[start : start + len(adam.parameters)]
        start += len(own)
        used = [(index, each) for index, each in enumerate(own) if each is not None]
        if not used:
            continue
        scale: Any = 1
        if clip:
            norm = torch.stack([each.square().sum() for _, each in used]).sum().sqrt()
            scale = clip / (norm + 1e-6).clamp(min=clip)
        first, second = adam.betas
        steps = [adam.steps[index].add_(1) for index, _ in used]
        # Stacked, so that they are worked out once and not for each weight.
        rates = torch.stack([adam.lr / (1 - first**each) for each in steps])
        corrections = torch.stack([(1 - second**each).rsqrt() for each in steps])
        for place, (index, gradient) in enumerate(used):
            scaled = gradient * scale
            average = adam.averages[index].lerp_(scaled, 1 - first)
            square = adam.squares[index].lerp_(scaled.square(), 1 - second)
            spread = square.sqrt() * corrections[place] + adam.eps
            adam.parameters[index].sub_(rates[place] * average / spread)

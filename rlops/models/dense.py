"""A stack of linear layers, run in the way that is quickest for small networks on a CPU.

Two things cost more there than the matrix products: torch's tanh, which takes several times as long as
its sigmoid, and products whose result has few columns. So tanh is made from a sigmoid, those products
are taken transposed, and the backward pass is written out to match.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Activation(NamedTuple):
    """An activation function with its derivative."""

    gain: float
    """Folded into the product before it."""
    apply: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """From the gradient and the activation's output."""


_ACTIVATIONS: dict[type, _Activation] = {
    nn.Tanh: _Activation(
        2, lambda doubled: doubled.sigmoid_().mul_(2).sub_(1), torch.ops.aten.tanh_backward.default
    ),
    nn.ReLU: _Activation(
        1, Tensor.relu_, lambda grad, out: torch.ops.aten.threshold_backward.default(grad, out, 0)
    ),
}


def dense(layers: Sequence[nn.Module]) -> Callable[[Tensor], Tensor]:
    """[rows, inputs] to [rows, outputs], as `nn.Sequential(*layers)` and on the same parameters."""
    plain = nn.Sequential(*layers)
    linears, kinds = layers[::2], {type(each) for each in layers[1::2]}
    fits = len(layers) % 2 and all(type(each) is nn.Linear and each.bias is not None for each in linears)
    if not fits or len(kinds) != 1 or not (activation := _ACTIVATIONS.get(kinds.pop())):
        return plain
    parameters = [parameter for each in linears for parameter in each.parameters()]

    def run(rows: Tensor) -> Tensor:
        if not rows.is_cpu or torch.compiler.is_compiling():
            return plain(rows)
        if torch.is_grad_enabled() and parameters[0].requires_grad:
            return _DenseFunction.apply(rows, activation, *parameters)
        return _forward(rows, activation, parameters)[-1]

    return run


def _forward(rows: Tensor, activation: _Activation, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The input and each layer's output."""
    outputs, gain = [rows], activation.gain
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        outputs.append(activation.apply(torch.addmm(bias, outputs[-1], weight.T, beta=gain, alpha=gain)))
    return [*outputs, torch.addmm(parameters[-1].unsqueeze(1), parameters[-2], outputs[-1].T).T]


class _DenseFunction(torch.autograd.Function):
    """The dense stack with a written-out backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, activation: _Activation, *parameters: Tensor) -> Tensor:
        *ctx.inputs, result = _forward(rows, activation, parameters)
        ctx.activation, ctx.weights = activation, parameters[::2]
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Observations need no gradient."""
        grad = upstream[0]
        gradients: list[Tensor] = []
        for layer in reversed(range(len(ctx.weights))):
            inputs, weight = ctx.inputs[layer], ctx.weights[layer]
            is_narrow = weight.shape[1] < weight.shape[0]
            gradients[:0] = (inputs.T @ grad).T if is_narrow else grad.T @ inputs, grad.sum(dim=0)
            if layer:
                grad = ctx.activation.backward(grad @ weight, inputs)
        return None, None, *gradients

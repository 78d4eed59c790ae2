"""Calls a network so that the gradient reaches its inputs and not its weights, as an actor's loss needs."""

from typing import Any

from torch import nn
from torch.func import functional_call


class FrozenMethod(nn.Module):
    """A module's method on detached weights. Unlike turning `requires_grad` off, it compiles to one graph."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.inner, self._name = module, name
        # With each alias of a shared weight, so that no call has to search for them.
        weights = self.named_parameters(remove_duplicate=False)
        self._weights = {key: each for key, each in weights if each.requires_grad}

    def forward(self, *arguments: Any) -> Any:
        return getattr(self.inner, self._name)(*arguments)

    def call(self, *arguments: Any) -> Any:
        detached = {key: each.detach() for key, each in self._weights.items()}
        return functional_call(self, detached, arguments, tie_weights=False)

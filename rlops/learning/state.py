"""Finds what an algorithm keeps, and saves and restores it as plain tensors and numbers."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from rlops.config.algos import AlgoConfig
from rlops.errors import ConfigError
from rlops.learning.schedules import SCHEDULE
from rlops.migrations import LEARNER_VERSION
from rlops.models.modules import target_pairs

T = TypeVar("T")

log = logging.getLogger(__name__)

LEARNER_FILE = "learner.pt"
_PLAIN = (bool, int, float, str, bytes, type(None))
# `setup` makes these again, and they do not change. Optimisers are saved apart.
_NOT_STATE = (
    *(FunctionType, BuiltinFunctionType, MethodType, ModuleType, type),
    *(torch.device, torch.dtype, gymnasium.Space, AlgoConfig, Optimizer),
)


def find(values: Mapping[str, Any], kind: type[T]) -> dict[str, T]:
    """Returns each `kind` in `values` by its dotted path. It looks into containers and plain objects."""
    found: dict[str, T] = {}
    seen: set[int] = set()

    def visit(path: str, value: Any) -> None:
        if id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, kind):
                found[path] = value
            for key, child in _children(value).items():
                visit(f"{path}.{key}", child)

    for name, value in values.items():
        visit(name, value)
    return found


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, (*_NOT_STATE, Tensor)) or hasattr(value, "state_dict"):
        return {}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def move_to(values: Mapping[str, Any], device: torch.device) -> None:
    """Moves modules and tensors in place, so that optimisers and other holders keep them."""
    for module in find(values, nn.Module).values():
        module.to(device)
    for tensor in find(values, Tensor).values():
        tensor.data = tensor.data.to(device)


class AlgorithmState:
    """All that one policy's learner holds beside the policy's weights. It is made just after `setup`."""

    def __init__(
        self, algorithm: Any, module: Any, optimizers: Mapping[str, Optimizer], device: torch.device
    ) -> None:
        self.algorithm, self.module, self.optimizers, self.device = algorithm, module, optimizers, device
        self.first = {
            name: value.item() if isinstance(value, Tensor) else value
            for name, value in algorithm.kept().items()
            if type(value) in _PLAIN or (isinstance(value, Tensor) and value.numel() == 1)
            if not isinstance(value, str | bytes)
        } | {f"rates.{name}": _rates(each) for name, each in optimizers.items()}
        """The numbers and the learning rates as `setup` has made them."""

    def kept(self) -> dict[str, Any]:
        """Returns what the algorithm keeps on `self`, as tensors and plain values."""
        outside = (id(self.module), id(self.algorithm))
        return {name: _encode(each, f"self.{name}", outside) for name, each in self.algorithm.kept().items()}

    def save(self) -> dict[str, Any]:
        """Returns a copy on the CPU."""
        saved = {
            "optimizers": {name: each.state_dict()["state"] for name, each in self.optimizers.items()},
            "rates": {name: _rates(each) for name, each in self.optimizers.items()},
            "targets": [dict(target.state_dict()) for _, target in target_pairs(self.module)],
            "state": self.kept(),
        }
        header = {"format_version": LEARNER_VERSION, "settings": self.algorithm.digest(), "first": self.first}
        return header | tree_map_only(Tensor, lambda each: each.detach().cpu().clone(), saved)

    def load(self, saved: Mapping[str, Any]) -> None:
        """Restores what `saved` has. A number that changed settings now start elsewhere starts from there."""
        first = saved.get("first", {}) if saved.get("settings") != self.algorithm.digest() else {}
        restarted = {name for name, value in first.items() if self.first.get(name, value) != value}
        # The algorithm may hold parts of the module, whose weights may be newer than `saved`.
        weights = tree_map_only(Tensor, Tensor.clone, self.module.state_dict())
        for name, value in saved.get("state", {}).items():
            if name not in restarted:
                with _fitting(f"self.{name}"):
                    live = getattr(self.algorithm, name, None)
                    setattr(self.algorithm, name, _decode(value, live, self.device))
        self.module.load_state_dict(weights)
        for name, optimizer in self.optimizers.items():
            state = tree_map_only(Tensor, Tensor.clone, saved.get("optimizers", {}).get(name, {}))
            with _fitting(f"the optimiser {name}"):
                _load_optimizer(optimizer, state)
            rates = [] if f"rates.{name}" in restarted else saved.get("rates", {}).get(name, [])
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                if rate is not None and SCHEDULE not in group:
                    group["lr"] = rate
        for index, (online, target) in enumerate(target_pairs(self.module)):
            target.load_state_dict(saved["targets"][index] if saved.get("targets") else online.state_dict())


def without_optimizers(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of an earlier state that suits newer weights. Optimisers and targets start afresh."""
    return {"format_version": LEARNER_VERSION, **saved, "optimizers": {}, "targets": []}


def is_finite(saved: Any) -> bool:
    return all(each.isfinite().all() for each in tree_leaves(saved) if isinstance(each, Tensor))


def _rates(optimizer: Optimizer) -> list[float | None]:
    return [None if SCHEDULE in group else float(group["lr"]) for group in optimizer.param_groups]


def _load_optimizer(optimizer: Optimizer, state: dict[int, dict[str, Any]]) -> None:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for index, entries in state.items():
        average = entries.get("exp_avg", parameters[index])
        if average.shape != parameters[index].shape:
            raise ValueError(f"it had a parameter of the shape {list(average.shape)}")
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


@contextmanager
def _fitting(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError, KeyError) as error:
        raise ConfigError(
            f"The checkpoint does not fit {what} as the algorithm's setup now makes it: {error}. "
            "Resume with the settings and the code that the run had, or start a new run."
        ) from None


def _encode(value: Any, path: str, parents: tuple[int, ...]) -> Any:
    """Returns tensors and plain values as they are, and anything else as its kind and its content."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "array" if isinstance(value, np.ndarray) else "scalar", torch.tensor(np.array(value))
    if type(value) in _PLAIN or isinstance(value, Tensor):
        return value
    if isinstance(value, _NOT_STATE) or id(value) in parents:
        return "fixed", None
    if isinstance(value, torch.Generator):
        return "generator", value.get_state()
    if isinstance(value, np.random.Generator):
        return "generator", value.bit_generator.state

    def inside(items: Any) -> dict[Any, Any]:
        for key, _ in items:
            if not all(type(part) in _PLAIN for part in tree_leaves(key)):
                raise _not_saved(f"A key of {path}", key)
        return {key: _encode(each, f"{path}[{key!r}]", (*parents, id(value))) for key, each in items}

    if hasattr(value, "state_dict"):
        return "stateful", ("dict", inside(value.state_dict().items()))
    for kind in (dict, list, tuple, deque, set):
        if isinstance(value, kind):
            content = inside(value.items() if isinstance(value, dict) else list(enumerate(value)))
            return (
                (kind.__name__, content, value.maxlen)
                if isinstance(value, deque)
                else (kind.__name__, content)
            )
    if not hasattr(value, "__dict__"):
        raise _not_saved(path, value)
    return "object", inside(vars(value).items())


def _not_saved(path: str, value: Any) -> ConfigError:
    return ConfigError(
        f"{path} of the algorithm is a {type(value).__name__}, which a checkpoint cannot hold. Keep modules, "
        "tensors, arrays, numbers and text, or an object with state_dict() and load_state_dict(state)."
    )


def _decode(saved: Any, live: Any, device: torch.device) -> Any:
    """Returns the saved value. It goes into `live`, what `setup` made, wherever others may hold that."""
    if isinstance(saved, Tensor):
        if not isinstance(live, Tensor) or (live.shape != saved.shape and not live.requires_grad):
            return saved.to(device, copy=True)
        live.detach().copy_(saved.view(live.shape))
        return live
    if not isinstance(saved, tuple):
        return saved
    kind, content, *limit = saved
    if kind in ("array", "scalar"):
        return content.numpy().copy() if kind == "array" else content.numpy()[()]
    if kind == "fixed":
        return live
    if kind in ("generator", "stateful", "object") and live is None:
        raise ValueError("the run made it later, and only what setup makes can be restored")
    if isinstance(live, torch.Generator):
        live.set_state(content)
    elif kind == "generator":
        live.bit_generator.state = content
    elif kind == "stateful":
        live.load_state_dict(_decode(content, None, torch.device("cpu")))
    else:
        children = _children(live)
        items = {key: _decode(each, children.get(key), device) for key, each in content.items()}
        return _refilled(kind, items, live, *limit)
    return live


def _refilled(kind: str, items: dict[Any, Any], live: Any, maxlen: int | None = None) -> Any:
    if kind == "object":
        vars(live).update(items)
    elif kind == "dict":
        # A Counter or a defaultdict stays one.
        live = live if isinstance(live, dict) else {}
        live.clear()
        live.update(items)
    elif kind == "deque":
        return deque(items.values(), live.maxlen if isinstance(live, deque) else maxlen)
    else:
        make = getattr(live, "_make", None) or {"list": list, "tuple": tuple, "set": set}[kind]
        return make(items.values())
    return live

"""Hands a task's parameters to a user's env."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlops.errors import ConfigError, Failure, did_you_mean

Pool = dict[str, dict[str, Any]]
ENV_ID = "id"
"""The task parameter that names another Gymnasium env."""

_METHODS = ("set_task", "switch_task")


class TaskSetter:
    """Through the env's `set_task` or `switch_task`, else as attributes that it already has."""

    def __init__(self, env: Any, pool: Pool) -> None:
        self._params = list(pool.values())
        self._method = _find_method(env, _METHODS)
        self.per_slot = self._method is not None and "slots" in inspect.signature(self._method).parameters
        """A batched env's method takes the slots that the task is for."""
        self._attributes: dict[str, tuple[Callable[[Any], None], Any]] = {}
        if self._method is None:
            for task, params in pool.items():
                for name in params.keys() - self._attributes.keys():
                    self._attributes[name] = _attribute(env, task, name)

    def apply(self, task: int, slots: np.ndarray | None = None) -> None:
        params = copy.deepcopy(self._params[task])
        if self._method is None:
            # What this task leaves out goes back to the env's own value, whichever task came before.
            for name, (assign, original) in self._attributes.items():
                assign(params.get(name, original))
        elif self.per_slot and slots is not None:
            self._method(params, slots=slots)
        else:
            self._method(params)


def _layers(env: Any) -> Iterator[Any]:
    """The env, then whatever it wraps. Gymnasium's wrappers do not pass unknown attributes on."""
    while env is not None:
        yield env
        inner = getattr(env, "__dict__", {})
        env = inner.get("env", inner.get("aec_env"))


def require_method(env: Any, name: str) -> Callable[..., Any]:
    if method := _find_method(env, [name]):
        return method
    inner = list(_layers(env))[-1]
    known = [each for each in dir(inner) if not each.startswith("_")]
    raise Failure(f"call_envs: {type(inner).__name__} has no method {name}. {did_you_mean(name, known)}")


def _find_method(env: Any, names: Sequence[str]) -> Callable[..., Any] | None:
    for layer in _layers(env):
        for name in names:
            if callable(getattr(layer, name, None)):
                return getattr(layer, name)
            if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and all(
                layer.call("has_wrapper_attr", name)
            ):
                return partial(layer.call, name)
    return None


def _set_on_copies(env: SyncVectorEnv | AsyncVectorEnv, name: str, value: Any) -> None:
    env.set_attr(name, [value] * env.num_envs)


def _attribute(env: Any, task: str, name: str) -> tuple[Callable[[Any], None], Any]:
    """How to assign it, and the value it has now."""
    layers = list(_layers(env))
    for layer in reversed(layers):
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and all(layer.call("has_wrapper_attr", name)):
            return partial(_set_on_copies, layer, name), layer.get_attr(name)[0]
        if hasattr(layer, name):
            return partial(setattr, layer, name), copy.deepcopy(getattr(layer, name))
    known = [each for each in vars(layers[-1]) if not each.startswith("_")]
    raise ConfigError(
        f"tasks.pool.{task}.{name}: {type(layers[-1]).__name__} has no set_task(params) or "
        f"switch_task(params) method, and no attribute {name}. {did_you_mean(name, known)}"
    )

"""Calls a user env's methods and sets its task, through whatever wrappers it has."""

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

_TASK_METHODS = ("set_task", "switch_task")


class TaskSetter:
    """Gives one env a task's parameters: through `set_task` or `switch_task`, else as its attributes."""

    def __init__(self, env: Any, pool: Pool) -> None:
        self._params = list(pool.values())
        self._method = _find_method(env, _TASK_METHODS)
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


def call_env(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The one result of `env`'s method or, where the method is its sub-envs', the result of each."""
    method = _find_method(env, [name])
    if method is None:
        inner = list(_layers(env))[-1]
        if type(inner) is SyncVectorEnv:
            inner = inner.envs[0].unwrapped
        known = [each for each in dir(inner) if not each.startswith("_")]
        raise Failure(f"call_envs: {type(inner).__name__} has no method {name}. {did_you_mean(name, known)}")
    result = method(*args, **kwargs)
    return list(result) if isinstance(method, partial) and method.func is _call_sub_envs else [result]


def _find_method(env: Any, names: Sequence[str]) -> Callable[..., Any] | None:
    for layer in _layers(env):
        for name in names:
            if callable(getattr(layer, name, None)):
                return getattr(layer, name)
            if _sub_envs_have(layer, name):
                return partial(_call_sub_envs, layer, name)
    return None


def _sub_envs_have(env: Any, name: str) -> bool:
    return isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(env.call("has_wrapper_attr", name))


def _call_sub_envs(env: SyncVectorEnv | AsyncVectorEnv, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return env.call(name, *args, **kwargs)


def _set_on_sub_envs(env: SyncVectorEnv | AsyncVectorEnv, name: str, value: Any) -> None:
    env.set_attr(name, [value] * env.num_envs)


def _attribute(env: Any, task: str, name: str) -> tuple[Callable[[Any], None], Any]:
    """How to assign it, and the value it has now."""
    layers = list(_layers(env))
    for layer in reversed(layers):
        if _sub_envs_have(layer, name):
            return partial(_set_on_sub_envs, layer, name), layer.get_attr(name)[0]
        if hasattr(layer, name):
            return partial(setattr, layer, name), copy.deepcopy(getattr(layer, name))
    known = [each for each in vars(layers[-1]) if not each.startswith("_")]
    raise ConfigError(
        f"tasks.pool.{task}.{name}: {type(layers[-1]).__name__} has no set_task(params) or "
        f"switch_task(params) method, and no attribute {name}. {did_you_mean(name, known)}"
    )

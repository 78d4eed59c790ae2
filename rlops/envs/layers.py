"""Finds a user env's methods and attributes, through whatever wrappers and sub-envs it has."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlops.errors import Failure, did_you_mean


def base_names(env: Any) -> set[str]:
    """Kinds of env are known by these, so that no library is imported and no attribute is touched."""
    return {base.__name__ for base in type(env).__mro__}


def has_attribute(env: Any, name: str) -> bool:
    """Unlike `hasattr`, it skips `__getattr__`, which in TorchRL's envs can recurse without end."""
    return inspect.getattr_static(env, name, None) is not None


def inner_layer(env: Any) -> Any:
    held = getattr(env, "__dict__", {})
    return held.get("env", held.get("aec_env", held.get("venv")))


def layers(env: Any) -> Iterator[Any]:
    """The env, then whatever it wraps. Gymnasium's wrappers do not pass unknown attributes on."""
    while env is not None:
        yield env
        env = inner_layer(env)


def local_sub_envs(layer: Any) -> list[Any]:
    """The separate envs that one layer of a vector env holds in this process."""
    held = getattr(layer, "__dict__", {}).get("envs")
    return held if isinstance(held, list) else []


def listed_sub_envs(env: Any) -> list[Any]:
    """The separate envs within one of RLlib's old VectorEnvs, if it has one for each slot."""
    found = env.get_sub_environments() if has_attribute(env, "get_sub_environments") else None
    return list(found) if found and len(found) == env.num_envs else []


@dataclass(frozen=True)
class SubEnvs:
    """The envs within a vector env of Gymnasium or Stable-Baselines3, which may be in other processes."""

    env: Any
    is_sb3: bool

    @classmethod
    def having(cls, env: Any, name: str) -> "SubEnvs | None":
        if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
            return cls(env, False) if all(env.call("has_wrapper_attr", name)) else None
        holds_envs = base_names(env) & {"DummyVecEnv", "SubprocVecEnv"}
        return cls(env, True) if holds_envs and all(env.env_method("has_wrapper_attr", name)) else None

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return list((self.env.env_method if self.is_sb3 else self.env.call)(name, *args, **kwargs))


@dataclass(frozen=True)
class EachMethod:
    """A method that every sub-env has. A call returns their results in a list."""

    call: Callable[..., list[Any]]
    example: Callable[..., Any] | None
    """One sub-env's own method, if that is in this process."""

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        return self.call(*args, **kwargs)


def find_method(env: Any, names: Sequence[str]) -> Callable[..., Any] | None:
    for layer in layers(env):
        for name in names:
            is_safe = "EnvBase" not in base_names(layer) or has_attribute(layer, name)
            if is_safe and callable(getattr(layer, name, None)):
                return getattr(layer, name)
            if method := _of_sub_envs(layer, name):
                return method
    return None


def _of_sub_envs(env: Any, name: str) -> EachMethod | None:
    if sub_envs := SubEnvs.having(env, name):
        example = find_method(env.envs[0], [name]) if has_attribute(env, "envs") else None
        return EachMethod(lambda *args, **kwargs: sub_envs.call(name, *args, **kwargs), example)
    methods: list[Any] = [find_method(each, [name]) for each in listed_sub_envs(env)]
    if methods and all(methods):
        return EachMethod(lambda *args, **kwargs: [each(*args, **kwargs) for each in methods], methods[0])
    return None


def call_env(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The one result of `env`'s method or, where the method is its sub-envs', the result of each."""
    method = find_method(env, [name])
    if method is None:
        inner = list(layers(env))[-1]
        if type(inner) is SyncVectorEnv:
            inner = inner.envs[0].unwrapped
        known = [each for each in dir(inner) if not each.startswith("_")]
        raise Failure(f"call_envs: {type(inner).__name__} has no method {name}. {did_you_mean(name, known)}")
    result = method(*args, **kwargs)
    return result if isinstance(method, EachMethod) else [result]

"""Keeps a user's env and rlops apart in one process: the command line, torch's default dtype and gradients.

An env that needs nothing special is left as it is, so its steps cost nothing more.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, update_wrapper, wraps
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import torch

from rlops.config.schema import Config
from rlops.config.targets import is_object_target
from rlops.envs.faults import SecondStart, UnusableEnv, with_remedy
from rlops.errors import ConfigError, Failure, user_traceback

F = TypeVar("F", bound=Callable[..., Any])

_GRADIENT_NAMES = {"backward", "autograd"}
# These mention gradients in code that an env's step never runs.
_LIBRARIES = {"rlops", "torch", "torchrl", "tensordict", "ray", "gymnasium", "gym", "numpy", "vmas"}
_LIBRARIES |= {"stable_baselines3", "pettingzoo", "mlflow", *sys.stdlib_module_names} - {"__main__"}

_dtypes: dict[str, torch.dtype] = {}
"""By env: the default dtype that it chose. A module that sets it on import does so only once."""
_started: dict[str, int] = {}
"""By env and arguments: the slots of the one that this process has built."""
_gradients: dict[str, bool] = {}
"""By env and arguments: whether it runs backward passes."""
_made: ContextVar[list[Any]] = ContextVar("made")


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def no_arguments() -> Iterator[None]:
    """The command line is rlops's, Ray's or a notebook's, and differs between a job's processes."""
    before, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = before


def isolated(make: F) -> F:
    """Decorates the function that makes one of the user's env objects from a config."""

    @wraps(make)
    def make_isolated(config: Config, *arguments: Any, **keywords: Any) -> Any:
        name = config.env.target or config.env.id or config.env.example or ""
        if is_object_target(name):
            # Classes of a notebook share a name, also after they are edited.
            name = f"{name} {id(getattr(name, 'value', None))}"
        identity = f"{name} {config.env.kwargs}"
        torch.set_default_dtype(_dtypes.get(name, torch.get_default_dtype()))
        try:
            with no_arguments(), torch.enable_grad():
                env = make(config, *arguments, **keywords)
        except ConfigError:
            raise
        except (Exception, SystemExit) as error:
            raise _unusable(error, _started.get(identity)) from error
        finally:
            if (dtype := torch.get_default_dtype()) != torch.float32:
                _dtypes[name] = dtype
                torch.set_default_dtype(torch.float32)
        slots = inspect.getattr_static(env, "num_envs", 1)
        _started[identity] = slots if isinstance(slots, int) else 1
        _made.get([]).append(env)
        if identity not in _gradients:
            _gradients[identity] = _uses_gradients(env)
        gradients = _gradients[identity]
        if gradients or dtype != torch.float32:
            _wrap_methods(env, dtype, gradients)
        return env

    return cast(F, make_isolated)


def closing_on_error(build: F) -> F:
    """Decorates a function that makes envs. If it raises, they are closed, and so free their ports."""

    @wraps(build)
    def build_or_close(*arguments: Any, **keywords: Any) -> Any:
        token = _made.set(made := [])
        try:
            return build(*arguments, **keywords)
        except Exception as error:
            for env in made:
                with suppress(Exception):
                    env.close()
            if isinstance(error, ConfigError | Failure):
                raise
            raise _unusable(error, None) from error
        finally:
            _made.reset(token)

    return cast(F, build_or_close)


def _unusable(error: BaseException, earlier_slots: int | None) -> UnusableEnv:
    if isinstance(error, Failure):
        message = with_remedy(str(error))
    else:
        message = with_remedy(f"The env raised while it was built:\n{user_traceback(error)}")
    if earlier_slots is None:
        return UnusableEnv(message)
    second = SecondStart(
        f"{message}\nrlops had already built one in this process. If the env can start only once in a "
        "process, give each its own: parallel=workers, with parallel.envs_per_worker set to the slots of "
        f"one env ({earlier_slots}), and in rlops.evaluate slots={earlier_slots}."
    )
    second.slots = earlier_slots
    return second


def _wrap_methods(env: Any, dtype: torch.dtype, gradients: bool) -> None:
    """On the object itself, so that it keeps its class, by which its kind is known."""
    for name in dir(type(env)) if hasattr(env, "__dict__") else ():
        if not name.startswith("_") and isinstance(inspect.getattr_static(env, name), FunctionType):
            method = getattr(env, name)
            # Unlike a closure, a partial follows the env into a deep copy or a pickle.
            vars(env)[name] = update_wrapper(partial(_call, method, dtype, gradients), method)


def _call(method: Callable[..., Any], dtype: torch.dtype, gradients: bool, /, *args: Any, **kw: Any) -> Any:
    with default_dtype(dtype), torch.set_grad_enabled(gradients or torch.is_grad_enabled()):
        return method(*args, **kw)


def _uses_gradients(env: Any) -> bool:
    """Whether the env's code, or code that it names or holds, mentions a backward pass.

    Gradients cannot be on for all: that slows an env's network, and makes its `.numpy()` raise.
    """
    waiting, seen = [env], set()
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, FunctionType):
            if _is_users(each.__module__):
                names = set(_names(each.__code__))
                if names & _GRADIENT_NAMES:
                    return True
                waiting += _named_code(each, names)
        elif isinstance(each, type):
            own = [base for base in each.__mro__ if _is_users(base.__module__)]
            members = [member for base in own for member in vars(base).values()]
            waiting += [m.__func__ if isinstance(m, staticmethod | classmethod) else m for m in members]
        elif isinstance(each, list | tuple):
            waiting += each[:1]
        elif not isinstance(each, ModuleType):
            waiting += [type(each), *_held_objects(each)]
    return False


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _named_code(function: FunctionType, names: set[str]) -> list[Any]:
    """The functions and classes that `function` names, directly or as `module.name`."""
    found = [function.__globals__.get(name) for name in names] + [getattr(function, "__wrapped__", None)]
    modules = [each for each in found if isinstance(each, ModuleType) and _is_users(each.__name__)]
    found += [vars(module).get(name) for module in modules for name in names]
    return [each for each in found if isinstance(each, FunctionType | type)]


def _held_objects(holder: Any) -> list[Any]:
    """All that a user's object holds, but only the envs inside a library's wrapper."""
    try:
        held = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return []
    if _is_users(type(holder).__module__):
        return list(held.values())
    return [held.get(name) for name in ("env", "envs", "aec_env", "venv")]

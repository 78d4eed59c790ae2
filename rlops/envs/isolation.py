"""Keeps a user's env and rlops apart in one process: the command line, torch's default dtype and gradients.

An env that needs nothing special is left as it is, so its steps cost nothing more.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any

import torch

from rlops.errors import UnusableEnv, user_traceback

_dtypes: dict[str, torch.dtype] = {}
"""By env: the default dtype that it chose. A module that sets it on import does so only once."""
_started: set[str] = set()


class SecondStart(UnusableEnv):
    """An env raised while it was built, in a process that had built one like it before."""


@contextmanager
def no_arguments() -> Iterator[None]:
    """The command line is rlops's, Ray's or a notebook's, and differs between a job's processes."""
    before, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = before


def make_isolated(make: Callable[[], Any], name: str, gradients: bool) -> Any:
    """Calls `make`, for one of the user's env objects. `name` is the same for all copies of an env."""
    torch.set_default_dtype(_dtypes.get(name, torch.get_default_dtype()))
    try:
        with no_arguments(), torch.enable_grad():
            env = make()
    except UnusableEnv as error:
        if name not in _started:
            raise
        raise SecondStart(
            f"{error}\nrlops had already built this env in this process. If it can start only once in a "
            "process, give each copy its own: parallel=workers, with parallel.envs_per_worker=1 unless the "
            "env is batched."
        ) from None
    finally:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            _dtypes[name] = dtype
            torch.set_default_dtype(torch.float32)
    _started.add(name)
    if gradients or dtype != torch.float32:
        _wrap_methods(env, dtype, gradients)
    return env


def unusable(what: str, error: BaseException) -> UnusableEnv:
    """`what` says who raised `error`, and when."""
    message = f"{what}:\n{user_traceback(error)}"
    if isinstance(error, SystemExit):
        message += (
            "\nIf it parses the command line: an env sees no arguments in sys.argv. "
            "Give each option a default, and set it with +env.kwargs.NAME=VALUE."
        )
    return UnusableEnv(message)


def _wrap_methods(env: Any, dtype: torch.dtype, gradients: bool) -> None:
    """On the object itself, so that it keeps its class, by which its kind is known."""
    for name in dir(type(env)) if hasattr(env, "__dict__") else ():
        if not name.startswith("_") and isinstance(inspect.getattr_static(env, name), FunctionType):
            method = getattr(env, name)
            # Unlike a closure, a partial follows the env into a deep copy or a pickle.
            vars(env)[name] = update_wrapper(partial(_call, method, dtype, gradients), method)


def _call(method: Callable[..., Any], dtype: torch.dtype, gradients: bool, /, *args: Any, **kw: Any) -> Any:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.set_grad_enabled(gradients or torch.is_grad_enabled()):
            return method(*args, **kw)
    finally:
        torch.set_default_dtype(before)

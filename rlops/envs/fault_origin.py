"""Tells an error of the env, which is worth building again, from one elsewhere, which is not."""

import traceback
from pathlib import Path

from rlops.errors import Failure, user_traceback
from rlops.processes.faults import Fault

_PACKAGE = Path(__file__).parents[1]
_ENVS, _EXAMPLES = _PACKAGE / "envs", _PACKAGE / "envs" / "examples"
_LIBRARIES = {"torch", "numpy", "contextlib"}
# A native simulator's error has no frame of its own, but is seldom one of these.
_BUGS = (AssertionError, AttributeError, LookupError, NameError, TypeError, ZeroDivisionError)


def explain_env_error(error: BaseException) -> Fault | Failure:
    """Returns a `Fault` if the env raised `error`, and otherwise the `Failure` that ends the run."""
    return fault_outside_env(error) or Fault.raised("its env", error)


def fault_outside_env(error: BaseException) -> Failure | None:
    """Returns a `Failure` unless the env raised `error`. Every call of an env passes through rlops/envs."""
    in_env_layer = in_users_code = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        file = Path(frame.f_code.co_filename)
        is_own = file.is_relative_to(_PACKAGE) and not file.is_relative_to(_EXAMPLES)
        in_env_layer |= file.is_relative_to(_ENVS)
        if not is_own and frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            if in_env_layer:
                return None
            in_users_code = True
    if in_env_layer and not isinstance(error, _BUGS):
        return None
    if in_users_code:
        return Failure(f"An error was raised outside the env, so it is not retried:\n{user_traceback(error)}")
    cause = "rlops could not handle what the env gave it" if in_env_layer else "rlops raised, and not the env"
    return Failure(f"{cause}. Please report this:\n{''.join(traceback.format_exception(error)).rstrip()}")

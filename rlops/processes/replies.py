"""How a call's result or error travels to another process, as bytes. Children and Ray actors both use it."""

import pickle
from collections.abc import Callable
from typing import Any

# Ray's copy, so that a class pickled by value is still one class after it has also passed through Ray.
from ray import cloudpickle

from rlops.errors import ConfigError, Failure
from rlops.processes.faults import Fault

_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)


def pickle_by_value(value: Any) -> bytes:
    """Pickles for a process with another `__main__`: code with no import path is sent whole."""
    try:
        return cloudpickle.dumps(value)
    except _PICKLING_ERRORS as error:
        raise ConfigError(
            f"An object cannot be sent to another process: {error}. Create it inside the env rather than "
            "passing it or using it as a global, or move the code that uses it into an importable module."
        ) from None


def pickle_by_name(value: Any) -> bytes:
    """Pickles code by its name where possible, which is faster and keeps a class's identity in a fork."""
    try:
        return pickle.dumps(value, protocol=5)
    except _PICKLING_ERRORS:
        return pickle_by_value(value)


def encode_reply(result: Any = None, error: Exception | None = None) -> bytes:
    return pickle_by_name((result, error))


def encode_call(
    explain: Callable[[BaseException], Exception], function: Callable[..., Any], *arguments: Any
) -> bytes:
    """Calls the function and encodes the outcome. `explain` turns an unexpected error into one of ours."""
    try:
        return encode_reply(function(*arguments))
    except (ConfigError, Failure, Fault) as error:
        return encode_reply(error=error)
    except (Exception, SystemExit) as error:
        return encode_reply(error=explain(error))


def decode_reply(reply: bytes) -> Any:
    """Returns the encoded result, or raises the encoded error."""
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result

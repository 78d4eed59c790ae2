"""A call's result or error, as bytes for another process."""

import pickle
from collections.abc import Callable
from typing import Any

from rlops.errors import Failure, Refusal, user_traceback


class ProcessFault(Exception):
    """Another process raised or died. The message is complete, and follows the name of a worker."""


def attempt(function: Callable[..., Any], *arguments: Any, subject: str = "its env") -> bytes:
    try:
        return succeeded(function(*arguments))
    except (Refusal, Failure, ProcessFault) as error:
        return failed(error)
    except Exception as error:
        # As text: the user's exception class may not pickle, or be importable on the other side.
        return failed(ProcessFault(f"{subject} raised:\n{user_traceback(error)}"))


def succeeded(result: Any) -> bytes:
    return pickle.dumps((result, None), protocol=5)


def failed(error: Exception) -> bytes:
    return pickle.dumps((None, error))


def unwrap(message: bytes) -> Any:
    result, error = pickle.loads(message)
    if error:
        raise error
    return result

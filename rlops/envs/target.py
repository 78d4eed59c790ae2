"""Calls a user's class or factory with the arguments that its signature names."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rlops.errors import Failure, Refusal, did_you_mean, user_traceback

CONTEXT_NAMES = ("env_config", "config")


class EnvContext(dict[str, Any]):
    """The kwargs, with the attributes that RLlib's EnvContext has."""

    def __init__(
        self, kwargs: Mapping[str, Any], worker_index: int, vector_index: int, num_workers: int
    ) -> None:
        super().__init__(kwargs)
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.num_workers = num_workers
        self.remote = False
        self.recreated_worker = False


def parameter_names(target: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(target).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def call_target(target: Any, key: str, kwargs: Mapping[str, Any], offers: Mapping[str, Any]) -> Any:
    """`key` is the config section, such as `env`. Of `offers`, it gets only those that it names."""
    name = getattr(target, "__name__", repr(target))
    if not callable(target):
        raise Refusal(
            f"{key}.target names an instance, {name}. Name its class, or a function that makes one."
        )
    signature, names = inspect.signature(target), parameter_names(target)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    arguments = {each: value for each, value in offers.items() if each in names}
    has_context = any(each in arguments and each not in kwargs for each in CONTEXT_NAMES)
    for each, value in kwargs.items():
        if each in names or takes_any:
            arguments[each] = value
        elif not has_context:
            known = [known for known in names if known not in offers]
            remedy = did_you_mean(each, known) if known else "It takes none of its own."
            raise Refusal(f"{key}.kwargs.{each}={value!r}: {name} has no such argument. {remedy}")
    for each in names:
        if each not in arguments and signature.parameters[each].default is inspect.Parameter.empty:
            remedy = "env.model.target" if each == "model" else f"+{key}.kwargs.{each}"
            raise Refusal(f"{name} needs the argument {each}. Set {remedy}.")
    try:
        return target(**arguments)
    except (Refusal, Failure):
        raise
    except Exception as error:
        raise Failure(f"{name} raised while it was built:\n{user_traceback(error)}") from error

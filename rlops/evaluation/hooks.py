"""Calls the user's hook, and keeps what it returns."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rlops.config.targets import load_target
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.evaluation.steps import OWN_COLUMNS, StepWriter

Hook = Callable[[Any, "Step"], Mapping[str, Any] | None]


@dataclass(frozen=True)
class Step:
    """What a hook is given. For a multi-agent env, the last six fields are dicts by agent."""

    episode: int
    t: int
    """0 for an episode's first step."""
    slot: int
    task: str | None
    observation: Any
    """After the step, as the env gave it."""
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any


def load_hook(target: str) -> Hook:
    hook = load_target(target, "hook")
    try:
        inspect.signature(hook).bind(None, None)
    except (TypeError, ValueError):
        raise ConfigError(
            f"hook={target} must be a function of two arguments: def hook(env, step)."
        ) from None
    return hook


class _Tally:
    """One key over one episode."""

    def __init__(self) -> None:
        self._count, self._sum, self._min, self._max = 0, 0.0, math.inf, -math.inf
        self._last: float | str | None = None

    def add(self, value: Any) -> None:
        if isinstance(value, str):
            self._last = value
        elif isinstance(value, int | float) and math.isfinite(value):
            self._last = number = float(value)
            self._count, self._sum = self._count + 1, self._sum + number
            self._min, self._max = min(self._min, number), max(self._max, number)

    def summary(self) -> dict[str, float | str]:
        last = {} if self._last is None else {"last": self._last}
        if not self._count:
            return last
        return {"mean": self._sum / self._count, "min": self._min, "max": self._max, "sum": self._sum, **last}


class HookLog:
    """The hook's calls in one block."""

    def __init__(self, hook: Hook, scratch: Path, first_episode: int) -> None:
        self._hook = hook
        self._writer = StepWriter(scratch, first_episode)
        self._tallies: dict[int, dict[str, _Tally]] = defaultdict(lambda: defaultdict(_Tally))

    def call(self, env: Any, step: Step) -> None:
        try:
            returned = self._hook(env, step)
        except Exception as error:
            raise Failure(f"The hook raised {_place(step)}:\n{user_traceback(error)}") from None
        if not isinstance(returned, Mapping | None):
            raise Failure(
                f"The hook returned a {type(returned).__name__} {_place(step)}. Return a dict, or None."
            )
        values = dict(_flat(returned or {}, "", step))
        for key, value in values.items():
            self._tallies[step.episode][key].add(value)
        self._writer.add(step.episode, step.t, values)

    def summary(self, episode: int) -> dict[str, dict[str, float | str]]:
        summaries = {key: tally.summary() for key, tally in self._tallies[episode].items()}
        return {key: summary for key, summary in summaries.items() if summary}

    def close(self) -> None:
        self._writer.flush()


def _place(step: Step) -> str:
    return f"in episode {step.episode} at step {step.t}"


def _flat(values: Mapping[Any, Any], prefix: str, step: Step) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flat(value, f"{name}.", step)
        else:
            yield f"hook_{name}" if name in OWN_COLUMNS else name, _plain(value, name, step)


def _plain(value: Any, name: str, step: Step) -> Any:
    """A copy in Python's own types, since the env may go on to change its arrays."""
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item, name, step) for item in value]
    if isinstance(value, int | float | str | bytes | None):
        return value
    raise Failure(
        f"The hook returned a {type(value).__name__} as {name} {_place(step)}. "
        "Return numbers, text, arrays, or lists and dicts of them."
    )

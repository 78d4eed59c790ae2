"""The user's per-step hook, and `steps.parquet`, which holds what it returned."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from rlops.config.targets import load_target
from rlops.errors import ConfigError, Failure, user_traceback

FORMAT_VERSION = 1
OWN_COLUMNS = ("episode", "t")
_VALUES_PER_PART = 100_000
_BYTES_PER_ROW_GROUP = 8 * 2**20
_PARTS_PER_ROW_GROUP = 256

Hook = Callable[[Any, "Step"], Mapping[str, Any] | None]


@dataclass(frozen=True)
class Step:
    """One step of one episode, as a hook gets it. With several agents, the last six fields are dicts."""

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


def load_hook(hook: str | Hook) -> Hook:
    function = load_target(hook, "hook") if isinstance(hook, str) else hook
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        raise ConfigError(
            f"hook={hook_name(hook)} must be a function of two arguments: def hook(env, step)."
        ) from None
    return function


def hook_name(hook: str | Hook) -> str:
    return hook if isinstance(hook, str) else getattr(hook, "__qualname__", type(hook).__qualname__)


class _KeyStats:
    """The running statistics of one of the hook's keys over one episode."""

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


class HookRecorder:
    """Calls the hook in one block of episodes, and records what it returns."""

    def __init__(self, hook: Hook, scratch: Path, first_episode: int) -> None:
        self._hook = hook
        self._writer = _PartWriter(scratch, first_episode)
        self._stats: dict[int, dict[str, _KeyStats]] = defaultdict(lambda: defaultdict(_KeyStats))

    def call(self, env: Any, step: Step) -> None:
        try:
            returned = self._hook(env, step)
        except Exception as error:
            raise Failure(f"The hook raised {_where(step)}:\n{user_traceback(error)}") from None
        if not isinstance(returned, Mapping | None):
            raise Failure(
                f"The hook returned a {type(returned).__name__} {_where(step)}. Return a dict, or None."
            )
        values = dict(_flatten(returned or {}, "", step))
        for key, value in values.items():
            self._stats[step.episode][key].add(value)
        self._writer.add(step.episode, step.t, values)

    def summary(self, episode: int) -> dict[str, dict[str, float | str]]:
        summaries = {key: stats.summary() for key, stats in self._stats[episode].items()}
        return {key: summary for key, summary in summaries.items() if summary}

    def close(self) -> None:
        self._writer.flush()


def _where(step: Step) -> str:
    return f"in episode {step.episode} at step {step.t}"


def _flatten(values: Mapping[Any, Any], prefix: str, step: Step) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{name}.", step)
        else:
            yield f"hook_{name}" if name in OWN_COLUMNS else name, _to_python(value, name, step)


def _to_python(value: Any, name: str, step: Step) -> Any:
    """A copy in Python's own types, since the env may go on to change its arrays."""
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_to_python(item, name, step) for item in value]
    if isinstance(value, int | float | str | bytes | None):
        return value
    raise Failure(
        f"The hook returned a {type(value).__name__} as {name} {_where(step)}. "
        "Return numbers, text, arrays, or lists and dicts of them."
    )


class _PartWriter:
    """Writes one block's rows as numbered Parquet files of bounded size, so that memory stays flat."""

    def __init__(self, scratch: Path, first_episode: int) -> None:
        self._prefix = scratch / f"{first_episode:012d}"
        self._rows: list[dict[str, Any]] = []
        self._values = self._parts = 0

    def add(self, episode: int, t: int, values: Mapping[str, Any]) -> None:
        row = {"episode": episode, "t": t, **values}
        self._rows.append(row)
        self._values += sum(map(_size, row.values()))
        if self._values >= _VALUES_PER_PART:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            keys = dict.fromkeys(key for row in self._rows for key in row)
            table = pa.table({key: _column(key, [row.get(key) for row in self._rows]) for key in keys})
            pq.write_table(table, f"{self._prefix}-{self._parts:09d}.part")
            self._rows, self._values, self._parts = [], 0, self._parts + 1


def join_parts(scratch: Path, target: Path) -> None:
    """Join all workers' parts. A key may be missing from some, or be an int in one and a float in others."""
    parts = sorted(scratch.glob("*.part"))
    schema = _common_schema(map(pq.read_schema, parts))
    with pq.ParquetWriter(target, schema) as writer:
        held: list[pa.Table] = []
        size = 0
        for part in parts:
            held.append(_as_schema(pq.ParquetFile(part).read(), schema))
            size += held[-1].nbytes
            part.unlink()
            if size >= _BYTES_PER_ROW_GROUP or len(held) == _PARTS_PER_ROW_GROUP or part == parts[-1]:
                writer.write_table(pa.concat_tables(held))
                held, size = [], 0


def _size(value: Any) -> int:
    if isinstance(value, list):
        return len(value) * _size(value[0]) if value else 1
    return 1 + len(value) // 32 if isinstance(value, str | bytes) else 1


def _column(key: str, values: list[Any]) -> pa.Array:
    kinds = set(map(type, values))
    if bool in kinds and kinds & {int, float}:
        values = [int(value) if isinstance(value, bool) else value for value in values]
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError) as error:
        raise _mixed_types(key, error) from None


def _common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    types: dict[str, pa.DataType] = {}
    for schema in schemas:
        for field in schema:
            types[field.name] = _wider(field.name, types.get(field.name, field.type), field.type)
    return pa.schema(types, metadata={"format_version": str(FORMAT_VERSION)})


def _wider(key: str, one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if one == other:
        return one
    if pa.null() not in (one, other):
        one, other = (pa.int64() if kind == pa.bool_() else kind for kind in (one, other))
    try:
        both = [pa.schema({key: one}), pa.schema({key: other})]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException as error:
        raise _mixed_types(key, error) from None


def _as_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = [
        table[field.name].cast(field.type, safe=False)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _mixed_types(key: str, error: Exception) -> Failure:
    return Failure(f"The hook's values of {key} do not fit one column ({error}). Keep a key to one type.")

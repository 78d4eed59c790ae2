"""`steps.parquet`. Players write small parts as they go, and the parts are joined one at a time."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlops.errors import Failure

FORMAT_VERSION = 1
OWN_COLUMNS = ("episode", "t")
_VALUES_PER_PART = 100_000
_BYTES_PER_ROW_GROUP = 8 * 2**20
_PARTS_PER_ROW_GROUP = 256


class StepWriter:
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
    """A key may be missing from some parts, or hold whole numbers in one and fractions in another."""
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
        raise _mixed(key, error) from None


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
        raise _mixed(key, error) from None


def _as_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = [
        table[field.name].cast(field.type, safe=False)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _mixed(key: str, error: Exception) -> Failure:
    return Failure(f"The hook's values of {key} do not fit one column ({error}). Keep a key to one type.")

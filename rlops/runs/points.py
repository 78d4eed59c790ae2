"""A run's metrics.jsonl: one JSON object per line, with `format_version`, `env_steps` and the curves."""

import json
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

FORMAT_VERSION = 1

Points = dict[int, dict[str, float]]
"""By env steps: the curves' values."""


def iter_points(file: Path) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields each line's step and curves. Half a line, which a kill may leave, is skipped."""
    with suppress(FileNotFoundError), file.open("rb") as lines:
        yield from filter(None, map(_parsed, lines))


def read_points(file: Path) -> Points:
    """In the order of steps."""
    points: Points = {}
    for step, curves in iter_points(file):
        points.setdefault(step, {}).update(curves)
    return dict(sorted(points.items()))


def drop_points_after(file: Path, env_steps: int) -> None:
    with suppress(FileNotFoundError), file.open("r+b") as lines:
        lines.truncate(_end_of_step(lines, env_steps))


def insert_point(file: Path, env_steps: int, curves: Mapping[str, float]) -> None:
    """Adds to the point of a recent step. Only the lines from that step on are read and written."""
    file.touch()
    with file.open("r+b") as lines:
        lines.seek(start := _end_of_step(lines, env_steps - 1))
        points: Points = {env_steps: {}}
        for step, own in filter(None, map(_parsed, lines)):
            points.setdefault(step, {}).update(own)
        points[env_steps].update(curves)
        lines.seek(start)
        lines.write("".join(_line(step, points[step]) for step in sorted(points)).encode())
        lines.truncate()


def _end_of_step(lines: BinaryIO, env_steps: int) -> int:
    """Returns the offset after the last whole line of that step or an earlier one, looking from the end."""
    if not (end := lines.seek(0, os.SEEK_END)):
        return 0
    with mmap.mmap(lines.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while end:
            start = data.rfind(b"\n", 0, end - 1) + 1
            if (
                (line := data[start:end]).endswith(b"\n")
                and (point := _parsed(line))
                and point[0] <= env_steps
            ):
                break
            end = start
    return end


def _parsed(line: bytes) -> tuple[int, dict[str, float]] | None:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        curves = json.loads(line)
        curves.pop("format_version", None)
        return curves.pop("env_steps"), curves
    return None


def append_point(file: Path, env_steps: int, curves: Mapping[str, float]) -> None:
    with file.open("a", encoding="utf-8") as lines:
        lines.write(_line(env_steps, curves))


def _line(env_steps: int, curves: Mapping[str, float]) -> str:
    return (
        json.dumps({"format_version": FORMAT_VERSION, "env_steps": env_steps, **curves}, default=float) + "\n"
    )

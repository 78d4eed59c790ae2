"""A run's metrics.jsonl: one JSON object per line, with `format_version`, `env_steps` and the curves."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rlops.utils import write_atomically

FORMAT_VERSION = 1

Points = dict[int, dict[str, float]]
"""By env steps: the curves' values."""


def read_points(file: Path) -> Points:
    """In the order of steps. Half a line, which a kill may leave, is skipped."""
    points: Points = {}
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            curves = json.loads(line)
            curves.pop("format_version", None)
            points.setdefault(curves.pop("env_steps"), {}).update(curves)
    return dict(sorted(points.items()))


def write_points(file: Path, points: Points) -> None:
    write_atomically(file, "".join(_line(step, points[step]) for step in sorted(points)))


def append_point(file: Path, env_steps: int, curves: Mapping[str, float]) -> None:
    with file.open("a", encoding="utf-8") as lines:
        lines.write(_line(env_steps, curves))


def _line(env_steps: int, curves: Mapping[str, float]) -> str:
    return (
        json.dumps({"format_version": FORMAT_VERSION, "env_steps": env_steps, **curves}, default=float) + "\n"
    )

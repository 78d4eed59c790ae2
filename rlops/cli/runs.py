"""`rlops runs`: the runs in a folder, as a table or as JSON."""

import argparse
import json
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from rlops.errors import ConfigError
from rlops.runs.folder import RUNS_ROOT
from rlops.runs.listing import ListedRun, list_runs
from rlops.utils import format_table


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser("rlops runs", description="List runs, with the newest last.")
    parser.add_argument("folder", nargs="?", help="default: ./runs; a sweep's folder lists the sweep's runs")
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    options = parser.parse_args(args)
    root = Path(options.folder or RUNS_ROOT).expanduser()
    if options.folder and not root.is_dir():
        raise ConfigError(f"{root} is not a folder. Name one that holds runs, as in `rlops runs runs`.")
    runs = list_runs(root)
    if options.json:
        print(json.dumps(list(map(asdict, runs)), indent=2, default=datetime.isoformat))
    elif runs:
        heads = ("run", "updated", "status", "env steps", "score", "")
        print(*format_table([heads, *map(_cells, runs)]), sep="\n")
    else:
        print(f"No runs in {root.absolute()}.")
    return 0


def _cells(run: ListedRun) -> list[str]:
    steps = "-" if run.env_steps is None else f"{run.env_steps:,}"
    score = "-" if run.score is None else f"{run.score:.6g}"
    cells = (run.run, f"{run.updated:%Y-%m-%d %H:%M}", run.status, steps, score, run.note)
    return [cell if cell.isprintable() else ascii(cell) for cell in cells]

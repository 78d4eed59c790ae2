"""Reads the runs of a sweep or a search from the report in its folder, `sweep.json` or `summary.json`."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlops.errors import ConfigError
from rlops.migrations import require_format
from rlops.runs.folder import RunFolder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SWEEP_FILE, _SEARCH_FILE = "sweep.json", "summary.json"


@dataclass(frozen=True)
class SweptRun:
    """One run of a sweep or a search."""

    name: str
    """Its folder, or its MLflow run id if the folder is not on this machine."""
    settings: str
    status: str
    env_steps: int | None
    score: float | None
    is_rerun: bool
    """It ran a search's finalist, or its starting config, on a fresh seed."""


@dataclass(frozen=True)
class SweepReport:
    """What a sweep or a search reported when it ended or was stopped."""

    runs: list[SweptRun]
    best: SweptRun | None


def is_sweep(folder: Path) -> bool:
    """Whether `folder` is that of a sweep or a search."""
    return os.path.isfile(RunFolder(folder).search) or os.path.isfile(folder / _SWEEP_FILE)


def read_report(folder: Path) -> SweepReport | None:
    """Returns None while the sweep has written no report."""
    file = folder / (_SWEEP_FILE if (folder / _SWEEP_FILE).is_file() else _SEARCH_FILE)
    try:
        report = json.loads(file.read_bytes())
        require_format(file, report["format_version"], FORMAT_VERSION)
        if file.name == _SWEEP_FILE:
            runs = [_swept_run(folder, row) for row in report["jobs"]]
            return SweepReport(runs, runs[0] if report["jobs"][0]["rank"] else None)
        runs = [_swept_run(folder, row) for row in report["trials"]]
        return SweepReport(runs, runs[report["best"]["trial"]] if report["best"] else None)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{file} cannot be read ({error!r}). Name the runs in {folder} instead.") from None


def best_run(name: str) -> str:
    """Returns the best run of a sweep's or a search's folder. Any other name is returned as it is."""
    if not (report := _report_of(name)):
        return name
    if not report.best:
        raise ConfigError(f"{name} has no best run. Name one of its runs; `rlops runs` lists them.")
    log.info(f"The best run of {name} is {report.best.name}, with {report.best.settings}.")
    return report.best.name


def runs_to_compare(name: str) -> list[str]:
    """Returns the finished runs of a sweep's or a search's folder. Any other name stands for itself.

    A search that ran its finalists on fresh seeds gives only those runs, since they were not picked by luck.
    """
    if not (report := _report_of(name)):
        return [name]
    runs = [run for run in report.runs if run.is_rerun] or report.runs
    if not (finished := [run.name for run in runs if run.status == "finished"]):
        raise ConfigError(f"{name} has no finished run. Continue it with resume=, or name runs in it.")
    kind = "finished runs on fresh seeds" if runs[0].is_rerun else "runs that finished"
    log.info(f"{name} gives its {len(finished)} {kind}, of {len(report.runs)} in all.")
    return finished


def _report_of(name: str) -> SweepReport | None:
    if not is_sweep(Path(name)):
        return None
    if not (report := read_report(Path(name))):
        raise ConfigError(f"{name} is a sweep that has not ended. Name runs in it; `rlops runs` lists them.")
    return report


def _swept_run(folder: Path, row: dict[str, Any]) -> SweptRun:
    # The report has absolute paths, and the folder may have been moved or copied since.
    stored = Path(row["run_dir"])
    here = [folder / stored.name] if stored.name.isdigit() else []
    found = next((str(path) for path in (*here, stored) if os.path.isdir(path)), None)
    name, score = found or row["mlflow_run_id"] or str(stored), row.get("score", row["return_mean"])
    return SweptRun(name, row["settings"], row["status"], row["env_steps"], score, row.get("is_rerun", False))

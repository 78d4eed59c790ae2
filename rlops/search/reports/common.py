"""What the reports of a sweep and of a search share."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlops.runs.folder import RunFolder
from rlops.search.ranking import Bounds, Rerun
from rlops.search.state import Trial
from rlops.search.study import Study
from rlops.utils import format_number

FORMAT_VERSION = 1
_FIGURES = ("score", "return_mean", "env_steps", "mlflow_run_id")


@dataclass
class Report:
    """What to print, and what to send to MLflow."""

    has_succeeded: bool
    lines: list[str]
    files: list[Path]
    commands: list[str] = field(default_factory=list)
    """They name files of the folder."""
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


def trial_row(study: Study, trial: Trial, folder: RunFolder) -> dict[str, Any]:
    status = trial.status if trial.launches else "not run"
    return {
        "settings": study.state.label(trial),
        "status": "stopped" if status in ("waiting", "running") else status,
        "run_dir": str(trial.path(folder)),
    } | {key: getattr(trial, key) for key in _FIGURES}


def with_best(report: Report, row: dict[str, Any], settings: str) -> Report:
    metrics = {f"best_{key}": row[key] for key in ("score", "return_mean") if row[key] is not None}
    return replace(
        report, metrics=metrics, tags={"best_settings": settings, "best_run_id": row["mlflow_run_id"] or ""}
    )


def estimate_cells(rerun: Rerun) -> tuple[str, str, str]:
    if not rerun.values:
        return "-", "a run failed or had no score", "-"
    return (
        short_number(rerun.mean),
        span_text(rerun.interval) if len(rerun.values) > 1 else "-",
        str(len(rerun.values)),
    )


def short_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else format_number(value)


def span_text(bounds: Bounds) -> str:
    return " to ".join(map(short_number, bounds))

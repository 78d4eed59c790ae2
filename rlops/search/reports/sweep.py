"""A sweep's closing tables, and sweep.json."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rlops.runs.folder import RunFolder, write_json
from rlops.search.ranking import Rerun, sign_of
from rlops.search.reports.common import Report, estimate_cells, trial_row, with_best
from rlops.search.study import Study
from rlops.utils import format_number, format_table


def sweep_report(study: Study, folder: RunFolder, about: dict[str, Any]) -> Report:
    """Only a finished job has a rank: another one's score is from part of a run."""
    jobs: list[dict[str, Any]] = [
        {"rank": None} | trial_row(study, trial, folder) for trial in study.state.trials
    ]
    scored = [job for job in jobs if job["status"] == "finished" and job["score"] is not None]
    scored.sort(key=lambda job: -sign_of(study.config) * job["score"])
    jobs = [job | {"rank": rank} for rank, job in enumerate(scored, 1)] + [
        job for job in jobs if job not in scored
    ]
    write_json(path := folder.path / "sweep.json", about | {"jobs": jobs})
    lines = [*_sweep_table(jobs), *_seed_groups(study)]
    if any(job["status"] == "finished" and not job["rank"] for job in jobs):
        lines.append("A job that finished before it had a score has no rank. The end of its log says why.")
    report = Report(all(job["status"] == "finished" for job in jobs), lines, [path])
    return with_best(report, jobs[0], jobs[0]["settings"]) if scored else report


def _sweep_table(jobs: list[dict[str, Any]]) -> list[str]:
    rows: list[Sequence[str]] = [("rank", "score", "return", "env steps", "status", "MLflow run", "settings")]
    rows += [
        (
            str(job["rank"] or "-"),
            "-" if job["score"] is None else f"{job['score']:.6g}",
            "-" if job["return_mean"] is None else format_number(job["return_mean"]),
            "-" if job["env_steps"] is None else f"{job['env_steps']:,}",
            job["status"],
            job["mlflow_run_id"] or "-",
            job["settings"],
        )
        for job in jobs
    ]
    if all(job["score"] == job["return_mean"] for job in jobs):
        rows = [(row[0], *row[2:]) for row in rows]
    return format_table(rows)


def _seed_groups(study: Study) -> list[str]:
    """A sweep's scores by config, if it has several seeds of each."""
    groups: dict[str, list[float]] = {}
    for trial in study.state.trials:
        settings = study.state.candidates[trial.candidate].settings
        if "seed" in settings and trial.status == "finished" and trial.score is not None:
            label = " ".join(f"{key}={value}" for key, value in settings.items() if key != "seed")
            groups.setdefault(label or "all", []).append(trial.score)
    labels = sorted(groups, key=lambda label: -sign_of(study.config) * fmean(groups[label]))
    rows = [(*estimate_cells(Rerun(0, groups[label])), label) for label in labels]
    return ["", *format_table([("mean score", "95% interval", "seeds", "settings"), *rows])] if rows else []

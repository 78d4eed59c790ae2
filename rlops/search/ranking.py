"""A sweep's results, best first."""

from typing import Any

from rlops.search.trials import Trial

FORMAT_VERSION = 1
_FROM_RESULT = ("return_mean", "env_steps", "mlflow_run_id")


def summary(trials: list[Trial], parent_run_id: str | None) -> dict[str, Any]:
    """Only a finished job has a rank: another one's return is from part of a run."""
    jobs = [
        {"rank": None, "settings": trial.label, "status": trial.status, "run_dir": trial.config.run.dir}
        | {key: trial.result.get(key) for key in _FROM_RESULT}
        for trial in trials
    ]
    scored = [job for job in jobs if job["status"] == "finished" and job["return_mean"] is not None]
    scored.sort(key=lambda job: job["return_mean"] or 0, reverse=True)
    rest = [job for job in jobs if job not in scored]
    ranked = [job | {"rank": rank} for rank, job in enumerate(scored, 1)]
    return {"format_version": FORMAT_VERSION, "mlflow_run_id": parent_run_id, "jobs": ranked + rest}


def table(jobs: list[dict[str, Any]]) -> str:
    rows = [("rank", "return", "env steps", "status", "MLflow run", "settings")]
    rows += [
        (
            str(job["rank"] or "-"),
            "-" if job["return_mean"] is None else f"{job['return_mean']:.2f}",
            "-" if job["env_steps"] is None else f"{job['env_steps']:,}",
            job["status"],
            job["mlflow_run_id"] or "-",
            job["settings"],
        )
        for job in jobs
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

"""`-m`: a sweep of several jobs under one parent MLflow run, and their ranking."""

import logging
import secrets
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rlops.backends.local import local_capacity
from rlops.backends.remote import EXIT_STOPPED, Interrupted
from rlops.backends.submit import REMOTE_BACKENDS, require_empty_run_dir
from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.config.tree import setting
from rlops.errors import EXIT_FAILED, ConfigError, Failure
from rlops.plan.model import Capacity, Plan
from rlops.plan.planner import make_plan
from rlops.runs.folder import RUNS_ROOT, RunFolder, write_json
from rlops.search.trials import ResourcePool, Trial, run_trials
from rlops.tracking.destination import check_destination, resolve_uri
from rlops.tracking.tracker import Tracker
from rlops.utils import format_number

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FROM_RESULT = ("score", "return_mean", "env_steps", "mlflow_run_id")
_PARENT_WAIT_S = 120
# One parent run, one ranking and one count of free capacity need these to be the same in every job.
_SHARED = (
    "cluster.name",
    "cluster.address",
    "cluster.context",
    "tracking.uri",
    "tracking.experiment",
    "score.metric",
    "score.mode",
    "dry_run",
)


def run_sweep(labels: list[str], configs: list[Config]) -> int:
    """Run jobs that `check_sweep` has passed. The exit code is 0 only if every one of them finished."""
    first = configs[0]
    capacity, uri = _capacity_and_mlflow(configs)
    plans = [_plan(label, config, capacity) for label, config in zip(labels, configs, strict=True)]
    check_destination(uri, first.tracking.experiment)
    folder = _folder(configs)
    tracker = Tracker(folder, replace(first.tracking, uri=uri))
    name = first.run.name if _same(configs, "run.name") else None
    tracker.begin(name or folder.path.name, {"jobs": str(len(configs))}, {"rlops.kind": "sweep"})
    try:
        if not (parent := tracker.wait_for_run_id(_PARENT_WAIT_S)):
            raise Failure("MLflow did not take the sweep's parent run, so no job was started.")
        trials = [
            Trial(label, _nested(configs, index, label, folder, parent), plan, folder.path / f"{index}.log")
            for index, (label, plan) in enumerate(zip(labels, plans, strict=True))
        ]
        log.info(f"Sweep of {len(trials)} jobs in {folder.path}")
        pool = ResourcePool(capacity, first.cluster.max_jobs, first.cluster.name == "local")
        uninterrupted = run_trials(trials, pool)
        _report(trials, folder, tracker, parent)
        if all(trial.status == "finished" for trial in trials):
            tracker.close("finished")
            return 0
        if not uninterrupted:
            raise Interrupted(EXIT_STOPPED)
        return EXIT_FAILED
    except KeyboardInterrupt:
        tracker.close("stopped")
        raise
    finally:
        tracker.close("failed")


def sweep_labels(jobs: list[list[str]]) -> list[str]:
    """For each job, the overrides that differ between jobs. All have the same keys at the same positions."""
    varying = [index for index, column in enumerate(zip(*jobs, strict=True)) if len(set(column)) > 1]
    return [
        redact_text(" ".join(args[index].lstrip("+") for index in varying)) or f"job {number}"
        for number, args in enumerate(jobs)
    ]


def check_sweep(configs: list[Config]) -> None:
    """Refuse jobs that cannot be one sweep."""
    for key in _SHARED:
        if not _same(configs, key):
            raise ConfigError(f"{key.removesuffix('.name')} cannot be swept. Run one sweep for each value.")
    for config in configs:
        require_empty_run_dir(config)
        if config.resume:
            raise ConfigError(
                f"{setting('resume', config.resume)} cannot be part of a sweep. Resume runs one by one."
            )
        if getattr(config.cluster, "detach", False):
            raise ConfigError(
                "cluster.detach=true cannot be part of a sweep, which starts its jobs as resources come free."
            )
    names = [name for config in configs if (name := getattr(config.cluster, "job_name", None))]
    if len(set(names)) < len(names):
        raise ConfigError(
            f"cluster.job_name={names[0]} would name several jobs. Remove it, and set run.name."
        )


def _same(configs: list[Config], key: str) -> bool:
    section, _, name = key.rpartition(".")
    return len({getattr(getattr(each, section) if section else each, name, None) for each in configs}) == 1


def _capacity_and_mlflow(configs: list[Config]) -> tuple[Capacity, str]:
    """What the jobs share, and where this machine reaches their MLflow."""
    config = configs[0]
    if config.cluster.name == "local":
        if config.cluster.nodes:
            raise ConfigError(
                "cluster.nodes describes a cluster, and this sweep runs here. Add dry_run=true, or drop it."
            )
        return local_capacity(*configs), resolve_uri(config.tracking.uri)
    backend = REMOTE_BACKENDS[config.cluster.name]
    if not (uri := backend.route(config).launcher):
        raise ConfigError(
            "A sweep makes its parent run from this machine. Set tracking.uri to the cluster's MLflow as "
            "this machine reaches it, and cluster.tracking_uri if the nodes reach it by another address."
        )
    return backend.capacity(config), uri


def _plan(label: str, config: Config, capacity: Capacity) -> Plan:
    try:
        return make_plan(config, capacity)
    except ConfigError as error:
        raise ConfigError(f"With {label}: {error}") from None


def _folder(configs: list[Config]) -> RunFolder:
    given = configs[0].run.dir if _same(configs, "run.dir") else None
    path = Path(
        given or RUNS_ROOT.absolute() / f"sweep-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    )
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"run.dir={path} cannot be made: {error.strerror}. Choose another folder."
        ) from None
    return RunFolder(path)


def _nested(configs: list[Config], index: int, label: str, folder: RunFolder, parent: str) -> Config:
    """One job's config, under the parent run. A name or folder that all jobs were given is the sweep's."""
    config = configs[index]
    name = label if _same(configs, "run.name") else config.run.name
    own = sum(other.run.dir == config.run.dir for other in configs) == 1 and len(configs) > 1
    path = config.run.dir if own and config.run.dir else str(Path(config.run.dir or folder.path) / str(index))
    return replace(
        config,
        run=replace(config.run, name=name, dir=path),
        tracking=replace(config.tracking, parent_run_id=parent),
    )


def _report(trials: list[Trial], folder: RunFolder, tracker: Tracker, parent: str) -> None:
    summary = _summary(trials, parent)
    log.info(f"\n{_table(summary['jobs'])}\n\nMLflow: {tracker.where()}")
    if any(job["status"] == "finished" and not job["rank"] for job in summary["jobs"]):
        log.warning("a job that finished before it had a score has no rank. The end of its log says why.")
    write_json(folder.path / "sweep.json", summary)
    tracker.log_artifact(folder.path / "sweep.json")
    if (best := summary["jobs"][0])["rank"]:
        figures = {f"best_{key}": best[key] for key in ("score", "return_mean") if best[key] is not None}
        tracker.log_metrics(figures, step=0)
        tracker.set_tags({"best_settings": best["settings"], "best_run_id": best["mlflow_run_id"] or ""})


def _summary(trials: list[Trial], parent_run_id: str | None) -> dict[str, Any]:
    """Only a finished job has a rank: another one's score is from part of a run."""
    jobs = [
        {"rank": None, "settings": trial.label, "status": trial.status, "run_dir": trial.config.run.dir}
        | {key: trial.result.get(key) for key in _FROM_RESULT}
        for trial in trials
    ]
    score = trials[0].config.score
    scored = [job for job in jobs if job["status"] == "finished" and job["score"] is not None]
    scored.sort(key=lambda job: job["score"] or 0, reverse=score.mode == "max")
    rest = [job for job in jobs if job not in scored]
    ranked = [job | {"rank": rank} for rank, job in enumerate(scored, 1)]
    about = {"mlflow_run_id": parent_run_id, "score": asdict(score)}
    return {"format_version": FORMAT_VERSION, **about, "jobs": ranked + rest}


def _table(jobs: list[dict[str, Any]]) -> str:
    rows: list[tuple[str, ...]] = [
        ("rank", "score", "return", "env steps", "status", "MLflow run", "settings")
    ]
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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

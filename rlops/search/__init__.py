"""`-m`: several jobs under one parent MLflow run."""

import secrets
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from rlops.backends import kuberay, ray_jobs
from rlops.backends.following import require_fresh_folder
from rlops.backends.local import local_capacity
from rlops.cli.launch import config_for, launch
from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.config.tree import setting
from rlops.errors import EXIT_FAILED, ConfigError, Failure
from rlops.plan.model import Capacity, Plan
from rlops.plan.planner import make_plan
from rlops.runs.folder import RUNS_ROOT, RunFolder, write_json
from rlops.search import ranking
from rlops.search.room import ResourcePool
from rlops.search.trials import Trial, run_trials
from rlops.tracking.destination import check_destination, resolve_uri
from rlops.tracking.tracker import Tracker

_PARENT_WAIT_S = 120
# One parent run and one count of free capacity need these to be the same in every job.
_SHARED = (
    "cluster.name",
    "cluster.address",
    "cluster.context",
    "tracking.uri",
    "tracking.experiment",
    "dry_run",
)


def run_sweep(jobs: list[list[str]]) -> int:
    labels = _labels(jobs)
    configs = [config_for(args) for args in jobs]
    _check(configs)
    first = configs[0]
    if first.dry_run:
        for label, config in zip(labels, configs, strict=True):
            # A comment, so that manifests stay YAML.
            print(f"# {label!r}" if not label.isprintable() else f"# {label}", flush=True)
            launch(config)
        return 0
    capacity, uri = _site(first)
    plans = [_plan(label, config, capacity) for label, config in zip(labels, configs, strict=True)]
    check_destination(uri, first.tracking.experiment)
    folder = _folder(configs)
    tracker = Tracker(folder, replace(first.tracking, uri=uri))
    name = first.run.name if _same(configs, "run.name") else None
    tracker.begin(name or folder.path.name, {"jobs": str(len(jobs))}, {"rlops.kind": "sweep"})
    try:
        if not (parent := tracker.wait_for_run_id(_PARENT_WAIT_S)):
            raise Failure("MLflow did not take the sweep's parent run, so no job was started.")
        trials = [
            Trial(label, _member(configs, index, label, folder, parent), plan, folder.path / f"{index}.log")
            for index, (label, plan) in enumerate(zip(labels, plans, strict=True))
        ]
        print(f"Sweep of {len(trials)} jobs in {folder.path}", flush=True)
        signal = run_trials(
            trials, ResourcePool(capacity, first.cluster.max_jobs, first.cluster.name == "local")
        )
        _report(trials, folder, tracker, parent)
        finished = all(trial.status == "finished" for trial in trials)
        tracker.close("finished" if finished else "stopped" if signal else "failed")
    except KeyboardInterrupt:
        tracker.close("stopped")
        raise
    finally:
        tracker.close("failed")
    return 0 if finished else 128 + signal if signal else EXIT_FAILED


def _labels(jobs: list[list[str]]) -> list[str]:
    """Every job has the same arguments in the same order, but for their values."""
    varying = [index for index, column in enumerate(zip(*jobs, strict=True)) if len(set(column)) > 1]
    return [
        redact_text(" ".join(args[index].lstrip("+") for index in varying)) or f"job {number}"
        for number, args in enumerate(jobs)
    ]


def _same(configs: list[Config], key: str) -> bool:
    section, _, name = key.rpartition(".")
    return len({getattr(getattr(each, section) if section else each, name, None) for each in configs}) == 1


def _check(configs: list[Config]) -> None:
    for key in _SHARED:
        if not _same(configs, key):
            raise ConfigError(f"{key.removesuffix('.name')} cannot be swept. Run one sweep for each value.")
    for config in configs:
        require_fresh_folder(config)
        if config.resume:
            raise ConfigError(
                f"{setting('resume', config.resume)} cannot be part of a sweep. Resume runs one by one."
            )
        if getattr(config.cluster, "detach", False):
            raise ConfigError(
                "cluster.detach=true cannot be part of a sweep, which starts its jobs as room comes."
            )
    names = [name for config in configs if (name := getattr(config.cluster, "job_name", None))]
    if len(set(names)) < len(names):
        raise ConfigError(
            f"cluster.job_name={names[0]} would name several jobs. Remove it, and set run.name."
        )


def _site(config: Config) -> tuple[Capacity, str]:
    """What the jobs share, and where this machine reaches their MLflow."""
    if config.cluster.name == "local":
        if config.cluster.nodes:
            raise ConfigError(
                "cluster.nodes describes a cluster, and this sweep runs here. Add dry_run=true, or drop it."
            )
        return local_capacity(), resolve_uri(config.tracking.uri)
    target = ray_jobs if config.cluster.name == "ray" else kuberay
    if not (uri := target.route(config).launcher):
        raise ConfigError(
            "A sweep makes its parent run from this machine. Set tracking.uri to the cluster's MLflow as "
            "this machine reaches it, and cluster.tracking_uri if the nodes reach it by another address."
        )
    return target.capacity(config), uri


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


def _member(configs: list[Config], index: int, label: str, folder: RunFolder, parent: str) -> Config:
    """A name or folder that all jobs were given is the sweep's; one that differs is each job's own."""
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
    summary = ranking.summary(trials, parent)
    print(f"\n{ranking.table(summary['jobs'])}\n\nMLflow: {tracker.where()}", flush=True)
    write_json(folder.path / "sweep.json", summary)
    tracker.log_artifact(folder.path / "sweep.json")
    if (best := summary["jobs"][0])["rank"]:
        tracker.log_metrics({"best_return_mean": best["return_mean"]}, step=0)
        tracker.set_tags({"best_settings": best["settings"], "best_run_id": best["mlflow_run_id"] or ""})

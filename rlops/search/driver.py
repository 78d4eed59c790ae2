"""One launch of a sweep or a search: its folder, its parent run in MLflow, Ray, and its report."""

import contextvars
import logging
import signal
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Literal

from rlops.backends.remote import Interrupted
from rlops.backends.request import EXIT_STOPPED
from rlops.config.arrays import array_files
from rlops.config.naming import env_name
from rlops.config.stored import flatten, save_config
from rlops.errors import EXIT_FAILED, Failure
from rlops.plan.describe import describe_plan
from rlops.plan.model import Capacity, Plan
from rlops.processes.host import Host, find_raylet, keeping_handler
from rlops.runs.commands import program
from rlops.runs.folder import RunFolder
from rlops.runs.output import SecretMasker, mask_logs
from rlops.search.orders import Surroundings
from rlops.search.reports import describe_space, write_report
from rlops.search.state import Trial
from rlops.search.study import Study, job_file
from rlops.tracking.destination import run_arguments
from rlops.tracking.provenance import provenance_tags
from rlops.tracking.tracker import Tracker
from rlops.training.job import Backend
from rlops.utils import in_thread, write_atomically

log = logging.getLogger(__name__)

_PARENT_WAIT_S = 120
_POLL_S = 0.2


class SearchDriver:
    """Runs a study's trials from a folder that it has claimed."""

    def __init__(self, study: Study, folder: RunFolder, surroundings: Surroundings, uri: str) -> None:
        self._study, self._folder, self._surroundings = study, folder, surroundings
        self._tracker = Tracker(folder, replace(study.config.tracking, uri=uri))
        self._stop = threading.Event()
        self._host = Host()

    def run(self, backend: Backend, capacity: Capacity, plan: Plan) -> int:
        """The exit code. A KeyboardInterrupt stops the trials, and is raised again as `Interrupted`."""
        status: Literal["finished", "failed", "stopped"] = "failed"
        self._begin(plan)
        try:
            if not (parent := self._tracker.wait_for_run_id(_PARENT_WAIT_S)):
                raise Failure("MLflow did not take the parent run, so no trial was started.")
            run = parent if self._surroundings.is_on_cluster else str(self._folder.path)
            log.info(describe_space(self._study, run))
            self._run_trials(backend, capacity, plan, parent)
            if self._report(parent, f"{program()} launch {run_arguments('resume', run)}"):
                status = "finished"
                return 0
            if self._stop.is_set():
                raise Interrupted(EXIT_STOPPED)
            return EXIT_FAILED
        except KeyboardInterrupt:
            status = "stopped"
            raise
        finally:
            if self._surroundings.is_on_cluster:
                mask_logs(self._folder.logs, SecretMasker(self._study.config, *self._study.jobs))
                self._tracker.upload_logs()
            # A node's disk may be gone as soon as the job is.
            self._tracker.close(status, self._study.config.cluster.wait_s * self._surroundings.is_on_cluster)

    def _begin(self, plan: Plan) -> None:
        study, folder, tracker = self._study, self._folder, self._tracker
        config, state = replace(study.config, resume=None), study.state
        files = [job_file(folder, index) for index in range(len(study.jobs))]
        for file, job in zip(files, study.jobs, strict=True):
            file.parent.mkdir(exist_ok=True)
            save_config(job, file, warn=False)
        write_atomically(folder.plan, describe_plan(config, plan) + "\n")
        state.launches += 1
        state.write(folder)
        save_config(config, folder.config, warn=False)
        if study.is_sweep:
            name, params = config.run.name or folder.path.name, {"jobs": str(len(study.jobs))}
        else:
            name = config.run.name or f"{env_name(config)}-{config.algo.name}-{config.search.name}"
            params = flatten(config) | {f"search.space.{key}": text for key, text in state.space.items()}
        tags = provenance_tags() | {"rlops.kind": "sweep" if study.is_sweep else "search"}
        tracker.begin(name, params, tags, resume_step=0 if state.launches > 1 else None)
        for path in (
            *{file.parent for file in files},
            *array_files(folder.path),
            folder.plan,
            folder.search,
            folder.config,
        ):
            tracker.log_artifact(path)

    def _save(self, ended: Trial | None) -> None:
        self._study.state.write(self._folder)
        self._tracker.log_artifact(self._folder.search)
        if ended and self._surroundings.is_on_cluster:
            self._tracker.log_artifact(ended.log_file(self._folder))

    def _run_trials(self, backend: Backend, capacity: Capacity, plan: Plan, parent: str) -> None:
        with ExitStack() as cleanup:
            with keeping_handler(signal.SIGTERM):
                cleanup.enter_context(backend.ray(replace(plan, bundles=()), self._folder.logs))
            import ray

            from rlops.search.scheduling import run_trials
            from rlops.search.trial_queue import TrialQueue

            self._host.raylet, own_node = find_raylet(), None
            if not self._surroundings.is_on_cluster:
                here = ray.get_runtime_context().get_node_id()
                own_node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
            queue = TrialQueue(self._study, self._folder, capacity, parent, self._save, own_node)
            self._wait_for(partial(run_trials, queue, self._surroundings, self._stop))
        if self._stop.is_set():
            # With its next trial in the state, a search that was stopped between two does not pass for over.
            queue.take()
        if queue.has_given_up:
            log.warning("the first trials all failed before they trained, so no more were started.")

    def _wait_for(self, work: Callable[[], None]) -> None:
        """`work` runs in a thread, where Tune cannot take the signals, and none interrupts it."""

        def join() -> None:
            while not wait([done], _POLL_S).done and not self._host.ray_is_lost():
                continue

        done = in_thread(partial(contextvars.copy_context().run, work))
        try:
            join()
        except KeyboardInterrupt:
            self._stop.set()
            hint = " Press Ctrl-C again not to wait for its checkpoints."
            log.warning(f"stopping the {self._kind}.{'' if self._surroundings.is_on_cluster else hint}")
            join()
        # A signal to the whole process group also ends Ray, and that is no failure.
        if self._stop.is_set():
            return
        if not done.done():
            raise Failure(f"Ray has died. The trials save and stop, and resume= continues the {self._kind}.")
        done.result()

    @property
    def _kind(self) -> str:
        return "sweep" if self._study.is_sweep else "search"

    def _report(self, parent: str, resume_command: str) -> bool:
        """Whether it has succeeded."""
        study, tracker = self._study, self._tracker
        self._save(None)
        report = write_report(study, self._folder, parent)
        is_open = self._stop.is_set() or any(trial.is_open for trial in study.state.trials)
        lines = [*report.lines, *([f"Continue: {resume_command}"] if is_open else [])]
        commands = [] if self._surroundings.is_on_cluster else report.commands
        log.info("\n".join(["", *lines, *commands, "", f"MLflow: {tracker.where()}"]))
        for path in report.files:
            tracker.log_artifact(path)
        tracker.describe(lines)
        # MLflow keeps a metric's first value at each step.
        tracker.log_metrics(report.metrics, step=study.state.launches - 1)
        tracker.set_tags(report.tags)
        return report.has_succeeded

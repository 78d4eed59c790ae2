"""One training job from its config to its result. Every cluster target runs this."""

import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from rlops.backends.base import Backend
from rlops.backends.local import LocalBackend
from rlops.cli.supervisor import reaping
from rlops.config.schema import Config
from rlops.config.stored import flatten, save_config
from rlops.errors import EXIT_FAILED, ConfigError, Failure, user_traceback
from rlops.plan.describe import describe_plan
from rlops.plan.model import Capacity, Plan
from rlops.plan.planner import make_plan
from rlops.runs import checkpoints
from rlops.runs.checkpoints import Checkpoint
from rlops.runs.folder import Result, RunFolder, write_result
from rlops.runs.output import SecretMasker, safe_output
from rlops.runtime.advice import bottleneck, next_steps
from rlops.tracking.destination import check_destination
from rlops.tracking.provenance import provenance_tags, write_package_versions
from rlops.tracking.tracker import Tracker
from rlops.training.signals import StopRequest, after, bound_exit
from rlops.training.workspace import claim_folder, run_name
from rlops.utils import write_atomically

if TYPE_CHECKING:
    from rlops.training.loop import Loop

_RUN_ID_WAIT_S = 30
_SHUTDOWN_S = 60
_DEAD_RAY_S = 5
_EXIT_S = 10
_RESERVE_BYTES = 128 * 1024


def run_local(config: Config) -> int:
    with reaping() as remove_later:
        return run_job(config, LocalBackend(remove_later))


def run_job(config: Config, site: Backend) -> int:
    """Returns the exit code, or raises a Failure, or a ConfigError that has left no trace."""
    capacity = site.capacity()
    plan = make_plan(config, capacity)
    with safe_output(SecretMasker(config)), claim_folder(config) as folder:
        return _Job(config, plan, folder).run(site, capacity)


class _Job:
    def __init__(self, config: Config, plan: Plan, folder: RunFolder) -> None:
        self._config = config
        self._plan = plan
        self._folder = folder
        self._masker = SecretMasker(config)
        self._tracker = Tracker(folder, config.tracking)
        check_destination(self._tracker.uri, config.tracking.experiment)
        self._resumed = _last_checkpoint(folder)
        self._stop = StopRequest(self._abandon)
        self._loop: Loop | None = None
        self._begun = False
        self._result: Result | None = None
        self._reporting = threading.Lock()
        """Never released: the run is reported once, by the main thread or by one that gives up on it."""

    def run(self, site: Backend, capacity: Capacity) -> int:
        self._stop.listen()
        print(describe_plan(self._config, self._plan), flush=True)
        with self._tracker.warming_up(), ExitStack() as running:
            try:
                result = Result("finished", self._train(site, capacity, running))
            except BaseException as error:
                if isinstance(error, ConfigError) and not self._begun:
                    raise ConfigError(self._masker(str(error))) from None
                # While Ray starts, its own handler answers SIGTERM by exiting.
                if isinstance(error, SystemExit) and error.code == signal.SIGTERM:
                    self._stop.on_signal(signal.SIGTERM)
                    self._stop.listen()
                known = isinstance(error, ConfigError | Failure)
                result = self._cut_short(str(error) if known else user_traceback(error))
            self._settle(result)
            self._shut_down(running)
            self._report(result)
        bound_exit(self._exit_code(result), _EXIT_S)
        if result.status == "failed":
            raise Failure(result.reason)
        return self._exit_code(result)

    def _train(self, site: Backend, capacity: Capacity, running: ExitStack) -> str:
        folder = self._folder
        if self._plan.strategy == "auto":
            from rlops.runtime.autotune import choose_layout

            self._config = choose_layout(self._config, capacity, folder.logs, self._stop.check)
            self._plan = make_plan(self._config, capacity)
            print(describe_plan(self._config, self._plan), flush=True)
        if self._plan.needs_ray or self._config.sampler == "rllib":
            running.enter_context(site.ray(self._plan, folder.logs))
            self._stop.listen()
        # Only now: torch and RLlib take seconds to import.
        from rlops.training.loop import Loop
        from rlops.training.session import open_session

        self._stop.check()
        session = running.enter_context(
            open_session(self._config, self._plan, folder.logs, self._stop, self._resumed)
        )
        self._loop = Loop(self._config, self._plan, session, folder, self._tracker, self._resumed)
        self._begin()
        if self._config.resume:
            print(f"Resuming at step {self._loop.progress.env_steps:,}.", flush=True)
        return self._loop.run(self._stop)

    def _begin(self) -> None:
        config, folder = self._config, self._folder
        stored = replace(config, resume=None)
        resume_step = (self._resumed.env_steps if self._resumed else 0) if config.resume else None
        try:
            folder.reserve.write_bytes(os.urandom(_RESERVE_BYTES))
            write_atomically(folder.plan, describe_plan(config, self._plan) + "\n")
            write_package_versions(folder.packages)
            save_config(stored, folder.config)
            self._tracker.begin(run_name(config), flatten(stored), provenance_tags(), resume_step=resume_step)
        except OSError as error:
            folder.reserve.unlink(missing_ok=True)
            raise ConfigError(
                f"run.dir={folder.path} cannot be written: {error.strerror}. Free some space, or move it."
            ) from None
        self._begun = True
        folder.result.unlink(missing_ok=True)
        for path in (folder.config, folder.plan, folder.packages):
            self._tracker.log_artifact(path)
        if config.resume:
            self._tracker.remove_artifact(folder.result)

    def _cut_short(self, reason: str) -> Result:
        # A signal to the whole process group also kills workers, and that is no failure.
        return (
            Result("stopped", "a signal") if self._stop.exit_code else Result("failed", self._masker(reason))
        )

    def _exit_code(self, result: Result) -> int:
        return {"finished": 0, "stopped": self._stop.exit_code}.get(result.status, EXIT_FAILED) or 0

    def _settle(self, result: Result) -> Result:
        """Before anything that may take long, since a supervisor's SIGKILL may be on its way."""
        if not self._begun:
            self._begin()
        self._result = result
        checkpoint = self._loop.checkpoint if self._loop else self._resumed
        result.checkpoint = str(checkpoint.path) if checkpoint else None
        result.env_steps = checkpoint.env_steps if checkpoint else 0
        result.mlflow_run_id = self._tracker.run_id
        if self._loop and (progress := self._loop.progress).seconds:
            result.env_steps = progress.env_steps
            result.env_steps_per_s = progress.env_steps / progress.seconds
            result.return_mean = progress.returns.mean
            result.agent_returns = progress.returns.by_agent
            result.task_returns = progress.returns.by_task
        self._folder.reserve.unlink(missing_ok=True)
        self._write(result)
        return result

    def _shut_down(self, running: ExitStack) -> None:
        """The outcome is decided, and trouble in taking things down does not change it."""
        # A signal to the whole process group has killed a local Ray, which then never answers.
        ray_may_be_dead = (
            self._stop.exit_code and self._plan.needs_ray and self._config.cluster.name == "local"
        )
        limit_s = _DEAD_RAY_S if ray_may_be_dead else _SHUTDOWN_S
        deadline = after(
            limit_s, self._abandon, f"Ending the job's processes, after {limit_s} seconds' wait."
        )
        try:
            running.close()
        except Exception as error:
            if not self._stop.exit_code:
                print(f"rlops: while shutting down:\n{user_traceback(error)}", file=sys.stderr)
        finally:
            deadline.cancel()

    def _abandon(self, reason: str) -> None:
        print(f"rlops: {reason}", file=sys.stderr, flush=True)
        code = EXIT_FAILED
        with suppress(Exception):
            result = self._result or self._settle(self._cut_short(reason))
            code = self._exit_code(result)
            self._report(result)
        os._exit(code)

    def _report(self, result: Result) -> None:
        self._reporting.acquire()
        self._tracker.hurry()
        if result.mlflow_run_id is None:
            result.mlflow_run_id = self._tracker.wait_for_run_id(_RUN_ID_WAIT_S)
            self._write(result)
        self._tracker.set_tags({"rlops.reason": result.reason})
        for path in (self._folder.metrics, self._folder.result):
            self._tracker.log_artifact(path)
        self._tracker.close(result.status)
        self._sum_up(result)

    def _write(self, result: Result) -> None:
        try:
            write_result(self._folder, result)
        except OSError as error:
            print(f"rlops: {self._folder.result} could not be written: {error.strerror}.", file=sys.stderr)

    def _sum_up(self, result: Result) -> None:
        mean = "" if result.return_mean is None else f", mean return {result.return_mean:,.2f}"
        why = f": reached {result.reason}" if result.status == "finished" else ""
        print(f"\n{result.status.capitalize()} at {result.env_steps:,} steps{mean}{why}.")
        if self._loop and self._loop.stopwatch.wall:
            print(bottleneck(self._config, self._plan, self._loop.stopwatch.shares()))
        run = str(self._folder.path) if self._config.cluster.name == "local" else result.mlflow_run_id
        print(f"  Run:      {run}\n  MLflow:   {self._tracker.where()}")
        if result.checkpoint and run:
            print(next_steps(run, result))
        sys.stdout.flush()


def _last_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """None for a new run, and for one that ended before its first save."""
    return checkpoints.find(folder) if any(folder.checkpoints.glob("step-*")) else None

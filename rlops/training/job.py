"""One training job from its config to its result. Every cluster target runs this."""

import shlex
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.config.stored import flatten, save_config
from rlops.errors import Failure, Refusal, user_traceback
from rlops.plan.describe import describe_plan
from rlops.plan.model import Capacity, Plan
from rlops.plan.planner import make_plan
from rlops.runs import checkpoints
from rlops.runs.checkpoints import Checkpoint
from rlops.runs.folder import RunFolder, write_atomically
from rlops.tracking.destination import check_destination
from rlops.tracking.provenance import provenance_tags, write_package_versions
from rlops.tracking.tracker import Tracker
from rlops.training.advice import bottleneck
from rlops.training.result import Result, write_result
from rlops.training.signals import Stopped, StopRequest
from rlops.training.site import Site
from rlops.training.workspace import claim_folder, run_name

if TYPE_CHECKING:
    from rlops.training.loop import Loop

_RUN_ID_WAIT_S = 30


def run_job(config: Config, site: Site) -> int:
    """Returns the exit code, or raises a Refusal or a Failure."""
    capacity = site.capacity()
    plan = make_plan(config, capacity)
    with claim_folder(config) as folder:
        return _Job(config, plan, folder).run(site, capacity)


class _Job:
    def __init__(self, config: Config, plan: Plan, folder: RunFolder) -> None:
        self._config = config
        self._plan = plan
        self._folder = folder
        self._tracker = Tracker(folder, config.tracking)
        check_destination(self._tracker.uri, config.tracking.experiment)
        self._resumed = _last_checkpoint(folder)
        self._stop = StopRequest()
        self._loop: Loop | None = None
        self._begun = False

    def run(self, site: Site, capacity: Capacity) -> int:
        self._stop.listen()
        print(describe_plan(self._config, self._plan), flush=True)
        with ExitStack() as running:
            try:
                reached = self._train(site, capacity, running)
            except BaseException as error:
                if isinstance(error, Refusal) and not self._begun:
                    raise
                # A signal to the whole process group also kills workers, and that is no failure.
                if isinstance(error, Stopped) or (self._stop.exit_code and isinstance(error, Failure)):
                    self._end(Result("stopped", "a signal"), running)
                    return self._stop.exit_code or 1
                known = isinstance(error, Refusal | Failure)
                self._end(
                    Result("failed", redact_text(str(error) if known else user_traceback(error))), running
                )
                raise
            self._end(Result("finished", reached), running)
        return 0

    def _train(self, site: Site, capacity: Capacity, running: ExitStack) -> str:
        folder = self._folder
        if self._plan.strategy == "auto":
            from rlops.training.tuning import choose_layout

            self._config = choose_layout(self._config, site, folder.logs, self._stop)
            self._plan = make_plan(self._config, capacity)
            print(describe_plan(self._config, self._plan), flush=True)
        if self._plan.needs_ray or self._config.sampler == "rllib":
            running.enter_context(site.ray(self._plan, folder.logs))
            self._stop.listen()
        # Only now: torch and RLlib take seconds to import.
        from rlops.training.loop import Loop
        from rlops.training.session import open_session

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
        self._begun = True
        stored = replace(config, resume=None)
        folder.result.unlink(missing_ok=True)
        save_config(stored, folder.config)
        write_atomically(folder.plan, describe_plan(config, self._plan) + "\n")
        write_package_versions(folder.path / "packages.txt")
        resume_step = (self._resumed.env_steps if self._resumed else 0) if config.resume else None
        self._tracker.begin(run_name(config), flatten(stored), provenance_tags(), resume_step=resume_step)
        for path in (folder.config, folder.plan, folder.path / "packages.txt"):
            self._tracker.log_artifact(path)
        if config.resume:
            self._tracker.remove_artifact(folder.result)

    def _end(self, result: Result, running: ExitStack) -> None:
        if not self._begun:
            self._begin()
        self._fill(result)
        # Written before anything that may take long, since a supervisor's SIGKILL may be on its way.
        self._write(result)
        try:
            running.close()
        finally:
            if result.mlflow_run_id is None:
                result.mlflow_run_id = self._tracker.wait_for_run_id(_RUN_ID_WAIT_S)
                self._write(result)
            self._tracker.set_tags({"rlops.reason": result.reason})
            for path in (self._folder.metrics, self._folder.result):
                self._tracker.log_artifact(path)
            self._tracker.close(result.status)
        self._sum_up(result)

    def _fill(self, result: Result) -> None:
        checkpoint = self._loop.checkpoint if self._loop else self._resumed
        result.checkpoint = str(checkpoint.path) if checkpoint else None
        result.env_steps = checkpoint.env_steps if checkpoint else 0
        result.mlflow_run_id = self._tracker.run_id
        if self._loop and (progress := self._loop.progress).seconds:
            returns = progress.returns
            result.env_steps, result.env_steps_per_s = (
                progress.env_steps,
                progress.env_steps / progress.seconds,
            )
            result.return_mean, result.agent_returns, result.task_returns = (
                returns.mean,
                returns.by_agent,
                returns.by_task,
            )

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
        if result.checkpoint:
            print(f"  Evaluate: python -m rlops.evaluate {shlex.quote(f'run={run}')}")
            further = (
                f" stop.env_steps={2 * result.env_steps} stop.return_mean=null stop.minutes=null"
                if why
                else ""
            )
            print(f"  Continue: python -m rlops.launch {shlex.quote(f'resume={run}')}{further}")
        sys.stdout.flush()


def _last_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """None for a new run, and for one that ended before its first save."""
    return checkpoints.find(folder) if any(folder.checkpoints.glob("step-*")) else None

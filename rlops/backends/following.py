"""Follow a job on a cluster to its end: its log, a lost connection, Ctrl-C, and what it leaves here."""

import shlex
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from rlops.backends.jobs_api import Unreachable
from rlops.backends.request import JOB_TAG, OUTCOME_PREFIX, Outcome
from rlops.config.schema import Config
from rlops.errors import ConfigError, Failure
from rlops.runs.folder import RunFolder, write_json
from rlops.tracking import fetch
from rlops.tracking.destination import resolve_uri, without_credentials

EXIT_STOPPED = 128 + signal.SIGTERM
POLL_S = 1.0
# Each look fetches the whole log, so a long one is fetched less often.
_LOG_CHARACTERS_PER_S = 200_000


class Relay:
    """Prints each line of a growing log once, and keeps the job's outcome out of it."""

    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self.shown = 0
        self._source = ""

    def update(self, log: str, source: str = "", final: bool = False) -> None:
        """`log` is the whole text so far. Another `source` is a retry, with a log of its own."""
        if source != self._source:
            self._source, self.shown, self.outcome = source, 0, None
        if 0 < len(log) < self.shown:  # It was rotated.
            self.shown = 0
        end = len(log) if final else log.rfind("\n") + 1
        for line in log[self.shown : end].splitlines():
            text, found, outcome = line.partition(OUTCOME_PREFIX)
            if found:
                self.outcome = Outcome.parse(outcome) or self.outcome
            if text or not found:
                print(text, flush=True)
        self.shown = max(self.shown, end)


class RemoteJob(Protocol):
    name: str
    arguments: str
    """What `python -m rlops.cluster` needs to find this job again."""

    def poll(self, relay: Relay) -> int | None:
        """Pass on what is new. The exit code, once the job has ended."""

    def stop(self) -> None:
        """Ask the job to end."""


def follow(job: RemoteJob, patience_s: float, owned: bool) -> tuple[int, Outcome | None]:
    """Ctrl-C or SIGTERM stops a job that is `owned`, as it would stop a local one."""
    relay, lost_at, stopping = Relay(), None, False
    with first_signal(catch=owned) as signals:
        while True:
            try:
                if signals and not stopping:
                    job.stop()
                    stopping = True
                    say(f"stopping {job.name}. Press Ctrl-C again not to wait for it.")
                code = job.poll(relay)
            except ConfigError as error:  # Such as a login that has expired.
                raise _lost(job, error) from None
            except Unreachable as error:
                if lost_at is None:
                    lost_at = time.monotonic()
                    say(f"{error} Trying again for {patience_s:g} s (cluster.wait_s).")
                if time.monotonic() - lost_at >= patience_s:
                    raise _lost(job, error) from None
            else:
                if lost_at is not None:
                    say("connected again.")
                lost_at = None
                if code is not None:
                    return (128 + signals[0] if signals and code == EXIT_STOPPED else code), relay.outcome
            time.sleep(POLL_S + relay.shown / _LOG_CHARACTERS_PER_S)


def _lost(job: RemoteJob, error: Exception) -> Failure:
    return Failure(f"{error} The job may still be running.\n{commands(job)}")


def commands(job: RemoteJob) -> str:
    return "\n".join(
        f"{verb.title() + ' it:':<11}python -m rlops.cluster {verb} {job.arguments}"
        for verb in ("follow", "stop")
    )


def say(text: str) -> None:
    print(f"rlops: {text}", file=sys.stderr, flush=True)


def require_fresh_folder(config: Config) -> None:
    """Checked before the job is sent, because its files are brought here only after it."""
    folder = Path(config.run.dir) if config.run.dir else None
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"run.dir={folder} is not empty. Choose a new folder to bring the job's files to.")


def see_through(job: RemoteJob, config: Config, key: str, mlflow: str | None) -> int:
    """Follow a training job that was just submitted, unless told to detach, and collect what it left."""
    if getattr(config.cluster, "detach", False):
        print(commands(job))
        return 0
    code, outcome = follow(job, config.cluster.wait_s, owned=True)
    if outcome and outcome.result:
        _collect(config, outcome.result, mlflow)
    elif code and not outcome and mlflow:
        with suppress(ConfigError, Failure):
            if run_id := fetch.find_run(mlflow, config.tracking.experiment, {JOB_TAG: key}):
                fetch.mark_killed(run_id, mlflow)
                say(f"the job ended without a result. Continue it with resume={run_id}.")
    return code


def _collect(config: Config, result: dict, mlflow: str | None) -> None:
    run_id = result.get("mlflow_run_id")
    if config.run.dir:
        folder = RunFolder(Path(config.run.dir))
        folder.path.mkdir(parents=True, exist_ok=True)
        if run_id and mlflow:
            try:
                fetch.download_run(run_id, mlflow, folder.path)
            except (ConfigError, Failure) as error:
                say(f"only {folder.result.name} is in {folder.path}; the rest stays in MLflow. {error}")
        checkpoint = folder.checkpoints / Path(result.get("checkpoint") or "none").name
        write_json(folder.result, result | {"checkpoint": str(checkpoint) if checkpoint.is_dir() else None})
        print(f"  Files:    {folder.path}")
    if run_id and mlflow and resolve_uri(None) != mlflow:
        setting = shlex.quote(f"tracking.uri={without_credentials(mlflow)}")
        print(f"On this machine, add {setting} to those commands.")


@contextmanager
def first_signal(catch: bool) -> Iterator[list[int]]:
    """Note the first SIGINT or SIGTERM. A second one acts as usual."""
    caught: list[int] = []
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if catch}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        caught.append(number)
        restore()

    for number in usual:
        signal.signal(number, note)
    try:
        yield caught
    finally:
        restore()

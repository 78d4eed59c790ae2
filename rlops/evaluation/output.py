"""A command's output folder, and the MLflow run that mirrors it."""

import secrets
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlops.config.overrides import absolute
from rlops.config.schema import TrackingConfig
from rlops.config.secrets import redact_text
from rlops.config.tree import as_text
from rlops.errors import ConfigError, Failure
from rlops.evaluation.subject import Subject
from rlops.runs.folder import RUNS_ROOT, RunFolder
from rlops.runs.output import SecretMasker, guard_output
from rlops.tracking.destination import check_destination, resolve_uri
from rlops.tracking.provenance import provenance_tags
from rlops.tracking.spool import Spool
from rlops.tracking.tracker import Tracker

_SCRATCH, _LOCK = ".rlops-partial", ".rlops-lock"
# What any of the commands writes, and what marks a training run.
_TAKEN = ("summary.json", "episodes.csv", "export.json", "result.json", "checkpoints")
_RUN_ID_WAIT_S = 30


class Output:
    def __init__(self, path: Path, masker: SecretMasker) -> None:
        self.path = path
        self.masker = masker
        self.scratch = path / _SCRATCH
        """Results are made here, so that a command that fails leaves none."""

    def publish(self, tracker: Tracker) -> None:
        for made in sorted(self.scratch.iterdir()):
            tracker.log_artifact(made.rename(self.path / made.name))


@contextmanager
def claim_output(out: str | None, kind: str, names: Sequence[str], *subjects: Subject) -> Iterator[Output]:
    """`names` are the files that the command may write. `kind` names the default folder under ./runs."""
    masker, tracking = SecretMasker(*(each.config for each in subjects)), subjects[0].tracking
    guard_output(masker)
    check_destination(resolve_uri(tracking.uri), tracking.experiment)
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    output = Output(absolute(out) if out else RUNS_ROOT.absolute() / kind / stamp, masker)
    path = output.path
    is_new, lock = not path.exists(), FileLock(path / _LOCK)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise ConfigError(f"Another process is writing to {path}. Choose another out.") from None
    except OSError as error:
        raise ConfigError(f"out={path} cannot be written: {error.strerror}. Choose another.") from None
    try:
        _clear(output, names)
        yield output
    except OSError as error:
        raise Failure(f"The results could not be written to {path}: {error}") from None
    finally:
        shutil.rmtree(output.scratch, ignore_errors=True)
        (path / _LOCK).unlink(missing_ok=True)
        lock.release()
        if is_new:
            with suppress(OSError):
                path.rmdir()


def _clear(output: Output, names: Sequence[str]) -> None:
    """Removes what a failed attempt left, and nothing else."""
    folder = RunFolder(output.path)
    failed = Spool(folder).uri() is not None
    for name in (*_TAKEN, *names, *([] if failed else [folder.spool.name])):
        if (output.path / name).exists():
            raise ConfigError(f"out={output.path} already holds {name}. Choose another folder, or remove it.")
    for leftover in (folder.spool, output.scratch):
        shutil.rmtree(leftover, ignore_errors=True)
    output.scratch.mkdir()


def params_of(options: Any, overrides: Sequence[str]) -> dict[str, str]:
    params = {name: as_text(value) for name, value in asdict(options).items()}
    return params | {"overrides": " ".join(map(redact_text, overrides))}


@contextmanager
def tracked(
    output: Output, config: TrackingConfig, name: str, params: Mapping[str, str], tags: Mapping[str, str]
) -> Iterator[Tracker]:
    """What the body leaves in the scratch folder is published and logged, if it ends well."""
    tracker = Tracker(RunFolder(output.path), config)
    tracker.begin(name, params, {**provenance_tags(), **tags})
    try:
        yield tracker
        output.publish(tracker)
    except Exception as error:
        tracker.set_tags({"rlops.reason": output.masker(str(error))})
        tracker.close("failed")
        raise
    except BaseException:
        tracker.close("stopped")
        raise
    tracker.close("finished")
    print(f"\n  Files:    {output.path}\n  MLflow:   {tracker.where()}")


def confirmed_run_id(tracker: Tracker) -> str | None:
    return tracker.wait_for_run_id(_RUN_ID_WAIT_S)

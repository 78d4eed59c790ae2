"""A sweep's jobs, run side by side."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlops.backends.following import EXIT_STOPPED, first_signal, say
from rlops.config.schema import Config
from rlops.config.stored import to_dict
from rlops.plan.model import Plan
from rlops.runs.folder import RunFolder
from rlops.search.room import Claim, ResourcePool

_POLL_S = 0.2


@dataclass
class Trial:
    label: str
    """The settings that tell it from the others."""
    config: Config
    plan: Plan
    log: Path
    exit_code: int | None = None
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        if self.exit_code is None:
            return "not run"
        stopped = self.exit_code in (EXIT_STOPPED, 130, -15)
        return "finished" if self.exit_code == 0 else "stopped" if stopped else "failed"


def run_trials(trials: list[Trial], room: ResourcePool) -> int | None:
    """Returns the signal that cut the sweep short, if one did."""
    waiting = list(trials)
    running: dict[subprocess.Popen, tuple[Trial, Claim]] = {}
    with first_signal(catch=True) as signals:
        while waiting or running:
            if signals and (
                waiting or any(process.stdin and not process.stdin.closed for process in running)
            ):
                say("stopping the sweep. Press Ctrl-C again not to wait for its checkpoints.")
                waiting.clear()
                for process in running:
                    _let_go(process)
            while waiting and (claim := room.take(waiting[0].plan)):
                trial = waiting.pop(0)
                running[_start(trial, claim)] = trial, claim
            for process in [each for each in running if each.poll() is not None]:
                trial, claim = running.pop(process)
                room.give_back(claim)
                _let_go(process)
                _finish(trial, process.returncode)
            time.sleep(_POLL_S)
    return signals[0] if signals else None


def _start(trial: Trial, claim: Claim) -> subprocess.Popen:
    cards = {"CUDA_VISIBLE_DEVICES": ",".join(claim.cards)} if claim.cards else {}
    with trial.log.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "rlops.search.member"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | cards,
            # Away from the terminal's Ctrl-C, so that each job is told to stop only once.
            start_new_session=True,
        )
    assert process.stdin
    with suppress(BrokenPipeError):  # Its exit code and log say why.
        process.stdin.write(json.dumps(to_dict(trial.config)).encode() + b"\n")
        process.stdin.flush()
    print(f"started   {trial.label}  (log: {trial.log})", flush=True)
    return process


def _let_go(process: subprocess.Popen) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()


def _finish(trial: Trial, exit_code: int) -> None:
    trial.exit_code = exit_code
    with suppress(OSError, ValueError):
        trial.result = json.loads(RunFolder(Path(str(trial.config.run.dir))).result.read_bytes())
    print(f"{trial.status:<9} {trial.label}", flush=True)
    if trial.status == "failed":
        for line in trial.log.read_text(errors="replace").splitlines()[-8:]:
            print(f"          | {line}", flush=True)

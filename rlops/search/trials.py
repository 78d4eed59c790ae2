"""A sweep's jobs, each in a process of its own, run side by side as far as CPUs and GPUs allow."""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlops.backends.ray_cluster import driver_reservation
from rlops.backends.remote import EXIT_STOPPED
from rlops.config.schema import Config
from rlops.config.stored import to_dict
from rlops.plan.model import Capacity, Plan
from rlops.plan.processes import WHOLE, units
from rlops.runs.folder import RunFolder

log = logging.getLogger(__name__)

_POLL_S = 0.2
_ON_DEMAND_JOBS = 8


@dataclass(frozen=True)
class TrialResources:
    """The CPUs and GPUs that one job of a sweep holds, in Ray's units."""

    cpus: int
    gpus: int
    devices: tuple[str, ...] = ()
    """The local GPUs that the job may see. Each job has its own Ray, which would pick the first."""


class ResourcePool:
    """The capacity that a sweep's jobs share, and how much of it is reserved."""

    def __init__(self, capacity: Capacity, max_jobs: int | None, local: bool) -> None:
        self._capacity = capacity
        self._local = local
        self._max_jobs = max_jobs or (_ON_DEMAND_JOBS if capacity.elastic else math.inf)
        self._held: list[TrialResources] = []

    def reserve(self, plan: Plan) -> TrialResources | None:
        """None if the job has to wait. A job that would be alone never does."""
        wanted = self._resources_for(plan)
        held = [*self._held, wanted]
        fits = self._capacity.elastic or (
            sum(each.cpus for each in held) <= units(self._capacity.cpus)
            and sum(each.gpus for each in held) <= units(self._capacity.gpus)
        )
        if self._held and not (fits and len(held) <= self._max_jobs):
            return None
        self._held = held
        return wanted

    def release(self, resources: TrialResources) -> None:
        self._held.remove(resources)

    def _resources_for(self, plan: Plan) -> TrialResources:
        cpus = sum(units(bundle.cpus) for bundle in plan.bundles)
        gpus = sum(units(bundle.gpus) for bundle in plan.bundles) + units(plan.driver_gpus)
        if not self._local:
            return TrialResources(cpus + units(driver_reservation(plan).cpus), gpus)
        count = math.ceil(gpus / WHOLE)
        return TrialResources(max(cpus, units(plan.driver_cpus)), count * WHOLE, self._free_devices()[:count])

    def _free_devices(self) -> tuple[str, ...]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = visible.split(",") if visible else map(str, range(self._capacity.gpus))
        return tuple(each for each in devices if not any(each in held.devices for held in self._held))


@dataclass
class Trial:
    """One job of a sweep. Its process reads the config on standard input, and stops when that closes."""

    label: str
    """The settings that tell it from the others."""
    config: Config
    plan: Plan
    log_file: Path
    resources: TrialResources | None = None
    process: subprocess.Popen[bytes] | None = None
    exit_code: int | None = None
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        if self.exit_code is None:
            return "running" if self.process else "not run"
        stopped = self.exit_code in (EXIT_STOPPED, 128 + signal.SIGINT, -signal.SIGTERM)
        return "finished" if self.exit_code == 0 else "stopped" if stopped else "failed"

    def start(self, resources: TrialResources) -> None:
        self.resources = resources
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(resources.devices)} if resources.devices else {}
        with self.log_file.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "rlops.cli.trial"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | devices,
                # Away from the terminal's Ctrl-C, so that each job is told to stop only once.
                start_new_session=True,
            )
        assert self.process.stdin
        with suppress(BrokenPipeError):  # Its exit code and log say why.
            self.process.stdin.write(json.dumps(to_dict(self.config)).encode() + b"\n")
            self.process.stdin.flush()
        log.info(f"started   {self.label}  (log: {self.log_file})")

    def stop(self) -> None:
        if self.process and self.process.stdin:
            with suppress(BrokenPipeError):
                self.process.stdin.close()

    def poll(self) -> bool:
        """True once: at the first call after its process has ended."""
        if self.exit_code is not None or not self.process or self.process.poll() is None:
            return False
        self.stop()
        with suppress(OSError, ValueError):
            self.result = json.loads(RunFolder(Path(str(self.config.run.dir))).result.read_bytes())
        self.exit_code = self.process.returncode
        log.info(f"{self.status:<9} {self.label}")
        if self.status == "failed":
            for line in self.log_file.read_text(errors="replace").splitlines()[-8:]:
                log.info(f"          | {line}")
        return True


def run_trials(trials: list[Trial], pool: ResourcePool) -> bool:
    """False if a KeyboardInterrupt stopped the sweep. A second one does not wait for the jobs' end."""
    try:
        _run_to_end(trials, pool)
    except KeyboardInterrupt:
        started = [trial for trial in trials if trial.process]
        for trial in started:
            trial.stop()
        log.warning("stopping the sweep. Press Ctrl-C again not to wait for its checkpoints.")
        _run_to_end(started, pool)
        return False
    return True


def _run_to_end(trials: list[Trial], pool: ResourcePool) -> None:
    waiting = [trial for trial in trials if not trial.process]
    while any(trial.exit_code is None for trial in trials):
        while waiting and (resources := pool.reserve(waiting[0].plan)):
            waiting.pop(0).start(resources)
        time.sleep(_POLL_S)
        for trial in trials:
            if trial.poll() and trial.resources:
                pool.release(trial.resources)

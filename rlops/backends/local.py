"""`cluster=local`: this machine, with a Ray of the job's own when the plan needs one."""

import logging
import math
import os
import shutil
import site
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from filelock import FileLock

from rlops.backends.ray_cluster import ClusterBackend, start_ray
from rlops.config.schema import Config
from rlops.plan.machine import machine_memory, usable_gpus
from rlops.plan.model import Capacity, Node, Plan
from rlops.utils import temporary_environment
from rlops.workers.inline_objects import INLINE_SETTINGS

# Ray reads some of these on import. RLlib asks for the node's address even when no Ray is running.
QUIET_RAY = {
    **INLINE_SETTINGS,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux too
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
}
# A socket's path holds 107 bytes, and Ray adds about 65 to its temporary folder.
_LONGEST_TEMP_ROOT = 24
_BOOTSTRAP = "ray_bootstrap_config.yaml"
_IN_USE = "rlops.lock"


def private_ray_environment(folder: Path) -> dict[str, str]:
    """Ray's head asks the cloud metadata address who it is, unless its HOME, `folder`, holds this file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _BOOTSTRAP).write_text("provider:\n  type: local\n")
    return QUIET_RAY | {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}


def local_capacity(*configs: Config) -> Capacity:
    return Capacity((Node(_cores(), usable_gpus(*configs), machine_memory()),))


class LocalBackend:
    """This machine. The process must have the settings of QUIET_RAY before it imports Ray."""

    def __init__(self, *configs: Config, remove_later: Callable[[Path], None] = lambda _: None) -> None:
        """`remove_later` takes a folder that must go even if this process is killed."""
        self._remove_later = remove_later
        self._capacity = local_capacity(*configs)

    def capacity(self) -> Capacity:
        return self._capacity

    @contextmanager
    def ray(self, plan: Plan, logs: Path) -> Iterator[None]:
        import ray

        folder, in_use = _temporary_folder()
        self._remove_later(folder)
        home = os.path.expanduser("~")
        for_children = private_ray_environment(folder) | {
            # Idle workers would be started with the wrong HOME, and never used.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # Ray's default of 15 would put sampling behind everything else here, the tracking sender too.
            "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
        }
        try:
            start = partial(
                ray.init,
                address="local",
                # More processes than cores may run here: the plan has warned of it.
                num_cpus=math.ceil(max(self._capacity.cpus, sum(each.cpus for each in plan.bundles))),
                num_gpus=self._capacity.gpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": {"HOME": home}},
                _temp_dir=str(folder),
            )
            remedy = "Let the machine calm down and launch again, or use parallel=vector, which needs no Ray."
            # `ray.init` has no argument for its children's environment.
            with temporary_environment(for_children):
                start_ray(start, remedy, partial(_end_half_started_ray, folder, logs))
            yield
        finally:
            ray.shutdown()
            _keep_worker_output(folder, logs / "workers.log")
            shutil.rmtree(folder, ignore_errors=True)
            in_use.release()


class CallersRayBackend(ClusterBackend):
    """A Ray that the caller of the Python API has started. It is left running."""

    def __init__(self) -> None:
        super().__init__(elastic=False, sized_for_plan=False)

    def capacity(self) -> Capacity:
        return replace(super().capacity(), running_ray=True)


def backend_for_caller(*configs: Config) -> LocalBackend | CallersRayBackend:
    """The Ray that this process has started, if there is one."""
    has_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return CallersRayBackend() if has_ray else LocalBackend(*configs)


def _temporary_folder() -> tuple[Path, FileLock]:
    """Also removes those of jobs that were killed along with all that they had started."""
    root = tempfile.gettempdir()
    root = root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp"
    with suppress(OSError):
        # That file is written after the lock is taken, so a folder that is only being set up is passed over.
        for used in Path(root).glob(f"rlops????????/{_BOOTSTRAP}"):
            with suppress(OSError):
                if (lock := used.with_name(_IN_USE)).stat().st_uid == os.getuid():
                    with FileLock(lock, timeout=0):
                        shutil.rmtree(used.parent)
    folder = Path(tempfile.mkdtemp(prefix="rlops", dir=root))
    in_use = FileLock(folder / _IN_USE)
    in_use.acquire()
    return folder, in_use


def _end_half_started_ray(folder: Path, logs: Path) -> None:
    """A failed `ray.init` leaves its processes running. Each names `folder` on its command line."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(str(folder) in argument for argument in child.cmdline()):
                child.kill()
    with suppress(OSError), (logs / "ray-start.log").open("ab") as kept:
        for name in ("gcs_server.out", "gcs_server.err", "raylet.out", "raylet.err"):
            for path in folder.glob(f"session_latest/logs/{name}"):
                kept.write(path.read_bytes())


def _keep_worker_output(folder: Path, target: Path) -> None:
    with suppress(OSError), target.open("ab") as kept:
        for path in sorted(folder.glob("session_latest/logs/worker-*")):
            with path.open("rb") as output:
                shutil.copyfileobj(output, kept)


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores

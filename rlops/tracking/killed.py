"""Records the end of a job whose process has died. It runs in the job's supervisor, or else in its sender."""

import time
from contextlib import suppress

from filelock import FileLock

from rlops.errors import ConfigError
from rlops.runs import checkpoints, recovery
from rlops.runs.folder import Result, RunFolder, write_result
from rlops.tracking.spool import Spool, SpoolWriter

DIED = (
    "The job's process died without a word: it was killed, as when memory runs out, it crashed in native "
    "code, or Ray ended it on losing its raylet. With parallel=workers, an env that crashes is replaced."
)


def record_killed(folder: RunFolder, reason: str = DIED) -> None:
    """Publishes its last weights and writes its result, unless it has one, or has been resumed already."""
    if not folder.config.exists():
        return
    with suppress(OSError), FileLock(folder.lock, timeout=0):
        if folder.result.exists():
            return
        spool = Spool(folder)
        result = Result("killed", reason, mlflow_run_id=spool.run().get("run_id"))
        published = recovery.publish_standby(folder)
        with suppress(ConfigError):
            last = published or checkpoints.find(folder)
            result.checkpoint, result.env_steps = str(last.path), last.env_steps
        # The sender waits for this file to go, and the result may need its space.
        folder.reserve.write_bytes(b"")
        write_result(folder, result)
        writer, now = SpoolWriter(spool), int(time.time() * 1000)
        writer.append({"kind": "tags", "time": now, "tags": {"rlops.reason": reason.partition("\n")[0]}})
        for path in (*([published.path] if published else []), folder.metrics, folder.result):
            writer.append({"kind": "upload", "time": now, "path": path.relative_to(folder.path).as_posix()})
        folder.reserve.unlink()

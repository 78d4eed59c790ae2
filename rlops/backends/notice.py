"""How the notice that Kubernetes gives a pod reaches the runs on it, which Ray does not signal.

The pod's preStop hook holds one lock as the notice, and waits for another that each run holds.
"""

import fcntl
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

# Set in a pod that has the hook.
FOLDER_VARIABLE = "RLOPS_NOTICE_FOLDER"
# It uses no file of rlops's, whose version in the image may be another. k8s/base has a copy.
# The pause lets the submitter read the run's last lines.
PRE_STOP = f'cd "${FOLDER_VARIABLE}" && flock rlops-notice.lock flock rlops-runs.lock sleep 3'
# Of a run that has saved on a notice, and is to go on elsewhere.
EXIT_EVICTED = os.EX_TEMPFAIL
_POLL_S = 0.2


def watch_for_notice(on_notice: Callable[[], None]) -> None:
    """Calls `on_notice` from another thread, then sends this process SIGTERM. The hook waits for its end."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return
    notice, runs = (os.open(Path(folder, f"rlops-{name}.lock"), os.O_CREAT) for name in ("notice", "runs"))
    fcntl.flock(runs, fcntl.LOCK_SH)

    def watch() -> None:
        while True:
            try:
                fcntl.flock(notice, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                break
            fcntl.flock(notice, fcntl.LOCK_UN)
            time.sleep(_POLL_S)
        on_notice()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()

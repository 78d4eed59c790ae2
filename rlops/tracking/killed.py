"""Finds runs whose job died without a word, and gives them their true status."""

import json
import socket
from contextlib import suppress
from pathlib import Path

from rlops.runs.folder import RunFolder
from rlops.tracking import names
from rlops.tracking.client import Run, Store
from rlops.tracking.delivery import Delivery, set_status
from rlops.tracking.owner import Owner
from rlops.tracking.spool import Spool


def send_rest(folder: RunFolder, store: Store) -> None:
    """Deliver the spool of a job that is over. Raises `filelock.Timeout` while it has a sender."""
    spool = Spool(folder)
    with spool.sender_lock().acquire(timeout=0):
        begin = spool.open_session()
        # A job that is between two senders holds no lock, yet is alive.
        if begin and not Owner(**begin["owner"]).is_alive():
            Delivery(folder, store).flush(begin["session"], "killed")
        else:
            Delivery(folder, store).flush()


def mark_if_killed(store: Store, run: Run) -> None:
    if run.info.status != "RUNNING" or names.OWNER_TAG not in run.data.tags:
        return
    owner = Owner(**json.loads(run.data.tags[names.OWNER_TAG]))
    folder = RunFolder(Path(owner.folder))
    if owner.is_alive():
        return
    if owner.worked_in(folder.path) and _holds(folder, run):
        # The spool knows more: the last points, and whether the job in fact finished.
        send_rest(folder, store)
    elif owner.is_alive() is False:
        latest = store.run(run.info.run_id)
        if latest and latest.info.status == "RUNNING" and latest.data.tags == run.data.tags:
            set_status(store, run.info.run_id, "killed")


def mark_killed_runs(store: Store) -> None:
    """Look at every running run that was started on this host."""
    here = {names.HOST_TAG: socket.gethostname()}
    for run in list(store.search(store.experiment_ids(), here, "RUNNING")):
        # One that cannot be marked now, such as another user's, must not keep the rest from it.
        with suppress(Exception):
            mark_if_killed(store, run)


def _holds(folder: RunFolder, run: Run) -> bool:
    return Spool(folder).run().get("session") == run.data.tags.get(names.SESSION_TAG)

import dataclasses
import shutil

import pytest

from rlops.runs.folder import RunFolder
from rlops.tracking import spool
from rlops.tracking.client import MlflowStore
from rlops.tracking.delivery import mark_killed_runs
from rlops.tracking.fetch import mark_killed, open_run, run_id_of
from rlops.tracking.spool import Spool
from tests.tracking.jobs import begun, deliver, job, log_steps
from tests.tracking.stores import client_for, history

pytestmark = pytest.mark.usefixtures("no_sender")


def status(uri, run_id):
    return client_for(uri).get_run(run_id).info.status


@pytest.mark.parametrize("seen_by", ["a launch", "its folder", "its id", "a launch, its folder gone"])
def test_a_run_is_marked_once_its_job_is_dead_and_not_before(folder, uri, seen_by):
    def look():
        if seen_by.startswith("a launch"):
            mark_killed_runs(MlflowStore(uri))
        else:
            open_run(run_id if seen_by == "its id" else str(folder.path), uri)

    with job(folder, uri, "no sender"):
        deliver(folder, uri)
        run_id = run_id_of(folder)
        if seen_by.endswith("gone"):
            shutil.rmtree(folder.path)
        look()
        assert status(uri, run_id) == "RUNNING"
    look()
    assert status(uri, run_id) == "KILLED"


def test_after_a_reboot_the_lock_decides_and_the_last_points_arrive(folder, uri, monkeypatch):
    tracker = begun(folder, uri)
    deliver(folder, uri)
    log_steps(tracker, [1])
    monkeypatch.setattr(spool, "_pid_space", lambda: "another boot")
    with Spool(folder).sender_lock():
        mark_killed_runs(MlflowStore(uri))
    assert status(uri, tracker.run_id) == "RUNNING"
    mark_killed_runs(MlflowStore(uri))
    assert status(uri, tracker.run_id) == "KILLED"
    assert history(uri, tracker.run_id, "return") == [(1, 1)]


def test_a_job_that_finished_during_an_outage_is_not_called_killed(folder, uri, monkeypatch):
    tracker = begun(folder, uri)
    deliver(folder, uri)
    tracker.close("finished")
    monkeypatch.setattr(spool, "_pid_space", lambda: "another boot")
    mark_killed_runs(MlflowStore(uri))
    assert status(uri, tracker.run_id) == "FINISHED"


def test_a_copy_of_a_live_folder_leaves_the_run_alone(folder, uri, tmp_path):
    tracker = begun(folder, uri)
    deliver(folder, uri)
    copy = RunFolder(shutil.copytree(folder.path, tmp_path / "copy"))
    open_run(str(copy.path), uri)
    assert status(uri, tracker.run_id) == "RUNNING"


def test_a_run_on_another_machine_is_marked_only_on_request(folder, uri, monkeypatch):
    tracker = begun(folder, uri)
    deliver(folder, uri)
    here = spool.JobProcess.this_process(folder.path)
    assert dataclasses.replace(here, pid_space="elsewhere").is_alive() is None
    monkeypatch.setattr(spool, "_pid_space", lambda: "elsewhere")
    monkeypatch.setattr(spool.socket, "gethostname", lambda: "laptop")
    open_run(tracker.run_id, uri)
    open_run(str(folder.path), uri)
    assert status(uri, tracker.run_id) == "RUNNING"
    mark_killed(tracker.run_id, uri)
    assert status(uri, tracker.run_id) == "KILLED"

"""Real jobs with real sender processes."""

import os
import signal
import socket
import threading

import pytest

from rlops.tracking.destination import QUIET_ENVIRONMENT, resolve_uri
from rlops.tracking.fetch import run_id_of
from tests.tracking.jobs import begun, deliver, is_gone, job, log_steps, run_folder, sender_of
from tests.tracking.server import wait_until
from tests.tracking.stores import client_for, history

FIVE_STEPS = [(step, 1) for step in range(5)]


def test_a_run_arrives_whole_through_a_killed_sender(folder, uri, tmp_path, monkeypatch):
    with job(abandoned := run_folder(tmp_path / "abandoned"), uri, "no sender"):
        deliver(abandoned, uri)
    for name in QUIET_ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "mlflow.py").write_text("raise SystemExit")
    tracker = begun(folder, uri, {"lr": "0.1"}, {"group": "vision"}, parent="a" * 32)
    log_steps(tracker, range(5))
    run_id, client = tracker.wait_for_run_id(180), client_for(uri)
    sender = sender_of(os.getpid())
    assert QUIET_ENVIRONMENT.items() <= sender.environ().items()
    assert sender.nice() > os.nice(0) or os.nice(0) == 19
    wait_until(lambda: "system/job_memory_megabytes" in client.get_run(run_id).data.metrics)

    log_steps(tracker, range(5, 3000))
    sender.kill()
    wait_until(lambda: is_gone(sender))
    tracker.set_tags({"late": "yes"})
    tracker.log_artifact(folder.config)
    assert tracker.close("finished")

    run = client.get_run(run_id)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "it's a; $run")
    assert run.data.params == {"lr": "0.1"}
    assert {"group": "vision", "late": "yes", "mlflow.parentRunId": "a" * 32}.items() <= run.data.tags.items()
    assert client.get_experiment(run.info.experiment_id).name == "tests"
    assert history(uri, run_id, "return") == [(step, 1) for step in range(3000)]
    assert [each.path for each in client.list_artifacts(run_id)] == ["config.yaml"]
    assert f"uri={uri}" in tracker.where()
    assert run_id in tracker.where()
    assert client.get_run(run_id_of(abandoned)).info.status == "KILLED"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, "stopped"), (signal.SIGKILL, "killed")])
def test_a_signal_to_the_process_group_leaves_the_true_status_and_no_process(folder, uri, number, status):
    with job(folder, uri) as launcher:
        run_id = wait_until(lambda: run_id_of(folder))
        sender = sender_of(launcher.pid)
        os.killpg(launcher.pid, number)
        assert launcher.wait(180) == (0 if status == "stopped" else -signal.SIGKILL)
    wait_until(lambda: is_gone(sender))
    run = client_for(uri).get_run(run_id)
    assert (run.info.status, run.data.tags["rlops.status"]) == ("KILLED", status)
    assert history(uri, run_id, "return") == FIVE_STEPS


def test_simultaneous_launches_share_one_fresh_store(tmp_path):
    uri = resolve_uri(None)
    folders = [run_folder(tmp_path / name) for name in "abc"]
    with job(folders[0], uri) as first, job(folders[1], uri) as second, job(folders[2], uri) as third:
        wait_until(lambda: all(map(run_id_of, folders)), 400)
        for each in (first, second, third):
            each.stdin.close()
        assert [each.wait(180) for each in (first, second, third)] == [0, 0, 0]
    runs = client_for(uri).search_runs(["1"])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert all(history(uri, run.info.run_id, "return") == FIVE_STEPS for run in runs)
    assert all((tmp_path / "runs").as_uri() in run.info.artifact_uri for run in runs)
    assert not (tmp_path / "mlruns").exists()


def test_a_server_that_hangs_keeps_neither_the_job_nor_a_sender(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rlops.tracking.tracker.STALL_S", 2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with job(run_folder(tmp_path / "orphaning"), uri) as launcher:
            orphan = sender_of(launcher.pid)
        tracker = begun(folder, uri)
        sender = sender_of(os.getpid())
        assert not tracker.close("finished")
        assert is_gone(sender)
        assert f"rlops tracking send '{folder.path}'" in capsys.readouterr().err
        wait_until(lambda: is_gone(orphan))


def test_a_sender_that_is_killed_while_the_job_waits_for_it_is_replaced(folder, uri):
    tracker = begun(folder, uri)
    sender = sender_of(os.getpid())
    sender.suspend()
    log_steps(tracker, range(5))
    threading.Timer(1, sender.kill).start()
    assert tracker.close("finished")
    assert client_for(uri).get_run(tracker.run_id).info.status == "FINISHED"

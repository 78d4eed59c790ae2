"""Against a real `mlflow server`."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import requests

from rlops.cli.tracking import main
from rlops.errors import ConfigError
from rlops.runs import checkpoints
from rlops.tracking.destination import QUIET_ENVIRONMENT, check_destination
from rlops.tracking.fetch import open_run, run_id_of
from rlops.tracking.spool import Spool
from tests.tracking.jobs import begun, deliver, is_gone, job, log_steps, run_folder, save_checkpoint
from tests.tracking.server import MlflowServer, free_port, wait_until
from tests.tracking.stores import client_for, history


def test_every_point_arrives_once_through_an_outage(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_SERVER_ALLOWED_HOSTS", "127.0.0.1:*")
    with MlflowServer(tmp_path / "server") as server:
        check_destination(server.uri, "tests")
        with pytest.raises(ConfigError, match="--allowed-hosts"):
            check_destination(server.uri.replace("127.0.0.1", "localhost"))
        uri = server.uri.replace("://", "://me:hunter2@")
        tracker = begun(folder, uri, {"tracking.uri": uri, "env.kwargs.password": "hunter2"})
        tracker.log_artifact(first := save_checkpoint(folder, 1))
        log_steps(tracker, range(2000))
        run_id = tracker.wait_for_run_id(180)
        wait_until(lambda: Spool(folder).progress().offset > 10_000)

        server.stop()
        log_steps(tracker, range(2000, 3000))
        tracker.log_artifact(save_checkpoint(folder, 2))
        tracker.log_artifact(folder.config)
        tracker.remove_artifact(first)
        stranded = run_folder(tmp_path / "stranded")
        short_job = begun(stranded, server.uri)
        log_steps(short_job, [1])
        assert not short_job.close("failed")
        wait_until(lambda: Spool(folder).log.read_text())

        server.start()
        log_steps(tracker, range(3000, 3100))
        tracker.log_metrics({"odd": float("nan"), "huge": float("inf")}, 1)
        assert tracker.close("finished")
        assert history(server.uri, run_id, "return") == [(step, 1) for step in range(3100)]
        run = client_for(server.uri).get_run(run_id)
        assert run.info.status == "FINISHED"
        assert tracker.where().startswith(f"{server.uri}/#/experiments/1/runs/{run_id}?")
        written = [path.read_text() for path in folder.spool.iterdir()]
        assert "hunter2" not in str([written, run.data.params, run.data.tags])

        assert "rlops tracking send" in capsys.readouterr().err
        assert main(["send", str(stranded.path)]) == 0
        assert client_for(server.uri).get_run(run_id_of(stranded)).info.status == "FAILED"
        assert history(server.uri, run_id_of(stranded), "return") == [(1, 1)]
        main(["send", str(stranded.path)])
        assert "Nothing is left to send" in capsys.readouterr().out

        shutil.rmtree(folder.path)
        download = open_run(run_id, server.uri)
        assert list(download.checkpoints.iterdir()) == [checkpoints.find(download, 2).path]


def test_the_ui_is_quiet_light_on_loopback_and_ends_on_ctrl_c(folder, uri):
    with job(folder, uri, "no sender"):
        deliver(folder, uri)
    client_for(uri).log_artifact(run_id_of(folder), folder.config)
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "rlops.tracking", "ui", f"port={port}", f"uri={uri}"]
    loud = {name: value for name, value in os.environ.items() if name not in QUIET_ENVIRONMENT}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=loud, process_group=0) as ui:
        try:
            assert any(f"{address}/#/experiments/1/runs?" in line for line in ui.stdout)
            (server,) = psutil.Process(ui.pid).children()
            (worker,) = server.children(recursive=True)
            assert QUIET_ENVIRONMENT.items() <= worker.environ().items()
            assert {each.laddr.ip for each in worker.net_connections()} == {"127.0.0.1"}
            assert client_for(address).get_run(run_id_of(folder)).info.status == "KILLED"
            query = {"run_uuid": run_id_of(folder), "path": "config.yaml"}
            assert requests.get(f"{address}/get-artifact", query).text == "seed: 1\n"
        finally:
            os.killpg(ui.pid, signal.SIGINT)
        assert ui.wait(60) == 0
        assert is_gone(server) and is_gone(worker)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["ui", "port={taken}"], "already in use.*such as port="),
        (["ui", "port=70000"], "from 1 to 65535"),
        (["ui", "prot=1"], "Did you mean port"),
        (["ui", "uri=./mlruns"], "file store"),
        (["sned"], "Did you mean send"),
        (["send"], "needs a run folder"),
        (["send", "nowhere"], "Name a run folder"),
    ],
)
def test_bad_arguments_are_refused(args, message):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match=message):
        main([arg.format(taken=taken.getsockname()[1]) for arg in args])


@pytest.mark.usefixtures("no_sender")
def test_send_leaves_a_running_job_to_its_sender(folder, uri):
    begun(folder, uri)
    with Spool(folder).sender_lock(), pytest.raises(ConfigError, match="in use by a job"):
        main(["send", str(folder.path)])

"""What surrounds training: the store, refusals, secrets and the terminal."""

import os
import pty
import select
import subprocess
import sys

import pytest

from rlops.tracking.destination import sqlite_uri
from tests.commands import ROOT, TINY, Command
from tests.tracking.server import MlflowServer, free_port
from tests.tracking.stores import client_for, fresh_store, history
from tests.training.drills import BATCH, ENV

PASSWORD, KEY = "hunter2-hunter2", "sk-0123456789abcdef"


def files_with_secrets(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files for secret in (PASSWORD, KEY) if secret.encode() in path.read_bytes()]


def test_training_outlasts_a_stopped_server_every_point_arrives_once_and_no_secret_does(drill):
    with MlflowServer(drill.folder / "server") as server:
        drill.uri = server.uri
        address = server.uri.replace("://", f"://me:{PASSWORD}@")
        drill.start(f"tracking.uri={address}", f"+env.kwargs.api_key={KEY}", "env.kwargs.pause_s=0.005")
        drill.command.until((drill.run.spool / "run.json").exists)
        run_id = drill.tracked().info.run_id
        drill.command.until(lambda: history(server.uri, run_id, "episodes"))
        server.stop()
        drill.trains(5)
        drill.command.until(lambda: (drill.run.spool / "sender.log").stat().st_size)
        server.start()
        drill.order("raise", how="always")
        drill.ends(1, "failed", "the simulator turned down ***")
        for key in ("episodes", "learner/entropy"):
            assert history(server.uri, run_id, key) == [
                (point["env_steps"], point[key]) for point in drill.points
            ]
    # The folder holds the run, the command's output, and the server's database and artifacts.
    assert any(server.artifacts.rglob("config.yaml"))
    assert not files_with_secrets(drill.folder)


def test_a_secret_that_the_env_prints_or_raises_is_masked_in_every_process(drill):
    key = f"env.kwargs.api_key={KEY}"
    (drill.post / "always-0").write_text("blurt")
    (drill.post / "always-1").write_text("blurt")
    masked = "logging in with ***"
    assert masked in drill.start(f"+{key}", "parallel=subprocess", f"stop.env_steps={BATCH}").wait().stdout
    drill.resume(key, "parallel=workers", "parallel.workers=1", f"stop.env_steps={2 * BATCH}").wait()
    assert masked in (drill.run.logs / "workers.log").read_text()

    evaluation = ("evaluate", drill.folder, f"run={drill.run.path}", key, "episodes=2")
    assert masked in Command(*evaluation, "workers=2").wait().stdout
    (drill.post / "always-0").write_text("raise")
    assert "turned down ***" in Command(*evaluation).wait(1).stderr
    check = Command("check", drill.folder, ENV, f"+env.kwargs.post={drill.post}", f"+{key}").wait(1)
    assert "turned down ***" in check.stdout
    assert not files_with_secrets(drill.folder)


def test_launches_at_once_share_one_fresh_store(tmp_path):
    uri = sqlite_uri(tmp_path / "fresh" / "mlflow.db")
    commands = [Command("launch", tmp_path, *TINY, f"tracking.uri={uri}") for _ in range(3)]
    for command in commands:
        command.wait()
    client = client_for(uri)
    runs = client.search_runs([client.get_experiment_by_name("rlops").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 3


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["tracking.uri=http://127.0.0.1:{port}"], "tracking.uri=http://127.0.0.1:"),
        (["env.id=CartPol-v1", "run.dir=deep/down/run"], "CartPole"),
        ([ENV, "run.dir=."], "needs the argument post"),
    ],
)
def test_a_refused_launch_leaves_no_folder_and_no_run(tmp_path, args, words):
    (tmp_path / "notes.txt").write_text("mine")
    command = Command("launch", tmp_path, *(each.format(port=free_port()) for each in args)).wait(2)
    assert words in command.stderr and "Traceback" not in command.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "store"]
    assert [each.name for each in client_for(command.uri).search_experiments()] == ["Default"]
    assert not command.descendants()


def read_until(terminal, words):
    shown = b""
    while words not in shown:
        assert select.select([terminal], [], [], 240)[0], shown
        shown += os.read(terminal, 65536)
    return shown


def test_a_terminal_gets_one_live_line_and_closing_it_stops_the_run_in_good_order(drill):
    drill.uri = fresh_store(drill.folder / "store")
    terminal, line = pty.openpty()
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "120"}
    arguments = [
        *TINY,
        "stop.env_steps=1e9",
        "stop.return_mean=null",
        "run.dir=run",
        f"tracking.uri={drill.uri}",
    ]
    # As a shell does, this makes the terminal the one whose closing sends SIGHUP.
    login = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"
    command = [sys.executable, "-c", login, sys.executable, "-m", "rlops.launch", *arguments]
    with subprocess.Popen(command, cwd=drill.folder, env=environment, stdin=line) as job:
        os.close(line)
        try:
            read_until(terminal, b" left")
            redrawn = read_until(terminal, b" left") + read_until(terminal, b" left")
            assert b"steps/s" in redrawn and b"\r" in redrawn and b"\n" not in redrawn
            os.close(terminal)
            assert job.wait(240) == 129
        finally:
            job.kill()
    assert drill.result["status"] == "stopped" and drill.has_status("stopped")
    assert drill.checkpoint.env_steps == drill.result["env_steps"]

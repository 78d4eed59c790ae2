"""The evaluate command on worker processes."""

import os
import signal
import time

import pyarrow.parquet as pq
import pytest

from tests.commands import Command
from tests.evaluation.support import ENVS, random_policies, rows_of, save_run, summary_of
from tests.tracking.stores import client_for


def test_any_number_of_workers_gives_the_same_episodes(tmp_path):
    save_run(tmp_path / "run", *random_policies(f"env.target={ENVS}:Noisy policy=lstm"))
    line = ("run=run", "episodes=50", "stochastic=true", f"hook={ENVS}:place")
    commands = {n: Command("evaluate", tmp_path, *line, f"workers={n}", f"out={n}") for n in (1, 2, 3)}
    for workers, command in commands.items():
        assert command.wait().descendants() == [] and command.stderr == ""
        out = tmp_path / str(workers)
        assert (out / "episodes.csv").read_bytes() == (tmp_path / "1" / "episodes.csv").read_bytes()
        steps = pq.read_table(out / "steps.parquet")
        assert len(steps) == sum(int(row["length"]) for row in rows_of(out)) == summary_of(out)["env_steps"]
        assert steps.drop("worker") == pq.read_table(tmp_path / "1" / "steps.parquet").drop("worker")
        places = {(index + 1, workers) for index in range(workers)} if workers > 1 else {(0, 0)}
        assert set(map(tuple, steps["worker"].to_pylist())) == places
    rows = rows_of(tmp_path / "1")
    assert len({row["return"] for row in rows}) == len(rows) == 50


def test_a_workers_death_fails_the_evaluation_and_its_folder_can_be_used_again(tmp_path):
    save_run(tmp_path / "run", *random_policies(f"env.target={ENVS}:Mix"))
    failed = Command("evaluate", tmp_path, "run=run", "workers=2", f"hook={ENVS}:die", "out=out").wait(1)
    assert "worker 2: a child process died of signal 9" in failed.stderr and "Traceback" not in failed.stderr
    assert failed.descendants() == [] and os.listdir(tmp_path / "out") == ["tracking"]
    Command("evaluate", tmp_path, "run=run", "out=out").wait()
    assert summary_of(tmp_path / "out")["return_mean"] == 21
    client = client_for(failed.uri)
    runs = client.search_runs([client.get_experiment_by_name("rlops").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED", "FAILED"]


def test_a_worker_masks_the_configs_secrets_and_closes_its_env(tmp_path):
    save_run(tmp_path / "run", *random_policies(f"env.target={ENVS}:Talkative"))
    line = ("run=run", "episodes=2", "workers=2", "+env.kwargs.password=hunter2hunter2")
    stdout = Command("evaluate", tmp_path, *line).wait().stdout
    assert stdout.count("logging out with") == 2 and "hunter2" not in stdout


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_command(tmp_path, number, code):
    save_run(tmp_path / "run", *random_policies(f"env.target={ENVS}:Stuck +env.kwargs.folder={tmp_path}"))
    command = Command("evaluate", tmp_path, "run=run", "workers=2")
    try:
        command.until(lambda: len(list(tmp_path.glob("stuck-*"))) == 2)
        os.kill(command.pid, number)
        command.wait(code)
        deadline = time.monotonic() + 120
        while command.descendants() and time.monotonic() < deadline:
            time.sleep(0.2)
        assert command.descendants() == []
    finally:
        command.kill()

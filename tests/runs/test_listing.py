"""`rlops runs`, and the runs that a sweep's folder stands for."""

import json
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from rlops.cli.main import main
from rlops.errors import ConfigError
from rlops.runs.folder import Result, RunFolder, write_json, write_result
from rlops.runs.points import append_point
from rlops.runs.sweeps import best_run, runs_to_compare
from tests.commands import ROOT


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def begun(path, config="seed: 0\n"):
    folder = RunFolder(Path(path))
    folder.path.mkdir(parents=True)
    folder.config.write_text(config)
    folder.plan.touch()
    return folder


def reported(path, file, **report):
    """A sweep or a search that was made in /gone, with a folder for each run that began."""
    folder = begun(path)
    folder.search.touch()
    for each in report.get("jobs") or report["trials"]:
        if each["status"] != "not run":
            begun(folder.path / Path(each["run_dir"]).name)
    write_json(folder.path / file, {"format_version": 1, **report})
    return folder


def row(index, status, score, **more):
    about = {"settings": f"seed={index}", "status": status, "run_dir": f"/gone/{index}", "env_steps": 100}
    return about | {"score": score, "return_mean": 5.0, "mlflow_run_id": f"id{index}", **more}


def sweep(path="runs/sweep", last="failed"):
    jobs = [row(1, "finished", 0.25, rank=1), row(0, "finished", 0.5, rank=2), row(2, last, None, rank=None)]
    return reported(path, "sweep.json", jobs=jobs)


def listed(capsys, *args):
    assert main(["runs", "--json", *args]) == 0
    found = json.loads(capsys.readouterr().out)
    return {each["run"]: (each["status"], each["env_steps"], each["score"]) for each in found}


def test_the_table_has_each_run_with_the_newest_last(capsys):
    for name, time in (("b", 1e9), ("a", 2e9)):
        write_result(folder := begun(f"runs/{name}"), Result("finished", env_steps=12_000, score=time / 1e9))
        os.utime(folder.result, (time, time))
    begun(f"runs/mlflow-artifacts/{'a' * 32}/artifacts")
    Path("runs/evaluations/one").mkdir(parents=True)
    assert main(["runs"]) == 0
    heads, *rows = map(str.split, capsys.readouterr().out.splitlines())
    assert heads == ["run", "updated", "status", "env", "steps", "score"]
    assert [[each[0], *each[3:]] for each in rows] == [
        ["runs/b", "finished", "12,000", "1"],
        ["runs/a", "finished", "12,000", "2"],
    ]


def test_a_run_without_a_result_is_running_only_while_its_job_holds_the_lock(capsys):
    folder = begun("runs/live")
    append_point(folder.metrics, 100, {"return_mean": 7.5})
    append_point(folder.metrics, 200, {"episodes": 3})
    with FileLock(folder.lock):
        assert listed(capsys) == {"runs/live": ("running", 200, 7.5)}
    assert listed(capsys) == {"runs/live": ("killed", 200, 7.5)}


def test_a_return_is_not_shown_as_a_score_of_another_kind(capsys):
    folder = begun("runs/one", "score: {metric: info/won}\n")
    append_point(folder.metrics, 100, {"return_mean": 7.5})
    assert listed(capsys)["runs/one"][2] is None
    append_point(folder.metrics, 200, {"return_mean": 8.0, "score": 0.5})
    assert listed(capsys)["runs/one"][2] == 0.5


def test_old_linked_and_damaged_runs_are_all_listed(capsys):
    begun("runs/damaged").result.write_text("{")
    Path("runs/old").symlink_to(ROOT / "tests/fixtures/run-format-1")
    Path("runs/loop").symlink_to(".")
    assert listed(capsys) == {
        "runs/damaged": ("unreadable", None, None),
        "runs/old": ("finished", 21504, pytest.approx(161.15)),
    }


def test_no_runs_is_no_error_and_a_wrong_folder_is(capsys):
    assert main(["runs"]) == 0 and "No runs in" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="rnus is not a folder"):
        main(["runs", "rnus"])


def test_a_sweep_is_one_line_until_it_is_named(capsys):
    sweep(), sweep("runs/cut", last="not run")
    assert listed(capsys) == {"runs/sweep": ("finished", 300, 0.25), "runs/cut": ("stopped", 300, 0.25)}
    assert listed(capsys, "runs/sweep") == {
        "runs/sweep/1": ("finished", 100, 0.25),
        "runs/sweep/0": ("finished", 100, 0.5),
        "runs/sweep/2": ("failed", 100, None),
    }


def test_a_moved_sweep_gives_its_best_run_and_its_finished_ones():
    sweep("sweep")
    assert (best_run("sweep"), runs_to_compare("sweep")) == ("sweep/1", ["sweep/1", "sweep/0"])
    assert (best_run("sweep/0"), runs_to_compare("sweep/0")) == ("sweep/0", ["sweep/0"])
    shutil.rmtree("sweep/1")
    assert best_run("sweep") == "id1"


def test_a_search_is_compared_on_its_fresh_seeds():
    trials = [row(0, "pruned", 9.0), row(1, "finished", 8.0), row(2, "finished", 7.0)]
    reported("lucky", "summary.json", trials=trials, best={"trial": 1})
    assert runs_to_compare("lucky") == ["lucky/1", "lucky/2"]
    trials += [row(index, "finished", 6.0, is_rerun=True) for index in (3, 4)]
    reported("checked", "summary.json", trials=trials, best={"trial": 2})
    assert (best_run("checked"), runs_to_compare("checked")) == ("checked/2", ["checked/3", "checked/4"])


def test_a_sweep_with_nothing_to_give_is_refused():
    reported("failed", "sweep.json", jobs=[row(0, "failed", None, rank=None)])
    with pytest.raises(ConfigError, match="has no best run"):
        best_run("failed")
    with pytest.raises(ConfigError, match="has no finished run"):
        runs_to_compare("failed")
    Path("failed/sweep.json").write_text("[]")
    with pytest.raises(ConfigError, match=r"sweep\.json cannot be read"):
        best_run("failed")
    Path("failed/sweep.json").unlink()
    with pytest.raises(ConfigError, match="has not ended"):
        best_run("failed")

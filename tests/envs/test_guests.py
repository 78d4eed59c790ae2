"""An env's own habits do not disturb training, checking or evaluation, or the message says why."""

import json

import pytest

from tests.commands import TINY, Command, points_of, result_of, train
from tests.envs.quick_runs import guest
from tests.tracking.stores import client_for


def evaluated(folder, run, *args, code=0):
    command = Command("evaluate", folder, f"run={run}", "episodes=2", "out=scored", *args).wait(code)
    return command if code else json.loads((folder / "scored/summary.json").read_text())


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("ParsesArguments", "vector"),
        ("Differentiates", "vector"),
        ("Differentiates", "subprocess"),
        ("InDoubles", "vector"),
        ("OwnMasks", "vector"),
    ],
)
def test_it_trains_is_checked_and_is_evaluated(tmp_path, name, strategy):
    train(tmp_path, *guest(name), *TINY, f"parallel={strategy}", "parallel.envs_per_worker=4")
    assert result_of(tmp_path)["return_mean"] == 12
    assert evaluated(tmp_path, "run")["return_mean"] == 12
    assert "No problems" in Command("check", tmp_path, *guest(name)).wait().stdout


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (guest("ParsesArguments", required=True), "an env sees no arguments in sys.argv"),
        (guest("ReadsFile"), "No such file or directory: 'pay.txt'"),
        (guest("StartsOnce"), "parallel=workers, with parallel.envs_per_worker=1"),
        (guest("WithText"), "env.drop_keys=[task.words]"),
        ([*guest("WithText"), "env.drop_keys=[tsak]"], "Did you mean task?"),
        (guest("Shows", space="cell", value=3), "holds 3, which is not in Discrete(3)"),
        (guest("Shows", space="cell", value=1.5), "holds 1.5, which is not in Discrete(3)"),
        (guest("Shows", space="image", value="[[0,1,256],[0,0,0]]"), "holds 256"),
        (guest("Shows", space="image", value="[[0,1],[2,3],[4,5]]"), "has shape (3, 2), not (2, 3)"),
        ([*guest("Timer"), "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit}]"], "max_episode_steps"),
    ],
)
def test_an_env_that_cannot_be_used_exits_2_and_leaves_no_run(tmp_path, args, words):
    assert words in train(tmp_path, *args, *TINY, "parallel=vector", code=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_mask_that_allows_nothing_is_an_error(tmp_path):
    assert "no legal action" in train(tmp_path, *guest("OwnMasks", empty=True), *TINY, code=1).stderr


@pytest.mark.parametrize("strategy", ["vector", "subprocess"])
def test_envs_that_live_together_have_different_indices(tmp_path, strategy):
    args = (f"parallel={strategy}", "parallel.envs_per_worker=4", "evaluation.every_steps=256")
    train(tmp_path, *guest("TakesPort", ports=tmp_path), *TINY, *args, "evaluation.episodes=4")
    assert points_of(tmp_path)[-1]["evaluation/return_mean"] == 12


def test_evaluation_from_another_folder_says_where_the_run_was_trained(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "pay.txt").write_text("3")
    train(home, *guest("ReadsFile"), *TINY)
    assert f"launched from {home}" in evaluated(tmp_path, home / "run", code=1).stderr


@pytest.mark.parametrize("strategy", ["vector", "subprocess"])
def test_an_env_s_own_mlflow_metric_reaches_its_run(tmp_path, strategy):
    uri = train(tmp_path, *guest("Logs"), *TINY, f"parallel={strategy}", "parallel.envs_per_worker=2").uri
    assert client_for(uri).get_run(result_of(tmp_path)["mlflow_run_id"]).data.metrics["fuel"] == 3.5
    assert {each.name for each in tmp_path.iterdir()} == {"run", "store"}

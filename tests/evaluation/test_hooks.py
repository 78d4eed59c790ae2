import csv
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from rlops.errors import Failure
from rlops.evaluation.evaluator import Episode
from rlops.evaluation.hooks import HookRecorder, Step, join_parts
from rlops.evaluation.plots import plot_hook
from rlops.evaluation.summary import episode_row, write_csv


def run_hook(folder, returned, episode=0):
    """One block of one episode, in which the hook returns each of `returned` in turn."""
    log = HookRecorder(lambda env, step: env, folder, episode)
    for t, each in enumerate(returned):
        log.call(each, Step(episode, t, 0, *[None] * 7))
    log.close()
    return log.summary(episode)


def joined(folder):
    join_parts(folder, folder / "steps.parquet")
    return pq.read_table(folder / "steps.parquet").to_pydict()


def test_keys_may_come_and_go_and_widen(tmp_path):
    run_hook(tmp_path, [{"n": 0.5, "hit": 2, "deep": {"x": torch.tensor(1.0)}, "late": True}], episode=10)
    run_hook(tmp_path, [None, {"n": np.int8(1), "hit": True, "late": None, "t": "mine"}], episode=9)
    assert joined(tmp_path) == {
        "episode": [9, 9, 10],
        "t": [0, 1, 0],
        "n": [None, 1, 0.5],
        "hit": [None, 1, 2],
        "late": [None, None, True],
        "hook_t": [None, "mine", None],
        "deep.x": [None, None, 1],
    }
    assert [path.name for path in tmp_path.iterdir()] == ["steps.parquet"]


def test_an_array_is_kept_as_it_was_at_its_step(tmp_path):
    buffer = np.zeros(2)
    run_hook(tmp_path, ({"at": np.add(buffer, 1, out=buffer)} for _ in range(2)))
    assert joined(tmp_path)["at"] == [[1, 1], [2, 2]]


def test_an_episodes_summary_passes_over_gaps(tmp_path):
    summary = run_hook(
        tmp_path, [{"x": 1, "mood": "calm"}, {"x": np.nan}, {"x": 5, "mood": "wild"}, {"x": 3}, None]
    )
    assert summary == {"x": {"mean": 3, "min": 1, "max": 5, "sum": 9, "last": 3}, "mood": {"last": "wild"}}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([3], "returned a int in episode 0 at step 0"),
        ([None, {"it": object()}], "as it in episode 0 at step 1"),
        ([{"it": 1}, {"it": "one"}], "values of it do not fit"),
    ],
)
def test_what_cannot_be_stored_fails_by_name(tmp_path, returned, message):
    with pytest.raises(Failure, match=message):
        run_hook(tmp_path, returned)


def test_memory_stays_flat(tmp_path):
    def peak(steps, episode):
        tracemalloc.start()
        run_hook(tmp_path, ({"wide": np.full(2000, 0.5)} for _ in range(steps)), episode)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(100, 0) * 1.5 > peak(600, 1)
    join_parts(tmp_path, tmp_path / "steps.parquet")
    written = pq.ParquetFile(tmp_path / "steps.parquet").metadata
    assert written.num_rows == 700 and written.num_row_groups > 1


def test_users_text_stays_text_in_the_csv_and_the_plot(tmp_path):
    hook = run_hook(tmp_path, [{"$\\frac$": -1.5, "said": '@SUM(1),"two"\nlines'}])
    write_csv(
        tmp_path / "rows.csv", [episode_row(Episode(0, 1, "=1+1", {"=a": -2.0}, 1, "terminated", hook), True)]
    )
    with (tmp_path / "rows.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["task"], row["return.=a"], row["hook.said.last"]) == (
        "'=1+1",
        "-2.0",
        '\'@SUM(1),"two"\nlines',
    )
    joined(tmp_path)
    plot_hook(tmp_path / "hook.png", "$\\frac$", tmp_path / "steps.parquet", 1)
    assert (tmp_path / "hook.png").stat().st_size > 1000

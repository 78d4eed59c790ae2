import errno
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.errors import ConfigError
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from rlops.utils import write_atomically


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path)


def save(run, step, score=None):
    def write(folder):
        for name in ("weights", "optimizer"):
            (folder / name).write_text(f"{name} at {step}")

    return checkpoints.save(run, step, score, write)


def names(run):
    return sorted(path.name for path in run.checkpoints.iterdir())


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.none() | st.integers(-3, 3), min_size=1, max_size=8), st.integers(1, 3))
def test_the_last_few_and_the_best_are_kept(scores, keep):
    steps = [7**power for power in range(len(scores))]
    scored = [(score, step) for score, step in zip(scores, steps, strict=True) if score is not None]
    best = max(scored)[1] if scored else steps[-1]
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(Path(scratch))
        for step, score in zip(steps, scores, strict=True):
            checkpoints.prune(run, keep, save(run, step, score))
        assert [int(name[5:]) for name in names(run)] == sorted({*steps[-keep:], best})
        assert checkpoints.find(run).env_steps == steps[-1]
        assert checkpoints.find(run, "best").env_steps == best


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(["weights", "optimizer"]), st.integers(0, 11), st.integers(0, 7))
def test_any_flipped_bit_is_noticed(name, byte, bit):
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(Path(scratch))
        earlier, path = save(run, 1), save(run, 2).path / name
        content = bytearray(path.read_bytes())
        content[byte] ^= 1 << bit
        path.write_bytes(content)
        assert checkpoints.find(run) == earlier


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("weights", None, "weights is missing"),
        ("weights", "", "weights does not match"),
        ("optimizer", "optimizer at 1", "optimizer does not match"),
        ("manifest.json", None, "manifest.json cannot be read"),
        ("manifest.json", '{"format_ver', "manifest.json cannot be read"),
        ("manifest.json", "[]", "manifest.json cannot be read"),
    ],
)
def test_a_damaged_one_is_passed_over_aloud(run, capsys, name, content, words):
    earlier, path = save(run, 1, 0), save(run, 2, 5).path / name
    path.unlink() if content is None else path.write_text(content)
    assert checkpoints.find(run) == checkpoints.find(run, "best") == earlier
    assert words in capsys.readouterr().err
    with pytest.raises(ConfigError, match="no whole checkpoint"):
        checkpoints.find(run, 2)


def test_a_resumed_run_replaces_the_damaged_ones_ahead_of_it(run):
    for step in (1, 2, 3):
        damaged = save(run, step, step)
        if step > 1:
            (damaged.path / "weights").unlink()
    again = save(run, 2, 0)
    assert checkpoints.prune(run, 3, again) == [damaged.path]
    assert checkpoints.find(run) == again


def test_a_damaged_one_never_takes_the_place_of_a_whole_one(run):
    best = save(run, 1, 5)
    (save(run, 2, 9).path / "weights").write_text("torn")
    checkpoints.prune(run, 1, save(run, 3, 0))
    assert checkpoints.find(run, "best") == best


def test_a_save_that_fails_leaves_things_as_they_were(run):
    def write(folder):
        (folder / "weights").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    good = save(run, 1)
    with pytest.raises(OSError, match="No space"):
        checkpoints.save(run, 2, None, write)
    assert names(run) == [good.path.name]
    assert checkpoints.find(run) == good


def test_what_a_kill_left_is_ignored_and_then_cleared(run):
    good = save(run, 1)
    for leftover in (".partial", ".removing"):
        (run.checkpoints / leftover).mkdir()
        (run.checkpoints / leftover / "stale").touch()
    assert checkpoints.find(run) == good
    newer = save(run, 2)
    assert names(run) == [good.path.name, newer.path.name]
    assert not (newer.path / "stale").exists()


def test_a_step_is_found_by_number_and_a_wrong_one_lists_the_others(run):
    first, _ = save(run, 10), save(run, 20)
    assert checkpoints.find(run, 10) == first
    with pytest.raises(ConfigError, match="has: 10, 20"):
        checkpoints.find(run, 15)


def test_a_newer_format_is_refused_and_not_taken_for_damage(run):
    save(run, 1)
    manifest = save(run, 2).path / checkpoints.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(ConfigError, match="Upgrade rlops"):
        checkpoints.find(run)


def test_a_file_keeps_its_old_content_if_the_new_cannot_be_written(tmp_path):
    path = tmp_path / "result.json"
    write_atomically(path, "old")
    with pytest.raises(UnicodeEncodeError):
        write_atomically(path, "new \ud800")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def save_ranked(run, step, score, ranked_by):
    def write(folder):
        (folder / checkpoints.PROGRESS).write_text(json.dumps({"ranked_by": ranked_by} if ranked_by else {}))

    checkpoints.prune(run, 1, checkpoints.save(run, step, score, write))
    return checkpoints.find(run, "best").env_steps


def test_only_scores_of_one_kind_are_compared_and_the_best_of_each_is_kept(run):
    saves = [(9, "max a"), (5, "max a"), (None, "min b"), (-2, "min b"), (-3, "min b"), (7, "max a")]
    assert [save_ranked(run, step, *each) for step, each in enumerate(saves, 1)] == [1, 1, 1, 4, 4, 1]
    assert [int(name[5:]) for name in names(run)] == [1, 4, 6]


@pytest.mark.parametrize("evaluated, best", [(True, 1), (False, 2)])
def test_a_score_of_release_1_is_compared_only_if_it_is_an_evaluations(run, evaluated, best):
    name = "evaluation/return_mean" if evaluated else "return_mean"
    run.metrics.write_text(json.dumps({"env_steps": 1, name: 9.0}) + "\n")
    save_ranked(run, 1, 9.0, None)
    assert save_ranked(run, 2, 5.0, f"max {name}") == best
    assert len(names(run)) == 2

"""metrics.jsonl is changed at its end alone."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.runs import points
from rlops.runs.points import append_point, drop_points_after, insert_point, read_points


def write(file, steps):
    file.write_text("")
    for step in steps:
        append_point(file, step, {"return": step})


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.sets(st.integers(0, 12)), st.integers(0, 12), st.sampled_from(["", '{"env_st']))
def test_points_are_inserted_and_dropped_in_order(tmp_path_factory, steps, at, half_line):
    file = tmp_path_factory.mktemp("run") / "metrics.jsonl"
    expected = {step: {"return": step} for step in sorted(steps)}
    write(file, expected)
    file.write_text(file.read_text() + half_line)
    insert_point(file, at, {"late": 1})
    expected[at] = expected.get(at, {}) | {"late": 1}
    assert [json.loads(line)["env_steps"] for line in file.read_text().splitlines()] == sorted(expected)
    assert read_points(file) == expected
    file.write_text(file.read_text() + half_line)
    drop_points_after(file, at)
    append_point(file, 99, {})
    assert read_points(file) == {step: each for step, each in expected.items() if step <= at} | {99: {}}


def test_a_late_point_reads_only_the_lines_after_it(tmp_path, monkeypatch):
    write(file := tmp_path / "metrics.jsonl", range(1000))
    parsed, parse = [], points._parsed
    monkeypatch.setattr(points, "_parsed", lambda line: parsed.append(line) or parse(line))
    insert_point(file, 998, {"late": 1})
    assert len(set(parsed)) == 3

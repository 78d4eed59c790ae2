from dataclasses import field

import pytest

from rlops.config.loading import parse_arguments
from rlops.config.types import Count, section
from tests.config.support import refusal


@section
class Arguments:
    run: str | None = None
    runs: list[str] = field(default_factory=list)
    episodes: Count = 10
    explore: bool = False


def test_own_keys_are_typed_and_the_configs_are_left_over(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    leftovers = ["env=single", "+env.kwargs.note=a b", "run.name=x"]
    args = ["run=1e5", "runs=[~/été 1, 007]", "episodes=1e3", "explore=yes", *leftovers]
    expected = Arguments(run="1e5", runs=["/home/me/été 1", "007"], episodes=1000, explore=True)
    options, others = parse_arguments(Arguments, args)
    assert (options, list(map(str, others))) == (expected, leftovers)
    assert parse_arguments(Arguments, ["runs=one"]) == (Arguments(runs=["one"]), [])


@pytest.mark.parametrize(
    ("arg", "expected"),
    [
        ("episode=3", "Did you mean episodes?"),
        ("env.idd=X", "Did you mean env.id?"),
        ("episodes=0", "episodes=0: should be greater"),
        ("runs=a,b", "runs=[a,b]"),
        ("runs/first", "not key=value"),
        ("-m", "training runs only"),
    ],
)
def test_refusals(arg, expected):
    assert expected in refusal(parse_arguments, Arguments, [arg])

import re

import pytest

from rlops.cli.launch import config_for
from rlops.config.overrides import parse_command_line
from rlops.search.study import study_for, sweep_settings
from tests.config.support import refusal


def jobs_of(*args):
    return study_for(["-m", *args], config_for).jobs


@pytest.mark.parametrize("search", ["none", "grid"])
def test_jobs_are_the_product_of_the_values(tmp_path, search):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/own.yaml").write_text("run: {name: é x}")
    own = ("--config-dir", str(tmp_path), "experiment=own", f"search={search}")
    jobs = jobs_of("algo.num_epochs=1,2", *own, "algo.lr=1e-4,3e-4")
    assert [(each.algo.num_epochs, each.algo.lr) for each in jobs] == [
        (1, 1e-4),
        (1, 3e-4),
        (2, 1e-4),
        (2, 3e-4),
    ]
    assert {each.run.name for each in jobs} == {"é x"}


def test_the_last_value_of_a_key_wins():
    assert [each.seed for each in jobs_of("seed=0,1", "seed=7")] == [7]
    assert [each.seed for each in jobs_of("seed=7", "seed=0,1")] == [0, 1]


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("seed=range(1,7,2)", ["1", "3", "5"]),
        ("seed=choice(4,5)", ["4", "5"]),
        ("algo=glob(*po)", ["appo", "ppo"]),
        ("policy.hidden=[64,64],[8]", ["[64,64]", "[8]"]),
        ("run.name='a,b', it's", ["'a,b'", "it's"]),
        ("env.target=a:B,c:D", ["a:B", "c:D"]),
        ("run.name=choice('a,b',c)", ["'a,b'", "c"]),
        ("+env.kwargs.x={a:1,b:2},{}", ["{a:1,b:2}", "{}"]),
    ],
)
def test_sweep_syntax(override, values):
    key = override.partition("=")[0]
    settings = sweep_settings(parse_command_line(["--multirun", override]))
    assert settings == [{key.lstrip("+"): value} for value in values]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["seed=0,"], "a sweep as a,b,c"),
        (["seed=range(0)"], "has no values"),
        (["seed=interval(0,1)"], "not a list of values"),
        (["seed=glob(*)"], "group's options"),
        (["seed=range(1000000000000)"], "more than 1000 jobs"),
        (["seed=range(40)", "algo.num_epochs=range(1,40)"], "more than 1000 jobs"),
    ],
)
def test_bad_sweeps(args, expected):
    assert expected in refusal(jobs_of, *args)


def test_all_jobs_read_the_same_time():
    (folder,) = {each.run.dir for each in jobs_of("seed=0,1", "hydra.sweep.dir=/out/${now:%S.%f}")}
    assert re.fullmatch(r"/out/\d\d\.\d{6}", folder)

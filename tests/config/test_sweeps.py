import re

import pytest

from rlops.config.loading import load_config
from rlops.config.sweeps import expand_sweep
from tests.config.support import refusal


def test_no_flag_no_sweep():
    assert expand_sweep(["seed=0,1"]) is None


def test_jobs_are_the_product_of_the_values(tmp_path):
    jobs = expand_sweep(
        ["seed=0,1", "-m", "--config-dir", str(tmp_path), "algo.lr=1e-4,3e-4", "run.name=é x"]
    )
    configs = [load_config(job) for job in jobs]
    assert [(c.seed, c.algo.lr) for c in configs] == [(0, 1e-4), (0, 3e-4), (1, 1e-4), (1, 3e-4)]
    assert {c.run.name for c in configs} == {"é x"}
    assert all(f"--config-dir={tmp_path}" in job for job in jobs)


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("seed=range(1,7,2)", ["1", "3", "5"]),
        ("seed=choice(4,5)", ["4", "5"]),
        ("algo=glob(*po)", ["appo", "ppo"]),
        ("policy.hidden=[64,64],[8]", ["[64,64]", "[8]"]),
        ("run.name='a,b', it's", ["'a,b'", "it's"]),
        ("run.name=choice('a,b',c)", ["'a,b'", "c"]),
        ("+env.kwargs.x={a:1,b:2}", ["{a:1,b:2}"]),
    ],
)
def test_sweep_syntax(override, values):
    key = override.partition("=")[0]
    assert expand_sweep(["--multirun", override]) == [[f"{key}={value}"] for value in values]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["seed=0,"], "empty value"),
        (["seed=range(0)"], "empty value"),
        (["seed=interval(0,1)"], "not a list of values"),
        (["seed=glob(*)"], "group's options"),
        (["seed=range(1000000000000)"], "more than 1000 jobs"),
        (["seed=range(40)", "algo.num_epochs=range(1,40)"], "more than 1000 jobs"),
    ],
)
def test_bad_sweeps(args, expected):
    assert expected in refusal(expand_sweep, ["-m", *args])


def test_all_jobs_read_the_same_time():
    jobs = expand_sweep(["-m", "seed=0,1", "hydra.sweep.dir=/out/${now:%S.%f}"])
    assert len({load_config(job).run.dir for job in jobs}) == 1
    assert re.fullmatch(r"/out/\d\d\.\d{6}", load_config(jobs[0]).run.dir)

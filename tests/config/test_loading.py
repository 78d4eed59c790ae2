import subprocess
import sys

import pytest

from rlops.cli.launch import help_text
from rlops.config.composition import EXPERIMENT, GROUPS, group_options
from rlops.config.loading import load_config, resume_source
from tests.config.support import load, refusal


@pytest.mark.parametrize(("group", "option"), [(g, o) for g in GROUPS for o in group_options(g)])
def test_every_choice_loads(group, option):
    assert getattr(load(f"{group}={option}"), group).name == option
    assert option in help_text()


def test_every_experiment_loads_and_changes_something():
    configs = [load(), *(load(f"experiment={name}") for name in group_options(EXPERIMENT))]
    assert all(configs.count(config) == 1 for config in configs)


def test_loading_leaves_no_files_and_imports_nothing_heavy(tmp_path):
    script = (
        "import sys, rlops.config.resume, rlops.plan.planner, rlops.config.loading as loading;"
        "loading.load_config([]); print({'ray', 'torch', 'gymnasium', 'mlflow'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")
    assert list(tmp_path.iterdir()) == []


def test_an_example_brings_its_threshold_and_tasks():
    assert load("env=batched").stop.return_mean == 450
    assert load("env=batched stop.return_mean=null").stop.return_mean is None
    chain = load("env=task_switching")
    assert (chain.env.example, chain.env.target, chain.tasks.name) == ("chain", None, "round_robin")
    assert list(chain.tasks.pool) == ["small_prize", "big_prize"]
    assert load("env=task_switching tasks=phases +tasks.pool.a.prize=3").tasks.pool == {"a": {"prize": 3}}
    assert load("env=task_switching tasks=none").tasks.pool == {}


@pytest.mark.parametrize("kind", ["single", "batched", "task_switching"])
@pytest.mark.parametrize("own", ["env.id=Mine-v0", "env.target=pkg.envs:Mine"])
def test_nothing_of_an_example_reaches_the_users_env(kind, own):
    config = load(f"env={kind} {own}")
    assert (config.env.example, config.env.model.target, config.stop.return_mean) == (None, None, None)
    assert config.env.kwargs == config.tasks.pool == {}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("paralel=workers", "Did you mean parallel?"),
        ("parallel=worker", "Did you mean workers?"),
        ("parallel.worker=2", "Did you mean parallel.workers?"),
        ("+parallel.worker=2", "Did you mean parallel.workers?"),
        ("stop={env_step:5}", "Did you mean stop.env_steps?"),
        ("+policies.red.frozn=true", "Did you mean policies.red.frozen?"),
        ("+policies.red.network.hiden=[8]", "Did you mean policies.red.network.hidden?"),
        ("lr=0.1", "Did you mean algo.lr?"),
        ("policy.activation=rleu", "Did you mean relu?"),
        ("env=CartPole-v1", "goes in env.id"),
        ("env.example=cartpol", "Did you mean cartpole?"),
        ("env.kwargs.size=8", "write +env.kwargs.size="),
        ("algo=dqn algo.lambda_=0.9", "not a setting of algo=dqn"),
        ("policy.cell_size=8", "not a setting of policy=mlp"),
        ("policy=lstm policy.cell_size=null", "needs policy.cell_size"),
        ("tasks.window=8", "not a setting of tasks=none"),
        ("parallel.budget_s=5", "set parallel=auto"),
        ("parallel.cpus_per_env_process=0.1", "set parallel=subprocess"),
        ("env.model.max_wait_ms=5", "set env.model.host=shared"),
        ("seed.x=1", "seed is one value"),
        ("--seed 1", "key=value"),
        ("seed = 1", "no space around"),
        ("seed=0,1", "add -m"),
        ("seed=range(3)", "Add -m"),
        ("stop.env_steps=", "has no value"),
        ("stop.env_steps=0", "stop.env_steps=0: should be greater than or equal to 1"),
        ("stop.env_steps=1.5", "whole number"),
        ("stop.env_steps=1e400", "stop.env_steps"),
        ("stop.minutes=-1", "stop.minutes=-1: should be greater than 0"),
        ("parallel.workers=yes", "not true or false"),
        ("algo.lr=0", "algo.lr=0: should be greater than 0"),
        ("algo.lr=nan", "algo.lr=nan"),
        ("algo.lr=inf", "finite"),
        ("algo.lr=[[5,0.1],[0,0.2]]", "steps that rise from 0"),
        ("+env.kwargs.mass=NaN", "env.kwargs.mass=nan"),
        ("policy.hidden=[64,0]", "policy.hidden.1=0"),
        ("policy.hidden=[64, 64]", "not key=value"),
        ("policy.hidden=[64", "write a list as [a,b]"),
        ("~seed", "seed is missing"),
        ("run.name=???", "needs a value"),
        ("run.name=${HOME}", "${oc.env:NAME}"),
        ("run.name=${run.name}", "run.name"),
        ("run.name=${", "run.name"),
        ("env.target=my_env.py", "path/file.py:Name"),
        ("env.target=missing.py:Env", "there is no file"),
        ("+policies.a.network.target=missing.py:Net", "policies.a.network.target"),
        ("resume=missing", "neither a run folder nor"),
        ("--config-dir missing", "no such folder"),
        ("+env.kwargs.x=" + "[" * 30 + "]" * 30, "20 levels"),
        ("+env.kwargs" + ".x" * 30 + "=1", "20 levels"),
    ],
)
def test_refusals_name_the_key_and_the_remedy(line, expected):
    assert expected in refusal(load, line)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("stop.env_steps=1e6", "stop.env_steps=1000000"),
        ("stop.env_steps=1_000", "stop.env_steps=1000"),
        ("env.normalize_obs=on dry_run=No", "env.normalize_obs=true"),
        ("stop.return_mean=off checkpoint.every_s=None", "stop.return_mean=null checkpoint.every_s=null"),
        ("+env.kwargs.wind=off", "+env.kwargs.wind=false"),
        ("gpu=off", "gpu=none"),
        ("gpu.name=all", "gpu=all"),
        ("+seed=3 ++algo.lr=.5 +algo=ppo", "seed=3 algo.lr=0.5"),
        ("policy.hidden=32", "'policy.hidden=[ 32 ]'"),
        ("+env.kwargs.a=1 +env.kwargs.b=2 ~env.kwargs.a", "env.kwargs={b:2}"),
        ("seed=4 run.name=s${seed}", "seed=4 run.name=s4"),
    ],
)
def test_spellings_of_the_same_config(typed, clean):
    assert load(typed) == load(clean)


@pytest.mark.parametrize(
    "text",
    [
        "café au lait",
        "a=b",
        "http://h:1/p?x=1&y=(2)",
        "$HOME; `id`",
        'it\'s "so"',
        "C:\\new\\x",
        "007",
        "~/x",
    ],
)
def test_text_arrives_unchanged(text):
    config = load_config([f"run.name={text}", f"+env.kwargs.note={text}", f"+tracking.tags.t={text}"])
    assert config.run.name == config.env.kwargs["note"] == config.tracking.tags["t"] == text


def test_paths_become_absolute(tmp_path, monkeypatch):
    folder = tmp_path / "mes données"
    folder.mkdir()
    (folder / "e.py").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    run_id = "1234567890123456789012345678e012"
    config = load(
        "env.target=e.py:E 'env.model.target=~/mes données/e.py:net' policy.target=pkg.nets:Net "
        f"run.dir=~/out resume=. +policies.a.load=.. +policies.b.load={run_id}"
    )
    assert (config.env.target, config.env.model.target) == (f"{folder}/e.py:E", f"{folder}/e.py:net")
    assert (config.policy.target, config.run.dir) == ("pkg.nets:Net", f"{tmp_path}/out")
    assert config.resume == resume_source(["seed=1", "resume=."]) == str(folder)
    assert [entry.load for entry in config.policies.values()] == [str(tmp_path), run_id]
    assert resume_source([f"resume={run_id}"]) == run_id
    assert resume_source(["seed=1"]) is None
    assert "is empty" in refusal(resume_source, ["resume="])


def test_a_refusal_shows_no_secret():
    for line in ("+env.kwargs.api_key=hunter2,x", "tracking.uri=http://me:hunter2@h/a,b", "--token=hunter2"):
        assert "hunter2" not in refusal(load, line)

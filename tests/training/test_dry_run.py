"""A dry run refuses what a launch does before it builds the env, and memory is counted before training."""

import shlex
import shutil

import pytest
from filelock import FileLock
from gymnasium import spaces

import rlops
from rlops.cli.launch import main
from rlops.data import memory
from rlops.envs.contract import AgentSpec
from rlops.runs.folder import RunFolder
from tests.algorithms.rigs import job_of
from tests.commands import ROOT
from tests.config.support import load, refusal
from tests.plan.test_planner import plan_for

ATARI = "env=batched env.target=tests.algorithms.screens:Atari policy=cnn stop.env_steps=1e7"


def dry_run(line):
    return main([*shlex.split(line), "dry_run=true"])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def folder(project):
    for name in ("run", "damaged"):
        shutil.copytree(ROOT / "tests/fixtures/run-format-2", project / name)
    next(project.glob("damaged/checkpoints/*/policies.pt")).write_text("")
    (project / "broken_code.py").write_text("import a_missing_package")
    return project


@pytest.mark.parametrize(
    "line",
    [
        "run.dir=run",
        "run.dir=broken_code.py/run",
        "resume=damaged",
        "resume=run run.dir=damaged",
        "tracking.uri=ftp://nowhere",
        "tracking.experiment=" + "x" * 501,
        "callbacks=[json:loads]",
        "env.target=no_such_module:Env",
        "env.target=broken_code.py:Env",
        "env.target=json:Env",
        "+algo.rllib.no_such_key=1",
        "algo.learner=json:loads",
        "policy=lstm policy.max_seq_len=1e9",
        "evaluation.every_steps=1000 evaluation.episodes=1e9",
        "algo=dqn algo.training_intensity=1e9",
    ],
    ids=lambda line: line[:40],
)
def test_it_refuses_as_a_launch_does_and_leaves_no_trace(folder, line, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    before = contents(folder)
    said = refusal(dry_run, line)
    assert contents(folder) == before
    assert said == refusal(rlops.train, shlex.split(line))


def test_it_refuses_to_resume_a_run_that_is_going(folder):
    with FileLock(RunFolder(folder / "run").lock):
        assert "Another process" in refusal(dry_run, "resume=run")


@pytest.mark.parametrize("line", ["", "run.dir=a/b", "resume=run", "resume=run run.dir=copy"])
def test_a_sound_config_passes_and_leaves_no_trace(folder, line, capsys):
    before = contents(folder)
    assert dry_run(line) == 0 and "Plan: " in capsys.readouterr().out
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("line", "outcome", "key"),
    [
        ("algo=dqn algo.replay_capacity=1e5", None, None),
        ("algo=dqn algo.replay_capacity=5e5", "may need 14.9 GB", "algo.replay_capacity=500000"),
        ("algo=dqn algo.replay_capacity=2e6", "at least 14.9 GB", "algo.replay_capacity=2000000"),
        ("algo=dqn algo.replay_capacity=2e6 stop.env_steps=1e4", None, None),
        ("algo=dqn algo.training_intensity=1000", "at least", "algo.training_intensity=1000"),
        ("algo.train_batch_size=524288", "at least 15.3 GB", "algo.train_batch_size=524288"),
    ],
)
def test_images_are_counted_against_8_gb(project, monkeypatch, caplog, line, outcome, key):
    monkeypatch.setattr(memory, "process_memory", lambda: 8e9)
    if outcome and "least" in outcome:
        said = refusal(dry_run, f"{ATARI} {line}")
        assert said == refusal(job_of(project, *f"{ATARI} {line}".split()).__enter__)
    else:
        dry_run(f"{ATARI} {line}")
        said = caplog.text
    assert outcome in said and f"lower {key}" in said if outcome else not said


def test_env_frame_stack_is_known_to_add_one_frame_a_step():
    line = "algo=dqn env.frame_stack=4 algo.replay_capacity=1000"
    agent = AgentSpec("agent", spaces.Box(0, 255, (4, 84, 84), "uint8"), spaces.Discrete(2))
    buffer = memory.memory_needs(load(line), plan_for(line), {"agent": [agent]})[-1]
    assert 7056_000 < buffer.least == buffer.most < 7200_000

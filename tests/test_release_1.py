"""Runs stored by release 1 give the same episodes and exported actions, and resume to the same weights."""

import json
import shutil

import numpy as np
import pytest
import torch

import rlops
from tests.commands import ROOT, result_of
from tests.fixtures import stored_runs

FIXTURES = ROOT / "tests/fixtures/release-1"
# Allows for another CPU's rounding. A lost optimiser state or replay buffer moves weights by 4e-3 or more.
TOLERANCE = 3e-4

pytestmark = pytest.mark.parametrize("name", stored_runs.RUNS)


@pytest.fixture
def run(name, tmp_path, monkeypatch):
    """A copy of the stored run, in a working folder that holds its env's file."""
    shutil.copy(FIXTURES / "catch.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(FIXTURES / name / "run", tmp_path / "run")


def recorded_actions(name):
    """Release 1's observations and ONNX actions, by policy."""
    with np.load(FIXTURES / name / "actions.npz") as arrays:
        policies = {key.partition(".")[0] for key in arrays}
        return {each: (arrays[f"{each}.observations"], arrays[f"{each}.actions"]) for each in policies}


@pytest.mark.parametrize("mode", ["greedy", "stochastic"])
def test_it_plays_the_same_episodes(name, run, mode):
    recorded = json.loads((FIXTURES / name / "episodes.json").read_text())[mode]
    played = stored_runs.play(run, stochastic=mode == "stochastic")
    for found, expected in zip(played, recorded, strict=True):
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=0.01)


def test_it_exports_the_same_actions(name, run):
    sessions, recorded = stored_runs.export(run), recorded_actions(name)
    assert sessions.keys() == recorded.keys()
    for policy, (observations, actions) in recorded.items():
        np.testing.assert_allclose(stored_runs.act(sessions[policy], observations), actions, atol=TOLERANCE)


def test_its_loaded_policy_takes_the_same_actions(name, run):
    policy = rlops.load_policy(str(run))
    for agent, (observations, actions) in recorded_actions(name).items():
        policy.reset(**({"task": "long"} if name == "tasks" else {}))
        found = [
            policy.act(each) if agent == "agent" else policy.act({agent: each})[agent]
            for each in observations
        ]
        np.testing.assert_allclose(found, actions, atol=TOLERANCE)


def test_it_resumes_to_the_same_weights(name, run):
    steps = result_of(run.parent)["env_steps"] + stored_runs.RESUMED_STEPS
    checkpoint = stored_runs.resume(run)
    result = result_of(run.parent)
    assert (result["status"], result["env_steps"]) == ("finished", steps)
    found, expected = (
        torch.load(file, weights_only=True)
        for file in (checkpoint / "policies.pt", FIXTURES / name / "resumed.pt")
    )
    torch.testing.assert_close(found, expected, rtol=TOLERANCE, atol=TOLERANCE)

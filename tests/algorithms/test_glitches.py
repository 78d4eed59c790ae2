"""The defaults learn from signals that glitch, and take only images for images."""

import re

import numpy as np
import pytest
from gymnasium import spaces

import rlops
from benchmarks.signals import Gauges
from rlops.envs.contract import AgentSpec
from rlops.envs.frame_stack import stacked_space
from rlops.models.assignment import new_policy_set
from rlops.models.describe import describe_policies
from tests.config.support import load, refusal
from tests.envs.quick_runs import QuickRun

GAUGES = "env.target=benchmarks.signals:Gauges"
QUICK = {
    "ppo": "algo.train_batch_size=512 algo.minibatch_size=128 algo.lr=0.003 stop.env_steps=4096",
    "dqn": "algo=dqn algo.epsilon=0.5 stop.env_steps=4096",
}


@pytest.mark.parametrize("algo", QUICK)
@pytest.mark.parametrize(
    ("fault", "words"), [("spike", r"observation 1e\+06 in column \d"), ("reward", r"reward -1e\+08")]
)
def test_a_glitch_gets_one_warning_and_spoils_nothing(tmp_path, capsys, algo, fault, words):
    run = QuickRun(tmp_path, GAUGES, f"+env.kwargs.fault={fault}", *QUICK[algo].split())
    (step,) = re.findall(rf"near env step ([\d,]+), the env gave the {words}", capsys.readouterr().err)
    assert int(step.replace(",", "")) == pytest.approx(1000, abs=16)
    policy = run.policy()
    assert [policy.act(each) for each in np.eye(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_small_chance_of_a_large_prize_beats_a_sure_small_one(tmp_path, algo):
    run = QuickRun(tmp_path, "env.target=benchmarks.signals:Lottery", f"algo={algo}", "stop.env_steps=10240")
    assert run.policy().act(np.zeros(1)) == 1


def test_sac_keeps_trying_for_a_prize_that_it_has_won_only_once(project):
    lottery = ("env.target=benchmarks.signals:Lottery", "+env.kwargs.continuous=true")
    run = rlops.train("algo=sac", *lottery, "seed=0", "stop.env_steps=2816")
    assert run.metrics["info/gambled"].iloc[-1] > 0.3


class Panel(Gauges):
    """The gauges, with one more column that never moves."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)

    def look(self):
        return np.append(super().look(), 9.81)


def test_the_export_is_not_moved_by_rounding_in_a_constant_column(tmp_path):
    args = (f"env.target={__name__}:Panel", "+env.kwargs.fault=burst", *QUICK["ppo"].split())
    session, description = QuickRun(tmp_path, *args).exported()
    rows = np.column_stack([np.eye(4), np.full(4, np.float32(9.81))])
    assert session.run(None, {"observation": rows})[0].tolist() == [0, 1, 2, 3]
    assert description["built_in_normalization"]["variance"][4] == pytest.approx(9.81**2)


def box(*shape, low=0, high=255, dtype=np.uint8):
    return spaces.Box(low, high, shape, dtype)


def floats(*shape, high=np.inf):
    return box(*shape, high=high, dtype=np.float32)


def policy_set(space, line=""):
    config = load(line)
    space = stacked_space(space, config.env.frame_stack) if config.env.frame_stack > 1 else space
    return new_policy_set(config, [AgentSpec("agent", space, spaces.Discrete(2))], False, None)


@pytest.mark.parametrize(
    ("part", "line", "is_image", "is_normalised"),
    [
        (box(32), "env.frame_stack=4", False, True),
        (box(4, 128), "", False, True),
        (floats(5, 6, 5), "", False, True),
        (floats(5, 6, 5), "policy.images=[part]", True, True),
        (floats(8, 8, 3, high=1), "", True, False),
        (floats(32, 32, 1), "", True, True),
        (box(8, 8, 3), "", True, False),
        (box(16, 16), "env.frame_stack=2", True, False),
        (box(8, 8, 3), "policy.images=[]", False, True),
    ],
)
def test_what_is_an_image_in_a_dict(part, line, is_image, is_normalised):
    policies = policy_set(spaces.Dict(part=part, gear=spaces.Discrete(2)), line)
    policy = policies.policies["agent"]
    assert (bool(policy.spec.images), policy.moments is not None) == (is_image, is_normalised)
    assert ("Images, for a CNN: part (" in describe_policies(policies)) == is_image


@pytest.mark.parametrize(
    ("space", "line", "is_normalised"),
    [
        (box(32), "env.frame_stack=16", True),
        (box(16, 16), "", False),
        (box(16, 16), "policy.images=[]", True),
    ],
)
def test_bytes_alone_are_standardised_unless_they_are_an_image(space, line, is_normalised):
    policies = policy_set(space, line)
    assert (policies.policies["agent"].moments is not None) == is_normalised
    assert ("An image, divided by 255" in describe_policies(policies)) != is_normalised


def test_a_part_that_cannot_be_an_image_is_refused():
    space = spaces.Dict(place=floats(3))
    assert "policy.images has place" in refusal(policy_set, space, "policy.images=[place]")
    assert "Did you mean place?" in refusal(policy_set, space, "policy.images=[plase]")


@pytest.mark.parametrize(
    ("seen", "other", "is_hidden"),
    [
        ("actor", "critic", True),
        ("state", "privileged_state", True),
        ("obs", "critic_obs", True),
        ("obs", "critical_load", False),
    ],
)
def test_the_plan_says_what_the_actor_sees(seen, other, is_hidden):
    policies = policy_set(spaces.Dict({seen: floats(2), other: floats(3)}))
    text = describe_policies(policies)
    assert ("actor: 2x64" in text) == (f"sees: {seen} (2). Hidden from it: {other} (3)." in text) == is_hidden

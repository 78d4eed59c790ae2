import json
import math
import shutil

import pytest

import rlops
from rlops.games.pool import OpponentPool
from rlops.models.policy_set import read_policy_set
from tests.commands import ROOT
from tests.evaluation.support import random_policies


def test_a_stored_run_with_a_central_critic_and_a_pool_evaluates_and_resumes(project):
    run = rlops.open_run(shutil.copytree(ROOT / "tests/fixtures/self-play-format-3", project / "run"))
    saved = run.result
    assert run.evaluate(opponent="random", episodes=40)["match"]["losses"] == 0
    steps = saved["env_steps"] + 128
    resumed = rlops.train(f"resume={run.dir}", f"stop.env_steps={steps}").result
    assert abs(resumed["elo"] - saved["elo"]) < 50 < saved["elo"] - 100
    last = run.dir / resumed["checkpoint"]
    assert read_policy_set(last).policies["player"].global_moments.count > steps
    members = json.loads((last / "pool.json").read_text())["members"]
    assert [each["name"] or each["env_steps"] for each in members] == [0, "random", 2048, 4096]


def test_a_stored_pool_keeps_the_margins_of_its_ratings():
    pool = OpponentPool(*random_policies("env=multi_agent self_play=latest policy.hidden=[2]"))
    pool.read(ROOT / "tests/fixtures/pool-format-2")
    # Four links of 64 even games each.
    assert (pool.elo, pool.supported_elo) == pytest.approx((0, -2 * 3 * 400 / math.log(10) / 4), abs=15)

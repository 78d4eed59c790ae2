import json
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.training.progress import WINDOW, RecentReturns
from tests.training.episodes import episodes_of

AGENTS = {"red_0": "red", "red_1": "red", "blue": "blue"}
TASKS = ("easy", "hard")
EPISODE = st.tuples(st.tuples(*[st.integers(-50, 50)] * 3), st.integers(1, 9), st.integers(0, 1))
# Repeated, so that small examples overflow the window too.
BATCH = st.builds(lambda rows, times: rows * times, st.lists(EPISODE, max_size=4), st.sampled_from([1, 40]))


def expected_metrics(rows):
    recent = rows[-WINDOW:]
    metrics = {"episodes": len(rows)}
    if rows:
        agents = {agent: fmean(row[0][index] for row in recent) for index, agent in enumerate(AGENTS)}
        metrics |= {f"agent_return/{agent}": value for agent, value in agents.items()}
        metrics["policy_return/red"] = (agents["red_0"] + agents["red_1"]) / 2
        metrics["policy_return/blue"] = agents["blue"]
        metrics["return_mean"] = fmean(sum(row[0]) for row in recent)
        metrics["episode_length_mean"] = fmean(row[1] for row in recent)
    for index, task in enumerate(TASKS):
        totals = [sum(row[0]) for row in rows if row[2] == index]
        metrics[f"task_episodes/{task}"] = len(totals)
        if totals:
            metrics[f"task_return/{task}"] = fmean(totals[-WINDOW:])
    return metrics


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(BATCH, st.booleans()), max_size=5))
def test_the_means_are_those_of_the_last_episodes_however_they_arrive_and_across_resumes(batches):
    returns, rows = RecentReturns(AGENTS, TASKS), []
    for batch, resume in batches:
        returns.add(episodes_of(batch, agents=3))
        rows += batch
        if resume:
            saved, returns = json.dumps(returns.state()), RecentReturns(AGENTS, TASKS)
            returns.restore(json.loads(saved))
    assert returns.metrics(multi_agent=True) == pytest.approx(expected_metrics(rows), abs=1e-9)


def test_one_agent_has_no_curves_of_its_own_and_no_mean_before_an_episode_ends():
    returns = RecentReturns({"agent": "agent"}, ())
    assert returns.mean is None
    returns.add(episodes_of([([2], 4, 0), ([4], 6, 0)]))
    assert returns.metrics(multi_agent=False) == {"episodes": 2, "return_mean": 3, "episode_length_mean": 5}

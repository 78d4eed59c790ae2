import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from rlops.evaluation.summary import describe, improvement, interquartile_mean


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(-1000, 1000), min_size=1, max_size=40))
def test_the_iqm_is_scipys_trimmed_mean(values):
    assert interquartile_mean(np.array(values)) == pytest.approx(stats.trim_mean(values, 0.25))


def test_the_interval_of_a_normal_sample_is_the_textbook_one():
    values = np.random.default_rng(1).normal(10, 3, 2000)
    low, high = describe(values, [None] * 2000)["mean_interval"]
    radius = 1.96 * values.std() / np.sqrt(2000)
    assert (low, high) == pytest.approx((values.mean() - radius, values.mean() + radius), abs=radius / 10)


def test_fixed_shares_of_tasks_add_no_uncertainty():
    assert describe(np.array([0.0, 0, 10, 10]), "aabb")["mean_interval"] == (5, 5)


def test_one_episode_has_no_interval():
    assert describe(np.array([3.0]), [None])["mean_interval"] is None


def test_runs_that_differ_widen_the_interval_however_many_episodes_agree():
    scores = np.repeat([[0.0], [10.0]], 100, axis=1)
    assert describe(scores, [None] * 100)["mean_interval"] == (0, 10)


def test_improvement_pairs_episodes_and_counts_ties_half():
    ours, theirs = np.array([[1.0, 11, 21, 30]]), np.array([[0.0, 10, 20, 30], [5, 15, 25, 35]])
    probability, (low, high) = improvement(ours, theirs, [None] * 4)
    assert probability == 3.5 / 8 and low == 0 and 0.75 <= high <= 1
    assert improvement(theirs, ours, [None] * 4)[0] == 1 - probability

"""Statistics of signals that glitch, against those of the same signals without the glitch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.sampling.moments import Moments, Normalizer
from rlops.sampling.observation_moments import ObservationMoments
from rlops.sampling.reward_moments import RewardMoments, measure_rewards
from rlops.sampling.transitions import Transitions

ROWS, SLOTS = 16_384, 8
SEEDED = settings(derandomize=True, max_examples=25, deadline=None)
batch_sizes = pytest.mark.parametrize("batch", [64, 2048])


def signal(kind, seed=0):
    random = np.random.default_rng(seed)
    hot = (random.random(ROWS) < 0.25).astype(float)
    return {
        "bell": random.normal(3, 2, ROWS),
        "binary": hot,
        "two modes": hot + random.normal(0, 0.001, ROWS),
        "offset": 1.7e9 + hot,
        "sparse": random.exponential(50, ROWS) * (random.random(ROWS) < 0.2),
        "tiny": random.normal(0, 1e-9, ROWS),
    }[kind]


def statistics(values, batch, workers=1):
    moments = ObservationMoments.empty(1)
    for rows in torch.tensor(values)[:, None].split(batch):
        moments = moments.updated([moments.measure(each) for each in rows.chunk(workers)])
    return moments


def assert_describes(moments, clean, rel=0.1):
    assert moments.mean[0] == pytest.approx(clean.mean(), abs=rel * clean.std(), rel=0)
    assert moments.variance[0] ** 0.5 == pytest.approx(clean.std(), rel=rel)


@batch_sizes
@pytest.mark.parametrize("kind", ["bell", "binary", "offset", "tiny"])
@pytest.mark.parametrize("workers", [1, 2])
def test_an_ordinary_signal_has_its_exact_moments(kind, batch, workers):
    assert_describes(statistics(signal(kind), batch, workers), signal(kind), rel=1e-5)


@batch_sizes
@pytest.mark.parametrize("kind", ["two modes", "sparse"])
def test_a_signal_with_a_gap_in_it_is_no_glitch(kind, batch):
    assert_describes(statistics(signal(kind), batch), signal(kind), rel=0.25)


@SEEDED
@given(
    st.sampled_from(["bell", "binary", "offset"]),
    st.sampled_from([0, 1, 100, 5000]),
    st.sampled_from([-1e4, 1e6, 3e38, -1e300]),
    st.sampled_from([64, 2048]),
)
def test_one_glitch_anywhere_changes_nothing(kind, at, value, batch):
    glitchy = signal(kind)
    glitchy[at] = value
    assert_describes(statistics(glitchy, batch), signal(kind), rel=0.01)


@batch_sizes
@pytest.mark.parametrize(
    ("kind", "share"), [("bell", 0.02), ("bell", 0.7), ("binary", 0.02), ("binary", 0.2)]
)
def test_a_sentinel_is_left_out(kind, share, batch):
    lost = np.random.default_rng(1).random(ROWS) < share
    moments = statistics(np.where(lost, -9999, signal(kind)), batch)
    assert_describes(moments, signal(kind))
    assert not moments.has_long_tails


@batch_sizes
@pytest.mark.parametrize("rows", [slice(0, 600), slice(5000, 7500), slice(None, None, 50)], ids=str)
@pytest.mark.parametrize("kind", ["bell", "binary"])
def test_noise_in_a_burst_or_now_and_then_is_left_out(kind, rows, batch):
    glitchy = signal(kind)
    glitchy[rows] = np.random.default_rng(1).normal(0, 1e6, ROWS)[rows]
    assert_describes(statistics(glitchy, batch), signal(kind), rel=0.25)


@batch_sizes
@pytest.mark.parametrize("kind", ["bell", "binary"])
@pytest.mark.parametrize("before", [0, 1e-3])
def test_a_column_that_starts_late_or_grows_is_followed_at_once(kind, before, batch):
    values = (1 + signal(kind))[: 4096 + batch] * 1000
    values[:4096] *= before
    assert_describes(statistics(values, batch), values, rel=0.15)


def test_a_rare_flag_is_no_glitch():
    flags = np.resize(np.eye(1, 2000, 10)[0], ROWS)
    assert_describes(statistics(flags, 64), flags, rel=1e-6)


def test_a_range_that_comes_with_every_episode_is_kept():
    values = signal("bell") * np.resize(np.repeat([1, 1, 1, 1000], 256), ROWS)
    assert_describes(statistics(values[:-256], 256), values, rel=0.2)


@pytest.mark.parametrize(("value", "expected"), [(9.81, 1e-6 / 9.81), (0, 1e-6)])
def test_a_change_in_a_constant_column_counts_relative_to_it(value, expected):
    rounded = value + np.random.default_rng(0).normal(0, 1e-16, ROWS)
    normalize = Normalizer(statistics(rounded, 2048), columns=[0])
    assert normalize(torch.tensor([[value + 1e-6]], dtype=torch.float64)).item() == pytest.approx(expected)


def test_a_policy_saved_before_keeps_its_scale_for_a_constant_column():
    saved = Moments(100, np.zeros(1), np.zeros(1))
    assert Normalizer(saved, columns=[0])(torch.tensor([[1e-6]])).item() == 10


def test_rare_far_values_of_many_sizes_keep_their_order():
    random = np.random.default_rng(0)
    forces = random.normal(0, 1e-3, ROWS) + random.uniform(1, 100, ROWS) * (random.random(ROWS) < 0.03)
    scaled = Normalizer(statistics(forces, 2048), columns=[0])(torch.tensor([[1e-3], [1], [100], [-np.inf]]))
    assert scaled[:, 0].tolist() == pytest.approx([1, 10 + np.log(100), 10 + np.log(10_000), -20], abs=0.1)


def reward_statistics(rewards, batch=2048):
    """The statistics, and the outliers that were reported. The slots step in turn."""
    moments, outliers = RewardMoments.empty(), []
    for rows in torch.tensor(rewards, dtype=torch.float32).split(batch):
        ends = torch.zeros(len(rows), dtype=torch.bool)
        new = Transitions({"rewards": rows, "terminateds": ends}, ends, {}, torch.arange(len(rows)) // SLOTS)
        moments = moments.updated([measured := measure_rewards(moments, new)])
        outliers += [measured.outlier.value] if measured.outlier else []
    return moments, outliers


@batch_sizes
@pytest.mark.parametrize("rows", [0, 5000, slice(3000, 3200), slice(None, None, 2000)], ids=str)
def test_a_reward_that_glitches_is_limited_and_left_out(rows, batch):
    rewards = signal("binary")
    rewards[rows] = -1e8
    moments, outliers = reward_statistics(rewards, batch)
    assert_describes(moments, signal("binary"), rel=0.02)
    assert moments.limit == 32 and set(outliers) == {-1e8}


@SEEDED
@given(st.sampled_from([1e3, -1e4, 1e5]), st.sampled_from([0.002, 0.01, 0.3]), st.sampled_from([64, 2048]))
def test_a_large_reward_that_recurs_keeps_its_weight(prize, chance, batch):
    rewards = np.where(np.random.default_rng(0).random(ROWS) < chance, prize, 5.0)
    moments, _ = reward_statistics(rewards, batch)
    assert_describes(moments, rewards, rel=1e-6)
    assert moments.limit > abs(prize)


def test_rewards_beside_mere_rounding_keep_their_weight():
    rewards = np.where(np.random.default_rng(0).random(ROWS) < 0.002, 1, 1e-17)
    assert_describes(reward_statistics(rewards)[0], rewards, rel=1e-6)


def test_the_only_reward_of_a_sparse_env_is_no_glitch():
    moments, outliers = reward_statistics(np.eye(1, ROWS, 5000)[0] * 1e6)
    assert (moments.mean[0], outliers) == (pytest.approx(1e6 / ROWS), [])

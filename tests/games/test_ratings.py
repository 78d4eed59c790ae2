import itertools
from collections import Counter

import numpy as np
import pytest
from scipy.stats import binomtest

from rlops.evaluation.matches import wilson_interval
from rlops.games.pool import OpponentPool
from rlops.games.ratings import RatingFit, fit_ratings
from rlops.sampling.seats import LOSS, WIN
from tests.evaluation.support import random_policies


def test_three_points_of_four_are_191_elo():
    table = {(0, 1): [20_000, 10_000, 70_000], (1, 0): [50_000, 50_000, 0]}
    assert fit_ratings(table, {0: 0, 1: 0}, [0]) == {0: 0, 1: pytest.approx(400 * np.log10(3), abs=0.1)}


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_true_ratings_from_uneven_seats_with_an_advantage(seed):
    random = np.random.default_rng(seed)
    true, advantage = np.append(0, random.uniform(-400, 400, 5)), random.uniform(-200, 200)
    table = {}
    for first, second in itertools.permutations(range(6), 2):
        games = 20_000 if first < second else 500
        wins = random.binomial(games, 1 / (1 + 10 ** ((true[second] - true[first] - advantage) / 400)))
        table[first, second] = [wins, 0, games - wins]
    assert list(fit_ratings(table, dict.fromkeys(range(6), 0), [0]).values()) == pytest.approx(true, abs=12)


def test_a_player_who_wins_every_game_has_a_finite_rating_that_grows_with_the_evidence():
    found = [
        fit_ratings({(0, 1): [0, 0, n], (1, 0): [n, 0, 0]}, {0: 0, 1: 0}, [0])[1] for n in (1, 100, 10**6)
    ]
    assert 0 < found[0] < found[1] < found[2] < 3000


def test_a_player_with_no_game_keeps_the_expected_rating():
    assert fit_ratings({}, {0: 0, 1: 120}, [0]) == {0: 0, 1: 120}


@pytest.mark.parametrize(("count", "games"), [(0, 10), (1, 2), (37, 100), (400, 400)])
def test_the_interval_is_wilsons(count, games):
    expected = binomtest(count, games).proportion_ci(method="wilson")
    assert wilson_interval(count, games) == pytest.approx(tuple(expected), abs=1e-6)


def test_a_margin_is_three_standard_errors_where_games_are_even():
    fit = RatingFit({(0, 1): [200, 0, 200], (1, 0): [200, 0, 200]}, {0: 0, 1: 0}, [0])
    margin = 3 * 400 / np.log(10) / np.sqrt(800 / 4)
    assert fit.margin(1, {}) == pytest.approx(margin, rel=0.01)
    assert fit.margin(1, {0: 100}) == pytest.approx(np.hypot(margin, 100), rel=0.01)


def test_winning_every_game_supports_a_high_rating_only_over_many():
    fits = [RatingFit({(0, 1): [0, 0, n], (1, 0): [n, 0, 0]}, {0: 0, 1: 0}, [0]) for n in (2, 100)]
    few, many = (each.ratings[1] - each.margin(1, {}) for each in fits)
    assert few < 0 and 500 < many < 700


@pytest.mark.parametrize("choice", ["latest", "pool"])
def test_games_of_chance_support_no_rating(choice):
    config, policies = random_policies(f"env=multi_agent self_play={choice}")
    pool, random, ratings = OpponentPool(config, policies), np.random.default_rng(0), []
    for iteration in range(1, 200):
        opponents, sides, outcomes = (
            random.choice(each, 16).tolist() for each in (pool.selves, 2, [WIN, LOSS])
        )
        pool.add_games(Counter(zip(opponents, sides, outcomes, strict=True)))
        ratings.append((pool.elo, pool.supported_elo))
        if iteration % 4 == 0:
            pool.add_self(policies, iteration)
    highest, supported = np.max(ratings, axis=0)
    assert highest > 100 and supported < 25

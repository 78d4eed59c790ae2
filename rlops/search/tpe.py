"""`search=tpe`: settings from Optuna's tree-structured Parzen estimator."""

import warnings
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from rlops.search.ranges import Choices, Range, Settings
from rlops.search.ranking import ranked
from rlops.search.study import Study

_FEWEST_RANDOM, _MOST_RANDOM = 4, 20


def suggestions(study: Study, seed: int) -> Iterator[Settings]:
    """Optuna is told each candidate's rank, which is all that TPE uses of a value."""
    state, ranges = study.state, study.ranges
    distributions = {key: _distribution(each) for key, each in ranges.items()}
    at_random = min(max((study.config.search.trials or 0) // 3, _FEWEST_RANDOM), _MOST_RANDOM)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=at_random, multivariate=True, constant_liar=True, seed=seed
        )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    history = optuna.create_study(sampler=sampler, direction="minimize")
    optuna.logging.set_verbosity(verbosity)
    ranks = {candidate: rank for rank, candidate in enumerate(ranked(study.config, state))}
    for candidate, trials in state.by_candidate().items():
        settings, is_open = state.candidates[candidate].settings, any(trial.is_open for trial in trials)
        history.add_trial(
            create_trial(
                state=TrialState.RUNNING if is_open else TrialState.COMPLETE,
                value=None if is_open else ranks.get(candidate, len(ranks)),
                params={key: _parameter(each, settings[key]) for key, each in ranges.items()},
                distributions=distributions,
            )
        )
    while True:
        chosen = history.ask(distributions).params
        yield {
            key: chosen[key] if _is_categorical(each) else each.at(chosen[key])
            for key, each in ranges.items()
        }


def _is_categorical(values: Range) -> bool:
    return isinstance(values, Choices) and not values.is_ordered


def _distribution(values: Range) -> BaseDistribution:
    """Of the share of a range, unless its values have no order."""
    return CategoricalDistribution(values.grid(0)) if _is_categorical(values) else FloatDistribution(0, 1)


def _parameter(values: Range, value: Any) -> Any:
    return value if _is_categorical(values) else values.share_of(value)

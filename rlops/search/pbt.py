"""`search=pbt`: population-based training, in generations.

Tune's own PBT moves checkpoints through a file system that all nodes share. Here a member starts from another
run's checkpoint, which on a cluster comes from MLflow.
"""

import logging
from contextlib import suppress
from random import Random
from typing import Any

from rlops.errors import ConfigError
from rlops.search.ranges import Settings, as_overrides
from rlops.search.ranking import sign_of
from rlops.search.state import Candidate, SearchState, Trial
from rlops.search.study import Check, Study
from rlops.utils import format_number

log = logging.getLogger(__name__)

# The worst quarter is replaced by copies of the best quarter.
_QUANTILE = 4
_RESAMPLE_CHANCE = 0.25
_DRAWS = 20

Schedule = list[tuple[int, Settings]]
"""The env step from which each of a run's settings held."""


def next_generation(study: Study, check: Check) -> bool:
    """Call it when no member is running. False if training is over."""
    search, state = study.config.search, study.state
    assert search.generations and search.trials
    members = [trial for trial in state.trials if trial.status == "paused"]
    if not members or any(trial.status == "finished" for trial in state.trials):
        for trial in members:
            trial.status = "pruned"
        return False
    sign, random = sign_of(study.config), Random(f"{study.config.seed} generation {state.generation}")
    scored = sorted(
        (each for each in members if each.score is not None), key=lambda each: -sign * (each.score or 0)
    )
    count = max(1, len(scored) // _QUANTILE)
    best = scored[:count]
    worst = [each for each in scored[count:][-count:] if each.score != best[-1].score]
    for trial in worst:
        trial.status = "pruned"
    members = [each for each in members if each not in worst]
    # Those that have failed are made up for too.
    for _ in range(search.trials - len(members) if best else 0):
        source = random.choice(best)
        (copy,) = state.add(_explored(study, state.candidates[source.candidate], random, check))
        copy.copied_from = (source.index, source.env_steps or 0)
        members.append(copy)
    leader = f": trial {best[0].index} leads with {format_number(best[0].score or 0)}" if best else ""
    log.info(f"Generation {state.generation} of {search.generations} is over{leader}.")
    state.generation += 1
    for trial in members:
        trial.status = "waiting"
        trial.until = state.generation / search.generations if state.generation < search.generations else None
    return True


def _explored(study: Study, source: Candidate, random: Random, check: Check) -> Candidate:
    for _ in range(_DRAWS):
        settings = {
            key: each.at(random.random())
            if random.random() < _RESAMPLE_CHANCE
            else each.near(source.settings[key], random)
            for key, each in study.ranges.items()
        }
        with suppress(ConfigError):
            check(candidate := Candidate(settings))
            return candidate
    return Candidate(source.settings)


def schedule_of(state: SearchState, trial: Trial) -> Schedule:
    source, step = trial.copied_from or (None, 0)
    earlier = [] if source is None else schedule_of(state, state.trials[source])
    return [*earlier, (step, state.candidates[trial.candidate].settings)]


def replaying_candidate(study: Study, trial: Trial, check: Check) -> int:
    """The candidate that repeats a trial's schedule. A key that takes no schedule has its last value."""
    state = study.state
    for index, candidate in enumerate(state.candidates):
        if candidate.schedule_of == trial.index:
            return index
    schedule = schedule_of(state, trial)
    settings = dict(schedule[-1][1])
    starts = [step for step, _ in schedule]
    ends = [step - 1 for step in starts[1:]]
    for key in list(settings) if ends else ():
        values = [as_overrides({key: each[key]})[0].read(Any) for _, each in schedule]
        points = dict([*zip(starts, values, strict=True), *zip(ends, values, strict=False)])
        repeated = {key: [[step, points[step]] for step in sorted(points)]}
        with suppress(ConfigError):
            # An env's own argument would take the list, and not know what it means.
            if key.startswith("algo.") and not key.startswith("algo.rllib."):
                check(Candidate(settings | repeated))
                settings |= repeated
    state.add(Candidate(settings, schedule_of=trial.index), seeds=[])
    return len(state.candidates) - 1

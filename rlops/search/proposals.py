"""Which trials come next. It follows from the state alone, so a resumed search goes on as it would have."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from random import Random

from rlops.errors import ConfigError
from rlops.search import pbt
from rlops.search.ranges import Settings
from rlops.search.ranking import ranked_finishers
from rlops.search.state import START, Candidate
from rlops.search.study import Check, Study

_TPE_DRAWS, _RANDOM_DRAWS = 10, 200
# TPE learns only from trials that have ended, so by default it leaves itself this many rounds.
_TPE_ROUNDS = 4


def propose(study: Study, check: Check) -> None:
    """Adds the trials that can be decided on now, if there are any. None may be waiting."""
    search, state = study.config.search, study.state
    groups = state.by_candidate()
    running = sum(any(trial.is_open for trial in trials) for trials in groups.values())
    if search.trials and (state.generation <= 1 or not search.generations) and _drawn(study) < search.trials:
        at_once = study.config.cluster.max_jobs or max(2, math.ceil(search.trials / _TPE_ROUNDS))
        if search.name == "tpe" and running >= at_once:
            return
        if candidate := _new_candidate(study, check):
            for trial in state.add(candidate):
                if search.generations:
                    state.generation, trial.until = 1, 1 / search.generations
            return
    if not running and not (search.generations and pbt.next_generation(study, check)):
        _add_reruns(study, check)


def _drawn(study: Study) -> int:
    return sum(trials[0].copied_from is None for trials in study.state.by_candidate().values())


def _new_candidate(study: Study, check: Check) -> Candidate | None:
    """One that can run and has not been tried. None if the ranges seem to hold no more."""
    state = study.state
    random = Random(f"{study.config.seed} {len(state.candidates)}")
    draws = (study.draw(random) for _ in range(_RANDOM_DRAWS))
    informed: Iterator[Settings] = iter(())
    if study.config.search.name == "tpe":
        from rlops.search.tpe import suggestions

        informed = islice(suggestions(study, random.getrandbits(32)), _TPE_DRAWS)
    tried = [each.settings for each in state.candidates]
    for settings in chain(informed, draws):
        with suppress(ConfigError):
            if settings not in tried:
                tried.append(settings)
                check(candidate := Candidate(settings))
                return candidate
    return None


def _add_reruns(study: Study, check: Check) -> None:
    search, state = study.config.search, study.state
    finalists = ranked_finishers(study.config, state)[: search.finalists or 0]
    if search.generations:
        groups = state.by_candidate()
        finalists = [pbt.replaying_candidate(study, groups[each][0], check) for each in finalists]
    done = {(trial.candidate, trial.seed) for trial in state.trials if trial.is_rerun}
    first = max(state.seeds, default=0) + 1
    for seed in range(first, first + (search.fresh_seeds or 0)) if finalists else ():
        for candidate in (*finalists, START):
            if (candidate, seed) not in done:
                state.add_trial(candidate, seed, is_rerun=True)

"""Early stopping, by Tune's asynchronous successive halving (ASHA)."""

from collections.abc import Iterable
from types import SimpleNamespace

from ray.tune.schedulers import ASHAScheduler

from rlops.config.schema import Config
from rlops.search.ranking import sign_of
from rlops.search.state import Trial

# A third of the trials pass each rung, and the next rung is three times as far.
_FACTOR = 3
# A later one would save too little.
_LAST_RUNG = 0.6


class Pruner:
    """Keeps its scheduler apart from Tune's loop, which would end a trial before its run has been saved."""

    def __init__(self, config: Config, trials: Iterable[Trial]) -> None:
        first = config.search.prune_after or 1
        self.rungs = [first] if first < 1 else []
        """As shares of a whole run."""
        while self.rungs and self.rungs[-1] * 1.5 <= _LAST_RUNG:
            self.rungs.append(min(round(self.rungs[-1] * _FACTOR, 6), _LAST_RUNG))
        self._sign = sign_of(config)
        self._asha = ASHAScheduler(
            "rung",
            "score",
            "max",
            max_t=_FACTOR ** (len(self.rungs) + 1),
            reduction_factor=_FACTOR,
            stop_last_trials=False,
        )
        for trial in trials:
            for rung in range(len(trial.rungs)):
                self._passes(trial, rung)

    def report(self, trial: Trial, score: float) -> bool:
        """Records the score at the trial's next rung. False if the trial is to end there."""
        trial.rungs.append(score)
        return self._passes(trial, len(trial.rungs) - 1)

    def _passes(self, trial: Trial, rung: int) -> bool:
        known_as = SimpleNamespace(trial_id=trial.index)
        self._asha.on_trial_add(None, known_as)
        result = {"rung": _FACTOR**rung, "score": self._sign * trial.rungs[rung]}
        return self._asha.on_trial_result(None, known_as, result) == self._asha.CONTINUE

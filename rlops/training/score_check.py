"""Tells a `score.metric` that will never appear from one that comes late."""

from collections.abc import Iterable, Sequence

from rlops.config.schema import Config
from rlops.errors import ConfigError, Failure, did_you_mean

_EVALUATED = ("return_mean", "return_iqm", "return_std", "length_mean")
_OF_MATCHES = ("wins", "draws", "losses", "points")
# Counted from the first iteration that learns: a replay buffer may take long to fill.
_FEWEST_ITERATIONS = 3
_MOST_ITERATIONS = 200
_MOST_LISTED = 80


class ScoreCheck:
    """Watches the curves of one launch for `score.metric`, and fails the run once that is overdue."""

    def __init__(self, config: Config, episode_curves: Sequence[str]) -> None:
        self._metric = config.score.metric
        self._kind = self._metric.partition("/")[0]
        self._evaluates = bool(config.evaluation.every_steps)
        self._seen = set(episode_curves)
        self._iterations = 0
        by_part = [name for name in episode_curves if name.startswith(("task_return/", "agent_return/"))]
        of_matches = _OF_MATCHES if config.evaluation.opponent else ()
        evaluated = {f"evaluation/{name}" for name in (*_EVALUATED, *of_matches, *by_part)}
        if self._evaluates:
            self._seen |= evaluated
        elif self._metric in evaluated:
            raise ConfigError(
                f"score.metric={self._metric} needs evaluation during training. Set evaluation.every_steps."
            )

    def has_appeared(self, curves: Iterable[str], has_episodes: bool, is_last: bool) -> bool:
        """Called at each iteration. `has_episodes`: enough have ended to show what their infos hold."""
        curves = set(curves)
        self._seen |= curves
        if self._metric in self._seen:
            return True
        self._iterations += any(name.startswith("learner/") for name in self._seen)
        has_learned = self._iterations >= (1 if is_last else _FEWEST_ITERATIONS)
        if self._kind == "evaluation" and self._evaluates:
            is_due, advice = "evaluation/return_mean" in curves, ""
        elif self._kind == "info":
            is_due, advice = (
                has_episodes,
                " The env must put the key in the last info of every episode, as 0 if need be.",
            )
        elif self._kind == "self_play":
            is_due, advice = any(name.startswith("self_play/wins/") for name in curves) or is_last, ""
        elif self._kind == "learner":
            is_due, advice = has_learned, ""
        else:
            # A callback or an env may derive its curve from episodes, unless those never end.
            is_due = has_learned and (has_episodes or self._iterations >= _MOST_ITERATIONS)
            advice = " If a callback logs it only later, let it log NaN until then."
        if is_due:
            raise Failure(self._message(advice))
        return False

    def _message(self, advice: str) -> str:
        names = sorted(self._seen)
        hint = did_you_mean(self._metric, names)
        more = f", and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        return (
            f"score.metric={self._metric} is not a curve of this run."
            f"{' ' + hint if hint.startswith('Did you mean') else ''}{advice}\n"
            f"The curves are: {', '.join(names[:_MOST_LISTED])}{more}."
        )

"""The callback that rates the learner, and adds its past selves to the pool."""

import logging

from rlops.games.pool import SUPPORTED_RATING, OpponentPool
from rlops.sampling.seats import OUTCOMES
from rlops.training.callback import Callback
from rlops.training.trainer import Trainer

log = logging.getLogger(__name__)


class SelfPlay(Callback):
    """Logs `elo`, `elo_low` and the `self_play/...` curves. Those by opponent come with each new self."""

    def __init__(self, pool: OpponentPool) -> None:
        self._pool = pool

    def on_start(self, trainer: Trainer) -> None:
        has_choices = all(agent.action.choices for agent in trainer.policies.agents)
        if has_choices and getattr(trainer.config.algo, "entropy_coeff", None) == 0:
            log.warning(
                "with algo.entropy_coeff=0, self-play tends to learn a few lines that beat only its own past "
                "selves, and the rating rises regardless. Try algo.entropy_coeff=0.3 in a board game."
            )

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        pool, games = self._pool, trainer.games
        pool.add_games(games)
        trainer.log({"elo": pool.elo, SUPPORTED_RATING: pool.supported_elo})
        for kind, outcome in OUTCOMES.items() if games else ():
            count = sum(count for (_, _, found), count in games.items() if found == outcome)
            trainer.log({f"self_play/{kind}": count / games.total()})
        if (is_due := pool.is_self_due(trainer.env_steps)) or trainer.stop_reason:
            trainer.log(pool.curves_by_opponent())
        if is_due:
            pool.add_self(trainer.policies, trainer.env_steps)
        trainer.log({"self_play/selves": len(pool.selves)})

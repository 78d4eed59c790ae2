"""Evaluation during training, in the training process."""

import logging
from collections.abc import Callable

from rlops.config.schema import Config
from rlops.envs.build import Model
from rlops.envs.contract import derive_seed
from rlops.envs.seeding import preserve_random_state
from rlops.errors import ConfigError
from rlops.evaluation.evaluator import (
    Evaluator,
    EvaluatorSettings,
    make_blocks,
    most_slots,
)
from rlops.evaluation.inputs import MAX_STEPS, require_no_connectors
from rlops.evaluation.summary import metrics_of, summarise
from rlops.models.policy_set import PolicySet

log = logging.getLogger(__name__)


class PeriodicEvaluator:
    """Scores the policies in training, always on the same episodes, which `rlops.evaluate` does not use.

    Training draws from the global generators as if there had been no evaluation.
    """

    def __init__(self, config: Config, model: Model | None, worker_index: int = 0) -> None:
        """`worker_index` is one that no training env has, since an env may take a port from it."""
        require_no_connectors(config, "Unset evaluation.every_steps.")
        episodes, tasks = config.evaluation.episodes, range(len(config.tasks.pool))
        if episodes < len(tasks):
            raise ConfigError(f"evaluation.episodes={episodes} cannot cover {len(tasks)} tasks. Raise it.")
        settings = EvaluatorSettings(config, episodes, slots=min(episodes, most_slots(config)))
        with preserve_random_state():
            self._evaluator = Evaluator(settings, model, worker_index)
        self._blocks = make_blocks(episodes, derive_seed(config.seed), self._evaluator.layout, tasks)
        self._warned = False

    def score(self, policy_set: PolicySet, heartbeat: Callable[[], None]) -> dict[str, float]:
        with preserve_random_state():
            self._evaluator.load(policy_set)
            episodes = self._evaluator.run(self._blocks, lambda _: heartbeat())
        if not self._warned and any(episode.ending == "capped" for episode in episodes):
            self._warned = True
            log.warning(
                "an evaluation episode was cut off after %s steps. "
                "Set env.max_episode_steps to end it sooner.",
                f"{MAX_STEPS:,}",
            )
        return metrics_of(summarise(episodes, policy_set.multi_agent))

    def close(self) -> None:
        self._evaluator.close()

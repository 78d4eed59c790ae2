"""Evaluation during training, in the training process."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rlops.config.schema import Config
from rlops.envs.build import Model
from rlops.envs.seeding import derive_seed
from rlops.errors import ConfigError
from rlops.evaluation.dealing import deal
from rlops.evaluation.player import Episode, Player, Setup, most_slots
from rlops.evaluation.subject import require_no_connectors
from rlops.evaluation.summary import metrics_of, summarise
from rlops.models.policy_set import PolicySet


class PeriodicEvaluator:
    """Every score is over the same episodes, which are not those that `rlops.evaluate` deals."""

    def __init__(self, config: Config, model: Model | None) -> None:
        require_no_connectors(config, "Unset evaluation.every_steps.")
        episodes, tasks = config.evaluation.episodes, range(len(config.tasks.pool))
        if episodes < len(tasks):
            raise ConfigError(f"evaluation.episodes={episodes} cannot cover {len(tasks)} tasks. Raise it.")
        self._setup = Setup(config, episodes, slots=min(episodes, most_slots(config)))
        with _own_randomness():
            self._player = Player(self._setup, model)
        layout = self._player.layout
        self._blocks = deal(episodes, derive_seed(config.seed), layout.slots, tasks, layout.tasks_per_slot)
        self._warned = False

    def score(self, policy_set: PolicySet, heartbeat: Callable[[], None]) -> dict[str, float]:
        episodes: list[Episode] = []
        with _own_randomness():
            self._player.equip(policy_set)
            for block in self._blocks:
                episodes += self._player.play(block, lambda _: heartbeat())
        if not self._warned and any(episode.ending == "capped" for episode in episodes):
            self._warned = True
            print(
                f"rlops: an evaluation episode was cut off after {self._setup.max_steps:,} steps. "
                "Set env.max_episode_steps to end it sooner.",
                file=sys.stderr,
            )
        return metrics_of(summarise(episodes, policy_set.multi_agent))

    def close(self) -> None:
        self._player.close()


@contextmanager
def _own_randomness() -> Iterator[None]:
    """Training goes on from the global generators as if there had been no evaluation."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

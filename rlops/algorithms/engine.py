"""What the training loop needs from an RLlib algorithm, on either sampler."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from ray.rllib.core.learner.learner_group import LearnerGroup

from rlops.errors import Failure
from rlops.models.policy_set import PolicySet
from rlops.sampling.columns import Arrays
from rlops.sampling.tasks import TaskRequest
from rlops.sampling.transitions import Episodes

LEARNER_FILE = "learner.pt"


class LearnerBroken(Failure):
    """What the learner holds now must not be saved."""


@dataclass(frozen=True)
class Iteration:
    env_steps: int
    episodes: Episodes
    """The columns of `returns` follow the order of `PolicySet.assignment`."""
    seconds: dict[str, float]
    """env, inference, learning and other, as a worker spent them. The rest of the wall clock is waiting."""
    metrics: dict[str, float]


class Engine(Protocol):
    policy_set: PolicySet
    """As it is now."""

    def iterate(self, env_steps: int, tasks: TaskRequest | None) -> Iteration:
        """Sample and learn once. `env_steps` is the run's count so far."""

    def write_state(self, folder: Path) -> None:
        """All that resuming needs beside the lineup."""

    def read_state(self, folder: Path, env_steps: int) -> None: ...

    def stop(self) -> None: ...


def on_learners(group: LearnerGroup, function: Callable[..., Any], **arguments: Any) -> Any:
    """The first learner's result."""
    results = list(group.foreach_learner(function, **arguments))
    errors = [result.get() for result in results if not result.ok]
    if errors or len(results) < len(group):
        raise LearnerBroken(f"A learner failed: {errors[0] if errors else 'it died'}")
    return results[0].get()


def require_finite(policy: str, metrics: dict[str, float], weights: Arrays, env_steps: int) -> None:
    bad = [f"{key} is {value}" for key, value in metrics.items() if not math.isfinite(value)]
    if bad or not all(np.isfinite(each).all() for each in weights.values()):
        raise LearnerBroken(
            f"The loss of policy {policy} is not finite at env step {env_steps}: "
            f"{bad[0] if bad else 'nor are its weights'}. "
            "Lower algo.lr or algo.reward_scale, or set env.normalize_obs=true."
        )

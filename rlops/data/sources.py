"""The sources that an algorithm can name in its `source`."""

from collections.abc import Callable
from typing import Any

from rlops.config.schema import Config
from rlops.data.replay import ReplayBuffers
from rlops.data.samples import BatchSource, Sample
from rlops.models.policy_set import PolicySet

SOURCES: dict[str, Callable[[Sample, Config, PolicySet], Any]] = {
    "rollouts": lambda sample, config, policies: BatchSource(sample),
    "replay": ReplayBuffers,
}

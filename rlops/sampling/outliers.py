"""Tells the user, once, of a value that the statistics have left out."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from rlops.envs.space_parts import dotted
from rlops.envs.spaces import ObservationCodec

log = logging.getLogger(__name__)

_REMEDIES = {
    "moments": "Such values are clipped, and left out of the normalisation.",
    "global_moments": "Such values are clipped, and left out of the normalisation.",
    "reward_moments": "It may be learned as a smaller one until it recurs. Reported returns keep it in full.",
}


class Sighting(NamedTuple):
    """An outlier as a worker reports it."""

    policy: str
    statistic: str
    """A field of `SavedPolicy`."""
    what: str
    when: float
    """From 0 to 1, through the rollout."""


def column_name(codec: ObservationCodec, column: int) -> str:
    """Names a column of the flat row as the env knows it: within its own part of a Dict."""
    for leaf in codec.leaves:
        if leaf.path and leaf.columns.start <= column < leaf.columns.stop:
            return f"column {column - leaf.columns.start} of {dotted(leaf.path)}"
    return f"column {column}"


class OutlierWarnings:
    """Gives one warning for each policy and statistic in a launch."""

    def __init__(self) -> None:
        self._said: set[tuple[str, str]] = set()

    def report(
        self, sightings: Iterable[Sighting], env_steps: int, new_steps: int, names_policy: bool
    ) -> None:
        """`env_steps` is the run's count before the rollout."""
        for policy, statistic, what, when in sorted(sightings, key=lambda each: each.when):
            if (policy, statistic) not in self._said:
                self._said.add((policy, statistic))
                log.warning(
                    f"near env step {env_steps + round(when * new_steps):,}, the env gave "
                    f"{f'policy {policy} ' * names_policy}{what}, which is far outside the usual range. "
                    f"{_REMEDIES[statistic]} Later ones get no warning."
                )

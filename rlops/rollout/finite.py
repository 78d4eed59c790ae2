"""Finds the first NaN or infinity that an env put into a fragment. RLlib alone would train on."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from rlops.rollout.columns import Columns


class BadValue(NamedTuple):
    step: int
    """How many of the fragment's steps had been taken when the env gave it."""
    lane: int
    what: str


def bad_values(columns: Columns) -> Iterator[BadValue]:
    """The first in each of a squad's [T, L, ...] columns."""
    shown = columns["due"] | columns["terminateds"] | columns["truncateds"]
    yield from _first(columns["obs"], columns["acted"], 0, "observation")
    yield from _first(columns["next_obs"], shown, 1, "observation")
    yield from _first(columns["rewards"][..., None], None, 1, "reward")


def _first(values: Tensor, counts: Tensor | None, delay: int, what: str) -> Iterator[BadValue]:
    # A sum is far cheaper than a test of each entry, and is finite in all but the rare case.
    if not values.is_floating_point() or values.sum().isfinite():
        return
    bad = ~values.isfinite()
    found = (bad if counts is None else bad & counts[..., None]).nonzero()
    if len(found):
        step, lane, column = found[0].tolist()
        place = f" in column {column}" if what == "observation" else ""
        yield BadValue(step + delay, lane, f"{what} {values[step, lane, column].item()}{place}")

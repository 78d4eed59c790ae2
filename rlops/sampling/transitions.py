"""Turns recorded steps into transitions and finished episodes, with no Python loop over slots or steps.

A transition opens when an agent acts. It closes at the first step after which the agent acts again or has
ended, and it earns every reward in between. One that is still open at a fragment's end is carried into
the next fragment.

T is a fragment's steps, A the agents, N the slots, and B one policy's batch: its agents x slots.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlops.envs.info import concatenate_numbers
from rlops.sampling.columns import Columns, concatenate, take

_OF_DECISION = ("obs", "actions", "action_dist_inputs", "action_mask", "state")
_OF_CLOSING = ("next_obs", "next_action_mask")


def estimate_advantages(
    rewards: Tensor, values: Tensor, last: Tensor, end_values: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """[R] from [R] columns. `end_values` is [P]: each segment's bootstrap value, 0 if it terminated."""
    next_values = values.roll(-1)
    next_values[last] = end_values
    advantages = rewards + gamma * next_values - values
    # Each pass doubles the number of terms summed, so T rows take log2(T) passes, not T.
    decay, reach = torch.where(last, 0.0, gamma * lambda_), 1
    while decay.any():
        advantages = advantages + decay * advantages.roll(-reach)
        decay = decay * decay.roll(-reach)
        reach *= 2
    return advantages


@dataclass(frozen=True)
class Transitions:
    """One policy's transitions, as R rows in P segments.

    A segment is the consecutive rows of one agent in one slot, up to the episode's or the fragment's end.
    """

    rows: Columns
    """[R, ...]: obs, actions, action_dist_inputs, rewards, terminateds; action_mask and state if any."""
    last: Tensor
    """[R] bool: the row ends its segment."""
    ends: Columns
    """[P, ...], what follows each segment: next_obs; next_action_mask and next_state if any."""

    def following(self, name: str, rows: Tensor) -> Tensor:
        """`obs` or `action_mask` as it is at the decision after each of `rows`."""
        everything = torch.cat([self.rows[name], self.ends[f"next_{name}"]])
        at_end = len(self.last) + self.last.cumsum(0)[rows] - 1
        return everything.index_select(0, at_end.where(self.last[rows], rows + 1))

    def positions(self) -> Tensor:
        """[R]: each row's place in its segment."""
        index = torch.arange(len(self.last), device=self.last.device)
        return index - index.where(self.last.roll(1), 0).cummax(0).values

    def remaining(self) -> Tensor:
        """[R]: the rows from this one to its segment's end, itself included."""
        index = torch.arange(len(self.last), device=self.last.device)
        return _next_true(self.last, 0) - index + 1


class TransitionBuilder:
    """Builds one policy's `Transitions` from fragments, and holds those that are open between two."""

    def __init__(self) -> None:
        self._carried: Columns | None = None

    def clear(self) -> None:
        self._carried = None

    def build(self, steps: Columns) -> Transitions:
        """`steps` is [T, B, ...]: the columns of `Transitions`, and acted, acts_next and truncateds."""
        if self._carried:
            steps = concatenate([self._carried, steps])
        count, width = steps["acted"].shape
        ended = steps["terminateds"] | steps["truncateds"]
        closing = _next_true((ended | steps["acts_next"]).T, 1)
        acted = steps["acted"].T
        rewards = steps["rewards"].T.double()
        earned = rewards.cumsum(1)
        self._carry(steps, acted & (closing == count), earned[:, -1:] - earned + rewards)

        entry, opened = (acted & (closing < count)).nonzero(as_tuple=True)
        closed = closing[entry, opened]
        at_opening, at_closing = opened * width + entry, closed * width + entry
        flat = {name: values.flatten(0, 1) for name, values in steps.items()}
        rows = take(_only(flat, _OF_DECISION), at_opening)
        rows["rewards"] = (earned[entry, closed] - earned[entry, opened] + rewards[entry, opened]).float()
        rows["terminateds"] = flat["terminateds"][at_closing]
        last = ended.flatten()[at_closing] | (entry != entry.roll(-1))
        last[-1:] = True
        ends = take(_only(flat, _OF_CLOSING), at_closing[last])
        ends |= take(_only(flat, ("next_state",)), at_opening[last])
        return Transitions(rows, last, ends)

    def _carry(self, steps: Columns, unclosed: Tensor, earned_since: Tensor) -> None:
        """Keep each open transition as one step, which the next fragment starts with."""
        is_open, when = unclosed.max(dim=1)
        if not is_open.any():
            self._carried = None
            return
        entry = torch.arange(len(when), device=when.device)
        carried = {name: values[when, entry] for name, values in steps.items()}
        carried |= dict.fromkeys(("acts_next", "terminateds", "truncateds"), torch.zeros_like(is_open))
        carried |= {"acted": is_open, "rewards": earned_since[entry, when].float()}
        self._carried = {name: values[None] for name, values in carried.items()}


class Episodes(NamedTuple):
    """E finished episodes, oldest first. Every array but `returns` is [E]."""

    returns: np.ndarray
    """[E, A]"""
    lengths: np.ndarray
    tasks: np.ndarray
    ended_at: np.ndarray
    """The step within the fragment."""
    infos: Mapping[str, np.ndarray] = MappingProxyType({})
    """The numbers in each episode's last info."""


def merge_episodes(parts: Sequence[Episodes]) -> Episodes:
    columns = [np.concatenate(column) for column in zip(*(part[:-1] for part in parts), strict=True)]
    infos = concatenate_numbers([part.infos for part in parts], [len(part.lengths) for part in parts])
    oldest_first = columns[-1].argsort(kind="stable")
    returns, lengths, tasks, ended_at = (column[oldest_first] for column in columns)
    return Episodes(
        returns, lengths, tasks, ended_at, {key: each[oldest_first] for key, each in infos.items()}
    )


class EpisodeStats:
    """Each slot's running return and length, however many fragments its episode spans."""

    def __init__(self, agents: int, slots: int) -> None:
        self._running = np.zeros((slots, agents + 1))
        """[N, A + 1]: each agent's return so far, then the length."""

    def clear(self) -> None:
        self._running[:] = 0

    def update(
        self, rewards: np.ndarray, stepped: np.ndarray, finished: np.ndarray, tasks: np.ndarray
    ) -> Episodes:
        """Returns the episodes that a fragment finished. `rewards` is [T, A, N]; the others are [T, N]."""
        gains = np.concatenate([rewards, stepped[:, None]], axis=1).transpose(2, 0, 1)
        totals = gains.cumsum(axis=1, dtype=np.float64) + self._running[:, None]
        slot, step = finished.T.nonzero()
        at_end = totals[slot, step]
        episodes = at_end.copy()
        follows = slot[1:] == slot[:-1]
        episodes[1:][follows] -= at_end[:-1][follows]
        self._running = totals[:, -1].copy()
        newest = np.append(~follows, True)[: len(slot)]
        self._running[slot[newest]] -= at_end[newest]
        return merge_episodes(
            [Episodes(episodes[:, :-1], episodes[:, -1].astype(np.int64), tasks[step, slot], step)]
        )


def _only(columns: Columns, names: tuple[str, ...]) -> Columns:
    return {name: columns[name] for name in names if name in columns}


def _next_true(flags: Tensor, dim: int) -> Tensor:
    """The index of the first true flag at or after each place on the last axis, `dim`; its length if none."""
    count = flags.shape[dim]
    return torch.arange(count, device=flags.device).where(flags, count).flip(dim).cummin(dim).values.flip(dim)

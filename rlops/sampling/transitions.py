"""Turns [T, L] records of steps into each agent's transitions, with no loop over lanes or steps.

A transition opens when an agent acts. It closes at the first step after which the agent is due to act
again, or has ended, and it earns every reward in between. One still open at a fragment's end is carried
into the next.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlops.sampling.columns import Columns, concatenate, take


def estimate_advantages(
    rewards: Tensor, values: Tensor, last: Tensor, end_values: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """[R] from [R] columns. `end_values` is [P]: what follows each piece is worth, 0 after a termination."""
    next_values = values.roll(-1)
    next_values[last] = end_values
    advantages = rewards + gamma * next_values - values
    # Each pass doubles the number of terms summed, so a piece of T rows takes log2(T) passes, not T.
    decay, reach = torch.where(last, 0.0, gamma * lambda_), 1
    while decay.any():
        advantages = advantages + decay * advantages.roll(-reach)
        decay = decay * decay.roll(-reach)
        reach *= 2
    return advantages


_OF_DECISION = ("obs", "actions", "action_dist_inputs", "action_mask", "state")
_OF_CLOSING = ("next_obs", "next_action_mask")


@dataclass(frozen=True)
class Transitions:
    """R rows in P pieces. A piece is a lane's consecutive rows, up to an episode's or the fragment's end."""

    rows: Columns
    """[R, ...]: obs, actions, action_dist_inputs, rewards, terminateds; action_mask and state if any."""
    last: Tensor
    """[R] bool: the row ends its piece."""
    ends: Columns
    """[P, ...], what follows each piece: next_obs; next_action_mask and next_state if any."""

    def following(self, name: str, rows: Tensor) -> Tensor:
        """`obs` or `action_mask` as it is at the decision after each of `rows`."""
        everything = torch.cat([self.rows[name], self.ends[f"next_{name}"]])
        at_end = len(self.last) + self.last.cumsum(0)[rows] - 1
        return everything.index_select(0, at_end.where(self.last[rows], rows + 1))

    def positions(self) -> Tensor:
        """[R]: each row's place in its piece."""
        index = torch.arange(len(self.last), device=self.last.device)
        return index - index.where(self.last.roll(1), 0).cummax(0).values

    def remaining(self) -> Tensor:
        """[R]: the rows from this one to its piece's end, itself included."""
        index = torch.arange(len(self.last), device=self.last.device)
        return _next_true(self.last, 0) - index + 1


class TransitionBuilder:
    def __init__(self) -> None:
        self._carried: Columns | None = None

    def clear(self) -> None:
        self._carried = None

    def cut(self, steps: Columns) -> Transitions:
        """`steps` is [T, L, ...]: the columns of `Transitions`, and the flags acted, due and truncateds."""
        if self._carried:
            steps = concatenate([self._carried, steps])
        count, lanes = steps["acted"].shape
        ended = steps["terminateds"] | steps["truncateds"]
        closing = _next_true((ended | steps["due"]).T, 1)
        acted = steps["acted"].T
        rewards = steps["rewards"].T.double()
        earned = rewards.cumsum(1)
        self._carry(steps, acted & (closing == count), earned[:, -1:] - earned + rewards)

        lane, opened = (acted & (closing < count)).nonzero(as_tuple=True)
        closed = closing[lane, opened]
        at_opening, at_closing = opened * lanes + lane, closed * lanes + lane
        flat = {name: values.flatten(0, 1) for name, values in steps.items()}
        rows = take(_only(flat, _OF_DECISION), at_opening)
        rows["rewards"] = (earned[lane, closed] - earned[lane, opened] + rewards[lane, opened]).float()
        rows["terminateds"] = flat["terminateds"][at_closing]
        last = ended.flatten()[at_closing] | (lane != lane.roll(-1))
        last[-1:] = True
        ends = take(_only(flat, _OF_CLOSING), at_closing[last])
        ends |= take(_only(flat, ("next_state",)), at_opening[last])
        return Transitions(rows, last, ends)

    def _carry(self, steps: Columns, unclosed: Tensor, earned_since: Tensor) -> None:
        """Keep each lane's open transition as one step, which the next fragment starts with."""
        is_open, when = unclosed.max(dim=1)
        if not is_open.any():
            self._carried = None
            return
        lane = torch.arange(len(when), device=when.device)
        carried = {name: values[when, lane] for name, values in steps.items()}
        carried |= dict.fromkeys(("due", "terminateds", "truncateds"), torch.zeros_like(is_open))
        carried |= {"acted": is_open, "rewards": earned_since[lane, when].float()}
        self._carried = {name: values[None] for name, values in carried.items()}


def _only(columns: Columns, names: tuple[str, ...]) -> Columns:
    return {name: columns[name] for name in names if name in columns}


def _next_true(flags: Tensor, dim: int) -> Tensor:
    """The index of the first true flag at or after each place on the last axis, `dim`; its length if none."""
    count = flags.shape[dim]
    return torch.arange(count, device=flags.device).where(flags, count).flip(dim).cummin(dim).values.flip(dim)

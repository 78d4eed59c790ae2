"""What the sampler notes at each step, stacked into [T, ...] tensors once the fragment is over."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlops.rollout.columns import Columns
from rlops.rollout.policy import Decision
from rlops.rollout.team import Squad, View


class Step(NamedTuple):
    """The lists have one entry per squad."""

    before: list[View]
    states: list[Tensor | None]
    decisions: list[Decision]
    after: list[View]
    """Before any reset."""
    rewards: Tensor
    """[A, N]"""
    flags: Tensor
    """[4, A, N] bool, in the order of `_FLAGS`."""
    finished: np.ndarray
    """[N] bool: the slot's episode ended."""
    tasks: np.ndarray


_FLAGS = ("acted", "due", "terminateds", "truncateds")


class Record:
    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self.rewards = torch.stack([step.rewards for step in steps])
        self.flags = dict(zip(_FLAGS, torch.stack([step.flags for step in steps], dim=1), strict=True))
        self.finished = np.stack([step.finished for step in steps])
        self.tasks = np.stack([step.tasks for step in steps])

    @cached_property
    def stepped(self) -> np.ndarray:
        """[T, N] bool: an env step, not a reset or a wait."""
        return self.flags["acted"].any(dim=1).cpu().numpy()

    def columns(self, index: int, squad: Squad) -> Columns:
        """[T, L, ...] for the squad with this index."""
        steps = self._steps
        series: dict[str, list[Tensor | None]] = {
            "obs": [step.before[index].obs for step in steps],
            "action_mask": [step.before[index].mask for step in steps],
            "state": [step.states[index] for step in steps],
            "actions": [step.decisions[index].actions for step in steps],
            "action_dist_inputs": [step.decisions[index].dist_inputs for step in steps],
            "next_state": [step.decisions[index].state for step in steps],
            "next_obs": [step.after[index].obs for step in steps],
            "next_action_mask": [step.after[index].mask for step in steps],
        }
        columns = {name: squad.lanes(flags) for name, flags in self.flags.items()}
        columns["rewards"] = squad.lanes(self.rewards)
        for name, values in series.items():
            newest = series["next_action_mask" if name == "action_mask" else name][-1]
            if newest is not None:
                # Only masks have gaps: the steps before the env first gave one.
                columns[name] = torch.stack(
                    [torch.ones_like(newest) if each is None else each for each in values]
                )
        return columns

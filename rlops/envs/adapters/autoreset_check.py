"""Watches a vector env's first episode ends, to see that it resets when it is taken to."""

from typing import NamedTuple

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rlops.envs import messages
from rlops.envs.options import UnmetNeed
from rlops.errors import ConfigError

DECLARE_MODE = 'Set metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.'
_ENOUGH_ENDS = 8
# A reset usually moves an observation much further than a step does.
_CLEARLY = 1.5


class _End(NamedTuple):
    """One episode's ending step, and the step after it. A jump is how far the observation moved."""

    jump_at_end: float
    jump_after: float
    start_at_end: bool
    start_after: bool
    rewarded_at_end: bool
    rewarded_after: bool
    showed_final: bool
    """The step's observation was the same as its "final_obs", and was not a start."""


class AutoresetCheck:
    """Raises if an env's first episodes do not end as `mode` says. Observations are [N, columns]."""

    def __init__(self, name: str, mode: AutoresetMode | None) -> None:
        self.mode = mode
        self.is_satisfied = False
        self._name = name
        self._ends: list[_End] = []
        self._ended: dict[int, tuple[float, bool, bool, bool]] = {}
        """By slot: what the last step showed, if it ended an episode there."""
        self._masked_resets = 0

    def restarted(self, rows: Tensor) -> None:
        self._starts = self._latest = rows
        self._has_one_start = len(rows) > 1 and bool((rows == rows[0]).all())
        self._ended = {}

    def stepped(self, rows: Tensor, final: Tensor | None, ended: Tensor, rewarded: Tensor) -> None:
        """`ended` and `rewarded` are [N] bool."""
        if self.mode is AutoresetMode.DISABLED:
            return

        def jump(slot: int) -> float:
            return float((rows[slot] - self._latest[slot]).norm())

        def is_start(slot: int) -> bool:
            return bool((rows[slot] == self._starts).all(dim=1).any())

        for slot, (jumped, was_start, was_rewarded, showed_final) in self._ended.items():
            pairs = (jumped, jump(slot), was_start, is_start(slot), was_rewarded, bool(rewarded[slot]))
            self._ends.append(_End(*pairs, showed_final))
        self._ended = {}
        for slot in ended.nonzero()[: 4 * _ENOUGH_ENDS, 0].tolist():
            showed_final = final is not None and torch.equal(final[slot], rows[slot]) and not is_start(slot)
            self._ended[slot] = jump(slot), is_start(slot), bool(rewarded[slot]), showed_final
        self._latest = rows
        if len(self._ends) >= _ENOUGH_ENDS:
            (self._judge_same_step if self.mode is AutoresetMode.SAME_STEP else self._judge_next_step)()
            self.is_satisfied = True

    def reset_by_mask(self, left_others: bool) -> None:
        if not left_others:
            raise self._wrong(
                'reset(options={"reset_mask": ...}) changed slots outside the mask. Leave those be.'
            )
        self._masked_resets += 1
        self.is_satisfied = self._masked_resets >= _ENOUGH_ENDS

    def _jumps(self) -> tuple[bool, bool]:
        """Whether the observation clearly jumps at the ending step, and whether at the one after."""
        at_end, after = (sum(end[index] for end in self._ends) for index in (0, 1))
        return at_end > _CLEARLY * after, after > _CLEARLY * at_end

    def _judge_next_step(self) -> None:
        ends, (jumps_at_end, jumps_after) = self._ends, self._jumps()
        restarts_after = self._has_one_start and all(end.start_after for end in ends)
        restarts_at_end = self._has_one_start and all(end.start_at_end for end in ends) and not restarts_after
        # An env that clearly resets in the next step may give any reward there: it is dropped.
        rewarded = any(end.rewarded_after for end in ends) and not (
            jumps_after or (restarts_after and ends[0][1])
        )
        if self.mode is None and (restarts_at_end or (rewarded and jumps_at_end)):
            raise UnmetNeed(f"{self._name} resets in the step that ends an episode.", same_step_reset=True)
        remedy = f"If it resets in the step that ends: {DECLARE_MODE}SAME_STEP."
        if restarts_at_end:
            raise self._wrong(f"the step that ends an episode shows the start of the next. {remedy}")
        if rewarded:
            raise self._wrong(
                f"the step after an episode's end gave a reward, where a reset gives 0. {remedy}"
            )
        if jumps_at_end and not restarts_after:
            messages.note(
                f"{self._name} is taken to reset in the step after an episode's end, but its observations "
                f"change more in the step that ends. {remedy}"
            )

    def _judge_same_step(self) -> None:
        ends = self._ends
        unpaid = all(end.rewarded_at_end and not end.rewarded_after for end in ends)
        if all(end.showed_final for end in ends) or (unpaid and self._jumps()[1]):
            raise self._wrong(
                f"the step that ends an episode does not reset it. {DECLARE_MODE}NEXT_STEP or DISABLED."
            )

    def _wrong(self, evidence: str) -> ConfigError:
        declared = self.mode.name if self.mode else "unset, which means NEXT_STEP"
        return ConfigError(f"{self._name}'s declared autoreset mode is {declared}, but {evidence}")

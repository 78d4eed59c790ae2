"""Does a Gymnasium VectorEnv reset the way it says it does?"""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from rlops.envs.adapters.apis import old_api
from rlops.envs.adapters.arrays import row_of
from rlops.envs.contract import MISFITS, LocalEnv, misfit
from rlops.envs.spaces import ObservationCodec, as_tensor
from rlops.evaluation.checker.report import Report

_SET = 'Set metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.'
_SAME_STEP = f'{_SET}SAME_STEP, and return each last observation in info["final_obs"].'


class AutoresetWatch:
    """Stands between the adapter and the env, since the adapter hides a reset from those above it."""

    def __init__(self, env: LocalEnv, report: Report) -> None:
        self._user = user = env.user_env(0)
        declared = getattr(user, "autoreset_mode", None) or user.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(declared) if declared else None
        self._report, self._slots = report, env.slots
        self._codec = ObservationCodec(user.single_observation_space)
        self._says = f"The env's declared autoreset mode is {self._mode.name if self._mode else 'unset'}"
        self._step, self._reset = user.step, user.reset
        user.step, user.reset = self.step, self.reset
        self._ended = np.zeros(env.slots, bool)
        self._gives_final = False
        self._starts = self._latest = torch.empty(0)
        self._ends_look_like_starts: list[bool] = []
        self._restarts_look_like_starts: list[bool] = []
        self._shows_final_again: list[bool] = []

    def reset(self, **arguments: Any) -> Any:
        result = self._reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise old_api(self._user, "reset() must return (observations, info)")
        rows, wanted = self._rows(result[0]), (arguments.get("options") or {}).get("reset_mask")
        if wanted is None:
            self._starts = rows
        elif not torch.equal(rows[~wanted], self._latest[~wanted]):
            self._wrong(
                'but reset(options={"reset_mask": ...}) changed slots outside the mask. Leave those be.'
            )
        self._latest, self._ended[:] = rows, False
        return result

    def step(self, actions: Any) -> Any:
        result = self._step(actions)
        if len(result) != 5:
            raise old_api(
                self._user, "step() must return (observations, rewards, terminated, truncated, info)"
            )
        observations, rewards, terminated, truncated, info = result
        rows = self._rows(observations)
        final = info.get("final_obs", info.get("final_observation"))
        self._gives_final |= final is not None
        if self._gives_final and self._mode not in (None, AutoresetMode.SAME_STEP):
            self._wrong(f'but its info has "final_obs", so it resets in the step that ends. {_SET}SAME_STEP.')
        ended = (self._by_slot(terminated) + self._by_slot(truncated)).all(axis=0)
        if self._taken_as_next_step():
            self._follow_next_step(rows, ended, self._by_slot(rewards))
        elif final is not None:
            self._follow_same_step(rows, ended, final)
        self._latest, self._ended = rows, ended
        return result

    def conclude(self) -> None:
        ends, restarts = self._ends_look_like_starts, self._restarts_look_like_starts
        if self._taken_as_next_step() and ends and all(ends) and not all(restarts):
            self._wrong(f"but the step that ends an episode shows the start of the next. {_SAME_STEP}")
        if self._shows_final_again and all(self._shows_final_again):
            self._wrong(f"but the step that ends an episode does not reset it. {_SET}NEXT_STEP or DISABLED.")
        if self._mode is None:
            taken = "SAME_STEP" if self._gives_final else "NEXT_STEP"
            self._report.notes.append(
                f"{self._says}, so rlops takes it to be {taken}. {_SET}{taken} to say so."
            )

    def _taken_as_next_step(self) -> bool:
        return self._mode is AutoresetMode.NEXT_STEP or (self._mode is None and not self._gives_final)

    def _follow_next_step(self, rows: torch.Tensor, ended: np.ndarray, rewards: np.ndarray) -> None:
        if rewards[:, self._ended].any():
            self._wrong(
                "but the step after an episode's end gave a reward, where a reset gives 0. "
                f"If it resets in the step that ends: {_SAME_STEP}"
            )
        # Only an env with a single start lets a start be recognised.
        if self._slots > 1 and (self._starts == self._starts[0]).all():
            like_start = (rows == self._starts[0]).all(dim=1)
            self._ends_look_like_starts += like_start[ended].tolist()
            self._restarts_look_like_starts += like_start[self._ended].tolist()

    def _follow_same_step(self, rows: torch.Tensor, ended: np.ndarray, final: Any) -> None:
        last = np.zeros(self._codec.size, np.float32)
        for slot in np.flatnonzero(ended).tolist():
            self._codec.write_one(row_of(final, slot, self._slots), last)
            # An episode may well end where it began, and then a reset cannot be seen.
            at_a_start = (rows[slot] == self._starts).all(dim=1).any()
            self._shows_final_again.append(not at_a_start and np.array_equal(last, rows[slot]))

    def _wrong(self, evidence: str) -> None:
        self._report.problem("autoreset", f"{self._says}, {evidence}")

    def _rows(self, observations: Any) -> torch.Tensor:
        try:
            return self._codec.encode(observations, self._slots).float().cpu().nan_to_num()
        except MISFITS as error:
            raise misfit(
                "observations", observations, f"{self._slots} x {self._codec.space}", error
            ) from None

    def _by_slot(self, values: Any) -> np.ndarray:
        """[agents or 1, N]"""
        parts = values.values() if isinstance(values, dict) else [values]
        return np.concatenate([as_tensor(part).cpu().numpy().reshape(self._slots, -1).T for part in parts])

"""Checks of what the env returns at each step: its values against its spaces, and its autoreset mode."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rlops.envs.adapters.apis import old_api
from rlops.envs.adapters.arrays import row_of
from rlops.envs.contract import MISFITS, AgentSpec, LocalEnv, misfit
from rlops.envs.spaces import Leaf, ObservationCodec, as_tensor
from rlops.evaluation.checker.harness import CheckReport

_FIND_NAN = "Training would end there. Look for a division by zero, an overflow or a value never set."
_SET = 'Set metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.'
_SAME_STEP = f'{_SET}SAME_STEP, and return each last observation in info["final_obs"].'


def inspect_frame(env: LocalEnv, report: CheckReport, when: str, raw: list[int]) -> None:
    """Check the encoded values of every slot, and the env's own observations in the `raw` slots."""
    for slot in raw:
        _inspect_raw(env, slot, report, when)
    frame = env.frame
    live = frame.active | frame.terminated | frame.truncated
    for index, agent in enumerate(env.agents):
        owner = _owner(env, agent)
        for what, values in (
            ("observation", frame.obs[index].where(live[index, :, None], 0)),
            ("reward", frame.reward[index, :, None]),
        ):
            for slot, column in (~values.isfinite()).nonzero()[:1].tolist():
                found = values[slot, column].item()
                report.problem(
                    f"finite {what}",
                    f"The {what}{owner} is not finite: {'NaN' if np.isnan(found) else found} in slot {slot}, "
                    f"{when}. {_FIND_NAN}",
                )
        for part in frame.mask[index].split(agent.action.choices, dim=1) if agent.action.choices else ():
            for slot in (frame.active[index] & ~part.any(dim=1)).nonzero()[:1, 0].tolist():
                report.problem(
                    "mask",
                    f"The action_mask{owner} leaves no legal action in slot {slot}, {when}. "
                    "End the episode there, or keep one action, such as a pass, always legal.",
                )


def _inspect_raw(env: LocalEnv, slot: int, report: CheckReport, when: str) -> None:
    """One slot's observation as the env gave it, before an adapter reshaped or cast it."""
    frame, given = env.frame, env.raw_step(slot).observation
    live = (frame.active | frame.terminated | frame.truncated)[:, slot].tolist()
    by_name = {str(name): each for name, each in given.items()} if env.multi_agent else {}
    for agent, due in zip(env.agents, live, strict=True):
        observation = by_name.get(agent.name) if env.multi_agent else given
        for leaf in agent.observation.leaves if due and observation is not None else ():
            name = "observation" + "".join(f"[{key!r}]" for key in leaf.path)
            for topic, fault, remedy in _faults(leaf, leaf.pick(observation)):
                report.problem(
                    f"{topic} {name}",
                    f"The {name}{_owner(env, agent)} {fault} (slot {slot}, {when}). {remedy}",
                )


def _owner(env: LocalEnv, agent: AgentSpec) -> str:
    return f" of {agent.name}" if env.multi_agent else ""


def _faults(leaf: Leaf, given: Any) -> Iterator[tuple[str, str, str]]:
    space = leaf.space
    value = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given)
    if value.shape != space.shape:
        fault = f"has shape {value.shape}, but its space has shape {space.shape}"
        yield "shape", fault, "Reshape it, or correct the space."
        return
    if not _dtype_fits(value.dtype, space, declared=hasattr(given, "dtype")):
        fault = f"has dtype {value.dtype}, but its space has dtype {space.dtype}"
        yield "dtype", fault, f"Cast it to {space.dtype}, or correct the space."
    if value.dtype.kind not in "biuf":
        return
    low, high = (np.broadcast_to(side, value.shape).ravel() for side in _bounds(space))
    flat = value.ravel()
    # Casting to float32 can round a value that lies on a bound to just beyond it.
    slack = 1e-6 * np.abs(np.nan_to_num(flat)) if value.dtype.kind == "f" else 0
    for entry in np.flatnonzero(np.isfinite(flat) & ((flat + slack < low) | (flat - slack > high)))[:1]:
        fault = f"entry {entry} is {flat[entry]:g}, not in [{low[entry]:g}, {high[entry]:g}]"
        yield "bounds", f"is outside its space: {fault}", "Clip it, or widen the space."


def _dtype_fits(dtype: np.dtype, space: spaces.Space, declared: bool) -> bool:
    """Plain Python numbers have no width of their own."""
    if isinstance(space, spaces.Box):
        wanted = np.dtype(space.dtype)
        return bool(np.can_cast(dtype, wanted)) if declared else dtype.kind in f"biu{wanted.kind}"
    return dtype.kind in "biu"


def _bounds(space: spaces.Space) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, int(space.start) + int(space.n) - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, np.add(space.start, space.nvec) - 1
    return 0, 1


class AutoresetCheck:
    """Checks that a Gymnasium VectorEnv resets as it declares.

    It wraps the env's own `step` and `reset`, since the adapter hides the env's resets.
    """

    def __init__(self, env: LocalEnv, report: CheckReport) -> None:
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

    def _follow_next_step(self, rows: Tensor, ended: np.ndarray, rewards: np.ndarray) -> None:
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

    def _follow_same_step(self, rows: Tensor, ended: np.ndarray, final: Any) -> None:
        last = np.zeros(self._codec.size, np.float32)
        for slot in np.flatnonzero(ended).tolist():
            self._codec.write_one(row_of(final, slot, self._slots), last)
            # An episode may well end where it began, and then a reset cannot be seen.
            at_a_start = (rows[slot] == self._starts).all(dim=1).any()
            self._shows_final_again.append(not at_a_start and np.array_equal(last, rows[slot]))

    def _wrong(self, evidence: str) -> None:
        self._report.problem("autoreset", f"{self._says}, {evidence}")

    def _rows(self, observations: Any) -> Tensor:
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

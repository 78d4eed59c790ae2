"""Gymnasium's vector envs, in each of their autoreset modes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor

from rlops.envs.adapters.arrays import ArrayEnv, declared_count, row_of
from rlops.envs.contract import SINGLE_AGENT, RawStep
from rlops.envs.tasks import Pool
from rlops.errors import ConfigError, Failure

_FINAL_KEYS = ("final_obs", "final_observation")
_DECLARE_MODE = 'Say how it resets in metadata["autoreset_mode"], with a gymnasium.vector.AutoresetMode.'


class GymVectorEnv(ArrayEnv):
    """The adapter of a Gymnasium VectorEnv. With `multi_agent`, its Dict spaces' keys are the agents."""

    @staticmethod
    def count_slots(env: Any) -> int | None:
        return declared_count(env) if isinstance(env, VectorEnv) else None

    @staticmethod
    def has_agents(env: Any) -> bool:
        observation, action = (
            getattr(env, f"single_{each}_space", None) for each in ("observation", "action")
        )
        both = isinstance(observation, spaces.Dict) and isinstance(action, spaces.Dict)
        return both and action.keys() <= observation.keys()  # type: ignore[union-attr]

    def __init__(
        self, env: VectorEnv, multi_agent: bool, pool: Pool, task_inputs: int, max_episode_steps: int | None
    ) -> None:
        self._name = type(env.unwrapped).__name__
        observation, action = env.single_observation_space, env.single_action_space
        if not multi_agent:
            agent_spaces = {SINGLE_AGENT: (observation, action)}
        elif isinstance(observation, spaces.Dict) and isinstance(action, spaces.Dict):
            agent_spaces = {agent: (observation[agent], action[agent]) for agent in action}
        else:
            raise ConfigError(
                f"env=multi_agent needs {self._name}'s spaces to be Dicts by agent. Use env=batched."
            )
        if type(env) is SyncVectorEnv and env.autoreset_mode is AutoresetMode.SAME_STEP:
            # Its own reset would overwrite `final_obs` if the envs reuse their buffer.
            env.autoreset_mode = AutoresetMode.DISABLED
        # Gymnasium's own vector envs share one metadata dict per env class, so their attribute wins.
        declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(declared) if declared else None
        if max_episode_steps and self._mode is not AutoresetMode.DISABLED:
            raise ConfigError(
                f"env.max_episode_steps={max_episode_steps}: {self._name} resets its own slots, so rlops "
                "cannot cut an episode short. Put the limit in the env, or disable its autoreset."
            )
        super().__init__(env, agent_spaces, multi_agent, pool, task_inputs, max_episode_steps)
        if self._mode is not AutoresetMode.DISABLED and pool:
            # In same-step mode the reset is over before a task could be handed to the slot.
            self.tasks_per_slot &= self._mode is AutoresetMode.NEXT_STEP
        self._resetting = np.empty(0, np.int64)
        """Next-step mode: the slots that the coming step resets."""
        self._awaiting_reset = np.zeros(self.slots, bool)
        """Autoreset disabled: the slots that have ended and not been reset."""

    def restart(self, seeds: np.ndarray, tasks: np.ndarray | None) -> None:
        slots = np.arange(self.slots)
        self._set_tasks(slots, tasks)
        takes_list = isinstance(self.env, SyncVectorEnv | AsyncVectorEnv)
        observations, info = self.env.reset(seed=seeds.tolist() if takes_list else int(seeds[0]))
        self._match_array_type(observations)
        self._resetting = slots[:0]
        self._awaiting_reset[:] = False
        self._mark_started(slots)
        self._write_observations(observations, info)
        self._write_tasks(slots, tasks)

    def reset(self, slots: np.ndarray, tasks: np.ndarray | None) -> None:
        if self.tasks_per_slot:
            self._set_tasks(slots, tasks)
        rows = self._mark_started(slots)
        if self._mode is AutoresetMode.DISABLED:
            self._reset_by_mask(slots, rows)
        elif self._mode is AutoresetMode.SAME_STEP:
            self._write_selected(rows, *self._raw)
        else:
            self._resetting = slots
            self.frame.active.index_fill_(1, rows, False)
        self._write_tasks(slots, tasks)

    def step(self, actions: Sequence[Tensor]) -> None:
        if self._awaiting_reset.any():
            # Idle slots are stepped with the rest, and an env may not be stepped past its end.
            self.env.reset(options={"reset_mask": self._awaiting_reset.copy()})
        observations, rewards, terminated, truncated, info = self.env.step(self._decode(actions))
        if self._mode is None and any(key in info for key in _FINAL_KEYS):
            self._mode = AutoresetMode.SAME_STEP
        self._raw = observations, info
        was_done = self.frame.done.clone()
        self._write_observations(observations, info)
        self._write_step(rewards, terminated, truncated)
        if self._mode is AutoresetMode.DISABLED:
            self._awaiting_reset = self.frame.done.cpu().numpy().copy()
        elif self._mode is AutoresetMode.SAME_STEP:
            self._write_final((self.frame.done & ~was_done).nonzero()[:, 0], info)
        elif len(self._resetting):
            self._finish_resets()

    def raw_step(self, slot: int) -> RawStep:
        step = super().raw_step(slot)
        if self._mode is AutoresetMode.SAME_STEP and self.frame.done[slot]:
            final = row_of(self._final_in(self._raw[1]), slot, self.slots)
            return RawStep(final, step.info.get("final_info") or {})
        return step

    def _reset_by_mask(self, slots: np.ndarray, rows: Tensor) -> None:
        wanted = np.zeros(self.slots, bool)
        wanted[slots] = True
        self._awaiting_reset[slots] = False
        self._write_selected(rows, *self.env.reset(options={"reset_mask": wanted}))

    def _finish_resets(self) -> None:
        rows = torch.as_tensor(self._resetting, device=self.frame.done.device)
        self._resetting = self._resetting[:0]
        self.frame.reward.index_fill_(1, rows, 0)
        if self.frame.done[rows].any():
            raise Failure(
                f"{self._name} ended an episode on the step that should have reset it. {_DECLARE_MODE}"
            )

    def _write_selected(self, rows: Tensor, observations: Any, info: Any) -> None:
        """Write these rows of observations that are batched over all slots."""
        self._write_observations(_take(observations, rows, self.slots), _take(info, rows, self.slots), rows)

    def _write_final(self, rows: Tensor, info: dict[str, Any]) -> None:
        if not len(rows):
            return
        final = self._final_in(info)
        final_info = info.get("final_info")
        if isinstance(final, np.ndarray) and final.dtype == object:
            space, items = self.env.single_observation_space, [final[slot] for slot in rows.tolist()]
            on_torch = isinstance(items[0], Tensor)
            final = (
                torch.stack(items)
                if on_torch
                else concatenate(space, items, create_empty_array(space, len(items)))
            )
        else:
            final = _take(final, rows, self.slots)
        self._write_observations(
            final, _take(final_info, rows, self.slots) if isinstance(final_info, dict) else {}, rows
        )

    def _final_in(self, info: dict[str, Any]) -> Any:
        for key in _FINAL_KEYS:
            if key in info:
                return info[key]
        raise Failure(
            f'{self._name} resets in the same step, but its info has no "final_obs". '
            "Return the episodes' last observations there."
        )


def _take(values: Any, rows: Tensor, slots: int) -> Any:
    if isinstance(values, Mapping):
        return {key: _take(each, rows, slots) for key, each in values.items()}
    if isinstance(values, tuple):
        return tuple(_take(each, rows, slots) for each in values)
    if isinstance(values, Tensor | np.ndarray) and values.shape[:1] == (slots,):
        return values[rows.to(values.device) if isinstance(values, Tensor) else rows.cpu().numpy()]
    return values

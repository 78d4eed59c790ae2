"""The adapter of `rlops.BatchedEnv` and `rlops.BatchedMultiAgentEnv`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlops.envs.arrays import ArrayEnv
from rlops.envs.batched import BatchedEnv, BatchedMultiAgentEnv
from rlops.envs.contract import SINGLE_AGENT
from rlops.envs.tasks import Pool
from rlops.errors import Failure, Refusal


class NativeEnv(ArrayEnv):
    def __init__(
        self,
        env: BatchedEnv | BatchedMultiAgentEnv,
        pool: Pool,
        task_inputs: int,
        max_episode_steps: int | None,
    ) -> None:
        try:
            if isinstance(env, BatchedEnv):
                agent_spaces = {SINGLE_AGENT: (env.observation_space, env.action_space)}
            else:
                agent_spaces = {
                    k: (space, env.action_spaces[k]) for k, space in env.observation_spaces.items()
                }
        except (AttributeError, KeyError) as error:
            raise Refusal(
                f"{type(env).__name__} must set its observation and action spaces: {error}."
            ) from None
        multi_agent = isinstance(env, BatchedMultiAgentEnv)
        limit = max_episode_steps or env.max_episode_steps
        super().__init__(env, agent_spaces, multi_agent, pool, task_inputs, limit)

    def restart(self, seeds: np.ndarray, tasks: np.ndarray | None) -> None:
        slots = np.arange(self.slots)
        self.env.seed_slots(seeds)
        self._set_tasks(slots, tasks)
        observations, info = self._reset_slots(slots)
        self._adopt(observations)
        self._begin(slots, observations, info, tasks)

    def reset(self, slots: np.ndarray, tasks: np.ndarray | None) -> None:
        if self.tasks_per_slot:
            self._set_tasks(slots, tasks)
        self._begin(slots, *self._reset_slots(slots), tasks)

    def step(self, actions: Sequence[Tensor]) -> None:
        if self.multi_agent:
            self.env.acting = dict(zip(self._ids, self._own(self.frame.active.clone()), strict=True))
        result = self.env.step_slots(self._decode(actions))
        if not (isinstance(result, tuple) and 3 <= len(result) <= 5):
            raise Failure(
                f"{type(self.env).__name__}.step_slots must return (observations, rewards, terminated), "
                "then truncated and info if it has them."
            )
        observations, rewards, terminated, truncated, info = (*result, None, None)[:5]
        self._raw = observations, info or {}
        self._show(*self._raw)
        self._settle(rewards, terminated, truncated)
        self._take_turns()

    def _reset_slots(self, slots: np.ndarray) -> tuple[Any, Any]:
        result = self.env.reset_slots(slots)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        is_observation = not self.multi_agent and isinstance(self.agents[0].observation.space, spaces.Tuple)
        if is_pair and is_observation:
            is_pair = isinstance(result[0], tuple)
        return result if is_pair else (result, {})

    def _begin(self, slots: np.ndarray, observations: Any, info: Any, tasks: np.ndarray | None) -> None:
        self._show(observations, info, self._revive(slots))
        self._show_tasks(slots, tasks)
        self._take_turns()

    def _take_turns(self) -> None:
        if self.multi_agent and (turns := self.env.turns()) is not None:
            self._fill(self.frame.active, turns, "turns")
            torch.logical_and(self.frame.active, self._living, out=self.frame.active)

"""The base of all adapters of batched envs, and the adapter of rlops's own two classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlops.envs.adapters.apis import AgentSpaces
from rlops.envs.batched import BatchedEnv, BatchedMultiAgentEnv
from rlops.envs.contract import MISFITS, SINGLE_AGENT, AgentSpec, Frame, LocalEnv, RawStep, misfit
from rlops.envs.spaces import as_tensor
from rlops.envs.tasks import Pool, TaskSetter, call_env
from rlops.errors import ConfigError, Failure


class ArrayEnv(LocalEnv):
    """The base of the adapters of batched envs: it copies their [N, ...] arrays into the frame."""

    def __init__(
        self,
        env: Any,
        agent_spaces: AgentSpaces,
        multi_agent: bool,
        pool: Pool,
        task_inputs: int,
        max_episode_steps: int | None,
    ) -> None:
        self.env = env
        self.slots = env.num_envs
        self.multi_agent = multi_agent
        self.agents = [AgentSpec(str(agent), *pair, task_inputs) for agent, pair in agent_spaces.items()]
        self._ids = list(agent_spaces)
        self._setter = TaskSetter(env, pool) if pool else None
        self.tasks_per_slot = self._setter is None or self._setter.per_slot
        self._limit = max_episode_steps
        self._wants_torch = False
        self._raw: tuple[Any, Any] = (None, {})
        self._allocate(torch.device("cpu"))

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return call_env(self.env, name, args, kwargs)

    def user_env(self, slot: int) -> Any:
        return self.env

    def raw_step(self, slot: int) -> RawStep:
        return RawStep(*(row_of(each, slot, self.slots) for each in self._raw))

    def close(self) -> None:
        self.env.close()

    def _allocate(self, device: torch.device) -> None:
        self.frame = Frame.blank(self.agents, self.slots, device)
        self._alive = torch.zeros_like(self.frame.active)
        """[A, N] bool: the agent's episode has not ended, whether or not it is its turn."""
        self._lengths = torch.zeros(self.slots, dtype=torch.int64, device=device)

    def _match_array_type(self, observations: Any) -> None:
        """Follow the env's first observations: numpy or torch, and on which device."""
        first = observations
        while isinstance(first, Mapping | tuple):
            first = next(iter(first.values() if isinstance(first, Mapping) else first))
        self._wants_torch = isinstance(first, Tensor)
        if self._wants_torch and first.device != self.frame.done.device:
            self._allocate(first.device)

    def _set_tasks(self, slots: np.ndarray, tasks: np.ndarray | None) -> None:
        if self._setter and tasks is not None:
            for task in np.unique(tasks).tolist():
                self._setter.apply(task, slots[tasks == task])

    def _as_env_array(self, values: Tensor) -> Any:
        """As the kind of array that the env works with."""
        return values if self._wants_torch else values.numpy()

    def _decode(self, actions: Sequence[Tensor]) -> Any:
        decoded = {
            agent: spec.action.decode(each) if self._wants_torch else spec.action.to_numpy(each)
            for agent, spec, each in zip(self._ids, self.agents, actions, strict=True)
        }
        return decoded if self.multi_agent else decoded[SINGLE_AGENT]

    def _by_agent(self, values: Any) -> Mapping[Any, Any]:
        return values if self.multi_agent else {SINGLE_AGENT: values}

    def _write_observations(self, observations: Any, info: Any, rows: Tensor | None = None) -> None:
        """Write observations that are batched over `rows`, or over all slots."""
        count = self.slots if rows is None else len(rows)
        by_agent, infos = self._by_agent(observations), self._by_agent(info)
        for index, (agent, spec) in enumerate(zip(self._ids, self.agents, strict=True)):
            codec, target = spec.observation, self.frame.obs[index]
            try:
                encoded = codec.encode(by_agent[agent], count)
                mask = codec.mask_in(by_agent[agent], infos.get(agent))
            except MISFITS as error:
                raise misfit("observations", observations, f"{count} x {codec.space}", error) from None
            _write_rows(target[:, : codec.size] if spec.task_inputs else target, rows, encoded)
            if mask is not None:
                self._write_mask(index, mask, infos.get(agent) or {}, rows, count)

    def _write_mask(self, index: int, mask: Any, info: Any, rows: Tensor | None, count: int) -> None:
        target = self.frame.mask[index]
        try:
            parts = [
                as_tensor(part).reshape(count, -1) for part in (mask if isinstance(mask, tuple) else [mask])
            ]
            legal = torch.cat(parts, dim=1).reshape(count, target.shape[1]).bool()
        except MISFITS as error:
            raise misfit("an action_mask", mask, self.agents[index].action.space, error) from None
        # Gymnasium fills in zeros for the slots whose info had no mask.
        if "_action_mask" in info:
            legal = legal | ~as_tensor(info["_action_mask"]).to(legal.device)[:, None]
        _write_rows(target, rows, legal)
        self.frame.masked[index] = True

    def _fill(self, target: Tensor, values: Any, what: str) -> None:
        """Write [A, N] from a dict by agent, an [N, A] array, or one [N] array for all agents."""
        try:
            if isinstance(values, Mapping):
                for row, agent in zip(target, self._ids, strict=True):
                    row.copy_(as_tensor(values[agent]).reshape(self.slots))
            else:
                array = as_tensor(values)
                target.copy_(array.T if array.shape == target.shape[::-1] else array.reshape(self.slots))
        except MISFITS as error:
            raise misfit(what, values, f"one value for each of {self.slots} slots", error) from None

    def _write_step(self, rewards: Any, terminated: Any, truncated: Any) -> None:
        """Write a step's results, leaving out those of idle slots and of agents that had ended."""
        frame, alive = self.frame, self._alive
        self._fill(frame.reward, rewards, "rewards")
        frame.reward.masked_fill_(frame.done, 0)
        self._fill(frame.terminated, terminated, "terminated")
        if truncated is None:
            frame.truncated.zero_()
        else:
            self._fill(frame.truncated, truncated, "truncated")
        if self._limit:
            frame.truncated |= self._lengths.add_(1) >= self._limit
        frame.terminated &= alive
        alive ^= frame.terminated
        frame.truncated &= alive
        alive ^= frame.truncated
        torch.logical_not(alive.any(dim=0), out=frame.done)
        frame.active.copy_(alive)

    def _mark_started(self, slots: np.ndarray) -> Tensor:
        """Mark the start of an episode in these slots. Returns them as a tensor on the frame's device."""
        rows = torch.as_tensor(slots, device=self._lengths.device)
        self._lengths.index_fill_(0, rows, 0)
        self._alive.index_fill_(1, rows, True)
        self.frame.active.index_fill_(1, rows, True)
        self.frame.done.index_fill_(0, rows, False)
        return rows


def declared_count(env: Any) -> int:
    if not hasattr(env, "num_envs"):
        raise ConfigError(
            f"{type(env).__name__} has no num_envs. Take `num_envs` in its __init__, and call super().__init__."
        )
    return env.num_envs


def _write_rows(target: Tensor, rows: Tensor | None, values: Tensor) -> None:
    if rows is None:
        target.copy_(values)
    else:
        target.index_copy_(0, rows, values.to(target.device))


def row_of(values: Any, slot: int, slots: int) -> Any:
    """One slot's row of a batched value, as numpy. What has no slot axis stays whole."""
    if isinstance(values, Mapping):
        given = {key: each for key, each in values.items() if not (str(key)[0] == "_" and key[1:] in values)}
        present = [key for key in given if f"_{key}" not in values or values[f"_{key}"][slot]]
        return {key: row_of(given[key], slot, slots) for key in present}
    if isinstance(values, tuple):
        return tuple(row_of(each, slot, slots) for each in values)
    if isinstance(values, Tensor) and values.shape[:1] == (slots,):
        return values[slot].cpu().numpy().copy()
    if isinstance(values, np.ndarray) and values.shape[:1] == (slots,):
        return values[slot : slot + 1].copy()[0]
    return values


class NativeEnv(ArrayEnv):
    """The adapter of an `rlops.BatchedEnv` or `rlops.BatchedMultiAgentEnv`."""

    @staticmethod
    def count_slots(env: Any) -> int | None:
        return declared_count(env) if isinstance(env, BatchedEnv | BatchedMultiAgentEnv) else None

    @staticmethod
    def has_agents(env: Any) -> bool:
        return isinstance(env, BatchedMultiAgentEnv)

    def __init__(
        self,
        env: BatchedEnv | BatchedMultiAgentEnv,
        multi_agent: bool,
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
            raise ConfigError(
                f"{type(env).__name__} must set its observation and action spaces: {error}."
            ) from None
        limit = max_episode_steps or env.max_episode_steps
        super().__init__(env, agent_spaces, self.has_agents(env), pool, task_inputs, limit)

    def restart(self, seeds: np.ndarray, tasks: np.ndarray | None) -> None:
        slots = np.arange(self.slots)
        self.env.seed_slots(seeds)
        self._set_tasks(slots, tasks)
        observations, info = self._reset_slots(slots)
        self._match_array_type(observations)
        self._begin(slots, observations, info, tasks)

    def reset(self, slots: np.ndarray, tasks: np.ndarray | None) -> None:
        if self.tasks_per_slot:
            self._set_tasks(slots, tasks)
        self._begin(slots, *self._reset_slots(slots), tasks)

    def step(self, actions: Sequence[Tensor]) -> None:
        if self.multi_agent:
            self.env.acting = dict(zip(self._ids, self._as_env_array(self.frame.active.clone()), strict=True))
        result = self.env.step_slots(self._decode(actions))
        if not (isinstance(result, tuple) and 3 <= len(result) <= 5):
            raise Failure(
                f"{type(self.env).__name__}.step_slots must return (observations, rewards, terminated), "
                "then truncated and info if it has them."
            )
        observations, rewards, terminated, truncated, info = (*result, None, None)[:5]
        self._raw = observations, info or {}
        self._write_observations(*self._raw)
        self._write_step(rewards, terminated, truncated)
        self._write_turns()

    def _reset_slots(self, slots: np.ndarray) -> tuple[Any, Any]:
        """The observations and the info. `reset_slots` may leave out the info."""
        result = self.env.reset_slots(slots)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        observes_tuples = not self.multi_agent and isinstance(self.agents[0].observation.space, spaces.Tuple)
        if is_pair and observes_tuples:
            is_pair = isinstance(result[0], tuple)
        return result if is_pair else (result, {})

    def _begin(self, slots: np.ndarray, observations: Any, info: Any, tasks: np.ndarray | None) -> None:
        self._write_observations(observations, info, self._mark_started(slots))
        self._write_tasks(slots, tasks)
        self._write_turns()

    def _write_turns(self) -> None:
        if self.multi_agent and (turns := self.env.turns()) is not None:
            self._fill(self.frame.active, turns, "turns")
            torch.logical_and(self.frame.active, self._alive, out=self.frame.active)

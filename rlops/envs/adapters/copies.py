"""One user env object per slot, stepped in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rlops.envs.adapters.apis import EnvAdapter, StepResult
from rlops.envs.contract import MISFITS, SINGLE_AGENT, AgentSpec, Frame, LocalEnv, RawStep, misfit
from rlops.envs.tasks import ENV_ID, Pool, TaskSetter, call_env
from rlops.errors import ConfigError, Failure


class EnvSlot:
    """One slot's envs: the configured one, and another for each Gymnasium id that a task names."""

    def __init__(self, adapter: EnvAdapter, pool: Pool, by_id: Callable[[str, str], EnvAdapter]) -> None:
        self.current = adapter
        self.adapters = {None: adapter}
        pools: dict[Any, Pool] = {}
        for name, params in pool.items():
            env_id = params.get(ENV_ID)
            if env_id is not None and env_id not in self.adapters:
                self.adapters[env_id] = by_id(env_id, f"tasks.pool.{name}.{ENV_ID}")
            pools.setdefault(env_id, {})[name] = {k: v for k, v in params.items() if k != ENV_ID}
        setters = {env_id: TaskSetter(self.adapters[env_id].env, own) for env_id, own in pools.items()}
        self._tasks: list[tuple[EnvAdapter, TaskSetter, int]] = []
        for name, params in pool.items():
            env_id = params.get(ENV_ID)
            self._tasks.append((self.adapters[env_id], setters[env_id], list(pools[env_id]).index(name)))
        self._seeds: dict[EnvAdapter, int] = {}
        """The seed that each env has yet to be reset with."""

    def reset(self, seed: int | None, task: int | None) -> StepResult:
        if seed is not None:
            self._seeds = dict.fromkeys(self.adapters.values(), seed)
        if task is not None:
            self.current, setter, index = self._tasks[task]
            setter.apply(index)
        return self.current.reset(self._seeds.pop(self.current, None))

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The current env's result. The others are called too, since a later task switches to them."""
        results = {each: call_env(each.env, name, args, kwargs) for each in self.adapters.values()}
        return results[self.current][0]


class CopiesEnv(LocalEnv):
    """A `SlotEnv` over N separate env objects, which it steps one after the other."""

    def __init__(self, slots: list[EnvSlot], task_inputs: int, max_episode_steps: int | None) -> None:
        self._slots = slots
        self._limit = max_episode_steps
        agent_spaces = slots[0].current.spaces()
        self._ids = list(agent_spaces)
        self._index = {agent: index for index, agent in enumerate(self._ids)}
        self.agents = [AgentSpec(str(agent), *pair, task_inputs) for agent, pair in agent_spaces.items()]
        self.slots = len(slots)
        self.multi_agent = slots[0].current.multi_agent
        self._require_same_spaces()
        self.frame = frame = Frame.blank(self.agents, self.slots)
        # Numpy views of the frame: writing one entry costs a tenth of what it does through torch.
        self._obs = [each.numpy() for each in frame.obs]
        self._mask = [each.numpy() for each in frame.mask]
        self._masked, self._active = frame.masked.numpy(), frame.active.numpy()
        self._reward = frame.reward.numpy()
        self._terminated, self._truncated = frame.terminated.numpy(), frame.truncated.numpy()
        self._done = frame.done.numpy()
        self._lengths = [0] * self.slots
        self._ended: list[set[Any]] = [set() for _ in slots]
        self._acting: list[list[int]] = [[] for _ in slots]
        self._results = [StepResult({}, {}, ())] * self.slots

    def restart(self, seeds: np.ndarray, tasks: np.ndarray | None) -> None:
        self._begin(np.arange(self.slots), seeds.tolist(), tasks)

    def reset(self, slots: np.ndarray, tasks: np.ndarray | None) -> None:
        self._begin(slots, [None] * len(slots), tasks)

    def step(self, actions: Sequence[Tensor]) -> None:
        decoded = [agent.action.one_by_one(each) for agent, each in zip(self.agents, actions, strict=True)]
        for array in (self._active, self._reward, self._terminated, self._truncated):
            array.fill(0)
        ids = self._ids
        for slot, done in enumerate(self._done.tolist()):
            if done:
                continue
            self.calls += 1
            self._lengths[slot] += 1
            last = self._lengths[slot] == self._limit
            by_agent = {ids[agent]: decoded[agent][slot] for agent in self._acting[slot]}
            result = self._slots[slot].current.step(by_agent, last)
            self._write_rewards(slot, result)
            if last or result.done or result.terminated or result.truncated:
                self._write_ends(slot, result, last)
            self._write_observations(slot, result)

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [slot.call_method(name, args, kwargs) for slot in self._slots]

    def user_env(self, slot: int) -> Any:
        return self._slots[slot].current.env

    def raw_step(self, slot: int) -> RawStep:
        result = self._results[slot]
        if self.multi_agent:
            return RawStep(result.observations, result.infos)
        return RawStep(result.observations[SINGLE_AGENT], result.infos[SINGLE_AGENT])

    def close(self) -> None:
        for slot in self._slots:
            for adapter in slot.adapters.values():
                if hasattr(adapter.env, "close"):
                    adapter.env.close()

    def _begin(self, slots: np.ndarray, seeds: list[Any], tasks: np.ndarray | None) -> None:
        for position, slot in enumerate(slots.tolist()):
            task = None if tasks is None else int(tasks[position])
            result = self._slots[slot].reset(seeds[position], task)
            self.calls += 1
            self._lengths[slot] = 0
            self._ended[slot].clear()
            self._done[slot] = False
            self._active[:, slot] = False
            self._write_observations(slot, result)
        self._write_tasks(slots, tasks)

    def _write_rewards(self, slot: int, result: StepResult) -> None:
        for agent, reward in result.rewards.items():
            try:
                self._reward[self._index[agent], slot] = reward.item() if hasattr(reward, "item") else reward
            except KeyError:
                raise self._unknown_agent(agent) from None
            except MISFITS as error:
                raise misfit("a reward", reward, "one number", error) from None

    def _write_ends(self, slot: int, result: StepResult, last: bool) -> None:
        ended = self._ended[slot]
        for index, agent in enumerate(self._ids):
            if agent in ended:
                continue
            if result.terminated.get(agent) or (result.done and not result.truncated.get(agent)):
                self._terminated[index, slot] = True
            elif last or result.truncated.get(agent):
                self._truncated[index, slot] = True
            else:
                continue
            ended.add(agent)
        self._done[slot] = len(ended) == len(self._ids)

    def _write_observations(self, slot: int, result: StepResult) -> None:
        self._results[slot] = result
        ended = self._ended[slot]
        acting = self._acting[slot] = []
        for agent, observation in result.observations.items():
            index = self._index.get(agent)
            if index is None:
                raise self._unknown_agent(agent)
            codec = self.agents[index].observation
            try:
                codec.write_one(observation, self._obs[index][slot])
                mask = codec.mask_in(observation, result.infos.get(agent))
            except MISFITS as error:
                raise misfit("an observation", observation, codec.space, error) from None
            if mask is not None or self._masked[index]:
                self._write_mask(index, slot, mask)
            if agent in result.acting and agent not in ended:
                acting.append(index)
                self._active[index, slot] = True

    def _write_mask(self, index: int, slot: int, mask: Any) -> None:
        row = self._mask[index][slot]
        try:
            flat = np.concatenate(mask) if isinstance(mask, tuple) and np.ndim(mask[0]) else mask
            row[:] = True if mask is None else np.reshape(flat, row.shape)
        except MISFITS as error:
            raise misfit("an action_mask", mask, self.agents[index].action.space, error) from None
        self._masked[index] = True

    def _unknown_agent(self, agent: Any) -> Failure:
        return Failure(
            f"The env named the agent {agent!r}. Add it to possible_agents, which has {self._ids}."
        )

    def _require_same_spaces(self) -> None:
        own = self.agents[0]
        for env_id, adapter in self._slots[0].adapters.items():
            other = AgentSpec(own.name, *next(iter(adapter.spaces().values())), own.task_inputs)
            if not own.fits(other):
                raise ConfigError(
                    f"tasks.pool: {env_id} has {other}, but the env has {own}. Tasks must share spaces."
                )

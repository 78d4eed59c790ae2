"""One user env object per slot, stepped in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rlops.envs.adapters.apis import EnvAdapter, Outcome
from rlops.envs.contract import MISFITS, SINGLE_AGENT, AgentSpec, Frame, LocalEnv, RawStep, misfit
from rlops.envs.tasks import ENV_ID, Pool, TaskSetter, require_method
from rlops.errors import ConfigError, Failure


class EnvSlot:
    """A slot's worlds: its own, and one more for each env id that the tasks name."""

    def __init__(self, world: EnvAdapter, pool: Pool, by_id: Callable[[str, str], EnvAdapter]) -> None:
        self.world = world
        self.worlds = {None: world}
        self._tasks: list[tuple[EnvAdapter, TaskSetter, int]] = []
        groups: dict[Any, Pool] = {}
        for name, params in pool.items():
            groups.setdefault(params.get(ENV_ID), {})[name] = {k: v for k, v in params.items() if k != ENV_ID}
        for env_id, group in groups.items():
            if env_id is not None:
                self.worlds[env_id] = by_id(env_id, f"tasks.pool.{next(iter(group))}.{ENV_ID}")
        setters = {env_id: TaskSetter(self.worlds[env_id].env, group) for env_id, group in groups.items()}
        for name, params in pool.items():
            env_id = params.get(ENV_ID)
            self._tasks.append((self.worlds[env_id], setters[env_id], list(groups[env_id]).index(name)))
        self._seeds: dict[EnvAdapter, int] = {}

    def reset(self, seed: int | None, task: int | None) -> Outcome:
        if seed is not None:
            self._seeds = dict.fromkeys(self.worlds.values(), seed)
        if task is not None:
            self.world, setter, index = self._tasks[task]
            setter.apply(index)
        return self.world.reset(self._seeds.pop(self.world, None))


class CopiesEnv(LocalEnv):
    def __init__(self, seats: list[EnvSlot], task_inputs: int, max_episode_steps: int | None) -> None:
        self._seats = seats
        self._limit = max_episode_steps
        agent_spaces = seats[0].world.spaces()
        self._ids = list(agent_spaces)
        self._index = {agent: index for index, agent in enumerate(self._ids)}
        self.agents = [AgentSpec(str(agent), *pair, task_inputs) for agent, pair in agent_spaces.items()]
        self.slots = len(seats)
        self.multi_agent = seats[0].world.multi_agent
        self._require_same_spaces()
        self.frame = frame = Frame.blank(self.agents, self.slots)
        # Numpy views of the frame: writing one entry costs a tenth of what it does through torch.
        self._obs = [each.numpy() for each in frame.obs]
        self._mask = [each.numpy() for each in frame.mask]
        self._masked, self._active, self._reward = (
            frame.masked.numpy(),
            frame.active.numpy(),
            frame.reward.numpy(),
        )
        self._terminated, self._truncated = frame.terminated.numpy(), frame.truncated.numpy()
        self._done = frame.done.numpy()
        self._lengths = [0] * self.slots
        self._ended: list[set[Any]] = [set() for _ in seats]
        self._acting: list[list[int]] = [[] for _ in seats]
        self._outcomes = [Outcome({}, {}, ())] * self.slots

    def restart(self, seeds: np.ndarray, tasks: np.ndarray | None) -> None:
        self._begin(np.arange(self.slots), seeds.tolist(), tasks)

    def reset(self, slots: np.ndarray, tasks: np.ndarray | None) -> None:
        self._begin(slots, [None] * len(slots), tasks)

    def step(self, actions: Sequence[Tensor]) -> None:
        chosen = [agent.action.one_by_one(each) for agent, each in zip(self.agents, actions, strict=True)]
        for array in (self._active, self._reward, self._terminated, self._truncated):
            array.fill(0)
        ids = self._ids
        for slot, done in enumerate(self._done.tolist()):
            if done:
                continue
            self.calls += 1
            self._lengths[slot] += 1
            last = self._lengths[slot] == self._limit
            moves = {ids[agent]: chosen[agent][slot] for agent in self._acting[slot]}
            outcome = self._seats[slot].world.step(moves, last)
            self._write_rewards(slot, outcome)
            if last or outcome.over or outcome.terminated or outcome.truncated:
                self._write_ends(slot, outcome, last)
            self._show(slot, outcome)

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        envs = [world.env for seat in self._seats for world in seat.worlds.values()]
        return [require_method(env, name)(*args, **kwargs) for env in envs]

    def user_env(self, slot: int) -> Any:
        return self._seats[slot].world.env

    def raw_step(self, slot: int) -> RawStep:
        outcome = self._outcomes[slot]
        if self.multi_agent:
            return RawStep(outcome.observations, outcome.infos)
        return RawStep(outcome.observations[SINGLE_AGENT], outcome.infos[SINGLE_AGENT])

    def close(self) -> None:
        for seat in self._seats:
            for world in seat.worlds.values():
                if hasattr(world.env, "close"):
                    world.env.close()

    def _begin(self, slots: np.ndarray, seeds: list[Any], tasks: np.ndarray | None) -> None:
        for position, slot in enumerate(slots.tolist()):
            outcome = self._seats[slot].reset(
                seeds[position], None if tasks is None else int(tasks[position])
            )
            self.calls += 1
            self._lengths[slot] = 0
            self._ended[slot].clear()
            self._done[slot] = False
            self._active[:, slot] = False
            self._show(slot, outcome)
        self._show_tasks(slots, tasks)

    def _write_rewards(self, slot: int, outcome: Outcome) -> None:
        for agent, reward in outcome.rewards.items():
            try:
                self._reward[self._index[agent], slot] = reward.item() if hasattr(reward, "item") else reward
            except KeyError:
                raise self._stranger(agent) from None
            except MISFITS as error:
                raise misfit("a reward", reward, "one number", error) from None

    def _write_ends(self, slot: int, outcome: Outcome, last: bool) -> None:
        ended = self._ended[slot]
        for index, agent in enumerate(self._ids):
            if agent in ended:
                continue
            if outcome.terminated.get(agent) or (outcome.over and not outcome.truncated.get(agent)):
                self._terminated[index, slot] = True
            elif last or outcome.truncated.get(agent):
                self._truncated[index, slot] = True
            else:
                continue
            ended.add(agent)
        self._done[slot] = len(ended) == len(self._ids)

    def _show(self, slot: int, outcome: Outcome) -> None:
        self._outcomes[slot] = outcome
        ended = self._ended[slot]
        acting = self._acting[slot] = []
        for agent, observation in outcome.observations.items():
            index = self._index.get(agent)
            if index is None:
                raise self._stranger(agent)
            codec = self.agents[index].observation
            try:
                codec.write_one(observation, self._obs[index][slot])
                mask = codec.mask_in(observation, outcome.infos.get(agent))
            except MISFITS as error:
                raise misfit("an observation", observation, codec.space, error) from None
            if mask is not None or self._masked[index]:
                self._show_mask(index, slot, mask)
            if agent in outcome.acting and agent not in ended:
                acting.append(index)
                self._active[index, slot] = True

    def _show_mask(self, index: int, slot: int, mask: Any) -> None:
        row = self._mask[index][slot]
        try:
            flat = np.concatenate(mask) if isinstance(mask, tuple) and np.ndim(mask[0]) else mask
            row[:] = True if mask is None else np.reshape(flat, row.shape)
        except MISFITS as error:
            raise misfit("an action_mask", mask, self.agents[index].action.space, error) from None
        self._masked[index] = True

    def _stranger(self, agent: Any) -> Failure:
        return Failure(
            f"The env named the agent {agent!r}. Add it to possible_agents, which has {self._ids}."
        )

    def _require_same_spaces(self) -> None:
        own = self.agents[0]
        for env_id, world in self._seats[0].worlds.items():
            other = AgentSpec(own.name, *next(iter(world.spaces().values())), own.task_inputs)
            if not own.fits(other):
                raise ConfigError(
                    f"tasks.pool: {env_id} has {other}, but the env has {own}. Tasks must share spaces."
                )

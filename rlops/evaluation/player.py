"""Plays blocks of episodes in one process, through the acting code that training uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch import Tensor

from rlops.config.schema import Config
from rlops.envs.adapters.arrays import ArrayEnv
from rlops.envs.adapters.gym_vector import GymVectorEnv
from rlops.envs.build import EnvShard, Model, WrongSlotCount, build_env
from rlops.envs.contract import LocalEnv
from rlops.envs.seeding import derive_seed, seed_globals
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.evaluation.dealing import Block, slots_for
from rlops.evaluation.hooks import HookLog, Step, load_hook
from rlops.evaluation.options import MAX_STEPS
from rlops.evaluation.video import VideoRecorder, with_rendering
from rlops.models.assignment import require_fit
from rlops.models.network import make_policy
from rlops.models.policy_set import PolicySet
from rlops.plan.traits import is_batched
from rlops.sampling.policy import MultiAgentPolicy

Pulse = Callable[[int], None]
"""Called after every step with the number of episodes that it ended. It may raise to stop the play."""


@dataclass(frozen=True)
class Setup:
    config: Config
    episodes: int
    slots: int | None = None
    stochastic: bool = False
    max_steps: int = MAX_STEPS
    hook: str | None = None
    videos: int = 0
    """How many of the first episodes to film."""
    scratch: Path | None = None
    """Where the hook's rows and the videos go."""


@dataclass(frozen=True)
class Layout:
    """What the env turned out to be."""

    slots: int
    tasks_per_slot: bool
    seeds_per_slot: bool


@dataclass(frozen=True)
class Episode:
    number: int
    seed: int
    task: str | None
    returns: dict[str, float]
    """By agent."""
    length: int
    ending: str
    """terminated, truncated, or capped at `max_steps`."""
    hook: dict[str, dict[str, float | str]] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return sum(self.returns.values())


def in_order(episodes: list[Episode]) -> list[Episode]:
    return sorted(episodes, key=lambda episode: episode.number)


def most_slots(config: Config) -> int:
    """An env may not fit in memory more often than it did in training."""
    default = 1 if config.parallel.name == "serial" else 32 if is_batched(config) else 8
    return config.parallel.envs_per_worker or default


@contextmanager
def explained(activity: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, Failure):
        raise
    except Exception as error:
        raise Failure(f"An error was raised {activity}:\n{user_traceback(error)}") from None


class Player:
    def __init__(
        self, setup: Setup, model: Model | None, worker_index: int = 0, num_workers: int = 0
    ) -> None:
        self._setup = setup
        self._hook = load_hook(setup.hook) if setup.hook else None
        # The seed is the same in every worker, so that a block finds the same env wherever it is played.
        share = EnvShard(1, setup.config.seed, worker_index=worker_index, num_workers=num_workers)
        with explained("while the env was built"):
            self._env = env = _open_env(setup, share, model)
        one_seed = isinstance(env, GymVectorEnv) and not isinstance(env.env, SyncVectorEnv | AsyncVectorEnv)
        self.layout = Layout(env.slots, env.tasks_per_slot, seeds_per_slot=not one_seed or env.slots == 1)

    def equip(self, policy_set: PolicySet) -> None:
        _require_same_tasks(policy_set, self._setup.config)
        require_fit(policy_set, self._env.agents)
        self._assignment = policy_set.assignment
        self._policies = {name: make_policy(saved) for name, saved in policy_set.policies.items()}

    def play(self, block: Block, heartbeat: Pulse) -> list[Episode]:
        first, last = block.episodes[0], block.episodes[-1]
        scratch = self._setup.scratch
        log = HookLog(self._hook, scratch, first) if self._hook and scratch else None
        generator = None
        if self._setup.stochastic:
            generator = torch.Generator().manual_seed(derive_seed(int(block.seeds[0])))
        team = MultiAgentPolicy(self._env, self._policies, self._assignment, generator)
        place = f"in episode {first}" if first == last else f"in one of the episodes {first} to {last}"
        with explained(place), torch.no_grad():
            return _Round(self._setup, self._env, block, log).play(team, heartbeat)

    def close(self) -> None:
        self._env.close()


def _open_env(setup: Setup, share: EnvShard, model: Model | None) -> LocalEnv:
    config = with_rendering(setup.config) if setup.videos else setup.config
    guess, batched = (
        setup.slots or slots_for(setup.episodes, kind, most_slots(config))
        for kind in (is_batched(config), True)
    )
    try:
        env = build_env(config, replace(share, slots=guess), model)
        # The config does not say whether a multi-agent or task-switching env is batched.
        if isinstance(env, ArrayEnv) and guess != batched:
            env.close()
            return build_env(config, replace(share, slots=batched), model)
        return env
    except WrongSlotCount as fixed:
        return build_env(config, replace(share, slots=fixed.found), model)


def _require_same_tasks(policy_set: PolicySet, config: Config) -> None:
    shown = tuple(config.tasks.pool) if config.tasks.observe else ()
    known = (
        policy_set.tasks if any(each.spec.agent.task_inputs for each in policy_set.policies.values()) else ()
    )
    if shown != known:
        raise ConfigError(
            f"The policy observes the tasks {list(known)}, and the env would show it {list(shown)}. Keep "
            "tasks.observe and the names in tasks.pool as they were; task=NAME plays one task alone."
        )


class _Round:
    """One block, from its restart until the last of its episodes has ended."""

    def __init__(self, setup: Setup, env: LocalEnv, block: Block, log: HookLog | None) -> None:
        self._setup, self._env, self._block, self._log = setup, env, block, log
        self._names = [agent.name for agent in env.agents]
        pool = list(setup.config.tasks.pool)
        self._tasks = [None] * env.slots if block.tasks is None else [pool[task] for task in block.tasks]
        self._playing = np.arange(env.slots) < len(block.episodes)
        self._returns = np.zeros((len(env.agents), env.slots))
        self._films: dict[int, VideoRecorder] = {}
        self._t = 0

    def play(self, team: MultiAgentPolicy, heartbeat: Pulse) -> list[Episode]:
        env, block, playing = self._env, self._block, self._playing
        seed_globals(int(block.seeds[0]))
        env.restart(block.seeds, block.tasks)
        filmed = [slot for slot, number in enumerate(block.episodes) if number < self._setup.videos]
        self._films = {slot: VideoRecorder(env.user_env(slot), slot) for slot in filmed}
        self._shoot()
        episodes: list[Episode] = []
        while playing.any():
            self._step(team)
            self._t += 1
            done = env.frame.done.cpu().numpy()
            ended = np.flatnonzero(playing & (done | (self._t == self._setup.max_steps))).tolist()
            episodes += map(self._finish, ended)
            if isinstance(env, ArrayEnv) and done.any() and playing.any():
                # Its slots all step together, and training never steps one past its end. These play filler.
                env.reset(np.flatnonzero(done), None if block.tasks is None else block.tasks[done])
            heartbeat(len(ended))
        if self._log:
            self._log.close()
        return in_order(episodes)

    def _step(self, team: MultiAgentPolicy) -> None:
        env = self._env
        views = team.observe()
        if not all(np.isfinite(view.obs.numpy()).all() for view in views):
            self._require_numbers()
        actions, _, _ = team.act(views)
        acted = env.frame.active.cpu().numpy().copy()
        env.step(actions)
        rewards = env.frame.reward.cpu().numpy()
        np.add(self._returns, rewards, out=self._returns, where=self._playing)
        if self._log:
            self._call_hook(self._log, actions, acted)
        self._shoot()

    def _require_numbers(self) -> None:
        frame = self._env.frame
        for obs, active in zip(frame.obs, frame.active, strict=True):
            broken = (~obs.isfinite().all(dim=1) & active).cpu().numpy() & self._playing
            if broken.any():
                number = self._block.episodes[int(broken.argmax())]
                raise Failure(
                    f"The env gave an observation that is not finite in episode {number}, "
                    f"before step {self._t}."
                )

    def _call_hook(self, log: HookLog, actions: list[Tensor], acted: np.ndarray) -> None:
        env, frame = self._env, self._env.frame
        chosen = [agent.action.one_by_one(each) for agent, each in zip(env.agents, actions, strict=True)]
        cut = ~frame.done & ~frame.terminated & (self._t + 1 == self._setup.max_steps)
        outcomes = [each.T.tolist() for each in (frame.reward, frame.terminated, frame.truncated | cut)]
        for slot in np.flatnonzero(self._playing).tolist():
            moves = {
                name: chosen[index][slot] for index, name in enumerate(self._names) if acted[index, slot]
            }
            by_agent = [moves, *(dict(zip(self._names, each[slot], strict=True)) for each in outcomes)]
            fields: list[Any] = by_agent if env.multi_agent else [each[self._names[0]] for each in by_agent]
            action, reward, terminated, truncated = fields
            raw, place = env.raw_step(slot), (self._block.episodes[slot], self._t, slot, self._tasks[slot])
            step = Step(*place, raw.observation, action, reward, terminated, truncated, raw.info)
            log.call(env.user_env(slot), step)

    def _shoot(self) -> None:
        for film in self._films.values():
            film.shoot()

    def _finish(self, slot: int) -> Episode:
        frame, number = self._env.frame, self._block.episodes[slot]
        self._playing[slot] = False
        if not np.isfinite(self._returns[:, slot]).all():
            raise Failure(f"The env gave a reward that is not finite in episode {number}.")
        if (film := self._films.pop(slot, None)) and self._setup.scratch:
            film.save(self._setup.scratch / f"episode-{number}.gif")
        natural = "truncated" if frame.truncated[:, slot].any() else "terminated"
        return Episode(
            number,
            int(self._block.seeds[slot]),
            self._tasks[slot],
            dict(zip(self._names, self._returns[:, slot].tolist(), strict=True)),
            self._t,
            natural if frame.done[slot] else "capped",
            self._log.summary(number) if self._log else {},
        )

"""Runs evaluation episodes in one process, through the stepping loop that training uses.

Episodes are assigned beforehand to blocks, which do not depend on the worker that runs them. A block is one
restart of an env, in which each slot runs one episode to its end. No slot's second episode counts, so short
episodes are not favoured.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlops.config.schema import Config
from rlops.envs.adapters.arrays import ArrayEnv
from rlops.envs.adapters.gym_vector import GymVectorEnv
from rlops.envs.build import EnvShard, Model, WrongSlotCount, build_env
from rlops.envs.contract import LocalEnv, derive_seed
from rlops.envs.seeding import seed_globals
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.evaluation.hooks import Hook, HookRecorder, Step, load_hook
from rlops.evaluation.inputs import MAX_STEPS
from rlops.evaluation.loaded_policy import restore_policy
from rlops.evaluation.video import VideoRecorder, with_rendering
from rlops.models.assignment import require_fit
from rlops.models.policy_set import PolicySet
from rlops.plan.traits import is_batched
from rlops.sampling.policy import MultiAgentPolicy, PolicyInput
from rlops.sampling.sampler import EnvStep, EnvStepper

# Keeps these seeds apart from those that training derives from the same number.
_SEED_STREAM = 0xE7A1
# Enough blocks to spread over workers. A batched env pays for a step whatever its width, so it gets fewer.
_BLOCKS_OF_COPIES, _BLOCKS_OF_BATCHES = 24, 6

OnStep = Callable[[int], None]
"""Called after every step with the number of episodes that it ended. It may raise to stop the evaluation."""


@dataclass(frozen=True)
class EvaluatorSettings:
    """The env to evaluate in, how to act, and what to record."""

    config: Config
    episodes: int
    slots: int | None = None
    stochastic: bool = False
    max_steps: int = MAX_STEPS
    hook: str | Hook | None = None
    videos: int = 0
    """How many of the first episodes to record."""
    scratch: Path | None = None
    """Where the hook's rows and the videos go."""


@dataclass(frozen=True)
class SlotLayout:
    """How many slots the env has once built, and whether each takes a task and a seed of its own."""

    slots: int
    tasks_per_slot: bool
    seeds_per_slot: bool


@dataclass(frozen=True)
class Block:
    """The episodes of one restart of an env, with the [slots] seeds and tasks to restart it with."""

    episodes: range
    """Their numbers. They take the first slots; any other slot is padding, which is not counted."""
    seeds: np.ndarray
    tasks: np.ndarray | None


@dataclass(frozen=True)
class Episode:
    """The result of one evaluation episode."""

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


def most_slots(config: Config) -> int:
    """As many as a training worker had, since more copies of the env may not fit in memory."""
    default = 1 if config.parallel.name == "serial" else 32 if is_batched(config) else 8
    return config.parallel.envs_per_worker or default


def slots_for(episodes: int, batched: bool, most: int) -> int:
    """The width of a block. One that divides `episodes` needs no padding."""
    widest = min(most, max(1, episodes // (_BLOCKS_OF_BATCHES if batched else _BLOCKS_OF_COPIES)))
    even = next(width for width in range(widest, 0, -1) if episodes % width == 0)
    return widest if batched and 2 * even < widest else even


def make_blocks(episodes: int, seed: int, layout: SlotLayout, tasks: Sequence[int]) -> list[Block]:
    """Each task gets consecutive episodes, and their counts differ by one at most."""
    first_seed, slots = derive_seed(_SEED_STREAM, seed), layout.slots
    quotas = [len(range(index, episodes, len(tasks))) for index in range(len(tasks))]
    task_of = np.repeat(tasks, quotas)
    ends = np.cumsum(quotas).tolist() if tasks and not layout.tasks_per_slot else [episodes]
    blocks = []
    for start, end in zip([0, *ends], ends, strict=False):
        for first in range(start, end, slots):
            numbers = first + np.arange(slots)
            own_tasks = task_of[np.minimum(numbers, end - 1)] if tasks else None
            blocks.append(Block(range(first, min(first + slots, end)), first_seed + numbers, own_tasks))
    return blocks


class Evaluator:
    """One env, and the policies that are evaluated in it. It seeds the global random generators."""

    def __init__(
        self, settings: EvaluatorSettings, model: Model | None, worker_index: int = 0, num_workers: int = 0
    ) -> None:
        self._settings = settings
        self._hook = None if settings.hook is None else load_hook(settings.hook)
        # The seed is the same in every worker, so that a block finds the same env wherever it runs.
        shard = EnvShard(1, settings.config.seed, worker_index=worker_index, num_workers=num_workers)
        with _as_failure("while the env was built"):
            self._env = env = _build_env(settings, shard, model)
        one_seed = isinstance(env, GymVectorEnv) and not isinstance(env.env, SyncVectorEnv | AsyncVectorEnv)
        self.layout = SlotLayout(env.slots, env.tasks_per_slot, seeds_per_slot=not one_seed or env.slots == 1)

    def load(self, policy_set: PolicySet) -> None:
        _require_same_tasks(policy_set, self._settings.config)
        require_fit(policy_set, self._env.agents)
        self._assignment = policy_set.assignment
        self._policies = {name: restore_policy(saved) for name, saved in policy_set.policies.items()}

    def run(self, blocks: Sequence[Block], on_step: OnStep) -> list[Episode]:
        return [episode for block in blocks for episode in self._run_block(block, on_step)]

    def close(self) -> None:
        self._env.close()

    def _run_block(self, block: Block, on_step: OnStep) -> list[Episode]:
        settings, first, last = self._settings, block.episodes[0], block.episodes[-1]
        hook = generator = None
        if self._hook is not None and settings.scratch:
            hook = HookRecorder(self._hook, settings.scratch, first)
        if settings.stochastic:
            generator = torch.Generator().manual_seed(derive_seed(int(block.seeds[0])))
        policy = MultiAgentPolicy(self._env, self._policies, self._assignment, generator)
        where = f"in episode {first}" if first == last else f"in one of the episodes {first} to {last}"
        with _as_failure(where), torch.no_grad():
            return _BlockRun(settings, self._env, block, hook).run(policy, on_step)


class _BlockRun:
    """One block in progress: the [agents, slots] returns so far, and the slots whose episodes go on."""

    def __init__(
        self, settings: EvaluatorSettings, env: LocalEnv, block: Block, hook: HookRecorder | None
    ) -> None:
        self._settings, self._env, self._block, self._hook = settings, env, block, hook
        self._stepper = EnvStepper(env)
        self._names = [agent.name for agent in env.agents]
        pool = list(settings.config.tasks.pool)
        self._tasks = [None] * env.slots if block.tasks is None else [pool[task] for task in block.tasks]
        self._running = np.arange(env.slots) < len(block.episodes)
        self._returns = np.zeros((len(env.agents), env.slots))
        self._videos: dict[int, VideoRecorder] = {}
        self._t = 0

    def run(self, policy: MultiAgentPolicy, on_step: OnStep) -> list[Episode]:
        settings, block, running = self._settings, self._block, self._running
        seed_globals(int(block.seeds[0]))
        self._stepper.restart(block.seeds, block.tasks)
        recorded = [slot for slot, number in enumerate(block.episodes) if number < settings.videos]
        self._videos = {slot: VideoRecorder(self._env.user_env(slot), slot) for slot in recorded}
        self._capture_frames()
        self._require_finite(policy.observe())
        episodes: list[Episode] = []
        for step in self._stepper.run(policy, settings.max_steps, self._reset_as_padding):
            np.add(self._returns, step.rewards.cpu().numpy(), out=self._returns, where=running)
            if self._hook:
                self._call_hook(self._hook, step)
            self._capture_frames()
            self._t += 1
            ended = np.flatnonzero(running & (step.finished | (self._t == settings.max_steps))).tolist()
            episodes += map(self._finish, ended)
            on_step(len(ended))
            if not running.any():
                break
            self._require_finite(step.after)
        if self._hook:
            self._hook.close()
        return sorted(episodes, key=lambda episode: episode.number)

    def _reset_as_padding(self, slots: np.ndarray) -> None:
        """A batched env steps all slots together, and may not step one past its end. Others leave it idle."""
        if isinstance(self._env, ArrayEnv):
            self._stepper.reset(slots, None if self._block.tasks is None else self._block.tasks[slots])

    def _require_finite(self, inputs: list[PolicyInput]) -> None:
        if all(np.isfinite(each.obs.numpy()).all() for each in inputs):
            return
        frame = self._env.frame
        for obs, active in zip(frame.obs, frame.active, strict=True):
            broken = (~obs.isfinite().all(dim=1) & active).cpu().numpy() & self._running
            if broken.any():
                number = self._block.episodes[int(broken.argmax())]
                raise Failure(
                    f"The env gave an observation that is not finite in episode {number}, "
                    f"before step {self._t}."
                )

    def _call_hook(self, hook: HookRecorder, step: EnvStep) -> None:
        env, frame, names = self._env, self._env.frame, self._names
        acted = step.flags[0].tolist()
        chosen = [agent.action.one_by_one(each) for agent, each in zip(env.agents, step.actions, strict=True)]
        capped = ~frame.done & ~frame.terminated & (self._t + 1 == self._settings.max_steps)
        outcomes = [each.T.tolist() for each in (frame.reward, frame.terminated, frame.truncated | capped)]
        for slot in np.flatnonzero(self._running).tolist():
            actions = {name: chosen[index][slot] for index, name in enumerate(names) if acted[index][slot]}
            by_agent = [actions, *(dict(zip(names, each[slot], strict=True)) for each in outcomes)]
            fields: list[Any] = by_agent if env.multi_agent else [each[names[0]] for each in by_agent]
            action, reward, terminated, truncated = fields
            raw, where = env.raw_step(slot), (self._block.episodes[slot], self._t, slot, self._tasks[slot])
            given = Step(*where, raw.observation, action, reward, terminated, truncated, raw.info)
            hook.call(env.user_env(slot), given)

    def _capture_frames(self) -> None:
        for video in self._videos.values():
            video.capture()

    def _finish(self, slot: int) -> Episode:
        frame, number = self._env.frame, self._block.episodes[slot]
        self._running[slot] = False
        if not np.isfinite(self._returns[:, slot]).all():
            raise Failure(f"The env gave a reward that is not finite in episode {number}.")
        if (video := self._videos.pop(slot, None)) and self._settings.scratch:
            video.save(self._settings.scratch / f"episode-{number}.gif")
        natural = "truncated" if frame.truncated[:, slot].any() else "terminated"
        return Episode(
            number,
            int(self._block.seeds[slot]),
            self._tasks[slot],
            dict(zip(self._names, self._returns[:, slot].tolist(), strict=True)),
            self._t,
            natural if frame.done[slot] else "capped",
            self._hook.summary(number) if self._hook else {},
        )


def _build_env(settings: EvaluatorSettings, shard: EnvShard, model: Model | None) -> LocalEnv:
    config = with_rendering(settings.config) if settings.videos else settings.config
    guess = settings.slots or slots_for(settings.episodes, is_batched(config), most_slots(config))
    batched = settings.slots or slots_for(settings.episodes, True, most_slots(config))
    try:
        env = build_env(config, replace(shard, slots=guess), model)
        # The config does not say whether a multi-agent or task-switching env is batched.
        if isinstance(env, ArrayEnv) and guess != batched:
            env.close()
            return build_env(config, replace(shard, slots=batched), model)
        return env
    except WrongSlotCount as fixed:
        return build_env(config, replace(shard, slots=fixed.found), model)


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


@contextmanager
def _as_failure(activity: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, Failure):
        raise
    except Exception as error:
        raise Failure(f"An error was raised {activity}:\n{user_traceback(error)}") from None


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Put Python's, numpy's and torch's global generators back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

"""The one sampler: it steps all slots together, and does no Python work per slot."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlops.envs.contract import SlotEnv
from rlops.envs.seeding import derive_seed, slot_seeds
from rlops.errors import Failure
from rlops.sampling.columns import Columns
from rlops.sampling.episodes import Episodes, EpisodeStats
from rlops.sampling.policy import Decision, MultiAgentPolicy, Policy, PolicyGroup, View
from rlops.sampling.tasks import TaskRequest, TaskSampler
from rlops.sampling.transitions import TransitionBuilder, Transitions


class BadValue(NamedTuple):
    step: int
    """How many of the fragment's steps had been taken when the env gave it."""
    lane: int
    what: str


def bad_values(columns: Columns) -> Iterator[BadValue]:
    """The first in each of a squad's [T, L, ...] columns."""
    shown = columns["due"] | columns["terminateds"] | columns["truncateds"]
    yield from _first_bad_value(columns["obs"], columns["acted"], 0, "observation")
    yield from _first_bad_value(columns["next_obs"], shown, 1, "observation")
    yield from _first_bad_value(columns["rewards"][..., None], None, 1, "reward")


def _first_bad_value(values: Tensor, counts: Tensor | None, delay: int, what: str) -> Iterator[BadValue]:
    # A sum is far cheaper than a test of each entry, and is finite in all but the rare case.
    if not values.is_floating_point() or values.sum().isfinite():
        return
    bad = ~values.isfinite()
    found = (bad if counts is None else bad & counts[..., None]).nonzero()
    if len(found):
        step, lane, column = found[0].tolist()
        place = f" in column {column}" if what == "observation" else ""
        yield BadValue(step + delay, lane, f"{what} {values[step, lane, column].item()}{place}")


class Step(NamedTuple):
    """The lists have one entry per squad."""

    before: list[View]
    states: list[Tensor | None]
    decisions: list[Decision]
    after: list[View]
    """Before any reset."""
    rewards: Tensor
    """[A, N]"""
    flags: Tensor
    """[4, A, N] bool, in the order of `_FLAGS`."""
    finished: np.ndarray
    """[N] bool: the slot's episode ended."""
    tasks: np.ndarray


_FLAGS = ("acted", "due", "terminateds", "truncateds")


class Record:
    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self.rewards = torch.stack([step.rewards for step in steps])
        self.flags = dict(zip(_FLAGS, torch.stack([step.flags for step in steps], dim=1), strict=True))
        self.finished = np.stack([step.finished for step in steps])
        self.tasks = np.stack([step.tasks for step in steps])

    @cached_property
    def stepped(self) -> np.ndarray:
        """[T, N] bool: an env step, not a reset or a wait."""
        return self.flags["acted"].any(dim=1).cpu().numpy()

    def columns(self, index: int, group: PolicyGroup) -> Columns:
        """[T, L, ...] for the squad with this index."""
        steps = self._steps
        series: dict[str, list[Tensor | None]] = {
            "obs": [step.before[index].obs for step in steps],
            "action_mask": [step.before[index].mask for step in steps],
            "state": [step.states[index] for step in steps],
            "actions": [step.decisions[index].actions for step in steps],
            "action_dist_inputs": [step.decisions[index].dist_inputs for step in steps],
            "next_state": [step.decisions[index].state for step in steps],
            "next_obs": [step.after[index].obs for step in steps],
            "next_action_mask": [step.after[index].mask for step in steps],
        }
        columns = {name: group.lanes(flags) for name, flags in self.flags.items()}
        columns["rewards"] = group.lanes(self.rewards)
        for name, values in series.items():
            newest = series["next_action_mask" if name == "action_mask" else name][-1]
            if newest is not None:
                # Only masks have gaps: the steps before the env first gave one.
                columns[name] = torch.stack(
                    [torch.ones_like(newest) if each is None else each for each in values]
                )
        return columns


@dataclass(frozen=True)
class Rollout:
    transitions: dict[str, Transitions]
    """By policy."""
    episodes: Episodes
    env_steps: int
    env_seconds: float
    inference_seconds: float


class Sampler:
    def __init__(
        self,
        env: SlotEnv,
        policies: Mapping[str, Policy],
        assignment: Mapping[str, str],
        seed: int,
        first_slot: int = 0,
        device: str = "cpu",
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        """`seed` is the same on all workers. `heartbeat` is called at each step, and may raise to stop."""
        self._env = env
        self._policies = policies
        self._assignment = assignment
        self._seed = seed
        self._first_slot = first_slot
        self._device = torch.device(device)
        self._on_heartbeat = heartbeat
        self._slots = np.arange(env.slots)
        self._restarts = 0
        self._tasks = np.zeros(env.slots, np.int64)
        turns = first_slot + self._slots if env.tasks_per_slot else np.array([first_slot // env.slots])
        self._task_sampler = TaskSampler(turns, derive_seed(seed, first_slot))
        self._episode_stats = EpisodeStats(len(env.agents), env.slots)
        self._builders = {name: TransitionBuilder() for name in policies}
        self._parked = np.zeros(env.slots, bool)
        self._steps_taken = np.zeros(env.slots, np.int64)

    @torch.no_grad()
    def sample(self, count: int, order: TaskRequest | None = None) -> Rollout:
        """Take `count` steps on every slot."""
        self._prepare(order)
        env, team, steps = self._env, self._team, []
        env_seconds = inference_seconds = 0.0
        before = team.look()
        try:
            for _ in range(count):
                self._on_heartbeat()
                frame, started = env.frame, perf_counter()
                acted, states = frame.active.clone(), [group.state for group in team.groups.values()]
                decisions, actions = team.decide(before, self._generator)
                decided = perf_counter()
                env.step(actions)
                # On a GPU, these flags are all that a step brings to the host.
                done = frame.done.cpu().numpy()
                env_seconds += perf_counter() - decided
                inference_seconds += decided - started

                after, finished = team.look(), done > self._parked
                flags = torch.stack([acted, frame.active, frame.terminated, frame.truncated])
                steps.append(
                    Step(before, states, decisions, after, frame.reward.clone(), flags, finished, self._tasks)
                )
                before = after
                if finished.any():
                    started = perf_counter()
                    self._begin_episodes(finished, order)
                    env_seconds += perf_counter() - started
                    before = team.look()
        except Exception:
            if steps:
                # An env often raises only after its own NaN has come back to it as an action.
                self._columns(Record(steps))
            raise

        record = Record(steps)
        transitions = {name: self._builders[name].cut(each) for name, each in self._columns(record).items()}
        episodes = self._episode_stats.book(
            record.rewards.cpu().numpy(), record.stepped, record.finished, record.tasks
        )
        self._steps_taken += record.stepped.sum(axis=0)
        return Rollout(transitions, episodes, int(record.stepped.sum()), env_seconds, inference_seconds)

    def _prepare(self, order: TaskRequest | None) -> None:
        if not self._restarts:
            self._restart(order)
            # Policies follow an env onto its GPU, so that no observation crosses to the host.
            device = self._env.frame.done.device if self._env.frame.done.is_cuda else self._device
            for policy in self._policies.values():
                policy.move_to(device)
            self._generator = torch.Generator(device).manual_seed(
                derive_seed(self._seed, self._first_slot, 0)
            )
            self._team = MultiAgentPolicy(self._env, self._policies, self._assignment)
        elif order and order.truncate and not np.isin(self._tasks, order.tasks).all():
            self._restart(order)
            self._team.forget(self._slots)
            self._episode_stats.clear()
            for builder in self._builders.values():
                builder.clear()

    def _restart(self, order: TaskRequest | None) -> None:
        if order:
            dealt = self._task_sampler.deal(
                order, self._slots if self._env.tasks_per_slot else self._slots[:1]
            )
            self._tasks = np.resize(dealt, self._env.slots)
        seed = derive_seed(self._seed, 0, 0, self._restarts) if self._restarts else self._seed
        self._env.restart(slot_seeds(seed, self._first_slot, self._env.slots), self._tasks if order else None)
        self._restarts += 1
        self._parked[:] = False

    def _begin_episodes(self, finished: np.ndarray, order: TaskRequest | None) -> None:
        slots = finished.nonzero()[0]
        self._team.forget(slots)
        if order is None:
            self._env.reset(slots, None)
        elif self._env.tasks_per_slot:
            self._tasks = self._tasks.copy()
            self._tasks[slots] = self._task_sampler.deal(order, slots)
            self._env.reset(slots, self._tasks[slots])
        elif order.tasks == (self._tasks[0],) and not self._parked.any():
            self._env.reset(slots, self._tasks[slots])
        else:
            # The slots share one task, which may not change under an episode: wait for the last of them.
            self._parked |= finished
            if self._parked.all():
                self._restart(order)

    def _columns(self, record: Record) -> dict[str, Columns]:
        """Per policy. Fails on the first value that is not finite."""
        groups = self._team.groups
        columns = {name: record.columns(index, group) for index, (name, group) in enumerate(groups.items())}
        found = [(bad, name) for name, each in columns.items() for bad in bad_values(each)]
        if not found:
            return columns
        bad, name = min(found)
        position, slot = divmod(bad.lane, self._env.slots)
        agent = (
            f" for {self._env.agents[groups[name].agents[position]].name}" if self._env.multi_agent else ""
        )
        step = self._steps_taken[slot] + record.stepped[: bad.step, slot].sum()
        raise Failure(
            f"The env gave the {bad.what}{agent} in slot {self._first_slot + slot}, "
            f"at that slot's step {step}. "
            "Nothing was learned from it. Fix the env, then resume the run."
        )

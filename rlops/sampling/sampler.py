"""The one stepping loop, and the sampler that records it. Neither does any Python work per slot.

T is a fragment's steps, A the agents, N the slots, and B one policy's batch: its agents x slots.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlops.envs.contract import ShapeMismatch, SlotEnv, by_listed_agent, derive_seed, slot_seeds
from rlops.envs.info import Numbers, concatenate_numbers
from rlops.errors import Failure
from rlops.sampling.columns import Columns
from rlops.sampling.device_resets import DeviceResets
from rlops.sampling.global_states import GlobalStateRecorder
from rlops.sampling.policy import Decision, MultiAgentPolicy, Policy, PolicyGroup, PolicyInput
from rlops.sampling.seats import Actors
from rlops.sampling.self_play import Games, Matchmaking, SelfPlayPolicy
from rlops.sampling.tasks import TaskRequest, TaskSampler
from rlops.sampling.transitions import Episodes, EpisodeStats, TransitionBuilder, Transitions

_FLAGS = ("acted", "acts_next", "terminateds", "truncateds")


class ActionSource(Protocol):
    """What chooses the actions of all agents: a `MultiAgentPolicy`, or the env checker's random policy."""

    def observe(self) -> list[PolicyInput]: ...

    def act(self, inputs: list[PolicyInput]) -> tuple[list[Tensor], list[Tensor | None], list[Decision]]: ...


class EnvStep(NamedTuple):
    """One step of all slots. `before`, `states`, `decisions` and `after` have one entry per policy."""

    before: list[PolicyInput]
    states: list[Tensor | None]
    decisions: list[Decision]
    actions: list[Tensor]
    """Per agent, [N, ...]."""
    after: list[PolicyInput]
    """Before any reset."""
    rewards: Tensor
    """[A, N]"""
    own_rewards: Tensor
    """[A, N]: those that returns are reported from."""
    flags: Tensor
    """[4, A, N] bool: the agent acted, acts next, terminated, was truncated."""
    finished: Any
    """[N] bool: this step ended the slot's episode. In numpy, unless the stepper is `on_device`."""


class EnvStepper:
    """The loop of observe, act, step and reset that training, evaluation and the env checker all run."""

    def __init__(self, env: SlotEnv) -> None:
        self._env = env
        self.parked = np.zeros(env.slots, bool)
        """[N]: the slot's episode has ended, and it has not been reset."""
        self.env_seconds = self.inference_seconds = 0.0
        """Of the latest `run`, so far."""
        self.on_device = False
        """Nothing comes to the host, and `on_episode_end` gets each step's `finished`, to reset them all."""

    def restart(self, seeds: np.ndarray, tasks: np.ndarray | None) -> None:
        self._env.restart(seeds, tasks)
        self.parked[:] = False

    def reset(self, slots: np.ndarray, tasks: np.ndarray | None) -> None:
        self._env.reset(slots, tasks)
        self.parked[slots] = False

    def park(self, slots: np.ndarray) -> None:
        """Leaves slots idle that have just been reset. Not for a batched env, which would step them."""
        self.parked[slots] = self._env.frame.done[slots] = True
        self._env.frame.active[:, slots] = False

    def games_going_on(self, slots: np.ndarray) -> np.ndarray:
        """Of slots just reset: a wrapper ended the episode, as at a lost life, but not the game."""
        if not self._env.has_own_rewards:
            return np.zeros(len(slots), bool)
        return self._env.frame.game_goes_on.cpu().numpy()[slots] & ~self.parked[slots]

    def run(
        self,
        policy: ActionSource,
        count: int,
        on_episode_end: Callable[[Any], object],
        heartbeat: Callable[[], None] = lambda: None,
        deadline: float = math.inf,
    ) -> Iterator[EnvStep]:
        """Yields `count` steps, each while the env still shows it. It stops early once past `deadline`.

        Then `on_episode_end` gets the slots whose episodes the step ended, and may `reset` or `restart`.
        """
        env, parked = self._env, self.parked
        self.env_seconds = self.inference_seconds = 0.0
        before = policy.observe()
        for _ in range(count):
            heartbeat()
            frame, started = env.frame, perf_counter()
            acted = frame.active.clone()
            actions, states, decisions = policy.act(before)
            decided = perf_counter()
            env.step(actions)
            finished = frame.done.clone() if self.on_device else frame.done.cpu().numpy() > parked
            self.env_seconds += perf_counter() - decided
            self.inference_seconds += decided - started

            after = policy.observe()
            flags = torch.stack([acted, frame.active, frame.terminated, frame.truncated])
            rewards = frame.reward.clone()
            own = frame.own_reward.clone() if env.has_own_rewards else rewards
            yield EnvStep(before, states, decisions, actions, after, rewards, own, flags, finished)
            before, slots = after, finished if self.on_device else finished.nonzero()[0]
            if len(slots):
                started = perf_counter()
                if not self.on_device:
                    parked[slots] = True
                on_episode_end(slots)
                self.env_seconds += perf_counter() - started
                before = policy.observe()
            if perf_counter() > deadline:
                return


@dataclass(frozen=True)
class Rollout:
    """What one call of `Sampler.sample` collected."""

    transitions: dict[str, Transitions]
    """By policy."""
    episodes: Episodes
    env_steps: int
    env_seconds: float
    inference_seconds: float
    global_states: Tensor | None = None
    """[rows, size]: the table that the transitions' `global_index` points into."""
    games: Games = field(default_factory=Games)


class Sampler:
    """Collects rollouts from one worker's env, and gives each new episode its task."""

    def __init__(
        self,
        env: SlotEnv,
        policies: Mapping[str, Policy],
        assignment: Mapping[str, str],
        seed: int,
        first_slot: int = 0,
        device: str = "cpu",
        heartbeat: Callable[[], None] = lambda: None,
        opponents: Mapping[int, Actors] = MappingProxyType({}),
    ) -> None:
        """`seed` is the same on all workers. `heartbeat` is called at each step, and may raise to stop.

        `opponents` is for self-play. The caller keeps it up to date.
        """
        self._opponents = opponents
        self.self_play: SelfPlayPolicy | None = None
        self._env = env
        self._stepper = EnvStepper(env)
        self._policies = policies
        self._assignment = assignment
        self._seed = seed
        self._first_slot = first_slot
        self._device = torch.device(device)
        self._heartbeat = heartbeat
        self._slots = np.arange(env.slots)
        self._restarts = 0
        self._tasks = np.zeros(env.slots, np.int64)
        turns = first_slot + self._slots if env.tasks_per_slot else np.array([first_slot // env.slots])
        self._task_sampler = TaskSampler(turns, derive_seed(seed, first_slot))
        self._episode_stats = EpisodeStats(len(env.agents), env.slots, first_slot)
        self._builders = {name: TransitionBuilder() for name in policies}
        self._global_states = GlobalStateRecorder()
        self._steps_taken = np.zeros(env.slots, np.int64)

    @torch.no_grad()
    def sample(
        self,
        count: int,
        task_request: TaskRequest | None = None,
        matchmaking: Matchmaking | None = None,
        deadline: float = math.inf,
    ) -> Rollout:
        """Takes `count` steps on every slot, or fewer if `perf_counter` passes `deadline`."""
        self._prepare(task_request, matchmaking)
        stepper, self_play, tasks = self._stepper, self.self_play, []
        learner_sides: list[np.ndarray] = []
        pairings = [np.empty((0, 2), np.int64)]
        steps: list[EnvStep] = []
        ends: list[_GameEnds] = []

        def begin_episodes(slots: np.ndarray) -> None:
            numbers = self._env.end_numbers(slots)
            played = self_play.pairings(slots) if self_play else None
            self._begin_episodes(task_request, slots)
            over = ~stepper.games_going_on(slots)
            if played is not None:
                pairings.append(played[over])
            ends.append(
                _GameEnds(len(steps) - 1, slots[over], {key: each[over] for key, each in numbers.items()})
            )

        resets = DeviceResets(self._env, self._policy) if stepper.on_device else None
        try:
            for step in stepper.run(self._policy, count, resets or begin_episodes, self._heartbeat, deadline):
                steps.append(step)
                tasks.append(self._tasks)
                if self_play:
                    learner_sides.append(self_play.learner_sides)
        except Exception:
            if steps:
                # An env often raises only after its own NaN has come back to it as an action.
                self._checked_columns(_StackedSteps(steps))
            raise

        ends += [_GameEnds(*each) for each in resets.ends()] if resets else []
        fragment = _StackedSteps(steps)
        columns = self._checked_columns(fragment)
        if self_play:
            is_learner = self_play.is_learner(np.stack(learner_sides))
            for name, group in self_play.groups.items():
                columns[name]["acted"] = columns[name]["acted"] & group.select(is_learner)
        transitions = {name: self._builders[name].build(each) for name, each in columns.items()}
        table = self._global_table(transitions)
        episodes = self._episodes(fragment, ends, np.stack(tasks))
        self._steps_taken += fragment.stepped.sum(axis=0)
        env_steps = int(fragment.stepped.sum())
        games = self_play.games(np.concatenate(pairings), episodes.returns) if self_play else Games()
        return Rollout(
            transitions, episodes, env_steps, stepper.env_seconds, stepper.inference_seconds, table, games
        )

    def _global_table(self, transitions: dict[str, Transitions]) -> Tensor | None:
        if not any("global_index" in each.rows for each in transitions.values()):
            return None
        closed = [columns for each in transitions.values() for columns in (each.rows, each.ends)]
        return self._global_states.table(closed, [each.carried or {} for each in self._builders.values()])

    def _episodes(self, fragment: "_StackedSteps", ends: list["_GameEnds"], tasks: np.ndarray) -> Episodes:
        finished = np.zeros_like(fragment.stepped)
        for end in ends:
            finished[end.step, end.slots] = True
        episodes = self._episode_stats.update(
            fragment.own_rewards.cpu().numpy(), fragment.stepped, finished, tasks, self._stepper.parked.copy()
        )
        numbers = [end.numbers for end in ends]
        infos = concatenate_numbers(numbers, [len(end.slots) for end in ends]) if any(numbers) else {}
        return episodes._replace(returns=by_listed_agent(self._env.agents, episodes.returns), infos=infos)

    def _prepare(self, request: TaskRequest | None, matchmaking: Matchmaking | None) -> None:
        if self.self_play and matchmaking:
            self.self_play.matchmaking = matchmaking
        if not self._restarts:
            self._restart(request)
            # Policies follow an env onto its GPU, so that no observation crosses to the host.
            device = self._device if self._env.frame.done.is_cpu else self._env.frame.done.device
            for policy in self._policies.values():
                policy.move_to(device)
            generator = torch.Generator(device).manual_seed(derive_seed(self._seed, self._first_slot, 0))
            common = self._env, self._policies, self._assignment, generator
            if matchmaking:
                self.self_play = SelfPlayPolicy(
                    *common, matchmaking, self._opponents.__getitem__, self._first_slot
                )
            self._policy = self.self_play or MultiAgentPolicy(*common)
            self._stepper.on_device = not (request or matchmaking) and self._env.keep_resets_on_device()
        elif request and request.truncate and not np.isin(self._tasks, request.tasks).all():
            self._restart(request)
            self._policy.reset_state(self._slots)
            self._episode_stats.clear()
            for builder in self._builders.values():
                builder.clear()

    def _restart(self, request: TaskRequest | None) -> None:
        env = self._env
        if request:
            drawn = self._task_sampler.draw(request, self._slots if env.tasks_per_slot else self._slots[:1])
            self._tasks = np.resize(drawn, env.slots)
        seed = derive_seed(self._seed, 0, 0, self._restarts) if self._restarts else self._seed
        self._stepper.restart(slot_seeds(seed, self._first_slot, env.slots), self._tasks if request else None)
        self._restarts += 1

    def _begin_episodes(self, request: TaskRequest | None, slots: np.ndarray) -> None:
        stepper = self._stepper
        self._policy.reset_state(slots)
        if request is None:
            stepper.reset(slots, None)
        elif self._env.tasks_per_slot:
            self._tasks = self._tasks.copy()
            self._tasks[slots] = self._task_sampler.draw(request, slots)
            stepper.reset(slots, self._tasks[slots])
        elif request.tasks == (self._tasks[0],) and np.count_nonzero(stepper.parked) == len(slots):
            stepper.reset(slots, self._tasks[slots])
        elif stepper.parked.all():
            # One task holds for all slots and may not change within an episode, so they wait for the last.
            self._restart(request)

    def _checked_columns(self, fragment: "_StackedSteps") -> dict[str, Columns]:
        """Per policy. Fails on the first value that is not finite."""
        env, groups = self._env, self._policy.groups
        columns = {
            name: fragment.columns(index, group, self._global_states)
            for index, (name, group) in enumerate(groups.items())
        }
        found = [(bad, name) for name, each in columns.items() for bad in _non_finite(each)]
        if not found:
            for name, each in columns.items():
                if "action_mask" in each:
                    choices = env.agents[groups[name].agents[0]].action.choices
                    for _, entry in no_legal_action(each["action_mask"], each["acted"], choices)[:1].tolist():
                        position, slot = divmod(entry, env.slots)
                        raise empty_mask(
                            env, groups[name].agents[position], f"slot {self._first_slot + slot}"
                        )
            return columns
        bad, name = min(found)
        position, slot = divmod(bad.entry, env.slots)
        agent = f" for {env.agents[groups[name].agents[position]].name}" if env.multi_agent else ""
        step = self._steps_taken[slot] + fragment.stepped[: bad.step, slot].sum()
        raise Failure(
            f"The env gave the {bad.what}{agent} in slot {self._first_slot + slot}, "
            f"at that slot's step {step}. Nothing was learned from it. Fix the env, then resume the run."
        )


def no_legal_action(mask: Tensor, acts: Tensor, choices: list[int]) -> Tensor:
    """The indices at which an agent acts, and a part of its [..., sum of choices] mask allows nothing."""
    allows = torch.stack([part.any(dim=-1) for part in mask.split(choices, dim=-1)]).all(dim=0)
    return (acts & ~allows).nonzero()


def empty_mask(env: SlotEnv, agent: int, where: str) -> ShapeMismatch:
    owner = f" of {env.agents[agent].name}" if env.multi_agent else ""
    return ShapeMismatch(
        f"The action_mask{owner} leaves no legal action in {where}. "
        "End the episode there, or keep one action, such as a pass, always legal."
    )


class _GameEnds(NamedTuple):
    """The slots whose episodes, as they are reported, one step ended, and the numbers in their infos."""

    step: int
    slots: np.ndarray
    numbers: Numbers


class _StackedSteps:
    """T consecutive steps, stacked: [T, A, N] `rewards`, `own_rewards` and `flags`."""

    def __init__(self, steps: list[EnvStep]) -> None:
        self._steps = steps
        self.rewards = torch.stack([step.rewards for step in steps])
        self.flags = dict(zip(_FLAGS, torch.stack([step.flags for step in steps], dim=1), strict=True))
        is_same = steps[0].own_rewards is steps[0].rewards
        self.own_rewards = self.rewards if is_same else torch.stack([step.own_rewards for step in steps])

    @cached_property
    def stepped(self) -> np.ndarray:
        """[T, N] bool: an env step, not a reset or a wait."""
        return self.flags["acted"].any(dim=1).cpu().numpy()

    def columns(self, index: int, group: PolicyGroup, global_states: GlobalStateRecorder) -> Columns:
        """[T, B, ...] for the policy group with this index."""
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
        columns = {name: group.select(flags) for name, flags in self.flags.items()}
        columns["rewards"] = group.select(self.rewards)
        for name, values in series.items():
            newest = series["next_action_mask" if name == "action_mask" else name][-1]
            if newest is not None:
                # Only masks have gaps: the steps before the env first gave one.
                columns[name] = torch.stack(
                    [torch.ones_like(newest) if each is None else each for each in values]
                )
        if group.global_index is not None:
            agents = group.global_index[:: self.rewards.shape[-1], 1]
            for name, when in (("global_index", "before"), ("next_global_index", "after")):
                states = [getattr(step, when)[index].global_state for step in steps]
                columns[name] = global_states.index(states, agents)
        return columns


class _NonFinite(NamedTuple):
    """Where the env gave a NaN or an infinity. The earliest sorts first."""

    step: int
    """How many of the fragment's steps had been taken by then."""
    entry: int
    """In the policy's batch."""
    what: str


def _non_finite(columns: Columns) -> Iterator[_NonFinite]:
    """The first in each of one policy's [T, B, ...] columns."""
    observed = columns["acts_next"] | columns["terminateds"] | columns["truncateds"]
    yield from _first_non_finite(columns["obs"], columns["acted"], 0, "observation")
    yield from _first_non_finite(columns["next_obs"], observed, 1, "observation")
    yield from _first_non_finite(columns["rewards"][..., None], None, 1, "reward")


def _first_non_finite(values: Tensor, valid: Tensor | None, delay: int, what: str) -> Iterator[_NonFinite]:
    # A sum is far cheaper than a test of each entry, and is finite in all but the rare case.
    if not values.is_floating_point() or values.sum().isfinite():
        return
    bad = ~values.isfinite()
    found = (bad if valid is None else bad & valid[..., None]).nonzero()
    if len(found):
        step, entry, column = found[0].tolist()
        place = f" in column {column}" if what == "observation" else ""
        yield _NonFinite(step + delay, entry, f"{what} {values[step, entry, column].item()}{place}")

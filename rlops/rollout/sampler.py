"""The one sampler: it steps all slots together, and does no Python work per slot."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch

from rlops.envs.contract import SlotEnv
from rlops.envs.seeding import derive_seed, slot_seeds
from rlops.errors import Failure
from rlops.rollout.columns import Columns
from rlops.rollout.dealing import Dealer, TaskOrder
from rlops.rollout.episodes import Episodes, Ledger
from rlops.rollout.finite import bad_values
from rlops.rollout.policy import Policy
from rlops.rollout.record import Record, Step
from rlops.rollout.team import Team
from rlops.rollout.transitions import Cutter, Transitions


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
        pulse: Callable[[], None] = lambda: None,
    ) -> None:
        """`seed` is the same on all workers. `pulse` is called at each step, and may raise to stop."""
        self._env = env
        self._policies = policies
        self._assignment = assignment
        self._seed = seed
        self._first_slot = first_slot
        self._device = torch.device(device)
        self._pulse = pulse
        self._slots = np.arange(env.slots)
        self._restarts = 0
        self._tasks = np.zeros(env.slots, np.int64)
        turns = first_slot + self._slots if env.tasks_per_slot else np.array([first_slot // env.slots])
        self._dealer = Dealer(turns, derive_seed(seed, first_slot))
        self._ledger = Ledger(len(env.agents), env.slots)
        self._cutters = {name: Cutter() for name in policies}
        self._parked = np.zeros(env.slots, bool)
        self._steps_taken = np.zeros(env.slots, np.int64)

    @torch.no_grad()
    def sample(self, count: int, order: TaskOrder | None = None) -> Rollout:
        """Take `count` steps on every slot."""
        self._prepare(order)
        env, team, steps = self._env, self._team, []
        env_seconds = inference_seconds = 0.0
        before = team.look()
        try:
            for _ in range(count):
                self._pulse()
                frame, started = env.frame, perf_counter()
                acted, states = frame.active.clone(), [squad.state for squad in team.squads.values()]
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
        transitions = {name: self._cutters[name].cut(each) for name, each in self._columns(record).items()}
        episodes = self._ledger.book(
            record.rewards.cpu().numpy(), record.stepped, record.finished, record.tasks
        )
        self._steps_taken += record.stepped.sum(axis=0)
        return Rollout(transitions, episodes, int(record.stepped.sum()), env_seconds, inference_seconds)

    def _prepare(self, order: TaskOrder | None) -> None:
        if not self._restarts:
            self._restart(order)
            # Policies follow an env onto its GPU, so that no observation crosses to the host.
            device = self._env.frame.done.device if self._env.frame.done.is_cuda else self._device
            for policy in self._policies.values():
                policy.move_to(device)
            self._generator = torch.Generator(device).manual_seed(
                derive_seed(self._seed, self._first_slot, 0)
            )
            self._team = Team(self._env, self._policies, self._assignment)
        elif order and order.truncate and not np.isin(self._tasks, order.tasks).all():
            self._restart(order)
            self._team.forget(self._slots)
            self._ledger.clear()
            for cutter in self._cutters.values():
                cutter.clear()

    def _restart(self, order: TaskOrder | None) -> None:
        if order:
            dealt = self._dealer.deal(order, self._slots if self._env.tasks_per_slot else self._slots[:1])
            self._tasks = np.resize(dealt, self._env.slots)
        seed = derive_seed(self._seed, 0, 0, self._restarts) if self._restarts else self._seed
        self._env.restart(slot_seeds(seed, self._first_slot, self._env.slots), self._tasks if order else None)
        self._restarts += 1
        self._parked[:] = False

    def _begin_episodes(self, finished: np.ndarray, order: TaskOrder | None) -> None:
        slots = finished.nonzero()[0]
        self._team.forget(slots)
        if order is None:
            self._env.reset(slots, None)
        elif self._env.tasks_per_slot:
            self._tasks = self._tasks.copy()
            self._tasks[slots] = self._dealer.deal(order, slots)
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
        squads = self._team.squads
        columns = {name: record.columns(index, squad) for index, (name, squad) in enumerate(squads.items())}
        found = [(bad, name) for name, each in columns.items() for bad in bad_values(each)]
        if not found:
            return columns
        bad, name = min(found)
        position, slot = divmod(bad.lane, self._env.slots)
        agent = (
            f" for {self._env.agents[squads[name].agents[position]].name}" if self._env.multi_agent else ""
        )
        step = self._steps_taken[slot] + record.stepped[: bad.step, slot].sum()
        raise Failure(
            f"The env gave the {bad.what}{agent} in slot {self._first_slot + slot}, "
            f"at that slot's step {step}. "
            "Nothing was learned from it. Fix the env, then resume the run."
        )

"""Estimates each layout's speed from a few timings, and picks the fastest. It needs no Ray or torch."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlops.config.schema import Config
from rlops.plan.model import Capacity, Plan
from rlops.plan.traits import (
    learns_in_workers,
    shares_model,
)

# Ray has not started when a layout is chosen, so its costs cannot be measured. Output says they are assumed.
_RAY_CALL_S, _RAY_CALL_IN_CALLER_S, _RAY_CALL_PER_CLIENT_S = 1e-3, 0.4e-3, 0.3e-3
_RAY_ITERATION_S, _RAY_ITERATION_PER_WORKER_S = 5e-3, 1.5e-3
# Of a gradient step: the part that no smaller batch shortens, and its exchange on one node and on several.
_STEP_OVERHEAD_S, _EXCHANGE_S, _NETWORK_EXCHANGE_S = 0.8e-3, 0.3e-3, 2e-3
_RAY_ACTOR_BYTES = 300e6
RAY_ASSUMPTIONS = (
    f"Ray's costs are assumed, not measured: about {1000 * _RAY_CALL_S:g} ms a call, and "
    f"{1000 * _RAY_ITERATION_S:g} ms an iteration plus {1000 * _RAY_ITERATION_PER_WORKER_S:g} ms a worker."
)
_USABLE_MEMORY = 0.7
# Estimates leave out contention, so they are optimistic.
_ESTIMATE_DISCOUNT = 0.8
_AS_FAST = 0.97


@dataclass(frozen=True)
class Timing:
    """The measured cost, in seconds, of one step of all of a worker's slots."""

    wall: float
    cpu: float
    env: float
    """The part of `wall` spent in the env. The rest is spent choosing and recording actions."""
    model: float = 0
    """The part of `env` that a shared model would take over."""
    model_calls: float = 0
    memory: float = 0
    """Bytes of the whole process."""
    batched: bool = False

    @property
    def busy_cores(self) -> float:
        """While the env steps: near 0 if it waits, over 1 if it has threads."""
        return max(0, self.cpu - (self.wall - self.env)) / self.env


@dataclass(frozen=True)
class LayoutCandidate:
    """One layout that `parallel=auto` could choose: the config that pins it, and its plan."""

    config: Config
    plan: Plan

    @property
    def complexity(self) -> tuple[int, ...]:
        """Of two that are as fast, the lower starts sooner, needs less and has longer fragments."""
        plan = self.plan
        exchanges = learns_in_workers(self.config)
        return len(plan.bundles), plan.overlap, exchanges, plan.workers * plan.env_processes, plan.slots

    @property
    def overrides(self) -> str:
        parallel = self.config.parallel
        keys = ["workers", "envs_per_worker", "overlap"]
        keys += ["env_processes", "cpus_per_env_process"] if parallel.env_processes else []
        settings = (f"parallel.{key}={str(getattr(parallel, key)).lower()}" for key in keys)
        return " ".join([f"parallel={parallel.name}", *settings])


class LayoutEstimate(NamedTuple):
    """The seconds that one iteration takes under a candidate layout."""

    candidate: LayoutCandidate
    sampling: float
    learning: float | None
    total: float
    measured: bool
    """Its sampling was timed in a trial, though without Ray."""

    @property
    def speed(self) -> float:
        return self.candidate.plan.steps_per_iteration / self.total

    @property
    def discounted_speed(self) -> float:
        return self.speed * (1 if self.measured else _ESTIMATE_DISCOUNT)


def choose_fastest(estimates: Sequence[LayoutEstimate]) -> LayoutEstimate:
    """Returns the simplest of those that are as fast as the fastest."""
    best = max(each.discounted_speed for each in estimates)
    tied = [each for each in estimates if each.discounted_speed >= _AS_FAST * best]
    return min(tied, key=lambda each: each.candidate.complexity)


class CostModel:
    """Estimates any layout's speed and memory from the timings of one process that steps its own slots."""

    def __init__(
        self,
        by_slots: Mapping[int, Timing],
        learning_s: float | None,
        pipe_s: float,
        capacity: Capacity,
        threads: int = 1,
    ) -> None:
        """`pipe_s` is the measured CPU time, at each end, of a call to a child process and its reply.

        `learning_s` was measured on `threads`.
        """
        self._threads = threads
        self._slots = sorted(by_slots)
        self._timings = [by_slots[each] for each in self._slots]
        self._learning_s = learning_s
        self._capacity = capacity
        self._batched = self._timings[0].batched
        self._call_s = {
            "subprocess": (pipe_s, 2 * pipe_s),
            "remote_envs": (_RAY_CALL_IN_CALLER_S, _RAY_CALL_S),
        }
        """By strategy, one call to an env process: seconds in the caller, and on all cores together."""

    def allows(self, candidate: LayoutCandidate) -> bool:
        plan, memories = candidate.plan, [node.memory or math.inf for node in self._capacity.nodes]
        if plan.env_processes and self._batched:
            return False
        # The timed process held a copy of a shared model, so it says little about a worker's memory.
        each = 0 if shares_model(candidate.config) else self._at(_slots_per_process(plan), "memory")
        need = plan.workers * max(1, plan.env_processes) * each + len(plan.bundles) * _RAY_ACTOR_BYTES
        return need <= _USABLE_MEMORY * (sum(memories) or math.inf)

    def estimates(self, trials: Sequence[tuple[LayoutCandidate, Timing | None]]) -> list[LayoutEstimate]:
        """Where trials ran slower than their estimates, the untried of their kind are slowed to match."""
        errors = defaultdict(list)
        for candidate, trial in trials:
            if trial:
                errors[_kind(candidate.plan)].append(trial.wall / self._step(candidate)[0])
        slowdowns = {kind: max(1, min(each)) for kind, each in errors.items()}
        return [self._estimate(each, trial, slowdowns.get(_kind(each.plan), 1)) for each, trial in trials]

    def _estimate(self, candidate: LayoutCandidate, trial: Timing | None, slowdown: float) -> LayoutEstimate:
        plan, learning = candidate.plan, self._learning_s or 0
        if learns_in_workers(candidate.config):
            learning = self._shared_learning(candidate, learning)
        wall, cpu = self._step(candidate)
        sampling = max(plan.fragment_lengths) * (trial.wall if trial else wall * slowdown)
        total = sampling + learning
        if plan.overlap:
            work = sum(plan.fragment_lengths) * cpu + learning * plan.learner_threads * (not plan.learner_gpu)
            total = min(total, max(sampling, learning, work / self._cores(plan)))
        if plan.remote_workers:
            total += _RAY_ITERATION_S + plan.workers * _RAY_ITERATION_PER_WORKER_S
        return LayoutEstimate(candidate, sampling, self._learning_s, total, trial is not None)

    def _shared_learning(self, candidate: LayoutCandidate, alone: float) -> float:
        """Returns the update's seconds under `parallel=data_parallel`, with its call to each worker."""
        plan = candidate.plan
        updates = plan.steps_per_iteration * candidate.config.algo.updates_per_step()
        overhead = min(alone, updates * _STEP_OVERHEAD_S)
        cores = min(plan.workers * plan.learner_threads, self._cores(plan))
        exchange = _EXCHANGE_S if len(self._capacity.nodes) <= 1 else _NETWORK_EXCHANGE_S
        calls = _RAY_ITERATION_S + plan.workers * _RAY_ITERATION_PER_WORKER_S
        return overhead + (alone - overhead) * self._threads / cores + updates * exchange + calls

    def _step(self, candidate: LayoutCandidate) -> tuple[float, float]:
        """The wall time of one step of all workers, and the CPU time of one worker with its env processes."""
        plan = candidate.plan
        slots, own, processes = plan.envs_per_worker, _slots_per_process(plan), plan.env_processes
        acting = max(0, self._at(slots, "wall") - self._at(slots, "env"))
        env = max(0, self._at(own, "env") - self._at(own, "model"))
        call, call_cpu = self._call_s.get(plan.strategy, (0, 0))
        env_cpu = max(1, processes) * env * self._timings[-1].busy_cores + processes * call_cpu
        cores = self._cores(plan) / plan.workers
        wall = max(acting + max(env + processes * call, env_cpu / cores), (acting + env_cpu) / cores)
        if shares_model(candidate.config):
            clients = plan.workers * max(1, processes)
            wall += self._at(own * clients if self._batched else own, "model")
            wall += self._at(own, "model_calls") * (_RAY_CALL_S + clients * _RAY_CALL_PER_CLIENT_S)
        return wall, acting + env_cpu

    def _cores(self, plan: Plan) -> float:
        nodes = self._capacity.nodes
        return max(1, self._capacity.cpus if plan.needs_ray or not nodes else nodes[0].cpus)

    def _at(self, slots: int, name: str) -> float:
        """The field `name` of a Timing, at any count of slots."""
        counts, values = self._slots, [getattr(each, name) for each in self._timings]
        if counts[0] < slots <= counts[-1]:
            above = bisect_left(counts, slots)
            slope = (values[above] - values[above - 1]) / (counts[above] - counts[above - 1])
            return values[above] + slope * (slots - counts[above])
        end = 0 if slots <= counts[0] else -1
        if name != "memory" and (len(counts) == 1 or not self._batched):
            # The env's costs grow with its slots, and acting costs the same as at the nearest count.
            growing = self._timings[end].env if name == "wall" else values[end]
            return values[end] + growing * (slots / counts[end] - 1)
        # Beyond the counts that were timed, the slope goes on. Only memory also follows it downwards.
        if len(counts) == 1 or (end == 0 and name != "memory"):
            return values[0]
        slope = max(0, (values[-1] - values[-2]) / (counts[-1] - counts[-2]))
        return max(0, values[end] + slope * (slots - counts[end]))


def _kind(plan: Plan) -> tuple[bool, bool]:
    return plan.env_processes > 0, plan.workers > 1 and not plan.env_processes


def _slots_per_process(plan: Plan) -> int:
    return math.ceil(plan.envs_per_worker / max(1, plan.env_processes))

"""A layout's speed, worked out from timings of one process and, where there is one, its own trial."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlops.plan.model import Capacity, Plan
from rlops.plan.traits import shares_model
from rlops.runtime.autotune.candidates import Candidate

# Seconds of one call and its reply: in the caller, and on all cores together.
_HOPS = {"subprocess": (20e-6, 150e-6), "remote_envs": (400e-6, 1000e-6)}
_MODEL_CALL_S, _MODEL_CALL_PER_CLIENT_S = 1e-3, 0.3e-3
_RAY_ITERATION_S, _RAY_ITERATION_PER_WORKER_S = 5e-3, 1.5e-3
_ACTOR_BYTES = 300e6
_USABLE_MEMORY = 0.7
# Estimates leave out contention, so they are optimistic.
_TRUST_IN_ESTIMATES = 0.8
_AS_FAST = 0.97


@dataclass(frozen=True)
class Timing:
    """Of one step of all of a worker's slots, in seconds."""

    wall: float
    cpu: float
    env: float
    model: float = 0
    """The part of `env` that a shared model would take over."""
    model_calls: float = 0
    memory: float = 0
    """Bytes of the whole process."""
    batched: bool = False


@dataclass(frozen=True)
class Row:
    """The seconds are those of an iteration."""

    candidate: Candidate
    sampling: float
    learning: float | None
    total: float
    tried: bool
    """Its sampling was timed, though without Ray."""

    @property
    def speed(self) -> float:
        return self.candidate.plan.steps_per_iteration / self.total

    @property
    def trusted_speed(self) -> float:
        return self.speed * (1 if self.tried else _TRUST_IN_ESTIMATES)


def pick(rows: Sequence[Row]) -> Row:
    """The plainest of those that are as fast as the fastest."""
    best = max(row.trusted_speed for row in rows)
    level = [row for row in rows if row.trusted_speed >= _AS_FAST * best]
    return min(level, key=lambda row: row.candidate.complexity)


class Costs:
    def __init__(self, by_slots: Mapping[int, Timing], learning: float | None, capacity: Capacity) -> None:
        """`by_slots` holds timings of one process that steps its own slots."""
        self._slots = sorted(by_slots)
        self._timings = [by_slots[each] for each in self._slots]
        self._learning = learning
        self._capacity = capacity
        self._batched = self._timings[0].batched

    def allows(self, candidate: Candidate) -> bool:
        plan, memories = candidate.plan, [node.memory or math.inf for node in self._capacity.nodes]
        if plan.env_processes and self._batched:
            return False
        # The timed process held a copy of a shared model, so it says little about a worker's memory.
        each = 0 if shares_model(candidate.config) else self._at(_own_slots(plan), "memory")
        need = plan.workers * max(1, plan.env_processes) * each + len(plan.bundles) * _ACTOR_BYTES
        return need <= _USABLE_MEMORY * (sum(memories) or math.inf)

    def rows(self, trials: Sequence[tuple[Candidate, Timing | None]]) -> list[Row]:
        """Where trials ran slower than their estimates, the untried of their kind are slowed to match."""
        errors = defaultdict(list)
        for candidate, trial in trials:
            if trial:
                errors[_kind(candidate.plan)].append(trial.wall / self._step(candidate)[0])
        slowdowns = {kind: max(1, min(each)) for kind, each in errors.items()}
        return [self._row(each, trial, slowdowns.get(_kind(each.plan), 1)) for each, trial in trials]

    def _row(self, candidate: Candidate, trial: Timing | None, slowdown: float) -> Row:
        plan, learning = candidate.plan, self._learning or 0
        wall, cpu = self._step(candidate)
        sampling = max(plan.fragment_lengths) * (trial.wall if trial else wall * slowdown)
        total = sampling + learning
        if plan.overlap:
            work = sum(plan.fragment_lengths) * cpu + learning * plan.learner_threads * (not plan.learner_gpu)
            total = min(total, max(sampling, learning, work / self._cores(plan)))
        if plan.remote_workers:
            total += _RAY_ITERATION_S + plan.workers * _RAY_ITERATION_PER_WORKER_S
        return Row(candidate, sampling, self._learning, total, trial is not None)

    def _step(self, candidate: Candidate) -> tuple[float, float]:
        """The wall time of one step of all workers, and the CPU time of one worker with its env processes."""
        plan = candidate.plan
        slots, own, processes = plan.envs_per_worker, _own_slots(plan), plan.env_processes
        acting = max(0, self._at(slots, "wall") - self._at(slots, "env"))
        env = max(0, self._at(own, "env") - self._at(own, "model"))
        hop, hop_cpu = _HOPS.get(plan.strategy, (0, 0))
        env_cpu = max(1, processes) * env * self._busy_share() + processes * hop_cpu
        cores = self._cores(plan) / plan.workers
        wall = max(acting + max(env + processes * hop, env_cpu / cores), (acting + env_cpu) / cores)
        if shares_model(candidate.config):
            clients = plan.workers * max(1, processes)
            wall += self._at(own * clients if self._batched else own, "model")
            wall += self._at(own, "model_calls") * (_MODEL_CALL_S + clients * _MODEL_CALL_PER_CLIENT_S)
        return wall, acting + env_cpu

    def _busy_share(self) -> float:
        """The cores that the env keeps busy while it steps: near 0 if it waits, over 1 if it has threads."""
        timing = self._timings[-1]
        return max(0, timing.cpu - (timing.wall - timing.env)) / timing.env

    def _cores(self, plan: Plan) -> float:
        nodes = self._capacity.nodes
        return max(1, self._capacity.cpus if plan.needs_ray or not nodes else nodes[0].cpus)

    def _at(self, slots: int, name: str) -> float:
        counts, values = self._slots, [getattr(each, name) for each in self._timings]
        if (
            name != "memory"
            and (len(counts) == 1 or not self._batched)
            and not counts[0] <= slots <= counts[-1]
        ):
            return self._scaled(slots, name)
        # Beyond the counts that were timed, the slope goes on. Only memory also follows it downwards.
        if len(counts) == 1 or (slots <= counts[-1] and (slots >= counts[0] or name != "memory")):
            return float(np.interp(slots, counts, values))
        slope = max(0, (values[-1] - values[-2]) / (counts[-1] - counts[-2]))
        end = 0 if slots < counts[0] else -1
        return max(0, values[end] + slope * (slots - counts[end]))

    def _scaled(self, slots: int, name: str) -> float:
        """The env's costs grow with its slots, and acting is the same as at the nearest count."""
        nearest = 0 if slots < self._slots[0] else -1
        timing, growth = self._timings[nearest], slots / self._slots[nearest]
        return timing.wall + timing.env * (growth - 1) if name == "wall" else getattr(timing, name) * growth


def _kind(plan: Plan) -> tuple[bool, bool]:
    return plan.env_processes > 0, plan.workers > 1 and not plan.env_processes


def _own_slots(plan: Plan) -> int:
    """The most that one process steps."""
    return -(-plan.envs_per_worker // max(1, plan.env_processes))

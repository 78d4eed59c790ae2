"""Sampling workers as Ray actors, and their watchdog.

A worker that dies or hangs is replaced. Until the new one is ready the others take its steps, so the
batch keeps its size, and training goes on even if a lost node leaves no room for a replacement.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rlops.actors.strategies import Services
from rlops.config.schema import Config
from rlops.envs.contract import AgentSpec
from rlops.errors import Failure, Refusal
from rlops.plan.model import Plan
from rlops.rllib.lineup import Lineup
from rlops.rllib.runner import Fragment, Order, Runner, WorkerFault
from rlops.rllib.runners import Runners
from rlops.rllib.watchdog import Patience, RestartBudget
from rlops.runs.output import Censor, guard_output

_POLL_S = 0.2
_CLOSE_S = 2


# The second thread answers the watchdog while the first one samples.
@ray.remote(concurrency_groups={"watchdog": 1})
class RemoteRunner(Runner):
    def __init__(self, config: Config, *arguments: Any) -> None:
        guard_output(Censor(config))
        super().__init__(config, *arguments)

    @ray.method(concurrency_group="watchdog")
    def status(self) -> tuple[int, str]:
        return super().status()

    def start(self, lineup: Lineup) -> None:
        self.describe()
        self.equip(lineup)


@dataclass
class _Worker:
    index: int
    budget: RestartBudget
    actor: Any = None
    replacements: int = 0
    starting: Any = None
    """The call that makes a replacement ready."""
    jobs: dict[Any, int] = field(default_factory=dict)
    """Calls in flight, and the steps that each was asked for."""
    ping: Any = None
    status: tuple[int, str] = (-1, "")
    moved_at: float = 0


class RemoteRunners(Runners):
    def __init__(
        self, config: Config, plan: Plan, launch: int, services: Services, pulse: Callable[[], None]
    ) -> None:
        self._config = config
        self._plan = plan
        self._launch = launch
        self._services = services
        self._pulse = pulse
        self._patience = Patience.of(config, plan)
        self._workers = [
            _Worker(i, RestartBudget(config.watchdog, f"Worker {i + 1}")) for i in range(plan.workers)
        ]
        self._unassigned = 0
        for worker in self._workers:
            self._spawn(worker)
        self._descriptions = [worker.actor.describe.remote() for worker in self._workers]

    def describe(self) -> tuple[list[AgentSpec], bool]:
        return self._gather(self._descriptions)[0]

    def equip(self, lineup: Lineup) -> None:
        self._lineup = ray.put(lineup)
        self._gather([worker.actor.equip.remote(self._lineup) for worker in self._workers])

    def request(self, order: Order) -> None:
        self._order = ray.put(order)
        self._admit_replacements()
        if any(worker.starting for worker in self._workers):
            self._unassigned = sum(self._plan.fragment_lengths)
            self._deal()
        else:
            for worker, steps in zip(self._workers, self._plan.fragment_lengths, strict=True):
                self._assign(worker, steps)

    def collect(self) -> list[Fragment]:
        fragments: list[tuple[int, Fragment]] = []
        idle_since = time.monotonic()
        # With overlap they have sampled unwatched while the learner worked.
        for worker in self._workers:
            if worker.jobs:
                worker.moved_at = idle_since
        while self._unassigned or any(worker.jobs for worker in self._workers):
            self._pulse()
            owners = {job: worker for worker in self._workers for job in worker.jobs}
            if owners:
                ready, _ = ray.wait(list(owners), num_returns=len(owners), timeout=_POLL_S)
                for job in ready:
                    if job in owners[job].jobs and (fragment := self._receive(owners[job], job)):
                        fragments.append((owners[job].index, fragment))
                idle_since = time.monotonic()
            else:
                self._await_replacement(idle_since)
            self._admit_replacements()
            self._watch()
            if self._unassigned:
                self._deal()
        return [fragment for _, fragment in sorted(fragments, key=lambda each: each[0])]

    def close(self) -> None:
        idle = [
            worker.actor.close.remote() for worker in self._workers if not (worker.jobs or worker.starting)
        ]
        ray.wait(idle, num_returns=len(idle), timeout=_CLOSE_S)
        for worker in self._workers:
            ray.kill(worker.actor)

    def _spawn(self, worker: _Worker) -> None:
        actor = RemoteRunner.options(**self._services.options("worker", worker.index))  # type: ignore[attr-defined]
        epoch = (self._launch, worker.replacements)
        worker.actor = actor.remote(self._config, self._plan, worker.index, epoch, self._services)

    def _gather(self, calls: list[Any]) -> list[Any]:
        """At start-up, when a failure is not worth a second try."""
        waiting, results = calls, {}
        for worker in self._workers:
            worker.moved_at = time.monotonic()
        while waiting:
            self._pulse()
            ready, waiting = ray.wait(waiting, timeout=_POLL_S)
            try:
                results.update({call: _result(call) for call in ready})
            except WorkerFault as fault:
                raise Failure(f"A worker could not start: {fault}") from None
            for worker, call in zip(self._workers, calls, strict=True):
                if call in waiting and self._is_hung(worker, self._patience.build_s):
                    raise Failure(f"A worker could not start: {self._patience.hang(worker.status[1])}")
        return [results[call] for call in calls]

    def _assign(self, worker: _Worker, steps: int) -> None:
        worker.jobs[worker.actor.sample.remote(self._order, steps)] = steps
        worker.moved_at = time.monotonic()

    def _deal(self) -> None:
        ready = [worker for worker in self._workers if not worker.starting]
        for position, worker in enumerate(ready):
            if steps := self._unassigned // (len(ready) - position):
                self._unassigned -= steps
                self._assign(worker, steps)

    def _receive(self, worker: _Worker, job: Any) -> Fragment | None:
        try:
            fragment = _result(job)
        except _Died as death:
            self._replace(worker, str(death))
            return None
        except WorkerFault as fault:
            # The process is sound, and builds a new env for its next order.
            worker.budget.spend(str(fault), raised=True)
            self.restarts += 1
            self._assign(worker, worker.jobs.pop(job))
            return None
        del worker.jobs[job]
        worker.budget.recovered()
        return fragment

    def _watch(self) -> None:
        for worker in self._workers:
            limit_s = self._patience.build_s if worker.starting else self._patience.step_s
            if (worker.jobs or worker.starting) and self._is_hung(worker, limit_s):
                self._replace(worker, self._patience.hang(worker.status[1]))

    def _is_hung(self, worker: _Worker, limit_s: float | None) -> bool:
        now = time.monotonic()
        if not limit_s or now - worker.moved_at < _POLL_S:
            return False
        worker.ping = worker.ping or worker.actor.status.remote()
        if ray.wait([worker.ping], timeout=0.05 if worker.jobs else 0)[0]:
            ping, worker.ping, beats = worker.ping, None, worker.status[0]
            try:
                worker.status = _result(ping)
            except WorkerFault:
                # The call that it was busy with reports its death.
                return False
            if worker.status[0] != beats:
                worker.moved_at = now
        # One that has never answered may still be waiting for a node.
        has_run = bool(worker.jobs) or worker.status[0] >= 0
        return has_run and now - worker.moved_at > limit_s

    def _replace(self, worker: _Worker, fault: str) -> None:
        # A signal that killed the worker may have killed Ray too, and then every call to it blocks.
        self._pulse()
        ray.kill(worker.actor)
        self._unassigned += sum(worker.jobs.values())
        worker.jobs, worker.ping, worker.status = {}, None, (-1, "")
        worker.budget.spend(fault)
        worker.replacements += 1
        self.restarts += 1
        self._spawn(worker)
        worker.starting = worker.actor.start.remote(self._lineup)

    def _admit_replacements(self) -> None:
        for worker in self._workers:
            if worker.starting and ray.wait([worker.starting], timeout=0)[0]:
                call, worker.starting = worker.starting, None
                try:
                    _result(call)
                except (WorkerFault, Failure) as fault:
                    self._replace(worker, f"its replacement could not start: {fault}")

    def _await_replacement(self, since: float) -> None:
        ray.wait([worker.starting for worker in self._workers if worker.starting], timeout=_POLL_S)
        if time.monotonic() - since > self._config.cluster.wait_s:
            raise Failure(
                "All workers are lost, and no new one started within "
                f"cluster.wait_s={self._config.cluster.wait_s:g}. Make room for them, then resume the run."
            )


class _Died(WorkerFault):
    pass


def _result(call: Any) -> Any:
    """With the worker's own exception in place of Ray's wrapper."""
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, Refusal | Failure | WorkerFault):
            raise error.cause from None
        raise Failure(f"A worker raised:\n{error.traceback_str}") from None
    except RayError as error:
        reason = "ran out of memory" if "memory" in type(error).__name__.lower() else "died"
        raise _Died(f"its process {reason}.") from None

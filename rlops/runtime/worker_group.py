"""A job's sampling workers: one in the driver, or Ray actors."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rlops.config.schema import Config
from rlops.envs.contract import AgentSpec
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.models.policy_set import PolicySet
from rlops.plan.model import Plan
from rlops.runs.output import SecretMasker, guard_output
from rlops.runtime.services import Services
from rlops.runtime.watchdog import Hung, MainThreadWatch, Patience, RestartBudget
from rlops.runtime.worker import Fragment, SampleRequest, Worker, WorkerFault

_CLOSE_S = 10


class WorkerGroup(ABC):
    restarts = 0

    @abstractmethod
    def describe(self) -> tuple[list[AgentSpec], bool]:
        """Builds the envs. Returns their agents, and whether they are multi-agent envs."""

    @abstractmethod
    def equip(self, policy_set: PolicySet) -> None: ...

    @abstractmethod
    def request(self, order: SampleRequest) -> None:
        """Ask for one iteration's steps."""

    @abstractmethod
    def collect(self) -> list[Fragment]:
        """All of the steps that were asked for, whichever workers fail on the way."""

    @abstractmethod
    def close(self) -> None: ...


class LocalWorkers(WorkerGroup):
    def __init__(
        self,
        config: Config,
        plan: Plan,
        launch: int,
        services: Services,
        heartbeat: Callable[[], None],
        abandon: Callable[[str], None],
    ) -> None:
        self._runner = Worker(config, plan, 0, (launch, 0), services)
        self._runner.on_beat = self._on_heartbeat = heartbeat
        self._steps = plan.fragment_lengths[0]
        self._patience = Patience.of(config, plan)
        self._budget = RestartBudget(config.watchdog, "The worker")
        self._watch = MainThreadWatch(
            self._runner.heartbeat,
            lambda where: abandon(f"The env cannot be interrupted: {self._patience.hang(where)}"),
        )

    def describe(self) -> tuple[list[AgentSpec], bool]:
        try:
            return self._watch.run(self._runner.describe, self._patience.build_s, self._on_heartbeat)
        except Hung as hung:
            raise Failure(f"The worker could not start: {self._patience.hang(str(hung))}") from None

    def equip(self, policy_set: PolicySet) -> None:
        self._runner.equip(policy_set)

    def request(self, order: SampleRequest) -> None:
        self._order = order

    def collect(self) -> list[Fragment]:
        sample = partial(self._runner.sample, self._order, self._steps)
        while True:
            try:
                fragment = self._watch.run(sample, self._patience.step_s, self._on_heartbeat)
                self._budget.recovered()
                return [fragment]
            except WorkerFault as fault:
                self._budget.spend(str(fault), raised=True)
            except SystemExit as request:
                self._budget.spend(f"its env called sys.exit:\n{user_traceback(request)}", raised=True)
                self._discard_env()
            except Hung as hung:
                self._budget.spend(self._patience.hang(str(hung)))
                self._discard_env()
            self.restarts += 1

    def close(self) -> None:
        self._discard_env()
        self._watch.close()

    def _discard_env(self) -> None:
        with suppress(Hung):
            self._watch.run(self._runner.discard_env, _CLOSE_S)


_POLL_S = 0.2
_REMOTE_CLOSE_S = 2


# The second thread answers the watchdog while the first one samples.
@ray.remote(concurrency_groups={"watchdog": 1})
class WorkerActor(Worker):
    def __init__(self, config: Config, *arguments: Any) -> None:
        guard_output(SecretMasker(config))
        super().__init__(config, *arguments)

    @ray.method(concurrency_group="watchdog")
    def status(self) -> tuple[int, str]:
        return super().status()

    def start(self, policy_set: PolicySet) -> None:
        self.describe()
        self.equip(policy_set)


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


class RemoteWorkers(WorkerGroup):
    def __init__(
        self, config: Config, plan: Plan, launch: int, services: Services, heartbeat: Callable[[], None]
    ) -> None:
        self._config = config
        self._plan = plan
        self._launch = launch
        self._services = services
        self._on_heartbeat = heartbeat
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

    def equip(self, policy_set: PolicySet) -> None:
        self._policy_set = ray.put(policy_set)
        self._gather([worker.actor.equip.remote(self._policy_set) for worker in self._workers])

    def request(self, order: SampleRequest) -> None:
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
            self._on_heartbeat()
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
        ray.wait(idle, num_returns=len(idle), timeout=_REMOTE_CLOSE_S)
        for worker in self._workers:
            ray.kill(worker.actor)

    def _spawn(self, worker: _Worker) -> None:
        actor = WorkerActor.options(**self._services.options("worker", worker.index))  # type: ignore[attr-defined]
        epoch = (self._launch, worker.replacements)
        worker.actor = actor.remote(self._config, self._plan, worker.index, epoch, self._services)

    def _gather(self, calls: list[Any]) -> list[Any]:
        """At start-up, when a failure is not worth a second try."""
        waiting, results = calls, {}
        for worker in self._workers:
            worker.moved_at = time.monotonic()
        while waiting:
            self._on_heartbeat()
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
        self._on_heartbeat()
        ray.kill(worker.actor)
        self._unassigned += sum(worker.jobs.values())
        worker.jobs, worker.ping, worker.status = {}, None, (-1, "")
        worker.budget.spend(fault)
        worker.replacements += 1
        self.restarts += 1
        self._spawn(worker)
        worker.starting = worker.actor.start.remote(self._policy_set)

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
        if isinstance(error.cause, ConfigError | Failure | WorkerFault):
            raise error.cause from None
        raise Failure(f"A worker raised:\n{error.traceback_str}") from None
    except RayError as error:
        reason = "ran out of memory" if "memory" in type(error).__name__.lower() else "died"
        raise _Died(f"its process {reason}.") from None

"""Sampling workers in Ray actors, and their replacement when one dies or hangs."""

import logging
import math
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rlops.config.schema import Config
from rlops.errors import ConfigError, Failure
from rlops.models.policy_set import PolicySet
from rlops.plan.model import Plan
from rlops.runs.output import SecretMasker, guard_output
from rlops.sampling.columns import Arrays
from rlops.workers.env_calls import EnvCall, EnvCallLog
from rlops.workers.inline_objects import INLINE_BYTES, INLINE_VARIABLE
from rlops.workers.reservation import node_wait_s
from rlops.workers.services import Services
from rlops.workers.watchdog import Host, RestartBudget
from rlops.workers.worker import (
    EnvDescription,
    Fragment,
    SampleRequest,
    Worker,
    WorkerFault,
    WorkerStatus,
)
from rlops.workers.worker_group import WorkerGroup

log = logging.getLogger(__name__)

POLL_S = 0.2
_NODE_LOST = "its node is gone."
_CLOSE_S = 2
_RAYS_INLINE_BYTES = 100 * 1024


# The second thread answers the watchdog while the first one samples.
as_actor = ray.remote(concurrency_groups={"watchdog": 1})


class WorkerActor(Worker):
    """A worker in a Ray actor."""

    def __init__(self, config: Config, *arguments: Any) -> None:
        guard_output(SecretMasker(config))
        super().__init__(config, *arguments)

    @ray.method(concurrency_group="watchdog")
    def status(self) -> WorkerStatus:
        return super().status()

    def start(self, policies: PolicySet, env_calls: list[EnvCall]) -> None:
        self.describe()
        self.set_policies(policies)
        for call in env_calls:
            self.call_envs(call)


@dataclass
class ActorState:
    """What the driver knows of one remote worker."""

    index: int
    budget: RestartBudget
    actor: Any = None
    replacements: int = 0
    starting: Any = None
    """The call that makes a replacement ready."""
    jobs: dict[Any, int] = field(default_factory=dict)
    """Calls in flight, and the steps that each was asked for."""
    opponents: set[int] = field(default_factory=set)
    """Those of the pool that it has been sent."""
    ping: Any = None
    status: WorkerStatus = field(default_factory=WorkerStatus)
    moved_at: float = 0


class RemoteWorkers(WorkerGroup):
    """Workers in Ray actors. While a lost one is replaced, the others take its steps."""

    _actor_class = as_actor(WorkerActor)

    def __init__(self, config: Config, plan: Plan, launch: int, services: Services, host: Host) -> None:
        super().__init__(config, plan, host)
        self._launch = launch
        self._services = services
        self._env_calls = EnvCallLog()
        self._workers = [
            ActorState(i, RestartBudget(config.watchdog, f"Worker {i + 1}")) for i in range(plan.workers)
        ]
        self._unassigned = 0
        for worker in self._workers:
            self._spawn(worker)
        self._descriptions = [worker.actor.describe.remote() for worker in self._workers]

    def describe(self) -> EnvDescription:
        first, *others = self._gather(self._descriptions)
        if any(each.slots != first.slots for each in others):
            raise ConfigError("The env has another number of slots in each worker. Give all the same count.")
        return first

    def set_plan(self, plan: Plan) -> None:
        super().set_plan(plan)
        self._gather([worker.actor.set_plan.remote(plan) for worker in self._workers])

    def set_policies(self, policies: PolicySet) -> None:
        self._policies = self._share(policies, (each.weights for each in policies.policies.values()))
        self._gather([worker.actor.set_policies.remote(self._policies) for worker in self._workers])

    def call_envs(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        call = (name, args, kwargs)
        replies = [worker.actor.call_envs.remote(call) for worker in self._workers]
        results: list[Any] = []
        for worker, reply in zip(self._workers, replies, strict=True):
            while (answer := self._await_reply(worker, reply)) is None:
                reply = worker.actor.call_envs.remote(call)
            results += answer
        self._env_calls.add(call, results)
        return results

    def _request(self, request: SampleRequest) -> SampleRequest:
        self._shared_request = self._share(request, request.weights.values())
        self._admit_replacements()
        if any(worker.starting for worker in self._workers):
            self._unassigned = sum(self._plan.fragment_lengths)
            self._reassign()
        else:
            for worker, steps in zip(self._workers, self._plan.fragment_lengths, strict=True):
                self._assign(worker, steps)
        return request

    def _collect(self) -> list[Fragment]:
        fragments: list[tuple[int, Fragment]] = []
        idle_since = time.monotonic()
        # With overlap they have sampled unwatched while the learner worked.
        for worker in self._workers:
            if worker.jobs:
                worker.moved_at = idle_since
        while self._unassigned or any(worker.jobs for worker in self._workers):
            self._host.check()
            owners = {job: worker for worker in self._workers for job in worker.jobs}
            if owners:
                ready, _ = ray.wait(list(owners), num_returns=len(owners), timeout=POLL_S)
                for job in ready:
                    if job in owners[job].jobs and (fragment := self._receive(owners[job], job)):
                        fragments.append((owners[job].index, fragment))
                idle_since = time.monotonic()
            else:
                self._await_replacement(idle_since)
            self._admit_replacements()
            self._watch()
            under_way = sum(worker.status.steps_sampled for worker in self._workers if worker.jobs)
            self._on_sampling(under_way + sum(each.env_steps for _, each in fragments))
            if self._unassigned:
                self._reassign()
        return [fragment for _, fragment in sorted(fragments, key=lambda each: each[0])]

    def close(self) -> None:
        idle = [
            worker.actor.close.remote() for worker in self._workers if not (worker.jobs or worker.starting)
        ]
        ray.wait(idle, num_returns=len(idle), timeout=_CLOSE_S)
        for worker in self._workers:
            ray.kill(worker.actor)

    def _share(self, value: Any, weights: Iterable[Arrays]) -> Any:
        """Returns an argument for every worker. It is put in the object store if copies cost too much."""
        size = sum(array.nbytes for each in weights for array in each.values())
        limit = int(os.environ.get(INLINE_VARIABLE, _RAYS_INLINE_BYTES))
        # The rest is room for all but the weights.
        fits = size < 0.8 * limit and size * len(self._workers) < 4 * INLINE_BYTES
        return value if fits else ray.put(value)

    def _spawn(self, worker: ActorState) -> None:
        actor = self._actor_class.options(**self._services.options("worker", worker.index))
        worker.opponents = set()
        epoch = (self._launch, worker.replacements)
        worker.actor = actor.remote(self._config, self._plan, worker.index, epoch, self._services)

    def _gather(self, calls: list[Any]) -> list[Any]:
        """At start-up, when a failure is not worth a second try."""
        waiting, results = calls, {}
        for worker in self._workers:
            worker.moved_at = time.monotonic()
        while waiting:
            self._host.check()
            ready, waiting = ray.wait(waiting, timeout=POLL_S)
            try:
                results.update({call: result_of(call) for call in ready})
            except WorkerFault as fault:
                raise Failure(f"A worker could not start: {fault}") from None
            for worker, call in zip(self._workers, calls, strict=True):
                if call in waiting and self._is_hung(worker, self._timeouts.build_s):
                    raise Failure(f"A worker could not start: {self._timeouts.hang(worker.status.stack)}")
        return [results[call] for call in calls]

    def _await_reply(self, worker: ActorState, reply: Any) -> list[Any] | None:
        """None if the worker was lost on the way, and has been replaced."""
        since = worker.moved_at = time.monotonic()
        while not ray.wait([reply], timeout=POLL_S)[0]:
            self._host.check()
            if self._is_hung(worker, self._timeouts.build_s):
                self._replace(worker, self._timeouts.hang(worker.status.stack))
                return None
            if worker.starting and worker.status.beats < 0:
                self._await_replacement(since)
        try:
            return result_of(reply)
        except _WorkerDied as death:
            self._replace(worker, str(death))
            return None

    def _assign(self, worker: ActorState, steps: int) -> None:
        new = {each: player for each, player in self._opponents.items() if each not in worker.opponents}
        worker.opponents = set(self._opponents)
        worker.jobs[worker.actor.sample.remote(self._request_for(worker), steps, new)] = steps
        worker.status = worker.status._replace(steps_sampled=0)
        worker.moved_at = time.monotonic()

    def _request_for(self, worker: ActorState) -> Any:
        return self._shared_request

    def _reassign(self) -> None:
        ready = [worker for worker in self._workers if not worker.starting]
        for position, worker in enumerate(ready):
            if steps := self._unassigned // (len(ready) - position):
                self._unassigned -= steps
                self._assign(worker, steps)

    def _receive(self, worker: ActorState, job: Any) -> Fragment | None:
        try:
            fragment = result_of(job)
        except _WorkerDied as death:
            self._replace(worker, str(death))
            return None
        except WorkerFault as fault:
            # The process is sound, and builds a new env for its next request.
            worker.budget.spend(str(fault), raised=True)
            self.restarts += 1
            self._assign(worker, worker.jobs.pop(job))
            return None
        del worker.jobs[job]
        worker.budget.recovered()
        return fragment

    def _watch(self) -> None:
        for worker in self._workers:
            limit_s = self._timeouts.build_s if worker.starting else self._timeouts.step_s
            if (worker.jobs or worker.starting) and self._is_hung(worker, limit_s):
                self._replace(worker, self._timeouts.hang(worker.status.stack))

    def _is_hung(self, worker: ActorState, limit_s: float | None) -> bool:
        now = time.monotonic()
        if now - worker.moved_at < POLL_S:
            return False
        worker.ping = worker.ping or worker.actor.status.remote()
        if ray.wait([worker.ping], timeout=0.05 if worker.jobs else 0)[0]:
            ping, worker.ping, beats = worker.ping, None, worker.status.beats
            try:
                worker.status = result_of(ping)
            except WorkerFault:
                # The call that it was busy with reports its death.
                return False
            if worker.status.beats != beats:
                worker.moved_at = now
        # One that has never answered may still be waiting for a node.
        has_run = bool(worker.jobs) or worker.status.beats >= 0
        return has_run and now - worker.moved_at > (limit_s or math.inf)

    def _replace(self, worker: ActorState, fault: str) -> None:
        # A signal that killed the worker may have killed Ray too, and then every call to it blocks.
        self._host.check()
        ray.kill(worker.actor)
        self._unassigned += sum(worker.jobs.values())
        worker.jobs, worker.ping, worker.status = {}, None, WorkerStatus()
        # That is no fault of the env's, however often it happens.
        if fault.endswith(_NODE_LOST):
            log.warning(
                f"worker {worker.index + 1} lost its node; any others take its steps until it is back."
            )
        else:
            worker.budget.spend(fault)
        worker.replacements += 1
        self.restarts += 1
        self._spawn(worker)
        worker.starting = worker.actor.start.remote(self._policies, list(self._env_calls.in_order()))

    def _admit_replacements(self) -> None:
        for worker in self._workers:
            if worker.starting and ray.wait([worker.starting], timeout=0)[0]:
                call, worker.starting = worker.starting, None
                try:
                    result_of(call)
                except (WorkerFault, Failure) as fault:
                    self._replace(worker, f"its replacement could not start: {fault}")

    def _await_replacement(self, since: float) -> None:
        ray.wait([worker.starting for worker in self._workers if worker.starting], timeout=POLL_S)
        if time.monotonic() - since > node_wait_s(self._config, has_begun=True):
            raise Failure(
                "All workers are lost, and no new one started within "
                f"cluster.wait_s={self._config.cluster.wait_s:g}. Make room for them, then resume the run."
            )


class _WorkerDied(WorkerFault):
    """A worker's process is gone."""


def result_of(call: Any) -> Any:
    """With the worker's own exception in place of Ray's wrapper."""
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, ConfigError | Failure | WorkerFault):
            raise error.cause from None
        raise Failure(f"A worker raised:\n{error}") from None
    except RayError as error:
        if "memory" in type(error).__name__.lower():
            raise _WorkerDied("its process ran out of memory. Give it more, or use fewer slots.") from None
        # Ray has no field for a node that went without being drained.
        is_gone = getattr(error, "preempted", False) or re.search(
            "node (has died|was terminated)", str(error)
        )
        raise _WorkerDied(_NODE_LOST if is_gone else "its process died.") from None

"""The driver's side of `parallel=data_parallel`: it forms the workers into a group, and sees no batch."""

import logging
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from rlops.algorithms import learner_state
from rlops.algorithms.learner import LearnerResult, weights_of
from rlops.algorithms.learner_group import ArrayLearners, LearnerBroken, Samples
from rlops.config.schema import Config
from rlops.models.policy_set import PolicySet
from rlops.plan.model import Plan
from rlops.processes.host import Stopped
from rlops.sampling.columns import to_arrays
from rlops.workers.data_parallel import DataParallelWorkers, Replies

log = logging.getLogger(__name__)


class DataParallelLearners(ArrayLearners):
    """The learners inside the workers. The driver keeps what it takes to go on if all of them are lost."""

    def __init__(self, config: Config, plan: Plan, policies: PolicySet, workers: DataParallelWorkers) -> None:
        self._workers = workers
        self._state: dict[str, Any] | None = None
        """The learners' state when it was last read or written."""
        self._env_steps = 0
        super().__init__(config, plan, policies)
        self._weights = self._weights_by_id(policies)

    @property
    def is_local(self) -> bool:
        return False

    def update(self, samples: Samples, env_steps: int, compiled: bool) -> LearnerResult | None:
        workers, self._env_steps = self._workers, env_steps
        is_whole = workers.group and workers.group == workers.ready()
        if not (is_whole or self._form_group()):
            return None
        group, empty = workers.group, {name: to_arrays(each) for name, each in samples.batches.items()}
        # A worker has the policies, and no use for the episodes.
        changes: dict[str, Any] = {"batches": empty, "policies": None, "episodes": None, "games": None}
        shared = replace(samples, **changes)
        replies = workers.ask(
            group, lambda actor, rank: actor.learn.remote(shared, env_steps, compiled, not rank)
        )
        if len(replies) < len(group):
            log.warning(f"the update at step {env_steps:,} was cut short. The workers form a new group.")
            self._share_state()
            return LearnerResult({}, {}, self._weights, 0, {})
        if replies[group[0]] is None:
            return None
        results, checksums = zip(*(replies[index] for index in group), strict=True)
        self._weights, self._env_steps = results[0].weights, env_steps + samples.env_steps
        # Gradients do not reach a module's buffers, and two kinds of CPU may round Adam's step differently.
        if len(set(checksums)) > 1:
            self._share_state()
        return replace(
            results[0],
            curves={name: _means([each.curves[name] for each in results]) for name in results[0].curves},
            user_curves=_means([each.user_curves for each in results]),
            peak_gpu_bytes=max(each.peak_gpu_bytes for each in results),
            compile_problem=max(each.compile_problem for each in results),
        )

    def call(self, function: Callable[..., Any], **arguments: Any) -> Any:
        is_reading = function in (weights_of, learner_state.snapshot)
        try:
            while not (replies := self._ask(sorted(self._workers.current), function, arguments, is_reading)):
                self._workers.ready(wait=True)
                self._share_state()
        except Stopped:
            raise LearnerBroken("A signal has ended the workers.") from None
        (reply, *_) = replies.values()
        if function is weights_of:
            self._weights = reply
        elif function is learner_state.snapshot:
            self._state = reply
        elif function is learner_state.restore:
            self._state, self._env_steps = arguments["state"], arguments["env_steps"]
        return reply

    def close(self) -> None:
        """They end with the workers."""

    def _start_group(self, *_: Any) -> None:
        return None

    def _ask(
        self, indices: list[int], function: Callable[..., Any], arguments: dict[str, Any], one: bool = False
    ) -> Replies:
        def call(actor: Any, _: int) -> Any:
            return actor.call_learner.remote(function, arguments)

        if not one:
            return self._workers.ask(indices, call)
        return next(filter(None, (self._workers.ask([each], call) for each in indices)), {})

    def _form_group(self) -> bool:
        workers = self._workers
        if not workers.current.issuperset(workers.ready()):
            self._share_state()
        members = sorted(workers.current)
        store = workers.ask(members[:1], lambda actor, _: actor.open_store.remote())

        def join(actor: Any, rank: int) -> Any:
            return actor.join.remote(store[members[0]], rank, len(members))

        if store and len(workers.ask(members, join)) == len(members):
            workers.group = members
            return True
        log.warning(f"the update at step {self._env_steps:,} is left out, since a worker was lost.")
        return False

    def _share_state(self) -> None:
        """Gives every worker that is ready the weights and the state of one that has them."""
        workers = self._workers
        for reply in self._ask(sorted(workers.current), _whole_state, {}, one=True).values():
            self._weights, self._state = reply
        everything = {"weights": self._weights, "state": self._state, "env_steps": self._env_steps}
        workers.current = set(self._ask(workers.ready(), _take_state, everything))


def _whole_state(learner: Any) -> tuple[Any, Any]:
    return weights_of(learner), learner_state.snapshot(learner)


def _take_state(learner: Any, weights: Any, state: Any, env_steps: int) -> None:
    learner_state.start_from(learner, weights)
    state = state or {module_id: learner_state.blank_snapshot({}) for module_id in weights}
    learner_state.restore(learner, state, env_steps)


def _means(values: list[dict[str, float]]) -> dict[str, float]:
    keys = dict.fromkeys(key for each in values for key in each)
    return {key: fmean(each[key] for each in values if key in each) for key in keys}

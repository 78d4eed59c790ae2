"""What an RLlib callback is given on the array sampler, where there is no RLlib Algorithm."""

from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any

from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import force_list
from ray.rllib.utils.actor_manager import RemoteCallResults, ResultOrError
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rlops.learning.group import Learners
from rlops.rllib.learner import id_at
from rlops.rllib.metrics import logged_by_user


class LearnerGroupView:
    """The parts of RLlib's LearnerGroup that reach its learners, on ours."""

    def __init__(self, learners: Learners) -> None:
        self._learners = learners
        self.is_local, self.is_remote = learners.is_local, not learners.is_local
        self.config = learners.call(attrgetter("rllib.config"))[0]

    def foreach_learner(self, func: Callable[..., Any], **arguments: Any) -> RemoteCallResults:
        for option in ("healthy_only", "remote_actor_ids", "timeout_seconds", "mark_healthy"):
            arguments.pop(option, None)
        results = RemoteCallResults()
        for index, result in enumerate(self._learners.call(lambda learner: func(learner.rllib, **arguments))):
            results.add_result(index, ResultOrError(result=result), None)
        return results

    def get_weights(self, module_ids: Collection[str] | None = None) -> dict[str, Any]:
        weights = self._learners.call(lambda learner: learner.rllib.module.get_state())[0]
        return {key: each for key, each in weights.items() if module_ids is None or key in module_ids}

    def set_weights(self, weights: dict[str, Any]) -> None:
        self._learners.call(lambda learner: learner.rllib.module.set_state(weights))


class AlgorithmView:
    """The parts of RLlib's Algorithm that a run has. It calls the hooks of `algo.rllib`."""

    def __init__(self, learners: Learners, modules: Callable[[], dict[str, Any]], logdir: str) -> None:
        self._modules = modules
        self.learner_group = LearnerGroupView(learners)
        self.config = self.learner_group.config
        self.metrics = MetricsLogger(root=True)
        self.callbacks = [each() for each in force_list(self.config.callbacks_class)]
        self.logdir = logdir
        self.iteration = self.training_iteration = 0
        self.has_shared_modules = False

    def get_config(self) -> Any:
        return self.config

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        """Returns a module by its id or its policy's name; by default, the first that learns."""
        self.has_shared_modules, modules = True, self._modules()
        by_id = {id_at(index): each for index, each in enumerate(modules.values())}
        return ({DEFAULT_MODULE_ID: by_id[id_at(0)]} | by_id | modules).get(module_id)

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        return self.learner_group.get_weights(policies)

    def call_hook(self, hook: str, iteration: int, **arguments: Any) -> dict[str, float]:
        """Returns the numbers that the hook has logged, or added to its `result`."""
        self.iteration = self.training_iteration = iteration
        given = {"algorithm": self, "metrics_logger": self.metrics, **arguments}
        make_callback(hook, self.callbacks, getattr(self.config, f"callbacks_{hook}"), kwargs=given)
        return logged_by_user(arguments.get("result", {})) | logged_by_user(self.metrics.compile())

"""Runs the RLlib callbacks of `algo.rllib` on the array sampler, where there is no RLlib Algorithm."""

from functools import partial
from typing import Any

from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rlops.algorithms.settings import logged_by_user
from rlops.training.callback import Callback
from rlops.training.trainer import Trainer


class AlgorithmView:
    """What an RLlib callback gets as `algorithm`: the parts of RLlib's Algorithm that the trainer has."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.learner_group = trainer.learners.group
        self.config = self.learner_group.config
        self.metrics = MetricsLogger(root=True)
        self.callbacks = [each() for each in force_list(self.config.callbacks_class)]
        self.logdir = str(trainer.folder.logs)
        self.has_shared_modules = False

    @property
    def iteration(self) -> int:
        return self._trainer.iteration

    training_iteration = iteration

    def get_config(self) -> Any:
        return self.config

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        """By module id or policy name; by default, the first that learns."""
        self.has_shared_modules, modules = True, self._trainer.modules
        by_id = {each: modules[name] for name, each in self._trainer.learners.ids.items()}
        return ({DEFAULT_MODULE_ID: next(iter(modules.values()))} | by_id | modules).get(module_id)

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        return self.learner_group.get_weights(module_ids=policies)


class RLlibCallbacks(Callback):
    """Calls `on_algorithm_init` and `on_train_result`, and logs what they add to the result or the logger."""

    def __init__(self, trainer: Trainer) -> None:
        self._algorithm = AlgorithmView(trainer)

    def on_start(self, trainer: Trainer) -> None:
        self._call(trainer, "on_algorithm_init")

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        steps = {"num_env_steps_sampled_lifetime": trainer.env_steps}
        episodes = {
            "episode_return_mean": metrics["return_mean"],
            "episode_len_mean": metrics["episode_length_mean"],
            "num_episodes_lifetime": metrics["episodes"],
        }
        result = (
            metrics
            | steps
            | {"training_iteration": trainer.iteration, "done": False, "env_runners": episodes | steps}
        )
        self._call(trainer, "on_train_result", result=result)
        trainer.log({name: value for name, value in logged_by_user(result).items() if name not in metrics})

    def _call(self, trainer: Trainer, hook: str, **arguments: Any) -> None:
        algorithm = self._algorithm
        arguments |= {"algorithm": algorithm, "metrics_logger": algorithm.metrics}
        functions = getattr(algorithm.config, f"callbacks_{hook}")
        call = partial(make_callback, hook, algorithm.callbacks, functions, kwargs=arguments)
        trainer.watched(call, f"The RLlib callback {hook}", stoppable=True)
        trainer.log(logged_by_user(algorithm.metrics.compile()))
        if algorithm.has_shared_modules:
            trainer.adopt_edits()

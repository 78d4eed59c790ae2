"""Runs the RLlib callbacks of `algo.rllib` on the array sampler, where there is no RLlib Algorithm."""

from functools import partial
from typing import Any

from rlops.rllib.algorithm_view import AlgorithmView
from rlops.training.callback import Callback
from rlops.training.trainer import Trainer


class RLlibCallbacks(Callback):
    """Calls `on_algorithm_init` and `on_train_result`, and logs what they add to the result or the logger."""

    def __init__(self, trainer: Trainer) -> None:
        self._algorithm = AlgorithmView(trainer.learners, lambda: trainer.modules, str(trainer.folder.logs))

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

    def _call(self, trainer: Trainer, hook: str, **arguments: Any) -> None:
        call = partial(self._algorithm.call_hook, hook, trainer.iteration, **arguments)
        logged = trainer.watched(call, f"The RLlib callback {hook}", stoppable=True)
        trainer.log({name: value for name, value in logged.items() if name not in trainer.metrics})
        if self._algorithm.has_shared_modules:
            trainer.adopt_edits()

"""The base class of callbacks. It imports nothing heavy, so a script can subclass it before torch loads."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlops.training.trainer import Trainer


class Callback:
    """Runs your code at fixed points of the training loop, in the driver process.

    Override the methods that you need. Pass an instance to `train(callbacks=[...])`, or name the class in the
    config, as `callbacks=[path/file.py:Name]`. A callback that raises fails the run, after a checkpoint.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Runs before each launch's first iteration, once the envs exist and a resumed state is loaded."""

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Runs after each round of sampling and learning. `metrics` has its value of each curve.

        `return_mean` is NaN until every slot has finished an episode.
        """

    def on_evaluation(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Runs after each evaluation during training, with its `evaluation/...` curves."""

    def on_checkpoint(self, trainer: Trainer, path: Path) -> None:
        """Runs after a checkpoint has been written to the folder `path`."""

    def on_error(self, trainer: Trainer, error: BaseException) -> None:
        """Runs when an error or a signal cuts training short, before `on_end`."""

    def on_end(self, trainer: Trainer) -> None:
        """Runs after the last checkpoint, however training ends."""

    def state_dict(self) -> Any:
        """Returns the state to keep in each checkpoint, which may be anything that pickles."""

    def load_state_dict(self, state: Any) -> None:
        """Restores what `state_dict` returned. Runs when a run is resumed, before `on_start`."""

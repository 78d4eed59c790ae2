"""The base class of callbacks. It imports nothing heavy, so a script can subclass it before torch loads."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlops.training.trainer import Trainer


class Callback:
    """Code that runs in the driver at points of the training loop. Override the methods that you need."""

    def on_start(self, trainer: Trainer) -> None:
        """Before the first iteration of each launch, when the envs exist and a resumed state is loaded."""

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """After sampling and learning. `return_mean` is NaN until every slot has finished an episode."""

    def on_evaluation(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """After each evaluation during training, with its `evaluation/...` curves."""

    def on_checkpoint(self, trainer: Trainer, path: Path) -> None:
        """After a checkpoint has been written to the folder `path`."""

    def on_error(self, trainer: Trainer, error: BaseException) -> None:
        """When an error or a signal cuts training short."""

    def on_end(self, trainer: Trainer) -> None:
        """However training ends, after the last checkpoint."""

    def state_dict(self) -> Any:
        """What to keep in each checkpoint: anything that pickles."""

    def load_state_dict(self, state: Any) -> None:
        """When a run is resumed, before `on_start`."""

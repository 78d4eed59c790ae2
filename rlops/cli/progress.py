"""Progress for a person to read: one live line on a terminal, plain lines anywhere else."""

import math
import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.progress import BarColumn, Progress, TextColumn

from rlops.training.callback import Callback

if TYPE_CHECKING:
    from rlops.training.trainer import Trainer

_LINE_EVERY_S = 5
_BAR_EVERY_S = 0.25


class ProgressBar(Callback):
    """Prints the steps, the mean return or the rating, any other score, the speed and the time left."""

    _bar: Progress | None = None

    def on_start(self, trainer: "Trainer") -> None:
        self._shown_at = -math.inf
        if sys.stdout.isatty():
            self._bar = Progress(
                BarColumn(bar_width=20), TextColumn("{task.description}"), auto_refresh=False
            )
            self._task = self._bar.add_task("starting", total=None)
            self._bar.start()

    def on_iteration(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        every_s = _BAR_EVERY_S if self._bar else _LINE_EVERY_S
        if not trainer.stop_reason and time.monotonic() - self._shown_at < every_s:
            return
        self._shown_at = time.monotonic()
        steps, seconds, mean = trainer.env_steps, metrics["training_seconds"], metrics["return_mean"]
        done = trainer.progress.share_done
        # Under self-play, the return adds both sides' and says nothing.
        name, value = ("elo", metrics["elo"]) if trainer.pool else ("return", mean)
        parts = [f"steps {steps:,}", f"{name} {_short(value)}"]
        if trainer.progress.score_name != ("elo" if trainer.pool else "return_mean"):
            parts.append(f"score {_short(trainer.progress.read_score(metrics))}")
        parts.append(f"{steps / seconds:,.0f} steps/s")
        if done and not trainer.stop_reason:
            parts.append(f"at most {timedelta(seconds=round(seconds * (1 / done - 1)))} left")
        line = "  ".join(parts)
        if self._bar:
            self._bar.update(
                self._task, description=line, completed=done, total=1 if done else None, refresh=True
            )
        else:
            print(line, flush=True)

    def on_end(self, trainer: "Trainer") -> None:
        if self._bar:
            self._bar.stop()


def _short(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"

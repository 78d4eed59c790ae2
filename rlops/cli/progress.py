"""Progress for a person to read: one live line on a terminal, plain lines anywhere else."""

import sys
import time
from datetime import timedelta

from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from rlops.config.schema import StopConfig
from rlops.training.progress import Progress

_LINE_EVERY_S = 5


class Display:
    def __init__(self, stop: StopConfig) -> None:
        self._stop = stop
        self._bar = None
        self._shown_at = -float("inf")
        if sys.stdout.isatty():
            self._bar = Bar(BarColumn(bar_width=20), TextColumn("{task.description}"), auto_refresh=False)
            self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> "Display":
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, progress: Progress, last: bool = False) -> None:
        if not last and time.monotonic() - self._shown_at < (0.25 if self._bar else _LINE_EVERY_S):
            return
        self._shown_at = time.monotonic()
        mean, share = progress.returns.mean, self._share_done(progress)
        parts = [
            f"steps {progress.env_steps:,}",
            "return " + ("-" if mean is None else f"{mean:,.1f}" if abs(mean) >= 10 else f"{mean:.3g}"),
            f"{progress.env_steps / progress.seconds:,.0f} steps/s",
        ]
        if share and not last:
            parts.append(f"at most {timedelta(seconds=round(progress.seconds * (1 / share - 1)))} left")
        if self._bar:
            total = 1 if share else None
            self._bar.update(
                self._task, description="  ".join(parts), completed=share, total=total, refresh=True
            )
        else:
            print("  ".join(parts), flush=True)

    def _share_done(self, progress: Progress) -> float:
        """Towards the nearer of the step and time limits."""
        by_steps = progress.env_steps / self._stop.env_steps if self._stop.env_steps else 0
        by_time = progress.seconds / (self._stop.minutes * 60) if self._stop.minutes else 0
        return min(1, max(by_steps, by_time))

"""The points of a run's curves: averaged over the iterations since the last one, kept on disk and tracked."""

import json
from collections import defaultdict
from contextlib import suppress

from rlops.algorithms.engine import Iteration
from rlops.runs.folder import RunFolder
from rlops.tracking.tracker import Tracker
from rlops.utils import write_atomically

FORMAT_VERSION = 1


class Stopwatch:
    """Where the wall clock went."""

    def __init__(self) -> None:
        self.env_steps = 0
        self.wall = 0.0
        self._spent: dict[str, float] = defaultdict(float)

    def add(self, iteration: Iteration, wall: float) -> None:
        self.env_steps += iteration.env_steps
        self.wall += wall
        for part, seconds in iteration.seconds.items():
            self._spent[part] += seconds

    def shares(self) -> dict[str, float]:
        """They add up to more than 1 when sampling and learning overlap."""
        if not self._spent:
            return {}
        shares = {part: seconds / self.wall for part, seconds in self._spent.items()}
        return shares | {"waiting": max(0.0, 1 - sum(shares.values()))}


class Curves:
    def __init__(self, folder: RunFolder, tracker: Tracker) -> None:
        self._folder = folder
        self._tracker = tracker
        self._latest: dict[str, float] = {}
        self.pending = Stopwatch()
        """Since the last point."""

    def add(self, iteration: Iteration, wall: float) -> None:
        self.pending.add(iteration, wall)
        self._latest |= iteration.metrics

    def write_point(self, env_steps: int, metrics: dict[str, float]) -> None:
        pending = self.pending
        point = self._latest | metrics | {"env_steps_per_s": pending.env_steps / pending.wall}
        point |= {f"time/{part}": share for part, share in pending.shares().items()}
        self.pending, self._latest = Stopwatch(), {}
        self._tracker.log_metrics(point, env_steps)
        # A full disk is reported by the next checkpoint.
        with suppress(OSError), self._folder.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, "env_steps": env_steps, **point}) + "\n")

    def drop_after(self, env_steps: int) -> None:
        """Those steps are about to be taken again. A kill may also have left half a line."""
        if not self._folder.metrics.exists():
            return
        kept = []
        for line in self._folder.metrics.read_text(encoding="utf-8", errors="replace").splitlines():
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["env_steps"] <= env_steps:
                    kept.append(line + "\n")
        write_atomically(self._folder.metrics, "".join(kept))

"""What a job needs from the place where it runs."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from rlops.plan.model import Capacity, Plan


class Backend(Protocol):
    def capacity(self) -> Capacity:
        """What the job may plan for."""

    def ray(self, plan: Plan, logs: Path) -> AbstractContextManager[None]:
        """Keep this process connected to Ray. Entered only if the plan needs it."""

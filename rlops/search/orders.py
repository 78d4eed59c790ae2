"""What a search tells a trial's process, and what it hears back."""

from dataclasses import dataclass, field
from typing import Any

from rlops.config.schema import Config
from rlops.plan.model import Capacity

# The MLflow tag by which a trial finds the run that an earlier launch of it began.
TRIAL_TAG = "rlops.trial"
# To a trial. The first two answer a score at a rung.
GO_ON, END_HERE, STOP = "go on", "end here", "stop"


@dataclass(frozen=True)
class Surroundings:
    """Where a trial's process works. It is the same for all trials of a launch."""

    environment: dict[str, str]
    """All of the launcher's variables. On a cluster, only those to add to the node's."""
    cwd: str | None = None
    """None on a cluster, where each node has the job's files in a place of its own."""
    sys_path: list[str] = field(default_factory=list)

    @property
    def is_on_cluster(self) -> bool:
        return self.cwd is None


@dataclass(frozen=True)
class Order:
    """One launch of a trial."""

    config: Config
    capacity: Capacity
    is_relaunch: bool
    rungs: list[float]
    """The shares of a whole run at which it has yet to report its score."""
    until: float | None
    copy_of: tuple[str, int] | None
    """The run and the env step of the checkpoint to start from."""


@dataclass(frozen=True)
class Ending:
    """How a trial's process ended."""

    exit_code: int
    result: dict[str, Any] | None
    """Its result.json, and what `RungReporting.outcome` has."""
    output: bytes = b""
    """On a cluster, the end of what it printed."""

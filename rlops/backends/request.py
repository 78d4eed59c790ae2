"""What a launcher and its job tell each other. It needs only the standard library.

The request travels as a file among the job's code. The outcome comes back as one line of the job's log.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlops.runs.folder import require_format

FORMAT_VERSION = 1
REQUEST_FILE = "rlops-job.json"
ENTRYPOINT = "python -m rlops.cli.job"
OUTCOME_PREFIX = "rlops-outcome: "
# The MLflow tag that holds the request's key, by which a retry finds its run.
JOB_TAG = "rlops.job"


@dataclass(frozen=True)
class JobRequest:
    """What a job on a cluster is to do."""

    key: str
    """Unique to one launch, and the same in all of its retries."""
    config: dict[str, Any] | None = None
    """What to train, from `to_dict`."""
    command: list[str] = field(default_factory=list)
    """Or else a module and the arguments of its `main`."""
    environment: dict[str, str] = field(default_factory=dict)
    """For the driver alone. Unlike a runtime env, it is not shown in Ray's dashboard."""
    elastic: bool = False
    """The cluster adds nodes on demand."""
    sized_for_plan: bool = False
    """The cluster was sized for the plan, so the job plans as the launcher did."""
    search: dict[str, Any] | None = None
    """Set if `config` is that of a sweep or a search, from `SearchUpload.portable`."""

    def encode(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2).encode()

    @classmethod
    def read(cls, path: Path) -> "JobRequest":
        data = json.loads(path.read_bytes())
        require_format(path, data.pop("format_version"), FORMAT_VERSION)
        return cls(**data)


@dataclass(frozen=True)
class JobOutcome:
    """How a job on a cluster ended."""

    exit_code: int
    result: dict[str, Any] | None = None
    """The run's result.json."""

    def line(self) -> str:
        return OUTCOME_PREFIX + json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def parse(cls, text: str) -> "JobOutcome | None":
        """`text` is what follows the prefix."""
        try:
            data, _ = json.JSONDecoder().raw_decode(text)
            return cls(int(data["exit_code"]), data["result"])
        except (ValueError, KeyError, TypeError):
            return None

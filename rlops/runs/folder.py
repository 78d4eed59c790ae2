"""The layout of a run folder. A run's MLflow artifacts mirror it, so a download is one too."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlops.common.files import write_atomically
from rlops.errors import Refusal

RUNS_ROOT = Path("runs")


@dataclass(frozen=True)
class RunFolder:
    """Nothing inside refers to the folder's own path, so it can be moved."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def plan(self) -> Path:
        return self.path / "plan.txt"

    @property
    def packages(self) -> Path:
        return self.path / "packages.txt"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def metrics(self) -> Path:
        """One JSON object per point: `format_version`, `env_steps` and the metrics by name."""
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def spool(self) -> Path:
        """What is on its way to MLflow."""
        return self.path / "tracking"

    @property
    def reserve(self) -> Path:
        """Space that a running job holds, so that it can say how it ended even on a full disk."""
        return self.path / ".reserve"

    @property
    def lock(self) -> Path:
        """Held, with `filelock`, by the one process that may write here."""
        return self.path / "run.lock"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlops"


def write_json(path: Path, data: Any) -> None:
    write_atomically(path, json.dumps(data, indent=2, allow_nan=False) + "\n")


def require_format(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise Refusal(
            f"{path} has format_version {found}, and this rlops reads up to {newest}. Upgrade rlops."
        )

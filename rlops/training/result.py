"""`result.json`: how a run ended."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlops.runs.folder import RunFolder, require_format, write_json

FORMAT_VERSION = 1


@dataclass
class Result:
    status: Literal["finished", "failed", "stopped"] = "failed"
    reason: str = ""
    """The stop that was reached, or what went wrong."""
    env_steps: int = 0
    return_mean: float | None = None
    agent_returns: dict[str, float] = field(default_factory=dict)
    task_returns: dict[str, float] = field(default_factory=dict)
    env_steps_per_s: float = 0
    checkpoint: str | None = None
    mlflow_run_id: str | None = None


def write_result(folder: RunFolder, result: Result) -> None:
    write_json(folder.result, {"format_version": FORMAT_VERSION, **asdict(result)})


def read_result(folder: RunFolder) -> dict[str, Any]:
    """`checkpoint` is where it is now, if the folder has moved."""
    result = json.loads(folder.result.read_bytes())
    require_format(folder.result, result.get("format_version"), FORMAT_VERSION)
    if result["checkpoint"]:
        result["checkpoint"] = str(folder.checkpoints / Path(result["checkpoint"]).name)
    return result

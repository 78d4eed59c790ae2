"""What `make cluster-up` remembers about the cluster it started, in a file that only its owner reads."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlops.errors import ConfigError
from rlops.runs.folder import require_format

FORMAT_VERSION = 1


@dataclass
class Record:
    target: str
    marker: str
    """In the environment of every process started for this cluster."""
    token: str
    dashboard_port: int
    mlflow_port: int
    options: dict[str, Any] = field(default_factory=dict)
    """What up was told, which holds for a second up that says nothing else."""
    scratch: str | None = None
    """Ray's temporary folder, for local processes."""
    context: str | None = None
    """The kubeconfig context, on Kubernetes."""
    owns_kind_cluster: bool = False
    created: list[str] = field(default_factory=list)
    """Kubernetes objects that were not there before, as kind/name."""

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self.dashboard_port}"

    @property
    def mlflow(self) -> str:
        return f"http://127.0.0.1:{self.mlflow_port}"


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "rlops"


def record_path() -> Path:
    return state_folder() / "cluster.json"


def remembered() -> Record | None:
    path = record_path()
    try:
        data = json.loads(path.read_bytes())
        require_format(path, data.pop("format_version"), FORMAT_VERSION)
        return Record(**data)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{path} cannot be read ({error}). Remove it, then run `make cluster-up`."
        ) from None


def remember(record: Record) -> None:
    partial = record_path().with_suffix(".partial")
    partial.unlink(missing_ok=True)
    partial.touch(mode=0o600)
    partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}, indent=2))
    partial.replace(record_path())


def forget() -> None:
    record_path().unlink(missing_ok=True)

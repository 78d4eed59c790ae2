"""What `make cluster-up` can be told, and what it remembers about the cluster that it started."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlops.errors import ConfigError
from rlops.migrations import require_format

FORMAT_VERSION = 1

# The targets that read each option. All of them read the rest.
_READ_BY = {
    "context": ("kuberay",),
    "overlay": ("kuberay",),
    "image": ("compose", "kind", "kuberay"),
    "gpu_image": ("kuberay",),
    "workers": ("compose",),
    "compose_override": ("compose",),
    "cpus": ("local", "compose"),
}


@dataclass(frozen=True)
class UpOptions:
    """The variables of `make cluster-up`."""

    target: str | None = None
    dashboard_port: int | None = None
    mlflow_port: int | None = None
    wait_s: float = 600
    context: str | None = None
    overlay: str | None = None
    image: str | None = None
    workers: int | None = None
    compose_override: str | None = None
    cpus: int | None = None
    gpu_image: str | None = None

    def given_for(self, target: str) -> dict[str, Any]:
        """The target-specific options that were given. Refuses one that `target` would ignore."""
        given = {name: value for name in _READ_BY if (value := getattr(self, name)) is not None}
        for name, value in given.items():
            if target not in _READ_BY[name]:
                raise ConfigError(f"{name.upper()}={value} is only for TARGET={' or '.join(_READ_BY[name])}.")
        return given


@dataclass
class DevCluster:
    """The cluster that `make cluster-up` started, as kept in a file that only its owner can read."""

    target: str
    marker: str
    """In the environment of every process started for this cluster."""
    token: str
    dashboard_port: int
    mlflow_port: int
    options: dict[str, Any] = field(default_factory=dict)
    """The target-specific options, which a second `up` keeps unless it is given new ones."""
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

    @classmethod
    def load(cls) -> "DevCluster | None":
        path = state_file()
        try:
            data = json.loads(path.read_bytes())
            require_format(path, data.pop("format_version"), FORMAT_VERSION)
            return cls(**data)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"{path} cannot be read ({error}). Remove it, then run `make cluster-up`."
            ) from None

    @classmethod
    def at(cls, address: str) -> "DevCluster | None":
        """Returns the dev cluster, if `address` is its dashboard's."""
        dev = cls.load()
        return dev if dev and dev.address == address else None

    def save(self) -> None:
        partial = state_file().with_suffix(".partial")
        partial.unlink(missing_ok=True)
        partial.touch(mode=0o600)
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2))
        partial.replace(state_file())

    def forget(self) -> None:
        state_file().unlink(missing_ok=True)


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "rlops"


def state_file() -> Path:
    return state_folder() / "cluster.json"

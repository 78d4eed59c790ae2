"""What `make cluster-up` can be told."""

from dataclasses import dataclass
from typing import Any

from rlops.errors import ConfigError

TARGETS = ("local", "compose", "kind", "kuberay")

_READ_BY = {
    "context": ("kuberay",),
    "overlay": ("kuberay",),
    "image": ("compose", "kind", "kuberay"),
    "workers": ("compose",),
    "compose_override": ("compose",),
    "cpus": ("local", "compose"),
}


@dataclass(frozen=True)
class Options:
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

    def target_settings(self) -> dict[str, Any]:
        return {name: value for name in _READ_BY if (value := getattr(self, name)) is not None}

    def check_for(self, target: str) -> None:
        for name, targets in _READ_BY.items():
            if getattr(self, name) is not None and target not in targets:
                raise ConfigError(
                    f"{name.upper()}={getattr(self, name)} is only for TARGET={' or '.join(targets)}."
                )

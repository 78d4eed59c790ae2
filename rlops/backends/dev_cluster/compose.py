"""TARGET=compose: docker/compose.yaml on a container engine."""

import os
from pathlib import Path

from rlops.backends.dev_cluster import host
from rlops.backends.dev_cluster.health import healthy, ray_nodes
from rlops.backends.dev_cluster.options import Options
from rlops.backends.record import Record, remember
from rlops.config.schema import DEFAULT_IMAGE
from rlops.errors import ConfigError, Failure

_PROJECT = "--project-name=rlops"
_CANDIDATES = {
    ("docker", "compose"): "docker",
    ("docker-compose",): "docker",
    ("podman", "compose"): "podman",
}


def find_compose() -> tuple[str, ...] | None:
    """A Compose command whose engine answers."""
    return next((command for command in _CANDIDATES if host.succeeds(*command, "ls")), None)


def start(record: Record, options: Options, again: bool) -> None:
    compose = _require_compose()
    files = [host.checkout() / "docker/compose.yaml"]
    if options.compose_override:
        files.append(Path(options.compose_override).expanduser())
        if not files[-1].is_file():
            raise ConfigError(f"COMPOSE_OVERRIDE={options.compose_override}: there is no such file.")
    if not again:
        host.require_free_ports(record)
    image = options.image or DEFAULT_IMAGE
    host.ensure_image(_CANDIDATES[compose], image)
    workers = 1 if options.workers is None else options.workers
    settings = {
        "RAY_AUTH_TOKEN": record.token,
        "RLOPS_IMAGE": image,
        "RLOPS_WORKERS": workers,
        # The containers share this machine's cores, and each would claim them all.
        "RLOPS_CPUS": options.cpus or max(2, (os.cpu_count() or 1) // (workers + 1)),
        "RLOPS_DASHBOARD_PORT": record.dashboard_port,
        "RLOPS_MLFLOW_PORT": record.mlflow_port,
    }
    remember(record)
    try:
        host.run(
            *compose,
            *(f"--file={file}" for file in files),
            *("up", "--detach", "--remove-orphans"),
            environment={name: str(value) for name, value in settings.items()},
        )
        host.wait_until(
            lambda: healthy(record) and len(ray_nodes(record)) > workers,
            "The stack is not healthy",
            options.wait_s,
            {},
        )
    except Failure as error:
        logs = host.output(*compose, _PROJECT, "logs", "--tail=15", "--no-color")
        raise Failure(f"{error}\n{logs.rstrip()}") from None


def stop(record: Record) -> str:
    host.run(*_require_compose(), _PROJECT, "down")
    return "the volume rlops_mlflow"


def _require_compose() -> tuple[str, ...]:
    if not (compose := find_compose()):
        raise ConfigError(
            "TARGET=compose needs Docker or Podman, running and with Compose. Or use TARGET=local."
        )
    return compose

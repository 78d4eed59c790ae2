"""A job as one zip file: rlops, the user's code, and the request."""

import io
import os
import re
import secrets
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlops.backends.request import REQUEST_FILE, Request
from rlops.backends.user_code import Code
from rlops.config.overrides import absolute
from rlops.config.schema import Config, RemoteCluster
from rlops.config.stored import to_dict
from rlops.errors import ConfigError
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from rlops.tracking.destination import without_credentials
from rlops.tracking.fetch import run_id_of, uri_of
from rlops.tracking.provenance import provenance_tags

MIB = 2**20
# Ray kills a stopped job after 3 s unless told otherwise, which is too soon for a checkpoint.
_STOP_WAIT_S = 120
_COMPRESSION_AT_BEST = 10


@dataclass(frozen=True)
class Limit:
    bytes: int
    remedy: str


def job_name(config: Config, cluster: RemoteCluster) -> str:
    """Unless the user chose it, a name that suits Ray, Kubernetes and a shell."""
    words = re.findall("[a-z0-9]+", (config.run.name or config.algo.name).lower())
    return cluster.job_name or f"{'-'.join(['rlops', *words])[:36].rstrip('-')}-{secrets.token_hex(3)}"


def add_targets(config: Config, code: Code) -> dict[str, Any]:
    """Add the code that the config names, and return the config as data with the nodes' names for it."""
    tree = to_dict(config)
    holders = {"env": tree["env"], "env.model": tree["env"]["model"], "policy": tree["policy"]}
    holders |= {f"policies.{name}.network": entry["network"] for name, entry in tree["policies"].items()}
    for key, holder in holders.items():
        if holder.get("target"):
            holder["target"] = code.add_target(holder["target"], f"{key}.target")
    if config.env.id and ":" in config.env.id:
        code.add_module(config.env.id.partition(":")[0])
    return tree


def portable_config(config: Config, code: Code, mlflow: str | None) -> dict[str, Any]:
    """The config as data that means the same on every node. What it refers to is added to `code`."""
    tree = add_targets(config, code)
    for holder, name in [(tree, "resume"), *((entry, "load") for entry in tree["policies"].values())]:
        if holder[name] and os.path.isdir(holder[name]):
            run = RunFolder(Path(holder[name]))
            tracked_there = mlflow and uri_of(run) == without_credentials(mlflow)
            holder[name] = (tracked_there and run_id_of(run)) or _add_run(code, run)
    # The nodes know neither the user nor the git commit.
    origin = {name: value for name, value in provenance_tags().items() if not name.startswith("version.")}
    tree["tracking"]["tags"] |= origin
    # The job has a folder and an address for MLflow of its own, which mean nothing elsewhere.
    tree["run"]["dir"] = tree["tracking"]["uri"] = None
    # These belong to one launch, and a resumed run would inherit them.
    tree["cluster"] |= {"job_name": None, "detach": False}
    return tree


def _add_run(code: Code, run: RunFolder) -> str:
    kept = {checkpoints.find(run, which).path for which in ("last", "best")}
    top = [file for file in (run.config, run.metrics, run.result) if file.is_file()]
    return code.add_run(run.path, [*top, *(file for folder in kept for file in folder.iterdir())])


def runtime_env(cluster: RemoteCluster) -> dict[str, Any]:
    """All but the working folder."""
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_WAIT_S), **cluster.env_vars}
    packages = [line for entry in cluster.pip for line in _requirements(entry)]
    return {"env_vars": variables} | ({"pip": {"packages": packages}} if packages else {})


def _requirements(entry: str) -> list[str]:
    if not entry.endswith(".txt"):
        return [entry]
    try:
        lines = absolute(entry).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cluster.pip has {entry}, which cannot be read: {error}") from None
    return [text for line in lines if (text := re.sub(r"(^|\s)#.*", "", line).strip())]


def pack(code: Code, request: Request, limit: Limit) -> bytes:
    """The same files give the same bytes."""
    files = code.with_rlops()
    if sum(file.stat().st_size for file in files.values()) > limit.bytes * _COMPRESSION_AT_BEST:
        raise _too_large(code, limit)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(_entry(REQUEST_FILE, 0o600), request.encode())
        for name, file in sorted(files.items()):
            try:
                archive.writestr(
                    _entry(name, 0o755 if os.access(file, os.X_OK) else 0o644), file.read_bytes()
                )
            except (OSError, UnicodeError) as error:
                raise ConfigError(
                    f"{file!r} cannot be uploaded ({error}). Leave it out with cluster.exclude."
                ) from None
            if buffer.tell() > limit.bytes:
                raise _too_large(code, limit)
    if buffer.tell() > limit.bytes:
        raise _too_large(code, limit)
    return buffer.getvalue()


def describe_upload(code: Code, archive: bytes) -> str:
    own = f" and {len(code.files)} files from {', '.join(map(str, code.sources))}" if code.files else ""
    return f"Upload: rlops{own} ({len(archive) / MIB:.1f} MiB)"


def _entry(name: str, mode: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.external_attr = mode << 16
    return entry


def _too_large(code: Code, limit: Limit) -> ConfigError:
    sizes = Counter({file: file.stat().st_size for file in code.files.values()})
    largest = ", ".join(f"{file} ({size / MIB:.1f} MiB)" for file, size in sizes.most_common(3))
    return ConfigError(
        f"The job's code is over the limit of {limit.bytes // MIB} MiB, zipped. The largest: {largest}. "
        f"Leave some out with cluster.exclude, or {limit.remedy}."
    )

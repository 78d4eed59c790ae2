"""Copies between a run folder and its MLflow artifacts, which have the same layout."""

import shutil
import tempfile
from pathlib import Path

from rlops.runs.checkpoints import MANIFEST
from rlops.runs.folder import RunFolder
from rlops.tracking.client import ArtifactRepository

_GROWING = (".jsonl", ".log")


def upload(artifacts: ArtifactRepository, folder: RunFolder, relative: str) -> bool:
    """Send a file or a folder. False if it has been pruned meanwhile."""
    source = folder.path / relative
    try:
        files = [source] if source.is_file() else _files_in(source, folder)
        for file in files:
            _upload_file(artifacts, file, "/".join(file.relative_to(folder.path).parts[:-1]) or None)
    except Exception:
        if source.exists():
            raise
    return source.exists()


def _files_in(source: Path, folder: RunFolder) -> list[Path]:
    """A manifest comes last: it is what says that the rest has arrived."""
    files = [
        path
        for path in source.rglob("*")
        if path.is_file()
        and path != folder.lock
        and not path.is_relative_to(folder.spool)
        and not any(part.startswith(".") for part in path.relative_to(source).parts)
    ]
    return sorted(files, key=lambda path: (path.name == MANIFEST, path))


def _upload_file(artifacts: ArtifactRepository, file: Path, parent: str | None) -> None:
    if file.suffix not in _GROWING:
        artifacts.log_artifact(str(file), parent)
        return
    # A file that grows on the way would overrun the length that the request announced.
    with tempfile.TemporaryDirectory() as scratch:
        artifacts.log_artifact(shutil.copy(file, scratch), parent)


def download(artifacts: ArtifactRepository, folder: RunFolder, checkpoints: bool) -> None:
    """Bring `folder` up to date. The config comes last: it is what makes a folder a run."""
    staging = folder.path / ".download"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        for entry in sorted(artifacts.list_artifacts(), key=lambda each: each.path == folder.config.name):
            if entry.is_dir and not checkpoints:
                continue
            if entry.path == folder.checkpoints.name:
                _download_checkpoints(artifacts, folder, staging)
            else:
                _fetch(artifacts, entry.path, staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _download_checkpoints(artifacts: ArtifactRepository, folder: RunFolder, staging: Path) -> None:
    folder.checkpoints.mkdir(exist_ok=True)
    remote = [entry.path for entry in artifacts.list_artifacts(folder.checkpoints.name)]
    for relative in remote:
        if not _has_manifest(artifacts, relative):
            continue
        try:
            manifest = Path(artifacts.download_artifacts(f"{relative}/{MANIFEST}", str(staging)))
            local = folder.path / relative / MANIFEST
            if not local.is_file() or local.read_bytes() != manifest.read_bytes():
                _fetch(artifacts, relative, staging, folder)
        except Exception:
            if _has_manifest(artifacts, relative):  # Else its run has just pruned it.
                raise
    for path in folder.checkpoints.glob("step-*"):
        if path.relative_to(folder.path).as_posix() not in remote:
            shutil.rmtree(path)


def _has_manifest(artifacts: ArtifactRepository, relative: str) -> bool:
    return any(entry.path == f"{relative}/{MANIFEST}" for entry in artifacts.list_artifacts(relative))


def _fetch(artifacts: ArtifactRepository, relative: str, staging: Path, folder: RunFolder) -> None:
    fetched = Path(artifacts.download_artifacts(relative, str(staging)))
    target = folder.path / fetched.resolve().relative_to(staging.resolve())
    if target.is_dir():
        shutil.rmtree(target)
    fetched.replace(target)

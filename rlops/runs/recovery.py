"""What lets a run outlive its process: a standby checkpoint, and a checkpoint's files that it can do without.

The standby checkpoint is recent and hidden. It is published only if the job ends with no newer one.
"""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rlops.errors import ConfigError
from rlops.runs import checkpoints
from rlops.runs.checkpoints import MANIFEST, Checkpoint
from rlops.runs.folder import RunFolder, write_json


def save_standby(run: RunFolder, env_steps: int, score: float | None, write: Callable[[Path], None]) -> None:
    standby = RunFolder(run.standby)
    newest = checkpoints.save(standby, env_steps, score, write)
    for path in set(standby.checkpoints.glob("step-*")) - {newest.path}:
        shutil.rmtree(path)


def publish_standby(run: RunFolder) -> Checkpoint | None:
    """Makes it the run's last checkpoint if it is the newest, and else removes it. Hold the run's lock."""
    published = None
    with suppress(ConfigError, OSError):
        standby = checkpoints.find(RunFolder(run.standby))
        earlier = max(run.checkpoints.glob("step-*"), default=None)
        if earlier is None or earlier.name < standby.path.name:
            run.checkpoints.mkdir(exist_ok=True)
            published = replace(standby, path=standby.path.rename(run.checkpoints / standby.path.name))
            if earlier:
                link_optional_files(earlier, published.path)
    shutil.rmtree(run.standby, ignore_errors=True)
    return published


def optional_files(checkpoint: Path) -> list[Path]:
    """Those that its manifest does not list, which is the replay buffer. It is whole without them."""
    try:
        listed = {MANIFEST, *json.loads((checkpoint / MANIFEST).read_bytes())["files"]}
        return sorted(path for path in checkpoint.glob("[!.]*") if path.name not in listed)
    except (OSError, ValueError, KeyError, TypeError):
        return []


def link_optional_files(earlier: Path, checkpoint: Path) -> None:
    """An older replay buffer is better than none."""
    for path in optional_files(earlier):
        with suppress(OSError):
            os.link(path, checkpoint / path.name)


def write_score(checkpoint: Path, score: float | None) -> None:
    write_json(checkpoint / MANIFEST, json.loads((checkpoint / MANIFEST).read_bytes()) | {"score": score})

"""A saved run, opened: its config with the user's overrides, and one checkpoint."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlops.config.schema import EXAMPLES, Config, TrackingConfig
from rlops.config.stored import ACTING_SECTIONS, load_saved_config
from rlops.errors import ConfigError
from rlops.evaluation.options import given
from rlops.runs import checkpoints
from rlops.runs.checkpoints import Checkpoint
from rlops.runs.folder import RunFolder
from rlops.tracking.destination import is_missing, resolve_uri, without_credentials
from rlops.tracking.fetch import open_run, run_id_of, uri_of
from rlops.tracking.tracker import uri_for

POLICY_SECTIONS = ("policy", "policies")
_CONNECTORS = ("env_to_module_connector", "module_to_env_connector")


@dataclass(frozen=True)
class Subject:
    run: str
    """As the user named it."""
    folder: RunFolder
    config: Config
    checkpoint: Checkpoint
    tracking: TrackingConfig
    """For a new MLflow run, under the training run if that is in the same store."""

    @property
    def run_id(self) -> str | None:
        return run_id_of(self.folder)


def open_subject(
    run: str, checkpoint: str | int, overrides: Sequence[str] = (), needs: Sequence[str] = ACTING_SECTIONS
) -> Subject:
    uri = given(overrides, "tracking.uri")
    folder = open_run(run, uri)
    config = load_saved_config(folder.config, overrides, needs)
    require_no_connectors(config, "Restore it in RLlib, with the same connector.")
    tracking = _tracking(run, folder, config.tracking, uri, given(overrides, "tracking.parent_run_id"))
    return Subject(run, folder, config, checkpoints.find(folder, checkpoint), tracking)


def require_no_connectors(config: Config, remedy: str) -> None:
    for name in _CONNECTORS:
        if config.algo.rllib.get(name):
            raise ConfigError(
                f"algo.rllib.{name} runs only in RLlib's own sampler, so rlops cannot act as this policy "
                f"does in training. {remedy}"
            )


def env_name(config: Config) -> str:
    env = config.env
    example = EXAMPLES.get(env.example or "")
    return (env.target or "").rpartition(":")[2] or env.id or (example and example.id) or str(env.example)


def _tracking(
    run: str, folder: RunFolder, saved: TrackingConfig, uri: str | None, parent: str | None
) -> TrackingConfig:
    if os.path.isdir(os.path.expanduser(run)):
        still_there = saved.uri and not is_missing(resolve_uri(saved.uri))
        uri = uri_for(folder, uri or (saved.uri if still_there else None))
        same_store = without_credentials(uri) == uri_of(folder)
    else:
        uri, same_store = resolve_uri(uri), True
    # Sweeps and cluster jobs find their training runs by the tags of rlops.
    tags = {name: value for name, value in saved.tags.items() if not name.startswith("rlops.")}
    return replace(
        saved, uri=uri, tags=tags, parent_run_id=parent or (run_id_of(folder) if same_store else None)
    )

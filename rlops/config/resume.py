"""The config that continues a run: the saved one, with the changes that a checkpoint allows."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlops.config.policies import networks
from rlops.config.schema import Config
from rlops.config.secrets import MASK, redact_text
from rlops.config.stored import ACTING_SECTIONS, UNSET_SECRET, load_saved_config, require_secrets
from rlops.config.targets import require_targets
from rlops.config.tree import lookup, setting
from rlops.errors import ConfigError

_WEIGHTS = "the saved weights belong to that network"
_FIXED = {
    "algo.name": "the checkpoint holds that algorithm's networks and optimiser",
    "env.name": "the policy was trained on that kind of env",
    "env.normalize_obs": "the policy expects its observations scaled as before",
    "env.frame_stack": "it changes the size of the observation",
    "env.drop_keys": "it changes the size of the observation",
    "env.action_bounds": "the policy's actions were scaled by it",
    "env.returns": "the curves so far are of those returns",
    "tasks.observe": "it changes the size of the observation",
    "tasks.name": "the checkpoint holds that schedule's position",
    "sampler": "the two samplers keep different state",
}
# These belong to one launch, not to the run.
_FRESH = ("run.dir=null", "resume=null", "dry_run=false")


def config_for_resume(path: Path, overrides: Sequence[str] = ()) -> Config:
    """`path` is the run's saved config."""
    before = _fixed_values(load_saved_config(path, needs=()))
    config = _with_tracking_credentials(load_saved_config(path, [*_FRESH, *overrides], needs=("algo",)))
    after = _fixed_values(config)
    for key, (value, reason) in before.items():
        if key in after and after[key][0] != value:
            raise ConfigError(
                f"Cannot resume with {setting(key, after[key][0])}: the run has {setting(key, value)}, "
                f"and {reason}. Leave it as it was, or start a new run."
            )
    require_secrets(config, (*ACTING_SECTIONS, "cluster"))
    if MASK in (config.tracking.uri or ""):
        raise ConfigError(
            "The saved config leaves out the secret in tracking.uri. "
            "Give the address again, as tracking.uri=URI or in MLFLOW_TRACKING_URI."
        )
    require_targets(asdict(config))
    return config


def _with_tracking_credentials(config: Config) -> Config:
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if uri and config.tracking.uri in (UNSET_SECRET, redact_text(uri)):
        return replace(config, tracking=replace(config.tracking, uri=uri))
    return config


def _fixed_values(config: Config) -> dict[str, tuple[Any, str]]:
    """Each value that a checkpoint depends on, and why."""
    tree = asdict(config)
    fixed = {key: (lookup(tree, key), reason) for key, reason in _FIXED.items()}
    fixed |= {f"algo.{key}": (getattr(config.algo, key), _WEIGHTS) for key in config.algo.fixed_on_resume}
    fixed["tasks.pool"] = (list(config.tasks.pool), "the checkpoint counts its tasks by name and order")
    roles = {
        name: {
            "agents": sorted(entry.agents or [name]),
            "frozen": entry.frozen,
            "load": entry.load is not None,
        }
        for name, entry in config.policies.items()
    }
    fixed["policies"] = (roles, "the checkpoint holds those policies and their optimisers")
    described = networks(config)
    for key in ("policy", *(f"policies.{name}.network" for name in config.policies)):
        network = described.get(key, config.policy)
        for name in ("name", "hidden", "activation", "cell_size", "filters", "kwargs", "critic_only"):
            fixed[f"{key}.{name}"] = (getattr(network, name), _WEIGHTS)
        # The module's file may move.
        fixed[f"{key}.target"] = (network.target and network.target.rpartition(":")[2], _WEIGHTS)
    return fixed

"""Fills in `${other.key}`, `${oc.env:NAME}`, `${now:FORMAT}` and `${hydra:KEY}`.

Hydra's resolvers for the last two read the clock anew, and the globals of a running Hydra app, which may be
the caller's. So their values come from the tree's own `hydra` section, which is dropped afterwards.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

import hydra
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rlops.config.composition import GROUPS
from rlops.config.expansion import require_modest_expansion
from rlops.config.overrides import CommandLine, Override, parse_command_line
from rlops.config.schema import Config
from rlops.config.secrets import MASK, redact, redact_text
from rlops.config.targets import absolute
from rlops.config.tree import (
    KeyPath,
    Tree,
    dotted,
    escape_interpolations,
    leaves,
    lookup,
    map_leaves,
    merged,
    require_modest,
)
from rlops.config.values import HYDRA_LOCK, parse_value
from rlops.errors import ConfigError, did_you_mean

# An odd number of backslashes makes it text.
_RESOLVER = re.compile(r"(?<!\\)((?:\\\\)*)\$\{\s*(now|hydra)\s*:\s*([^{}]*?)\s*\}")
_RUN_DIR_KEYS = ("runtime.output_dir", "run.dir", "sweep.dir")


def with_command_line(tree: Tree, line: CommandLine) -> Tree:
    """`tree`, with what its `hydra` section says about the command that made it."""
    typed = [_masked(override, tree.get("secrets")) for override in line.overrides]
    section = {
        "job": {"config_name": line.config_name or "config", "override_dirname": ",".join(sorted(typed))},
        "overrides": {"task": typed},
        "runtime": {"started": line.started.isoformat()},
    }
    return merged(tree, {"hydra": section})


def masked_overrides(args: Sequence[str], config: Config) -> str:
    """The arguments that made `config`, as one line that may be stored."""
    line = parse_command_line(args)
    return " ".join([*line.dir_flags, *(_masked(each, asdict(config.secrets)) for each in line.overrides)])


def _masked(override: Override, secrets: Any) -> str:
    """As it was typed, unless it holds a secret. `secrets` is that section of the config, as data."""
    value: Any = override.text
    if "{" in override.text or "[" in override.text:
        with suppress(ConfigError):
            value = parse_value(override.key, override.text, Any)
    for name in reversed(override.path):
        value = {name: value}
    value = {"env": None, "secrets": secrets} | value
    return str(override if redact(value) == value else replace(override, text=MASK))


def hydra_section(tree: Tree) -> Tree:
    """What `${hydra:...}` can read, but for the run's folder."""
    name = lookup(tree, "run.name")
    names = {group: lookup(tree, f"{group}.name") for group in GROUPS}
    runtime = {"cwd": os.getcwd(), "version": hydra.__version__, "choices": names}
    job = {"name": name if name and "${" not in str(name) else "rlops"}
    section = {"job": job, "runtime": runtime}
    return merged(section, tree["hydra"]) if "hydra" in tree else section


def interpolate(tree: Tree) -> Tree:
    """`tree` with every `${...}` filled in, and without its `hydra` section."""
    config = {name: value for name, value in tree.items() if name != "hydra"}
    require_modest(config, "The config")
    texts = [value for _, value in leaves(config) if isinstance(value, str)]
    if not any("${" in text or text == "???" for text in texts):
        return config
    require_modest_expansion(config)
    section = hydra_section(tree)
    asked = {match[3] for text in texts for match in _RESOLVER.finditer(text) if match[2] == "hydra"}
    if keys := asked.intersection(_RUN_DIR_KEYS):
        folder = lookup(_resolved(config, _with_run_dir(section, "")), "run.dir")
        if not folder:
            raise ConfigError(f"${{hydra:{min(keys)}}} is the value of run.dir, which is not set. Set it.")
        section = _with_run_dir(section, str(absolute(str(folder))))
    return _resolved(config, section)


def _with_run_dir(section: Tree, folder: str) -> Tree:
    for key in _RUN_DIR_KEYS:
        parent, name = key.split(".")
        section = merged(section, {parent: {name: folder}})
    return section


def _resolved(config: Tree, section: Tree) -> Tree:
    literal = map_leaves(
        lambda _, leaf: escape_interpolations(leaf) if isinstance(leaf, str) else leaf, section
    )
    config = map_leaves(lambda path, leaf: _without_resolvers(path, leaf, section), config)
    try:
        with HYDRA_LOCK:
            node = OmegaConf.create(config | {"hydra": literal})
            resolved: Any = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise ConfigError(
            f"{error.full_key} is ???, which means that it needs a value. Give it one."
        ) from None
    except OmegaConfBaseException as error:
        problem = redact_text(str(error).splitlines()[0])
        raise ConfigError(
            f"{error.full_key}: {problem}. Write ${{oc.env:NAME}} for an environment variable, "
            "${some.key} for another key, and \\${ for the text itself."
        ) from None
    except RecursionError:
        raise ConfigError("The config's ${...} references form a loop. Give one of them a value.") from None
    del resolved["hydra"]
    require_modest(resolved, "The config")
    return resolved


def _without_resolvers(path: KeyPath, value: Any, section: Tree) -> Any:
    """`${hydra:KEY}` as `${hydra.KEY}`, and `${now:FORMAT}` as the time itself."""

    def replacement(match: re.Match[str]) -> str:
        backslashes, resolver, argument = match.groups()
        if resolver == "now":
            started = datetime.fromisoformat(lookup(section, "runtime.started") or datetime.now().isoformat())
            return backslashes[::2] + started.strftime(argument.strip("'\""))
        known = [dotted(key[:depth]) for key, _ in leaves(section) for depth in range(1, len(key) + 1)]
        if argument not in known:
            remedy = did_you_mean(argument, {*known, *_RUN_DIR_KEYS})
            raise ConfigError(f"{dotted(path)}: there is no {match[0]}. {remedy} --cfg hydra prints them.")
        return f"{backslashes}${{hydra.{argument}}}"

    return _RESOLVER.sub(replacement, value) if isinstance(value, str) else value

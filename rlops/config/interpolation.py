"""Fills in `${other.key}`, `${oc.env:NAME}`, `${now:FORMAT}` and `${hydra:KEY}`, with OmegaConf."""

import os
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from typing import Any

import hydra
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError, MissingMandatoryValue, OmegaConfBaseException

from rlops.config.composition import GROUPS
from rlops.config.expansion import require_modest_expansion
from rlops.config.overrides import Arguments, CommandLine, Override, parse_command_line
from rlops.config.schema import Config
from rlops.config.secrets import MASK, redact, redact_text
from rlops.config.targets import absolute
from rlops.config.tree import Tree, dotted, leaves, lookup, merged, require_modest
from rlops.config.values import HYDRA_LOCK
from rlops.errors import ConfigError, did_you_mean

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


def masked_overrides(args: Arguments, config: Config) -> str:
    """The arguments that made `config`, as one line that may be stored."""
    line = parse_command_line(args)
    return " ".join([*line.dir_flags, *(_masked(each, asdict(config.secrets)) for each in line.overrides)])


def _masked(override: Override, secrets: Any) -> str:
    """As it was typed, unless it holds a secret. `secrets` is that section of the config, as data."""
    value = override.value
    if "{" in override.text or "[" in override.text:
        with suppress(ConfigError):
            value = override.read(Any)
    for name in reversed(override.path):
        value = {name: value}
    value = {"env": None, "secrets": secrets} | value
    return str(override if redact(value) == value else replace(override, value=MASK))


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
    started = datetime.fromisoformat(lookup(section, "runtime.started") or datetime.now().isoformat())
    try:
        with HYDRA_LOCK, ExitStack() as cleanup:
            # Hydra's own two read the clock anew, and the config of a running app, which may be the caller's.
            cleanup.callback(setup_globals)
            OmegaConf.register_new_resolver("now", lambda pattern: started.strftime(pattern), replace=True)
            OmegaConf.register_new_resolver("hydra", partial(_hydra_value, section), replace=True)
            node = OmegaConf.create(config, flags={"allow_objects": True})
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
    require_modest(resolved, "The config")
    return resolved


def _hydra_value(section: Tree, key: str, *, _root_: Any) -> Any:
    if key in _RUN_DIR_KEYS:
        if not (folder := OmegaConf.select(_root_, "run.dir")):
            raise InterpolationResolutionError(f"${{hydra:{key}}} is the value of run.dir, which is not set")
        return str(absolute(str(folder)))
    if (value := lookup(section, key)) is None:
        remedy = did_you_mean(key, {*(dotted(path[:3]) for path, _ in leaves(section)), *_RUN_DIR_KEYS})
        raise InterpolationResolutionError(f"there is no ${{hydra:{key}}}. {remedy} --cfg hydra prints them")
    return value

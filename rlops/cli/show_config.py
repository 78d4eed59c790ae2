"""Hydra's `--cfg` and `--info`: print a command's config, or where it comes from, and start nothing."""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NoReturn

from rlops.config.composition import defaults_list, split_choices
from rlops.config.interpolation import hydra_section, interpolate
from rlops.config.loading import composed_config, resume_source
from rlops.config.overrides import CommandLine
from rlops.config.references import find_references, without_references
from rlops.config.schema import Config
from rlops.config.secrets import redact, redact_text
from rlops.config.tree import Tree, lookup
from rlops.config.yaml_files import CONF_DIR, dump_yaml
from rlops.errors import ConfigError, did_you_mean
from rlops.utils import format_table

_TOPICS = ("searchpath", "defaults", "config", "plugins")
_PLUGINS = "Launcher and sweeper plug-ins are not used: -m runs a sweep, and cluster= says where."


class _OptionParser(argparse.ArgumentParser):
    """An argument parser that raises a ConfigError where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{redact_text(message)}. Write --cfg job, or --info after the overrides.")


def split_show_options(args: list[str]) -> tuple[argparse.Namespace | None, list[str]]:
    """The options that say what to print, or None if the job is to run; and the other arguments."""
    parser = _OptionParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=("all", "defaults-tree", *_TOPICS))
    # argparse would read these as -c with a value.
    long = {"-cd": "--config-dir", "-cn": "--config-name", "-cp": "--config-path"}
    options, rest = parser.parse_known_args([long.get(arg[:3], arg[:3]) + arg[3:] for arg in args])
    if options.cfg and options.info:
        raise ConfigError("--cfg and --info each print something of their own. Pass one of them.")
    if options.cfg or options.info:
        return options, rest
    if options.resolve or options.package:
        raise ConfigError("--resolve and --package change what --cfg prints. Add --cfg job.")
    return None, rest


def describe(
    options: argparse.Namespace, line: CommandLine, config_for: Callable[[CommandLine], Config]
) -> str:
    """What `options` ask for, with secrets masked. `config_for` finds the config of a run to resume."""
    tree = asdict(config_for(line)) if resume_source(line) else composed_config(line)
    config = _config_text(tree, options)
    if options.cfg:
        return config
    texts = {
        "searchpath": "\n".join(map(str, (CONF_DIR, *line.config_dirs))),
        "defaults": _defaults_table(line),
        "config": config,
        "plugins": _PLUGINS,
    }
    topics = _TOPICS if options.info == "all" else [options.info.removesuffix("-tree")]
    return "\n\n".join(f"# {topic}\n{texts[topic]}" for topic in topics)


def _config_text(tree: Tree, options: argparse.Namespace) -> str:
    job = {key: tree[key] for key in tree if key != "hydra"}
    known = lookup(tree, "secrets.references")
    if options.resolve and not known:
        job = interpolate(tree)
        job["secrets"] = job.get("secrets", {}) | {"references": find_references(tree, job)}
    own = {"hydra": hydra_section(tree)}
    shown: Any = without_references(redact({"hydra": own, "all": own | job}.get(options.cfg, job)))
    if options.package in (None, "", "_global_"):
        return dump_yaml(shown).rstrip()
    for name in options.package.split("."):
        if not isinstance(shown, dict) or name not in shown:
            remedy = did_you_mean(name, map(str, shown)) if shown and isinstance(shown, dict) else ""
            raise ConfigError(f"--package {options.package}: the config has no such key. {remedy}".strip())
        shown = shown[name]
    text = dump_yaml(shown).removesuffix("...\n").rstrip()
    return f"# @package {options.package}\n{text}" if isinstance(shown, dict) else text


def _defaults_table(line: CommandLine) -> str:
    rows = [("File, in merge order", "Package", "Included by")]
    for entry in defaults_list(split_choices(line)[0], line):
        rows.append((str(entry.config_path), entry.package or "_global_", entry.parent or ""))
    return "\n".join(format_table(rows))

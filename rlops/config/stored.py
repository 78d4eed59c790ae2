"""A Config as data: whole for a job, and without its secrets for a run folder or MLflow."""

import copy
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from rlops import migrations
from rlops.config.algos import BUILT_IN, AlgoConfig
from rlops.config.composition import GROUPS, OWN_ALGO, compose, split_choices
from rlops.config.interpolation import with_command_line
from rlops.config.loading import build_config, has_own_goal, with_overrides
from rlops.config.overrides import CommandLine, parse_command_line
from rlops.config.references import checked_references, without_references
from rlops.config.schema import EXAMPLES, Config
from rlops.config.secrets import ANY_KEY, MASK, UNSET_SECRET, matches, may_name_a_secret, redact
from rlops.config.tree import (
    KeyPath,
    Tree,
    as_text,
    difference,
    dotted,
    escape_interpolations,
    leaves,
    lookup,
    map_leaves,
    merged,
)
from rlops.config.validation import validate
from rlops.config.yaml_files import dump_yaml, group_defaults, read_yaml
from rlops.errors import ConfigError
from rlops.utils import write_atomically

log = logging.getLogger(__name__)

# What it takes to build a run's env and policies again.
ACTING_SECTIONS = ("env", "tasks", "policy", "policies")

_FLOAT, _PAIRS = "$float", "$pairs"
# A shorter secret could equal some variable by chance.
_SHORTEST_MATCHED_SECRET = 6
# The trained policy depends on these, so they outlast a new choice in their group.
_KEPT = {
    "env": ("normalize_obs", "frame_stack", "returns", "action_bounds", "own_normalization"),
    "tasks": ("pool", "observe"),
}


def with_changes(saved: Tree, line: CommandLine) -> Tree:
    """A choice that the run already has changes nothing; another one replaces its whole section."""
    choices, settings = split_choices(line)
    sections, extras = _chosen(saved, choices, line)

    def changed(tree: Tree) -> Tree:
        for group, section in sections.items():
            kept = _KEPT.get(group, ()) if section["name"] != "none" else ()
            tree = tree | {group: section | {key: tree[group][key] for key in kept}}
        return with_command_line(with_overrides(merged(tree, extras) if extras else tree, settings), line)

    tree = changed(saved)
    if _env_identity(tree) == _env_identity(saved):
        is_new_goal = has_own_goal(tree) and not has_own_goal(saved)
        return changed(_without_example_stop(saved)) if is_new_goal else tree
    tree = changed(_without_env(saved))
    if _had_example_tasks(saved) and not tree["tasks"]["pool"] and "tasks" not in choices:
        tree["tasks"] = group_defaults("tasks", "none")
    return tree


def with_settings(config: Config, settings: Mapping[str, str]) -> Config:
    """`settings` has each value as an override would."""
    tree = map_leaves(
        lambda _, value: escape_interpolations(value) if type(value) is str else value, asdict(config)
    )
    line = parse_command_line([f"++{key}={text}" for key, text in settings.items()])
    changed = build_config(with_changes(tree, line), tree)
    values, before = (
        {dotted(path): value for path, value in leaves(asdict(each))} for each in (changed, config)
    )
    kept = {
        key: each
        for key, each in config.secrets.references.items()
        if key in values and values[key] == before[key]
    }
    return replace(changed, secrets=replace(changed.secrets, references=kept | changed.secrets.references))


def _chosen(saved: Tree, choices: dict[str, str], line: CommandLine) -> tuple[Tree, Tree]:
    """The sections to replace, and what experiments and users' own files set on top of them."""
    repeated = {group: option for group, option in choices.items() if option_of(saved, group) == option}
    if repeated == choices and not line.config_name:
        return {}, {}
    fresh, unchosen = compose(choices, line), compose(repeated)
    names = {group: option_of(fresh, group) for group in GROUPS}
    plain = compose(names)
    sections = {
        group: plain[group]
        for group, name in names.items()
        if name != option_of(saved, group) and (group in choices or name != option_of(unchosen, group))
    }
    return sections, difference(fresh, plain)


def option_of(tree: Tree, group: str) -> str:
    name = lookup(tree, f"{group}.name")
    return OWN_ALGO if group == "algo" and name not in BUILT_IN else str(name)


def _env_identity(tree: Tree) -> tuple[Any, ...]:
    """A class whose file has moved is still the same env."""
    class_name = str(lookup(tree, "env.target")).rpartition(":")[2]
    return lookup(tree, "env.name"), lookup(tree, "env.id"), lookup(tree, "env.example"), class_name


def _had_example_tasks(saved: Tree) -> bool:
    example = EXAMPLES.get(saved["env"]["example"])
    return bool(example and example.tasks and saved["tasks"]["pool"] == example.tasks)


def _without_env(saved: Tree) -> Tree:
    tree = _without_example_stop(saved)
    tree["env"] = group_defaults("env", saved["env"]["name"]) | {
        key: saved["env"][key] for key in _KEPT["env"]
    }
    if _had_example_tasks(saved):
        tree["tasks"]["pool"] = {}
    return tree


def _without_example_stop(saved: Tree) -> Tree:
    tree = copy.deepcopy(saved)
    example = EXAMPLES.get(saved["env"]["example"])
    if example and saved["stop"]["return_mean"] == example.return_mean:
        tree["stop"]["return_mean"] = "auto"
    return tree


def to_dict(config: Config) -> Tree:
    """JSON-safe and lossless, so it holds the secrets."""
    return {"format_version": migrations.CONFIG_VERSION, **_encode(asdict(config))}


def from_dict(data: Tree) -> Config:
    return validate(Config, _decode(migrations.config(data, "The job's config")))


def _encode(value: Any) -> Any:
    """JSON has no infinity, and no keys but text."""
    if isinstance(value, dict):
        if all(isinstance(name, str) and name not in (_FLOAT, _PAIRS) for name in value):
            return {name: _encode(item) for name, item in value.items()}
        return {_PAIRS: _encode(list(value.items()))}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    return {_FLOAT: str(value)} if isinstance(value, float) and math.isinf(value) else value


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _FLOAT in value:
        return float(value[_FLOAT])
    return {name: _decode(item) for name, item in value.get(_PAIRS, value.items())}


def flatten(config: Config) -> dict[str, str]:
    """Dotted keys and their values as text, without secrets."""
    return dict(_flat(without_references(redact(asdict(config))), ()))


def _flat(value: Any, path: KeyPath) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flat(item, (*path, name))
    else:
        yield dotted(path), as_text(value)


def without_secrets(config: Config) -> Tree:
    """A secret is masked, or replaced by a reference to the environment variables that hold it."""
    tree = asdict(config)
    real, variables = dict(leaves(tree)), _variables_by_value()

    def stored(key: KeyPath, value: Any) -> Any:
        if dotted(key) in config.secrets.references:
            return value
        if value != real[key] and real[key] in variables:
            return f"${{oc.env:{variables[real[key]]}}}"
        return escape_interpolations(value) if isinstance(value, str) else value

    return map_leaves(stored, without_references(redact(tree)))


def save_config(config: Config, path: Path, warn: bool = True) -> None:
    write_atomically(
        path, dump_yaml({"format_version": migrations.CONFIG_VERSION, **without_secrets(config)})
    )
    if warn and (keys := ",".join(_guessed_secrets(config))):
        log.warning(
            f"the saved config leaves out what looks like a secret, so resuming and evaluating must be given "
            f"it again: {keys}. If it is none, launch with 'secrets.keep=[{keys}]'. If it is one, give it "
            "as ${oc.env:NAME}, or list it in secrets.mask."
        )


def _variables_by_value() -> dict[str, str]:
    return {
        value: name
        for name, value in sorted(os.environ.items())
        if len(value) >= _SHORTEST_MATCHED_SECRET and re.fullmatch(r"\w+", name, re.ASCII)
    }


def _guessed_secrets(config: Config) -> list[str]:
    """The keys that acting needs, and that are left out only because of how they look."""
    tree, variables = asdict(config), _variables_by_value()
    return [
        dotted(path)
        for (path, value), (_, shown) in zip(leaves(tree), leaves(redact(tree)), strict=True)
        if path[0] in ACTING_SECTIONS and value != shown and value not in variables
        if not matches(dotted(path), config.secrets.mask) and dotted(path) not in config.secrets.references
    ]


def load_saved_config(
    path: Path, overrides: Sequence[str] = (), needs: Sequence[str] = ACTING_SECTIONS
) -> Config:
    """A secret that was left out of one of the sections in `needs` must be given again."""
    saved = checked_references(migrations.config(read_yaml(path), str(path)), str(path))
    if "algo" not in needs and lookup(saved, "algo.target"):
        saved["algo"] = _loadable(saved["algo"])
    # By the saved rules, since an override may change what counts as a secret.
    left_out = _left_out(saved)
    config = build_config(with_changes(saved, parse_command_line(overrides)), saved)
    _require_secrets(config, needs, left_out)
    return config


def _loadable(algo: Tree) -> Tree:
    """A policy acts without the algorithm that trained it, so the common keys do if its class has gone."""
    try:
        AlgoConfig.variants(algo)
    except ConfigError:
        common = {key.name: algo[key.name] for key in fields(AlgoConfig) if key.name in algo}
        return common | {"target": f"{AlgoConfig.__module__}:{AlgoConfig.__name__}"}
    return algo


def with_folder_hint(message: str, config: Config) -> str:
    """`message` is an env's error. A file that it misses may lie beside where the run was launched."""
    folder = config.run.launched_from
    is_about_a_file = re.search("FileNotFoundError|No such file|not found|does not exist", message)
    if not is_about_a_file or folder in (None, os.getcwd()):
        return message
    return (
        f"{message}\nThe run was launched from {folder}. If the env reads files by relative paths, "
        "work there."
    )


def _left_out(saved: Tree) -> dict[KeyPath, str]:
    """The values that were masked when the config was saved. Stars that the user typed are not among them."""
    swapped = map_leaves(
        lambda _, value: value.replace(MASK, "x") if isinstance(value, str) else value, saved
    )
    rules = saved.get("secrets") or {}
    return {
        path: value
        for (path, value), (_, again) in zip(leaves(saved), leaves(redact(swapped)), strict=True)
        if value == UNSET_SECRET
        or (value == again and MASK in str(value))
        # By name too, since the value that decided the guess is gone.
        or (
            (_is_masked_by_name(path, value) or _follows_option(saved, path, value))
            and not matches(dotted(path), rules.get("keep", ()))
        )
    }


def _is_masked_by_name(path: KeyPath, value: Any) -> bool:
    if value == MASK:
        is_suspect = any(map(may_name_a_secret, path)) or ANY_KEY.search(str(path[-1]))
        return bool(is_suspect) and path[-1] != "mask_token"
    return isinstance(value, str) and any(map(may_name_a_secret, value.split(f"={MASK}")[:-1]))


def _follows_option(saved: Tree, path: KeyPath, value: Any) -> bool:
    if value != MASK or type(path[-1]) is not int:
        return False
    return may_name_a_secret(dict(leaves(saved)).get((*path[:-1], path[-1] - 1)))


def _require_secrets(config: Config, sections: Sequence[str], left_out: dict[KeyPath, str]) -> None:
    masked = [
        dotted(path)
        for path, value in leaves(asdict(config))
        if path[0] in sections and path in left_out and value == left_out[path]
    ]
    if masked:
        raise ConfigError(
            f"The saved config leaves out the secret in {', '.join(masked)}. Give it again, as "
            f"{masked[0]}=VALUE or '{masked[0]}=${{oc.env:NAME}}'. If it is no secret, add "
            f"'secrets.keep=[{masked[0]}]' and a resume will save it."
        )

"""Applies overrides to a config that is already whole: a saved run's, or the start of a search."""

import copy
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from rlops.config.algos import BUILT_IN
from rlops.config.composition import GROUPS, OWN_ALGO, compose, split_choices
from rlops.config.interpolation import with_command_line
from rlops.config.loading import build_config, has_own_goal, with_overrides
from rlops.config.overrides import CommandLine, Override, parse_command_line
from rlops.config.schema import EXAMPLES, Config
from rlops.config.tree import Tree, difference, dotted, escaped, leaves, lookup, merged
from rlops.config.yaml_files import group_defaults

# The trained policy depends on these, so they outlast a new choice in their group.
_KEPT = {
    "env": ("normalize_obs", "frame_stack", "returns", "action_bounds", "own_normalization"),
    "tasks": ("pool", "observe"),
}


def with_changes(saved: Tree, line: CommandLine) -> Tree:
    """Returns `saved` after the overrides. A new choice in a group replaces its whole section."""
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


def with_settings(config: Config, settings: Iterable[Override]) -> Config:
    """Returns a changed copy of `config`, whose other secrets keep their references."""
    tree = escaped(asdict(config))
    changed = build_config(with_changes(tree, parse_command_line([*settings])), tree)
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

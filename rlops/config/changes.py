"""Apply a command line to a saved config."""

import copy
from typing import Any

from rlops.config.building import with_overrides
from rlops.config.builtin import group_defaults
from rlops.config.composition import GROUPS, compose, split_choices
from rlops.config.examples import EXAMPLES
from rlops.config.overrides import CommandLine
from rlops.config.tree import Tree, difference, lookup, merged

# The trained policy depends on these, so they outlast a new choice in their group.
_KEPT = {"env": ("normalize_obs",), "tasks": ("pool", "observe")}


def with_changes(saved: Tree, line: CommandLine) -> Tree:
    """A choice that the run already has changes nothing; another one replaces its whole section."""
    choices, settings = split_choices(line)
    sections, extras = _chosen(saved, choices, line)

    def changed(tree: Tree) -> Tree:
        for group, section in sections.items():
            kept = _KEPT.get(group, ()) if section["name"] != "none" else ()
            tree = tree | {group: section | {key: tree[group][key] for key in kept}}
        return with_overrides(merged(tree, extras) if extras else tree, settings)

    tree = changed(saved)
    if _env_identity(tree) == _env_identity(saved):
        return tree
    tree = changed(_without_env(saved))
    if _had_example_tasks(saved) and not tree["tasks"]["pool"] and "tasks" not in choices:
        tree["tasks"] = group_defaults("tasks", "none")
    return tree


def _chosen(saved: Tree, choices: dict[str, str], line: CommandLine) -> tuple[Tree, Tree]:
    """The sections to replace, and what experiments and users' own files set on top of them."""
    repeated = {
        group: option for group, option in choices.items() if lookup(saved, f"{group}.name") == option
    }
    if repeated == choices:
        return {}, {}
    fresh, unchosen = compose(choices, line.config_dirs), compose(repeated)
    names = {group: str(lookup(fresh, f"{group}.name")) for group in GROUPS}
    plain = compose(names)
    sections = {
        group: plain[group]
        for group, name in names.items()
        if name != lookup(saved, f"{group}.name") and (group in choices or name != unchosen[group]["name"])
    }
    return sections, difference(fresh, plain)


def _env_identity(tree: Tree) -> tuple[Any, ...]:
    """A class whose file has moved is still the same env."""
    class_name = str(lookup(tree, "env.target")).rpartition(":")[2]
    return lookup(tree, "env.name"), lookup(tree, "env.id"), lookup(tree, "env.example"), class_name


def _had_example_tasks(saved: Tree) -> bool:
    example = EXAMPLES.get(saved["env"]["example"])
    return bool(example and example.tasks and saved["tasks"]["pool"] == example.tasks)


def _without_env(saved: Tree) -> Tree:
    tree = copy.deepcopy(saved)
    tree["env"] = group_defaults("env", saved["env"]["name"]) | {
        key: saved["env"][key] for key in _KEPT["env"]
    }
    if _had_example_tasks(saved):
        tree["tasks"]["pool"] = {}
    example = EXAMPLES.get(saved["env"]["example"])
    if example and saved["stop"]["return_mean"] == example.return_mean:
        tree["stop"]["return_mean"] = "auto"
    return tree

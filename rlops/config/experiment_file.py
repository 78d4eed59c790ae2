"""A config as an experiment file."""

from pathlib import Path

from rlops.config.changes import option_of
from rlops.config.composition import GROUPS, compose
from rlops.config.schema import Config
from rlops.config.secrets import MASK
from rlops.config.stored import without_secrets
from rlops.config.tree import Tree, difference, map_leaves
from rlops.config.yaml_files import dump_yaml

# These say where and how a run is launched, and not what it learns.
_OF_ONE_LAUNCH = ("run", "tracking", "cluster", "search", "resume", "dry_run")


def experiment_text(config: Config, comment: str, folder: Path = Path()) -> str:
    """Returns its choices and changed keys as YAML, without secrets. `folder` has its arrays."""
    tree = {
        name: value for name, value in without_secrets(config, folder).items() if name not in _OF_ONE_LAUNCH
    }
    tree = map_leaves(lambda _, value: "???" if isinstance(value, str) and MASK in value else value, tree)
    choices = {group: option_of(tree, group) for group in GROUPS if group in tree}
    defaults, plain = compose({}), compose(choices)
    changed = {group: name for group, name in choices.items() if name != option_of(defaults, group)}
    listed = {"defaults": [{f"override /{group}": name} for group, name in changed.items()]}
    settings = difference(_without_unset(tree, plain), plain)
    heading = "".join(f"# {line}\n" for line in ("@package _global_", *comment.splitlines()))
    return heading + dump_yaml((listed if changed else {}) | settings)


def _without_unset(tree: Tree, plain: Tree) -> Tree:
    """Without the keys that belong to a group's other choices."""
    return tree | {
        group: {key: value for key, value in tree[group].items() if value is not None or key in plain[group]}
        for group in GROUPS
        if group in tree
    }

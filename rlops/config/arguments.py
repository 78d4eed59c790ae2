"""The `key=value` arguments of the small commands."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

from rlops.config.composition import is_group
from rlops.config.hints import fields, hint_at, unknown_key
from rlops.config.overrides import apply_override, parse_command_line
from rlops.config.schema import Config
from rlops.config.tree import KeyPath, Tree, map_leaves
from rlops.config.validation import validate
from rlops.errors import Refusal

T = TypeVar("T")


def parse_arguments(cls: type[T], args: Sequence[str]) -> tuple[T, list[str]]:
    """An instance of the section `cls`, and the arguments that belong to the main Config."""
    line = parse_command_line(args)
    if line.sweep:
        raise Refusal("-m sweeps training runs only. Run this command once for each value.")
    own, main = fields(cls), fields(Config)
    data: Tree = {}
    leftovers = line.dir_flags
    for override in line.overrides:
        head = override.path[0]
        # `run=RUN` is the command's own key, and `run.name=x` is the Config's.
        if head in own and (head == override.key or head not in main):
            apply_override(data, override, cls)
        elif is_group(override.key, line.config_dirs):
            leftovers.append(str(override))
        elif head in main:
            hint_at(Config, override.path)
            leftovers.append(str(override))
        else:
            raise unknown_key(cls, (head,), own | main)
    return validate(cls, map_leaves(_with_home, data)), leftovers


def _with_home(_: KeyPath, value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str) else value

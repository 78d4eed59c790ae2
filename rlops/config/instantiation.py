"""Hydra's `_target_`: as another way to write `target` and `kwargs`, and for objects among the kwargs."""

from collections.abc import Sequence
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException
from omegaconf import OmegaConf

from rlops.config.arrays import Array
from rlops.config.overrides import Override, Typed
from rlops.config.schema import Config
from rlops.config.targets import load_target
from rlops.config.tree import KeyPath, Tree, dotted, lookup, map_leaves, setting
from rlops.config.validation import fields, hint_at
from rlops.errors import ConfigError, Failure, user_traceback

TARGET = "_target_"
# The sections that have a `target` and `kwargs`, inner ones first.
_SECTIONS = ("env.model", "env", "policy")


def with_colon(target: Any) -> Any:
    """Hydra's pkg.module.Name as pkg.module:Name, and pkg.Class.method as pkg:Class.method."""
    if not isinstance(target, str) or ":" in target or "." not in target or "${" in target:
        return target
    parts = target.split(".")
    is_method = len(parts) > 2 and parts[-2][:1].isupper() and not parts[-1][:1].isupper()
    split = -2 if is_method else -1
    return f"{'.'.join(parts[:split])}:{'.'.join(parts[split:])}"


def as_target_and_kwargs(tree: Tree) -> Tree:
    """`tree` with each section's `_target_` as its `target`, and the keys beside it as its `kwargs`."""
    tree = map_leaves(lambda path, leaf: with_colon(leaf) if _is_env_target(path) else leaf, tree)
    for key in _SECTIONS:
        if key != "policy" and (misplaced := lookup(tree, f"{key}.kwargs.{TARGET}")):
            shown = setting(f"{key}.kwargs.{TARGET}", misplaced)
            raise ConfigError(f"{shown}: put it in {key}, or under an argument's name in {key}.kwargs.")
        section = lookup(tree, key)
        if not isinstance(section, dict) or TARGET not in section:
            continue
        if "_args_" in section or section.pop("_recursive_", True) is not True:
            raise ConfigError(f"{key} takes neither _args_ nor _recursive_=false. Pass arguments by name.")
        # rlops calls the target itself, with plain lists and dicts.
        for name in ("_partial_", "_convert_"):
            section.pop(name, None)
        section["target"] = with_colon(section.pop(TARGET))
        arguments = {name: section[name] for name in section if _is_argument(key, name, section[name])}
        for name in arguments:
            del section[name]
        if isinstance(kwargs := section.get("kwargs") or {}, dict):
            section["kwargs"] = kwargs | arguments
        if key == "env":
            section["id"] = None
    return tree


def _is_env_target(path: KeyPath) -> bool:
    return path[0] == "env" and path[-1] == TARGET


def _is_argument(section: str, name: str, value: Any) -> bool:
    # A target wins over env.id, so beside one it is an argument, as for gymnasium.make.
    if (section, name) == ("env", "id"):
        return value is not None
    return name not in fields(hint_at(Config, tuple(section.split("."))))


def as_kwargs_overrides(tree: Tree, overrides: Sequence[Override]) -> list[Override]:
    """The overrides of a `_target_`, and of the keys beside one, as those of `target` and `kwargs`."""
    for key in _SECTIONS:
        path = tuple(key.split("."))
        typed = any(each.path == (*path, TARGET) for each in overrides)
        if typed or lookup(tree, f"{key}.{TARGET}"):
            overrides = [_redirected(each, path, typed) for each in overrides]
    return list(overrides)


def _redirected(override: Override, section: KeyPath, may_add: bool) -> Override:
    inside = override.path[len(section) :]
    if override.path[: len(section)] != section or not inside:
        return override
    if inside == (TARGET,):
        target = with_colon(override.text.strip())
        return Override(
            override.prefix, dotted((*section, "target")), Typed(target) if override.is_typed else target
        )
    if not _is_argument(dotted(section), inside[0], override.value):
        return override
    prefix = override.prefix or ("+" if may_add else "")
    return Override(prefix, dotted((*section, "kwargs", *inside)), override.value)


def instantiate_nested(value: Any, key: str) -> Any:
    """Returns a copy of `value` for an env: with NumPy's arrays, and each `_target_` as its object."""
    if isinstance(value, list):
        return [instantiate_nested(item, f"{key}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value.load() if isinstance(value, Array) else value
    if TARGET not in value:
        return {name: instantiate_nested(item, f"{key}.{name}") for name, item in value.items()}

    def prepared(path: KeyPath, leaf: Any) -> Any:
        if path[-1] == TARGET:
            return load_target(with_colon(str(leaf)), f"{key}.{dotted(path)}")
        if isinstance(leaf, Array):
            return {TARGET: leaf.load}
        # Any ${...} that is left is text, and Hydra would fill it in even if it were escaped.
        return {TARGET: lambda: leaf} if isinstance(leaf, str) and "${" in leaf else leaf

    node = OmegaConf.create({"_convert_": "all"} | map_leaves(prepared, value), flags={"allow_objects": True})
    shown = setting(f"{key}.{TARGET}", value[TARGET])
    try:
        return hydra.utils.instantiate(node)
    except InstantiationException as error:
        cause = error.__cause__
        if cause is None or isinstance(cause, TypeError):
            raise ConfigError(f"{shown}: {cause or error}. Check it, and the keys beside it.") from None
        # The first frame is Hydra's.
        frames = cause.__traceback__ and cause.__traceback__.tb_next
        raise Failure(f"{shown} raised:\n{user_traceback(cause.with_traceback(frames))}") from cause

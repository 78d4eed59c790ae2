"""The last steps from composed data to a Config, for a new run and for a saved one."""

import copy
from collections.abc import Sequence

from rlops.config.builtin import group_defaults
from rlops.config.examples import EXAMPLES
from rlops.config.overrides import Override, apply_override
from rlops.config.paths import with_absolute_paths
from rlops.config.policies import networks
from rlops.config.schema import Config, PolicyConfig, TasksConfig
from rlops.config.tree import Tree, lookup, setting
from rlops.config.validation import interpolate, validate
from rlops.errors import Refusal, did_you_mean

# Keys that always have a value, and the choices that read them.
_READ_ONLY_WITH = {
    "parallel.budget_s": ("parallel.name", ("auto",)),
    "parallel.cpus_per_env_process": ("parallel.name", ("subprocess", "remote_envs", "auto")),
    "env.model.max_wait_ms": ("env.model.host", ("shared",)),
}


def with_overrides(tree: Tree, settings: Sequence[Override]) -> Tree:
    tree = copy.deepcopy(tree)
    for override in settings:
        apply_override(tree, override, Config)
    return tree


def build_config(tree: Tree, saved: Tree | None = None) -> Config:
    """`saved` is the config that `tree` was made from; what is as it was is not checked again."""
    tree = interpolate(tree)
    _apply_example(tree)
    config = validate(Config, with_absolute_paths(tree, saved))
    for key, network in networks(config).items():
        _require_keys_of_choice(key, "policy", network)
    _require_keys_of_choice("tasks", "tasks", config.tasks)
    _require_read(tree, saved or {})
    return config


def _apply_example(tree: Tree) -> None:
    env, tasks, stop = (tree.get(name) for name in ("env", "tasks", "stop"))
    if not (isinstance(env, dict) and isinstance(tasks, dict) and isinstance(stop, dict)):
        return
    threshold = None
    if env.get("id") is not None or env.get("target") is not None:
        env["example"] = None
    elif (name := str(env.get("example"))) in EXAMPLES:
        threshold = EXAMPLES[name].return_mean
        if not tasks.get("pool") and tasks.get("name") != "none":
            tasks["pool"] = copy.deepcopy(EXAMPLES[name].tasks)
    elif env.get("example") is None:
        raise Refusal("No env is named. Set env.id to a Gymnasium id, or env.target to your class.")
    else:
        raise Refusal(f"env.example={name} is not a built-in example. {did_you_mean(name, EXAMPLES)}")
    if stop.get("return_mean") == "auto":
        stop["return_mean"] = threshold


def _require_keys_of_choice(key: str, group: str, section: PolicyConfig | TasksConfig) -> None:
    """These sections have optional keys: each choice needs its own, and would ignore the others."""
    defaults = group_defaults(group, section.name)
    for name, value in vars(section).items():
        if name not in defaults and value is not None:
            raise Refusal(
                f"{setting(f'{key}.{name}', value)} would be ignored: it is not a setting of "
                f"{group}={section.name}. Remove it, or choose the {group} that has it."
            )
        if value is None and defaults.get(name) is not None:
            example = setting(f"{key}.{name}", defaults[name])
            raise Refusal(f"{group}={section.name} needs {key}.{name}. Set it, such as {example}.")


def _require_read(tree: Tree, saved: Tree) -> None:
    defaults = {group: group_defaults(group, "_common") for group in ("parallel", "env")}
    for key, (switch, readers) in _READ_ONLY_WITH.items():
        value = lookup(tree, key)
        if lookup(tree, switch) not in readers and value not in (lookup(defaults, key), lookup(saved, key)):
            choice = switch.removesuffix(".name")
            raise Refusal(
                f"{setting(key, value)} would be ignored with {choice}={lookup(tree, switch)}. "
                f"Remove it, or set {choice}={readers[0]}."
            )

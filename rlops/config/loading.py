"""From a command line to a Config."""

import copy
import os
from collections.abc import Sequence
from dataclasses import make_dataclass
from typing import Any, TypeVar

from rlops.config.algos import AlgoConfig
from rlops.config.composition import (
    EXPERIMENT,
    GROUPS,
    compose,
    expand_sweep,
    group_options,
    is_group,
    split_choices,
)
from rlops.config.overrides import Override, apply_override, parse_command_line, parse_value
from rlops.config.policies import networks
from rlops.config.schema import EXAMPLES, Config, PolicyConfig, TasksConfig
from rlops.config.targets import with_absolute_paths
from rlops.config.tree import KeyPath, Tree, lookup, map_leaves, setting
from rlops.config.validation import fields, hint_at, interpolate, unknown_key, validate
from rlops.config.yaml_files import group_defaults
from rlops.errors import ConfigError, did_you_mean

# Keys that always have a value, and the choices that read them.
_READ_ONLY_WITH = {
    "parallel.budget_s": ("parallel.name", ("auto",)),
    "parallel.cpus_per_env_process": ("parallel.name", ("subprocess", "remote_envs", "auto")),
    "env.model.max_wait_ms": ("env.model.host", ("shared",)),
}


def with_overrides(tree: Tree, settings: Sequence[Override]) -> Tree:
    tree = copy.deepcopy(tree)
    for override in settings:
        apply_override(tree, override, _schema_for(tree, override))
    return tree


def _schema_for(tree: Tree, override: Override) -> type:
    """The keys of the user's own algorithm are its class's fields."""
    if override.path[0] == "algo" and override.key != "algo.target" and lookup(tree, "algo.target"):
        return make_dataclass("OwnAlgo", [("algo", AlgoConfig.variants(tree["algo"])[0])])
    return Config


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
        raise ConfigError("No env is named. Set env.id to a Gymnasium id, or env.target to your class.")
    else:
        raise ConfigError(f"env.example={name} is not a built-in example. {did_you_mean(name, EXAMPLES)}")
    if stop.get("return_mean") == "auto":
        stop["return_mean"] = threshold


def _require_keys_of_choice(key: str, group: str, section: PolicyConfig | TasksConfig) -> None:
    """These sections have optional keys: each choice needs its own, and would ignore the others."""
    defaults = group_defaults(group, section.name)
    for name, value in vars(section).items():
        if name not in defaults and value is not None:
            raise ConfigError(
                f"{setting(f'{key}.{name}', value)} would be ignored: it is not a setting of "
                f"{group}={section.name}. Remove it, or choose the {group} that has it."
            )
        if value is None and defaults.get(name) is not None:
            example = setting(f"{key}.{name}", defaults[name])
            raise ConfigError(f"{group}={section.name} needs {key}.{name}. Set it, such as {example}.")


def _require_read(tree: Tree, saved: Tree) -> None:
    defaults = {group: group_defaults(group, "_common") for group in ("parallel", "env")}
    for key, (switch, readers) in _READ_ONLY_WITH.items():
        value = lookup(tree, key)
        if lookup(tree, switch) not in readers and value not in (lookup(defaults, key), lookup(saved, key)):
            choice = switch.removesuffix(".name")
            raise ConfigError(
                f"{setting(key, value)} would be ignored with {choice}={lookup(tree, switch)}. "
                f"Remove it, or set {choice}={readers[0]}."
            )


__all__ = ["expand_sweep", "help_text", "load_config", "resume_source"]

_HELP = """\
Train a policy: python -m rlops.launch [GROUP=CHOICE ...] [KEY=VALUE ...]

Groups:
{groups}

Common keys:
  env.id=CartPole-v1              a Gymnasium id
  env.target=my_env.py:MyEnv      your own class or factory; +env.kwargs.NAME=VALUE passes arguments
  parallel.workers=4              sampling processes
  parallel.envs_per_worker=32     slots in each
  algo.lr=3e-4                    and train_batch_size, minibatch_size, num_epochs, gamma, ...
  stop.env_steps=1e6              or stop.return_mean, stop.minutes; null turns one off
  seed=0  run.dir=DIR  tracking.uri=URI
  resume=RUN                      continue a run folder or an MLflow run id
  dry_run=true                    print the plan and start nothing

Options:
  -m, --multirun                  sweep, as in -m seed=0,1,2 algo.lr=1e-4,3e-4
  --config-dir DIR                add your own experiments and choices

Every key is described in docs/config.md."""


def load_config(args: list[str]) -> Config:
    line = parse_command_line(args)
    choices, settings = split_choices(line)
    return build_config(with_overrides(compose(choices, line.config_dirs), settings))


def resume_source(args: list[str]) -> str | None:
    """The run that `resume=` names: an absolute folder or an MLflow run id."""
    texts = [override.text for override in parse_command_line(args).overrides if override.key == "resume"]
    if not texts:
        return None
    if not texts[-1].strip():
        raise ConfigError("resume= is empty. Give a run folder or an MLflow run id, or leave it out.")
    return with_absolute_paths({"resume": parse_value("resume", texts[-1], str)})["resume"]


def help_text() -> str:
    choices = {group: group_options(group) for group in (*GROUPS, EXPERIMENT)}
    return _HELP.format(
        groups="\n".join(f"  {group:<12}{', '.join(names)}" for group, names in choices.items())
    )


T = TypeVar("T")


def parse_arguments(cls: type[T], args: Sequence[str]) -> tuple[T, list[str]]:
    """An instance of the section `cls`, and the arguments that belong to the main Config."""
    line = parse_command_line(args)
    if line.sweep:
        raise ConfigError("-m sweeps training runs only. Run this command once for each value.")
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

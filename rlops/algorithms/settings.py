"""The `algo` section as an RLlib AlgorithmConfig, and the user's numbers in RLlib's metrics."""

import functools
import math
import re
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch
from ray import cloudpickle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import force_list

from rlops.algorithms.base import algorithm_of
from rlops.config.schema import Config
from rlops.config.targets import is_object_target, is_users_file, load_source, load_target
from rlops.errors import ConfigError, did_you_mean
from rlops.plan.model import Plan

# The AlgorithmConfig method that sets each of these, since its attribute is private.
_SET_THROUGH = {
    "env_to_module_connector": "env_runners",
    "module_to_env_connector": "env_runners",
    "learner_connector": "learners",
}
_DRIVER_HOOKS = ("on_algorithm_init", "on_train_result")
# What the array sampler reads with any algorithm. The rest belongs to RLlib's own runners and loop.
_ALWAYS_READ = (
    *("grad_clip_by", "log_level", "callbacks_class"),
    *(f"callbacks_{hook}" for hook in _DRIVER_HOOKS),
)
# Where RLlib and Tune keep the names of their own metrics, and the names that they do not list.
_METRIC_MODULES = (
    *("ray.rllib.utils.metrics", "ray.tune.result", "ray.rllib.core.learner.learner"),
    *(
        "ray.rllib.algorithms.ppo.ppo",
        "ray.rllib.algorithms.appo.appo",
        "ray.rllib.algorithms.dqn.dqn_learner",
    ),
    "ray.rllib.algorithms.sac.sac_learner",
)
_UNLISTED_METRICS = (
    *("alpha_loss", "alpha_value", "log_alpha_value", "target_entropy", "iterations_since_restore"),
    *("time_since_restore", "weights_seq_no", "timers", "perf", "config", "fault_tolerance"),
    *("env_runner_group", "agent_episode_return_mean", "module_episode_return_mean"),
)
# The names that RLlib derives from an optimiser's or another metric's.
_DERIVED_METRICS = re.compile(r".*_learning_rate|gradients_.*_global_norm|num_.*_lifetime_throughput")


def rllib_config(config: Config, plan: Plan, **more: Any) -> AlgorithmConfig:
    """`more` is what the sampler in use needs set. The user's `algo.rllib` comes last."""
    algorithm = algorithm_of(config)
    result = load_target(algorithm.rllib_config, "algo")()
    # RLlib's checks name this class in a log line, and its plain AlgorithmConfig has none.
    result.algo_class = result.algo_class or type(algorithm)
    settings = algorithm.rllib_settings(config.sampler == "rllib") | {
        "grad_clip_by": "global_norm",
        "num_gpus_per_learner": plan.learner_gpu,
        "num_cpus_per_learner": next((each.cpus for each in plan.bundles if each.role == "learner"), 1),
        "min_time_s_per_iteration": 0,
        "min_sample_timesteps_per_iteration": 0,
        "log_sys_usage": False,
    }
    users = _users_settings(config, result)
    for name in users.keys() & _SET_THROUGH.keys():
        getattr(result, _SET_THROUGH[name])(**{name: users.pop(name)})
    return result.update_from_dict(settings | more | users)


def users_learner(config: Config) -> type | None:
    """The class that `algo.learner` names, or RLlib's own key for it."""
    algorithm = algorithm_of(config)
    key = "algo.learner" if algorithm.learner else "algo.rllib.learner_class"
    if not (target := algorithm.learner or algorithm.rllib.get("learner_class")):
        return None
    found, stock = _portable(target, key), load_target(algorithm.rllib_learner, "algo")
    if not (isinstance(found, type) and issubclass(found, stock)):
        raise ConfigError(f"{key}={target}: for algo={algorithm.name}, subclass RLlib's {stock.__name__}.")
    return found


def _users_settings(config: Config, defaults: AlgorithmConfig) -> dict[str, Any]:
    settings = {}
    for given, value in config.algo.rllib.items():
        key = f"algo.rllib.{given}"
        name = (
            "callbacks_class"
            if given == "callbacks"
            else f"callbacks_{given}"
            if given[:3] == "on_"
            else given
        )
        if name == "learner_class":
            continue
        is_attribute = hasattr(defaults, name) and not callable(getattr(type(defaults), name, None))
        if not (is_attribute or name in _SET_THROUGH):
            known = [each for each in vars(defaults) if not each.startswith("_")]
            raise ConfigError(
                f"{key}: RLlib's {type(defaults).__name__} has no such setting. {did_you_mean(given, known)}"
            )
        if value and (name.startswith("callbacks_") or name in _SET_THROUGH):
            is_list = isinstance(value, list)
            value = [_portable(each, key) for each in value] if is_list else _portable(value, key)
        if config.sampler == "array":
            _require_read(config, key, name, value)
        settings[name] = value
    return settings


def _portable(target: str, key: str) -> Any:
    """Sent to other processes with its source, since they may not be able to import the user's file."""
    target = target if isinstance(target, str) else str(target)
    found = load_target(target, key)
    if not is_object_target(target):
        # A class that `type()` made names its metaclass's module, such as abc, and not the user's.
        for module in filter(is_users_file, (load_source(target, key), sys.modules.get(found.__module__))):
            cloudpickle.register_pickle_by_value(module)
    return found


def _require_read(config: Config, key: str, name: str, value: Any) -> None:
    remedy = "Set sampler=rllib to run RLlib's stock runner and loop."
    for_subclass = ("learner_config_dict",) if users_learner(config) or config.policy.target else ()
    if name not in (*_ALWAYS_READ, *algorithm_of(config).rllib_keys, *for_subclass):
        raise ConfigError(f"{key} would have no effect on the array sampler. {remedy}")
    hooks = [hook for hook in vars(RLlibCallback) if hook.startswith("on_") and hook not in _DRIVER_HOOKS]
    for callback in force_list(value) if name == "callbacks_class" else ():
        if own := [
            hook for hook in hooks if getattr(callback, hook, None) is not getattr(RLlibCallback, hook)
        ]:
            raise ConfigError(f"{key} has {own[0]}, which the array sampler would never call. {remedy}")


def logged_by_user(metrics: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """The finite numbers in RLlib's nested metrics that are not its own, by their paths."""
    found: dict[str, float] = {}
    for name, value in metrics.items():
        is_rllibs = name in _rllibs_names() or _DERIVED_METRICS.fullmatch(str(name))
        if isinstance(value, Mapping):
            if not is_rllibs or name in ("env_runners", "learners"):
                found |= logged_by_user(value, f"{prefix}{name}/")
        elif not is_rllibs and _is_number(value) and math.isfinite(value):
            found[f"{prefix}{name}"] = float(value)
    return found


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray | torch.Tensor) and not np.ndim(value)


@functools.cache
def _rllibs_names() -> set[str]:
    constants = (each for module in _METRIC_MODULES for each in vars(import_module(module)).items())
    names = {value for name, value in constants if name.isupper() and isinstance(value, str)}
    return names.union(_UNLISTED_METRICS) - {"default_policy"}

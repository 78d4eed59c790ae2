"""The `algo` group as an RLlib AlgorithmConfig."""

import math
import sys
from dataclasses import asdict
from typing import Any

from ray import cloudpickle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

from rlops.config.schema import Config
from rlops.config.targets import load_target
from rlops.errors import ConfigError, did_you_mean
from rlops.plan.model import Plan

_CLASSES = {"ppo": PPOConfig, "appo": APPOConfig, "dqn": DQNConfig, "sac": SACConfig}
_NOT_RLLIBS = ("name", "rllib", "reward_scale", "steps_per_round", "replay_capacity")
_ALIASES = {
    "callbacks": "callbacks_class",
    "env_to_module_connector": "_env_to_module_connector",
    "module_to_env_connector": "_module_to_env_connector",
    "learner_connector": "_learner_connector",
}
_DRIVER_HOOKS = ("on_algorithm_init", "on_train_result")
# What the learners read when the array sampler feeds them. The rest belongs to RLlib's own runners and loop.
_HONOURED = {
    "ppo": ("use_kl_loss", "shuffle_batch_per_epoch"),
    "appo": (
        *("use_kl_loss", "kl_coeff", "kl_target", "tau", "target_network_update_freq"),
        *("vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold", "shuffle_batch_per_epoch"),
    ),
    "dqn": ("td_error_loss_fn", "num_atoms", "v_min", "v_max"),
    "sac": ("actor_lr", "critic_lr", "alpha_lr", "target_entropy"),
}
_ALWAYS_HONOURED = (
    "grad_clip_by",
    "log_level",
    "callbacks_class",
    *(f"callbacks_{hook}" for hook in _DRIVER_HOOKS),
)


def rllib_config(config: Config, plan: Plan, **more: Any) -> AlgorithmConfig:
    """`more` is what the sampler in use needs set. The user's `algo.rllib` comes last."""
    algo = config.algo
    settings = {key: value for key, value in asdict(algo).items() if key not in _NOT_RLLIBS}
    settings["train_batch_size_per_learner"] = settings.pop("train_batch_size") // max(1, algo.num_learners)
    settings |= {
        "grad_clip_by": "global_norm",
        "num_gpus_per_learner": plan.learner_gpu,
        "num_cpus_per_learner": next((each.cpus for each in plan.bundles if each.role == "learner"), 1),
        "min_time_s_per_iteration": 0,
        "min_sample_timesteps_per_iteration": 0,
        "log_sys_usage": False,
    }
    if algo.name == "ppo":
        settings |= {"use_kl_loss": algo.kl_coeff > 0, "vf_clip_param": algo.vf_clip_param or math.inf}
    elif algo.name == "appo":
        # RLlib counts the target network's age in passes over this buffer; it then lags by one batch.
        settings |= dict.fromkeys(
            (
                "circular_buffer_num_batches",
                "circular_buffer_iterations_per_batch",
                "target_network_update_freq",
            ),
            1,
        )
    elif algo.name == "sac":
        settings |= dict.fromkeys(("actor_lr", "critic_lr", "alpha_lr"), algo.lr) | {"lr": None}
    result = _CLASSES[algo.name]()
    return result.update_from_dict(settings | more | _passed_through(config, result))


def _passed_through(config: Config, defaults: AlgorithmConfig) -> dict[str, Any]:
    settings = {}
    for given, value in config.algo.rllib.items():
        key = f"algo.rllib.{given}"
        name = f"callbacks_{given}" if given.startswith("on_") else _ALIASES.get(given, given)
        if not hasattr(defaults, name) or callable(getattr(type(defaults), name, None)):
            known = [each for each in vars(defaults) if not each.startswith("_")]
            raise ConfigError(
                f"{key}: RLlib's {type(defaults).__name__} has no such setting. {did_you_mean(given, known)}"
            )
        if isinstance(value, str) and (name.startswith("callbacks_") or name.endswith("_connector")):
            value = _portable(load_target(value, key))
        if config.sampler == "array":
            _require_honoured(config.algo.name, key, name, value)
        settings[name] = value
    return settings


def _portable(target: Any) -> Any:
    """Sent to workers with its source, since they may not be able to import the user's file."""
    if not target.__module__.startswith("ray."):
        cloudpickle.register_pickle_by_value(sys.modules[target.__module__])
    return target


def _require_honoured(algo: str, key: str, name: str, value: Any) -> None:
    remedy = "Set sampler=rllib to run RLlib's stock runner and loop."
    if name not in (*_ALWAYS_HONOURED, *_HONOURED[algo]):
        raise ConfigError(f"{key} would have no effect on the array sampler. {remedy}")
    if name == "callbacks_class":
        hooks = [hook for hook in vars(RLlibCallback) if hook.startswith("on_") and hook not in _DRIVER_HOOKS]
        own = [hook for hook in hooks if getattr(value, hook, None) is not getattr(RLlibCallback, hook)]
        if own:
            raise ConfigError(f"{key} has {own[0]}, which the array sampler would never call. {remedy}")

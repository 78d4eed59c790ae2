"""The `algo` section as an RLlib AlgorithmConfig, and the RLlib learner that goes with it."""

import math
import sys
from typing import Any, NamedTuple

from ray import cloudpickle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import force_list

from rlops.algorithms.appo import APPO, VTRACE_STEPS
from rlops.algorithms.base import Algorithm, algorithm_of
from rlops.algorithms.dqn import DISTRIBUTIONAL, DQN
from rlops.algorithms.on_policy import OnPolicyAlgorithm
from rlops.algorithms.ppo import PPO
from rlops.algorithms.sac import SAC
from rlops.config.schema import Config
from rlops.config.targets import is_object_target, is_users_file, load_source, load_target
from rlops.errors import ConfigError, did_you_mean
from rlops.learning.schedules import value_at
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


class _Counterpart(NamedTuple):
    """An algorithm's classes in RLlib, and the `algo.rllib` keys that it reads on the array sampler."""

    config: str
    learner: str
    keys: tuple[str, ...] = ()


_SAC_RATES = ("actor_lr", "critic_lr", "alpha_lr")
_COUNTERPARTS = {
    PPO: _Counterpart(
        "algorithms.ppo:PPOConfig",
        "algorithms.ppo.torch.ppo_torch_learner:PPOTorchLearner",
        ("use_kl_loss", "shuffle_batch_per_epoch"),
    ),
    APPO: _Counterpart(
        "algorithms.appo:APPOConfig",
        "algorithms.appo.torch.appo_torch_learner:APPOTorchLearner",
        (
            *("use_kl_loss", "kl_coeff", "kl_target", "tau", "target_network_update_freq"),
            *("vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold", "shuffle_batch_per_epoch"),
        ),
    ),
    DQN: _Counterpart(
        "algorithms.dqn:DQNConfig",
        "algorithms.dqn.torch.dqn_torch_learner:DQNTorchLearner",
        ("td_error_loss_fn", *DISTRIBUTIONAL),
    ),
    SAC: _Counterpart(
        "algorithms.sac:SACConfig",
        "algorithms.sac.torch.sac_torch_learner:SACTorchLearner",
        (*_SAC_RATES, "target_entropy"),
    ),
    Algorithm: _Counterpart(
        "algorithms.algorithm_config:AlgorithmConfig", "core.learner.torch.torch_learner:TorchLearner"
    ),
}


def _counterpart(algorithm: Algorithm) -> _Counterpart:
    return next(each for kind, each in _COUNTERPARTS.items() if isinstance(algorithm, kind))


def stock_learner(algorithm: Algorithm) -> Any:
    return load_target(f"ray.rllib.{_counterpart(algorithm).learner}", "algo")


def rllib_config(config: Config, plan: Plan, **more: Any) -> AlgorithmConfig:
    """`more` is what the sampler in use needs set. The user's `algo.rllib` comes last."""
    algorithm = algorithm_of(config)
    result = load_target(f"ray.rllib.{_counterpart(algorithm).config}", "algo")()
    # RLlib's checks name this class in a log line, and its plain AlgorithmConfig has none.
    result.algo_class = result.algo_class or type(algorithm)
    settings = _own_settings(algorithm, config.sampler == "rllib") | {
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
    found, stock = _portable(target, key), stock_learner(algorithm)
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
    network_target = config.policy.target or config.algo.module_class
    for_subclass = ("learner_config_dict",) if users_learner(config) or network_target else ()
    if name not in (*_ALWAYS_READ, *_counterpart(algorithm_of(config)).keys, *for_subclass):
        raise ConfigError(f"{key} would have no effect on the array sampler. {remedy}")
    hooks = [hook for hook in vars(RLlibCallback) if hook.startswith("on_") and hook not in _DRIVER_HOOKS]
    for callback in force_list(value) if name == "callbacks_class" else ():
        if own := [
            hook for hook in hooks if getattr(callback, hook, None) is not getattr(RLlibCallback, hook)
        ]:
            raise ConfigError(f"{key} has {own[0]}, which the array sampler would never call. {remedy}")


def _own_settings(algorithm: Algorithm, stock_sampler: bool) -> dict[str, Any]:
    """Returns the algorithm's keys as attributes of its AlgorithmConfig."""
    learners = max(1, algorithm.num_learners) if stock_sampler else 1
    settings = algorithm.pick("lr", "gamma", "grad_clip", "num_learners")
    settings["train_batch_size_per_learner"] = algorithm.train_batch_size // learners
    if isinstance(algorithm, OnPolicyAlgorithm):
        # RLlib would check its own minibatch size against rollouts that its runners would make.
        size = algorithm.minibatch_size // learners if stock_sampler else None
        settings |= {"num_epochs": algorithm.num_epochs, "minibatch_size": size}
        settings |= {} if stock_sampler else {"shuffle_batch_per_epoch": True}
    if isinstance(algorithm, PPO):
        settings |= algorithm.pick("lambda_", "entropy_coeff", "vf_loss_coeff", "kl_coeff", "kl_target")
        settings["clip_param"] = value_at(algorithm.clip_param, 0)
        settings |= {
            "use_kl_loss": algorithm.kl_coeff > 0,
            "vf_clip_param": algorithm.vf_clip_param or math.inf,
        }
    if isinstance(algorithm, APPO):
        settings |= algorithm.pick("clip_param", "entropy_coeff", "vf_loss_coeff")
        # RLlib counts the target network's age in passes over this buffer; it then lags by one batch.
        settings |= {"circular_buffer_num_batches": 1, "circular_buffer_iterations_per_batch": 1}
        settings["target_network_update_freq"] = 1
        if not stock_sampler:
            settings |= {"rollout_fragment_length": VTRACE_STEPS + 1, "num_gpu_loader_threads": 0}
    if isinstance(algorithm, DQN | SAC):
        settings |= algorithm.pick("training_intensity", "num_steps_sampled_before_learning_starts", "n_step")
        settings |= algorithm.pick("tau", "target_network_update_freq")
        if stock_sampler:
            buffer = {"type": "EpisodeReplayBuffer", "capacity": algorithm.replay_capacity}
            if exponents := algorithm.priority_exponents:
                buffer |= {
                    "type": "PrioritizedEpisodeReplayBuffer",
                    "alpha": exponents[0],
                    "beta": exponents[1],
                }
            settings["replay_buffer_config"] = buffer
    if isinstance(algorithm, DQN):
        settings |= algorithm.pick("double_q", "dueling", "epsilon")
        settings["td_error_loss_fn"] = "huber" if algorithm.q_loss == "huber" else "mse"
    if isinstance(algorithm, SAC):
        settings |= (
            algorithm.pick("initial_alpha", "twin_q") | dict.fromkeys(_SAC_RATES, algorithm.lr) | {"lr": None}
        )
    return settings

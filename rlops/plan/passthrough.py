"""The RLlib settings that `algo.rllib` may not carry, because rlops sets them or would not call them."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from rlops.config.schema import Config

_PER_STEP = (
    "env_to_module_connector",
    "module_to_env_connector",
    "learner_connector",
    "callbacks_on_episode_*",
    "callbacks_on_environment_created",
    "callbacks_on_sample_end",
    "on_episode_*",
    "on_environment_created",
    "on_sample_end",
)

# The rlops key to use, and the RLlib settings that it stands for.
_REPLACED = {
    "parallel.workers": ("num_env_runners", "num_rollout_workers", "num_workers"),
    "parallel.envs_per_worker": ("num_envs_per_env_runner", "num_envs_per_worker"),
    "parallel.threads": ("num_cpus_per_*", "num_cpus_for_*"),
    "parallel=remote_envs": ("remote_worker_envs",),
    "parallel=subprocess": ("gym_env_vectorize_mode",),
    "gpu.learner": ("num_gpus", "num_gpus_per_learner"),
    "gpu.policy": ("num_gpus_per_env_runner",),
    "algo.train_batch_size": ("train_batch_size_per_learner", "rollout_fragment_length", "batch_mode"),
    "algo.lambda_": ("lambda",),
    "algo.num_epochs": ("num_sgd_iter",),
    "algo.minibatch_size": ("sgd_minibatch_size",),
    "env.id or env.target": ("env",),
    "env.kwargs": ("env_config",),
    "env.normalize_obs": ("observation_filter",),
    "policy.hidden, policy.kwargs or policy.target": ("model", "model_config", "rl_module_spec"),
    "policies": ("policies", "policy_mapping_fn", "policies_to_train"),
    "evaluation.every_steps and evaluation.episodes": ("evaluation_*", "custom_evaluation_function"),
    "watchdog.stall_s": ("sample_timeout_s",),
    "watchdog.max_restarts": ("restart_failed_env_runners", "max_num_env_runner_restarts"),
    "sampler": ("env_runner_cls",),
    "seed": ("seed",),
}


def passthrough_problems(config: Config) -> Iterator[str]:
    for name, value in config.algo.rllib.items():
        if name == "replay_buffer_config" and isinstance(value, dict) and "capacity" in value:
            yield f"algo.rllib.{name}.capacity is set by rlops. Use algo.replay_capacity."
        elif own := _own_key(config, name):
            yield f"algo.rllib.{name} is set by rlops. Use {own}."
        elif config.sampler == "array" and _matches(name, _PER_STEP):
            yield (
                f"algo.rllib.{name} works on single steps and episodes, and the array sampler would never "
                "call it. Set sampler=rllib to run RLlib's stock runner."
            )


def _own_key(config: Config, name: str) -> str | None:
    if name in vars(config.algo):
        return f"algo.{name}"
    return next((own for own, patterns in _REPLACED.items() if _matches(name, patterns)), None)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)

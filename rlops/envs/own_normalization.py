"""Turns off an env's running normalisation of observations, whose statistics no checkpoint or export has."""

from typing import Any

import gymnasium

from rlops.config.schema import Config
from rlops.envs import messages
from rlops.envs.layers import SubEnvs, base_names, layers, local_sub_envs
from rlops.errors import ConfigError

_CHANGE_OBSERVATIONS = (gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper)


def replace_own_normalization(config: Config, env: Any, outer: str | None = None) -> None:
    """Changes `env` in place. `outer` names a wrapper around it that changes observations."""
    if config.env.own_normalization == "keep":
        return
    for layer in layers(env):
        name, kinds = type(layer).__name__, base_names(layer)
        if _is_running(layer):
            if outer:
                raise _refusal(
                    name, f"{outer} is made for its output", f"Remove it, with any {outer} that clips"
                )
            _turn_off(config, layer)
        elif isinstance(layer, _CHANGE_OBSERVATIONS) and "FlattenObservation" not in kinds:
            outer = name
        elif kinds & {"AsyncVectorEnv", "SubprocVecEnv"} and SubEnvs.having(layer, "obs_rms"):
            raise _refusal("NormalizeObservation", "it is in another process", "Remove it")
        elif "TransformedEnv" in kinds and any(map(_is_torchrls, layer.transform.modules())):
            raise _refusal("VecNorm", "it is one of TorchRL's transforms", "Remove it")
        for sub_env in local_sub_envs(layer):
            replace_own_normalization(config, sub_env, outer)


def _is_running(layer: Any) -> bool:
    """One whose statistics are frozen is a fixed part of the env, the same in every process."""
    kinds = base_names(layer)
    if "VecNormalize" in kinds:
        return bool(layer.norm_obs and layer.training)
    return "NormalizeObservation" in kinds and bool(getattr(layer, "update_running_mean", False))


def _is_torchrls(transform: Any) -> bool:
    keys = getattr(transform, "in_keys", ()) if type(transform).__name__.startswith("VecNorm") else ()
    return any("reward" not in str(key) for key in keys) and not getattr(transform, "frozen", False)


def _turn_off(config: Config, layer: Any) -> None:
    name, setting = type(layer).__name__, config.env.normalize_obs
    if setting is False or (setting == "auto" and (config.policy.target or config.sampler == "rllib")):
        raise _refusal(name, "this run does not normalise in its place", "Set env.normalize_obs=true")
    if "VecNormalize" in base_names(layer):
        layer.norm_obs, layer.observation_space = False, layer.venv.observation_space
    else:
        layer.update_running_mean = False
        layer.observation = layer.observations = _unchanged
    messages.note(
        f"{name} no longer changes observations, since its statistics would not be saved. rlops normalises "
        "in its place, so the trained policy takes raw observations."
    )


def _unchanged(observation: Any) -> Any:
    return observation


def _refusal(name: str, why: str, remedy: str) -> ConfigError:
    return ConfigError(
        f"The env's {name} keeps statistics that evaluation, a resume and the export would lack, and rlops "
        f"cannot turn it off: {why}. {remedy}; rlops then normalises and clips observations, and saves the "
        "statistics. env.own_normalization=keep leaves the env as it is."
    )

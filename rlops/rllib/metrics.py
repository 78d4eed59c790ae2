"""Tells the user's numbers from RLlib's own in its metrics."""

import functools
import math
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch

CURVES = {
    **{"policy_loss": "policy_loss", "value_loss": "vf_loss", "entropy": "entropy"},
    **{"q_loss": "qf_loss", "q_mean": "qf_mean", "alpha": "alpha_value"},
}
"""The `learner/...` curves, and the names under which RLlib's losses log them."""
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

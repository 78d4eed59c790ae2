"""What a learner knows, as plain tensors and numbers. These work on any of RLlib's torch learners."""

from collections.abc import Collection
from typing import Any

import torch
import tree
from ray.rllib.algorithms.appo.appo_learner import APPOLearner
from ray.rllib.core.learner.learner import Learner

from rlops.algorithms.learner import as_timesteps, target_pairs
from rlops.sampling.columns import Arrays, to_tensors

LEARNER_FILE = "learner.pt"
# RLlib's own state leaves these out. Each is a dict by module, on the learners that have it.
_COEFFICIENTS = {"kl_coeff": "curr_kl_coeffs_per_module", "log_alpha": "curr_log_alpha", "lr": "adapted_lrs"}
_STARTED_BY = {
    "algo.lr": "lr",
    "algo.kl_coeff": "kl_coeff",
    "algo.rllib.kl_coeff": "kl_coeff",
    "algo.initial_alpha": "log_alpha",
}


def set_weights(learner: Learner, weights: dict[str, Arrays]) -> None:
    for module_id, module in learner.module.items():
        module.unwrapped().load_state_dict(to_tensors(weights[module_id]), strict=False)


def start_from(learner: Learner, weights: dict[str, Arrays], threads: int | None = None) -> None:
    """The target networks start from the same weights."""
    if threads:
        torch.set_num_threads(threads)
    set_weights(learner, weights)
    for module in learner.module.values():
        for main, target in target_pairs(module):
            target.load_state_dict(main.state_dict())


def snapshot(learner: Learner) -> dict[str, Any]:
    """All but the weights that `weights_of` gives."""
    state: dict[str, Any] = {}
    for module_id, module in learner.module.items():
        optimizers = learner.get_optimizers_for_module(module_id)
        state[module_id] = {
            "optimizers": {kind: optimizer.state_dict()["state"] for kind, optimizer in optimizers},
            "targets": [dict(target.state_dict()) for _, target in target_pairs(module)],
            "target_updated_at": int(getattr(learner, "last_update_ts_by_mid", {}).get(module_id, 0)),
        }
        for key, attribute in _COEFFICIENTS.items():
            if hasattr(learner, attribute):
                state[module_id][key] = getattr(learner, attribute)[module_id].detach()
    return tree.map_structure(lambda each: each.cpu() if isinstance(each, torch.Tensor) else each, state)


def blank_snapshot(earlier: dict[str, Any]) -> dict[str, Any]:
    """For a lost learner's module: new optimisers, targets at the weights, and earlier coefficients."""
    coefficients = {key: earlier[key] for key in _COEFFICIENTS if key in earlier}
    return {"optimizers": {}, "targets": [], "target_updated_at": 0, **coefficients}


def without_coefficients(saved: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
    """Returns one module's snapshot, less each adapted value that one of the `changed` keys sets anew."""
    restarted = {name for key, name in _STARTED_BY.items() if key in changed}
    return {name: value for name, value in saved.items() if name not in restarted}


def is_finite(state: Any) -> bool:
    return all(each.isfinite().all() for each in tree.flatten(state) if isinstance(each, torch.Tensor))


def restore(learner: Learner, state: dict[str, Any], env_steps: int) -> None:
    """Settings stay as the config has them now, apart from those that the learner adapts."""
    if isinstance(learner, APPOLearner):
        # APPO keeps the time of its last target update private, and sets it by making one.
        updated_at = max(saved["target_updated_at"] for saved in state.values())
        APPOLearner.after_gradient_based_update(learner, timesteps=as_timesteps(updated_at))
    for module_id, module in learner.module.items():
        saved = state[module_id]
        for kind, optimizer in learner.get_optimizers_for_module(module_id):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizers"].get(kind, {})})
        pairs = target_pairs(module) if saved["targets"] else []
        for (_, target), weights in zip(pairs, saved["targets"], strict=True):
            target.load_state_dict(weights)
        if hasattr(learner, "last_update_ts_by_mid"):
            learner.last_update_ts_by_mid[module_id] = saved["target_updated_at"]
        for key, attribute in _COEFFICIENTS.items():
            # A KL coefficient of 0 was never adapted: the penalty was off.
            if key in saved and hasattr(learner, attribute) and (key != "kl_coeff" or saved[key] > 0):
                getattr(learner, attribute)[module_id].data.copy_(saved[key])
        if hasattr(learner, "entropy_coeff_schedulers_per_module"):
            learner.entropy_coeff_schedulers_per_module[module_id].update(timestep=env_steps)
    Learner.after_gradient_based_update(learner, timesteps=as_timesteps(env_steps))

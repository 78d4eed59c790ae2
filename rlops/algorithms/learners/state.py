"""What a learner knows, as plain tensors and numbers. These work on any of RLlib's torch learners."""

from typing import Any

import torch
import tree
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from rlops.sampling.columns import Arrays, to_arrays, to_tensors

# RLlib's own state leaves these out. Each is a dict by module, on the learners that have it.
_COEFFICIENTS = {"kl_coeff": "curr_kl_coeffs_per_module", "log_alpha": "curr_log_alpha"}
_TARGET_CLOCKS = ("last_update_ts_by_mid", "_last_update_ts_by_mid")


def weights_of(learner: Learner) -> dict[str, Arrays]:
    """Copies, without the target networks."""
    weights = {}
    for name, module in learner.module.items():
        tensors = module.unwrapped().state_dict(keep_vars=True)
        skipped = {
            id(each)
            for _, target in _target_pairs(module)
            for each in target.state_dict(keep_vars=True).values()
        }
        weights[name] = to_arrays(
            {key: each.clone() for key, each in tensors.items() if id(each) not in skipped}
        )
    return weights


def adopt_weights(learner: Learner, weights: dict[str, Arrays], threads: int) -> None:
    torch.set_num_threads(threads)
    for name, module in learner.module.items():
        module.unwrapped().load_state_dict(to_tensors(weights[name]), strict=False)
        for main, target in _target_pairs(module):
            target.load_state_dict(main.state_dict())


def snapshot(learner: Learner) -> dict[str, Any]:
    """All but the weights that `weights_of` gives."""
    state: dict[str, Any] = {}
    for name, module in learner.module.items():
        optimizers = learner.get_optimizers_for_module(name)
        state[name] = {
            "optimizers": {kind: optimizer.state_dict()["state"] for kind, optimizer in optimizers},
            "targets": [dict(target.state_dict()) for _, target in _target_pairs(module)],
            "target_updated_at": next((int(clock[name]) for clock in _clocks(learner)), 0),
        }
        for key, attribute in _COEFFICIENTS.items():
            if hasattr(learner, attribute):
                state[name][key] = getattr(learner, attribute)[name].detach()
    return tree.map_structure(lambda each: each.cpu() if isinstance(each, torch.Tensor) else each, state)


def restore(learner: Learner, state: dict[str, Any], env_steps: int) -> None:
    """Learning rates and other settings stay as the config has them now."""
    for name, module in learner.module.items():
        saved = state[name]
        for kind, optimizer in learner.get_optimizers_for_module(name):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizers"][kind]})
        for (_, target), weights in zip(_target_pairs(module), saved["targets"], strict=True):
            target.load_state_dict(weights)
        for clock in _clocks(learner):
            clock[name] = saved["target_updated_at"]
        for key, attribute in _COEFFICIENTS.items():
            # A KL coefficient of 0 was never adapted: the penalty was off.
            if key in saved and (key != "kl_coeff" or saved[key] > 0):
                getattr(learner, attribute)[name].data.copy_(saved[key])
        if hasattr(learner, "entropy_coeff_schedulers_per_module"):
            learner.entropy_coeff_schedulers_per_module[name].update(timestep=env_steps)
    Learner.after_gradient_based_update(learner, timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: env_steps})


def _target_pairs(module: Any) -> list[tuple[Any, Any]]:
    module = module.unwrapped()
    return module.get_target_network_pairs() if isinstance(module, TargetNetworkAPI) else []


def _clocks(learner: Learner) -> list[dict[str, int]]:
    return [getattr(learner, name) for name in _TARGET_CLOCKS if hasattr(learner, name)]

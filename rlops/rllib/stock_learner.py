"""One of RLlib's stock learners with the methods of ours, so that its checkpoint is like any other."""

from collections.abc import Mapping
from typing import Any

import torch
from ray.rllib.algorithms.appo.appo_learner import APPOLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner import Learner

from rlops.algorithms.base import Algorithm
from rlops.envs.contract import SINGLE_AGENT
from rlops.learning.state import AlgorithmState
from rlops.models.modules import target_pairs
from rlops.rllib.learner import as_timesteps
from rlops.sampling.columns import Arrays, to_arrays, to_tensors

# The algorithms' attributes, and the dicts by module in which RLlib's learners keep the same.
_COEFFICIENTS = {"kl_weight": "curr_kl_coeffs_per_module", "log_alpha": "curr_log_alpha"}


class StockLearner:
    """The weights and the state of an RLlib learner with one module."""

    def __init__(self, learner: Any, settings: Algorithm, weights: Arrays) -> None:
        self._learner, self._names = learner, list(weights)
        self._module = learner.module[DEFAULT_MODULE_ID].unwrapped()
        self._algorithm = algorithm = settings.bound(_learner=self)
        for name, attribute in _COEFFICIENTS.items():
            if hasattr(learner, attribute):
                setattr(algorithm, name, getattr(learner, attribute)[DEFAULT_MODULE_ID])
        # APPO keeps the time of its last target update private.
        is_appo = isinstance(learner, APPOLearner)
        self._updated_at = getattr(learner, "_" * is_appo + "last_update_ts_by_mid", {})
        optimizers = dict(learner.get_optimizers_for_module(DEFAULT_MODULE_ID))
        self._state = AlgorithmState(algorithm, self._module, optimizers, learner.device)
        self.set_weights({SINGLE_AGENT: weights})
        for online, target in target_pairs(self._module):
            target.load_state_dict(online.state_dict())

    @classmethod
    def attach(cls, learner: Any, settings: Algorithm, weights: Arrays, threads: int) -> None:
        """Gives `learner` the first weights, and one of these as its attribute `rlops`."""
        torch.set_num_threads(threads)
        learner.rlops = cls(learner, settings, weights)

    def modules(self) -> dict[str, Any]:
        return {SINGLE_AGENT: self._learner.module[DEFAULT_MODULE_ID]}

    def weights(self) -> dict[str, Arrays]:
        tensors = self._module.state_dict()
        return {SINGLE_AGENT: to_arrays({name: tensors[name].clone() for name in self._names})}

    def set_weights(self, weights: Mapping[str, Arrays]) -> None:
        self._module.load_state_dict(to_tensors(weights[SINGLE_AGENT]), strict=False)

    def state(self) -> dict[str, Any]:
        """The rates are left out, since RLlib's schedules set them."""
        if updated_at := self._updated_at.get(DEFAULT_MODULE_ID):
            self._algorithm.target_updated_at = int(updated_at)
        return {SINGLE_AGENT: self._state.save() | {"rates": {}}}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._state.load(state[SINGLE_AGENT] | {"rates": {}})
        self._updated_at[DEFAULT_MODULE_ID] = getattr(self._algorithm, "target_updated_at", 0)

    def advance(self, env_steps: int) -> None:
        """Brings RLlib's schedules to the step at which a run resumes."""
        learner = self._learner
        if hasattr(learner, "entropy_coeff_schedulers_per_module"):
            learner.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID].update(timestep=env_steps)
        Learner.after_gradient_based_update(learner, timesteps=as_timesteps(env_steps))

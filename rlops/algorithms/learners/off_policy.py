"""RLlib's DQN and SAC learners and their losses, given all of a round's minibatches at once."""

from typing import Any, ClassVar

import torch
from ray.rllib.algorithms.dqn.dqn_learner import QF_NEXT_PREDS, QF_TARGET_NEXT_PREDS
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.core.learner.learner import Learner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME
from torch import Tensor

from rlops.algorithms.learners.base import ColumnLearner, clock
from rlops.models.modules import module_input
from rlops.sampling.columns import Columns, length
from rlops.sampling.distributions import apply_mask


class _ReplayLearner(ColumnLearner):
    _LOGGED: ClassVar[dict[str, str]]

    def loss(self, name: str, columns: Columns) -> Tensor:
        spec = self._specs[name]
        batch = columns | {key: module_input(spec, columns[key]) for key in ("obs", "new_obs")}
        batch["weights"] = torch.ones_like(columns["rewards"])
        outputs = self.networks[name].forward_train(batch)
        # DQN takes its next action from these, and may not bootstrap from an illegal one.
        for key in outputs.keys() & {QF_NEXT_PREDS, QF_TARGET_NEXT_PREDS}:
            legal = columns.get("next_action_mask")
            outputs[key] = apply_mask(
                outputs[key], None if legal is None else legal | ~legal.any(1, keepdim=True)
            )
        return self.compute_loss_for_module(module_id=name, config=self.config, batch=batch, fwd_out=outputs)

    def _learn(
        self, batches: dict[str, Columns], steps_before: int, steps_after: int, generator: torch.Generator
    ) -> dict[str, dict[str, float]]:
        """Each batch is [updates, rows, ...]."""
        updates = length(next(iter(batches.values())))
        for update in range(updates):
            for name, batch in batches.items():
                self._descend(name, self.loss(name, {key: values[update] for key, values in batch.items()}))
            # Spread over the round's steps, so that targets and schedules do not depend on its size.
            now = steps_before + (steps_after - steps_before) * (update + 1) // updates
            self.after_gradient_based_update(timesteps=clock(now))
        return {name: self._logged(name, self._LOGGED) for name in batches}


class DQNColumnLearner(_ReplayLearner, DQNTorchLearner):
    _LOGGED: ClassVar = {"q_loss": "qf_loss", "q_mean": "qf_mean"}


class SACColumnLearner(_ReplayLearner, SACTorchLearner):
    _LOGGED: ClassVar = DQNColumnLearner._LOGGED | {"policy_loss": "policy_loss", "alpha": "alpha_value"}

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        SACTorchLearner.configure_optimizers_for_module(self, module_id, config)
        for _, optimizer in self.get_optimizers_for_module(module_id):
            optimizer.param_groups[0]["fused"] = True

    def after_gradient_based_update(self, *, timesteps: dict[str, int]) -> None:
        """The stock one reloads each target's state dict, which is a fifth of a small network's update."""
        Learner.after_gradient_based_update(self, timesteps=timesteps)
        now = timesteps[NUM_ENV_STEPS_SAMPLED_LIFETIME]
        for name, module in self.module.items():
            if now - self.last_update_ts_by_mid[name] >= self.config.target_network_update_freq:
                self.last_update_ts_by_mid[name] = now
                for main, target in module.get_target_network_pairs():
                    with torch.no_grad():
                        torch._foreach_lerp_(
                            list(target.parameters()), list(main.parameters()), self.config.tau
                        )
                    for theirs, ours in zip(target.buffers(), main.buffers(), strict=True):
                        theirs.copy_(ours)

    def _descend(self, name: str, loss: Tensor) -> None:
        self.compute_gradients({name: loss})
        for _, optimizer in self.get_optimizers_for_module(name):
            self._clip_and_step(optimizer)

"""Puts a run's learner class together from ours, the user's and RLlib's."""

from typing import Any

from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rlops.algorithms.base import Algorithm
from rlops.algorithms.learner import ColumnLearner
from rlops.config.targets import load_target
from rlops.errors import ConfigError
from rlops.models.policy_set import PolicySpec

# Methods of RLlib's learner that only its own `update` calls.
_NEVER_CALLED = (
    *("update", "compute_gradients", "apply_gradients"),
    *("postprocess_gradients", "postprocess_gradients_for_module"),
)


class _AlgorithmLoss(TorchLearner):
    """The base of a learner whose algorithm brings a loss of its own."""

    def compute_loss_for_module(self, *, module_id: str, config: Any, batch: Any, fwd_out: Any) -> Any:
        loss = self.algorithm.loss(self.module[module_id], batch, fwd_out)
        terms = loss if isinstance(loss, dict) else {"loss": loss}
        return sum(self.add_term(module_id, name, value, batch) for name, value in terms.items())


class _AmendedLoss(TorchLearner):
    """The base of a learner whose loss is RLlib's."""

    def compute_loss_for_module(self, *, module_id: str, config: Any, batch: Any, fwd_out: Any) -> Any:
        loss = super().compute_loss_for_module(
            module_id=module_id, config=config, batch=batch, fwd_out=fwd_out
        )
        return self.algorithm.amended_loss(self, module_id, loss, batch, fwd_out)


def learner_class(
    algorithm: Algorithm, users: type | None, specs: dict[str, PolicySpec], overlap: bool, device: str | None
) -> type[ColumnLearner]:
    """ColumnLearner, over the user's subclass if there is one, over the algorithm's loss."""
    stock = load_target(algorithm.rllib_learner, "algo")
    for method in _NEVER_CALLED:
        if users and getattr(users, method) is not getattr(stock, method):
            raise ConfigError(
                f"algo.learner: {users.__name__} overrides {method}, which the array sampler's update never "
                "calls. Override compute_loss_for_module, or set sampler=rllib."
            )
    has_loss = type(algorithm).loss is not Algorithm.loss
    bases = (ColumnLearner, *([users] if users else []), _AlgorithmLoss if has_loss else _AmendedLoss, stock)
    attributes = {"algorithm": algorithm, "specs": specs, "overlap": overlap, "is_subclassed": bool(users)}
    attributes["own_device"] = device
    return type(f"{type(algorithm).__name__}Learner", tuple(dict.fromkeys(bases)), attributes)

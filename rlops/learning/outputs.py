"""A module's outputs for one minibatch, each computed when a loss first asks for it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rlops.models.network import ModuleNetwork
from rlops.sampling.distributions import apply_mask

_LOGITS = ("action_dist_inputs", "target_network_action_dist_inputs")
_NEXT_VALUES = ("qf_next_preds", "qf_target_next_preds")


class ModuleOutputs(Mapping[str, Any]):
    """The result of `forward_train`, with the critic's values and the target policy's logits beside it.

    A default module gives the usual entries one by one, which spares it the rest of `forward_train`.
    """

    def __init__(
        self, network: ModuleNetwork, batch: dict[str, Any], known: dict[str, Any], masked: bool = True
    ) -> None:
        """Views of one minibatch share `known`. With `masked`, illegal actions score -1e9."""
        self._network, self._batch, self._known, self._masked = network, batch, known, masked

    def __getitem__(self, key: str) -> Any:
        network, batch, known = self._network, self._batch, self._known
        if key not in known and key in network.shortcuts:
            known[key] = _in_float32(network.shortcuts[key](batch))
        if key not in known:
            self._run_module()
        if key == "vf_preds" and key not in known:
            values = network.module.compute_values(batch, embeddings=known.get("embeddings"))
            known[key] = _in_float32(values).reshape(known["action_dist_inputs"].shape[:-1])
        if key == "target_network_action_dist_inputs" and key not in known:
            known[key] = _in_float32(network.module.forward_target(batch)[key])
        if self._masked and key in _LOGITS:
            return apply_mask(known[key], batch.get("action_mask"))
        if self._masked and key in _NEXT_VALUES and "next_action_mask" in batch:
            # After an episode's end nothing need be legal.
            legal = batch["next_action_mask"]
            return apply_mask(known[key], legal | ~legal.any(1, keepdim=True))
        return known[key]

    def __iter__(self) -> Iterator[str]:
        self._run_module()
        return iter([key for key in self._known if key != ""])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, key: object) -> bool:
        self._run_module()
        return key in self._known

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._network.shortcuts or key in self else default

    def __or__(self, other: Mapping[str, Any]) -> "ModuleOutputs":
        return ModuleOutputs(self._network, self._batch, {**self._known, **other}, self._masked)

    def _run_module(self) -> None:
        # The empty key marks that it has run.
        if "" not in self._known:
            self._known[""] = None
            for key, value in self._network.forward_train(self._batch).items():
                self._known.setdefault(key, _in_float32(value))


def _in_float32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value

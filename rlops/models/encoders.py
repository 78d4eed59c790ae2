"""An encoder for each part of a Dict or Tuple, put into RLlib's default modules through their catalogs."""

from dataclasses import dataclass
from typing import Any

import torch
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.columns import Columns as Key
from ray.rllib.core.models.base import ENCODER_OUT, Encoder
from ray.rllib.core.models.configs import ModelConfig, RecurrentEncoderConfig
from ray.rllib.core.models.torch.base import TorchModel
from ray.rllib.core.models.torch.primitives import TorchCNN, TorchMLP
from torch import Tensor, nn

from rlops.envs.row_parts import as_image

_IMAGE_FEATURES = 256


@dataclass
class PartsEncoderConfig(ModelConfig):
    """RLlib's description of a `PartsEncoder`."""

    model: Any = None
    """The policy's `model_config`."""
    for_critic: bool = False

    @property
    def output_dims(self) -> tuple[int]:
        return (self.model["fcnet_hiddens"][-1],)

    def build(self, framework: str = "torch") -> "PartsEncoder":
        return PartsEncoder(self)


class PartsEncoder(TorchModel, Encoder):
    """[rows, size] to features: a CNN for each image, whose outputs join the vectors in the dense layers."""

    def __init__(self, config: PartsEncoderConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)
        model = config.model
        parts = [each for each in model["parts"] if config.for_critic or not each["critic_only"]]
        self._stacked = model.get("frame_stack", 1) > 1
        self._images = [(slice(*each["columns"]), each["image"]) for each in parts if each["image"]]
        self._vectors = [slice(*each["columns"]) for each in parts if not each["image"]]
        self.cnns = nn.ModuleList(self._cnn(shape, model["part_filters"]) for _, shape in self._images)
        inputs = sum(each.stop - each.start for each in self._vectors) + _IMAGE_FEATURES * len(self._images)
        self.net = TorchMLP(
            input_dim=inputs,
            hidden_layer_dims=model["fcnet_hiddens"],
            hidden_layer_activation=model["fcnet_activation"],
        )

    def features(self, rows: Tensor) -> Tensor:
        """What the dense layers read."""
        found = [rows[:, columns] for columns in self._vectors]
        for cnn, (columns, shape) in zip(self.cnns, self._images, strict=True):
            found.append(cnn(as_image(rows[:, columns].unflatten(1, shape), len(shape), self._stacked)))
        return found[0] if len(found) == 1 else torch.cat(found, dim=1)

    def _forward(self, inputs: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        return {ENCODER_OUT: self.net(self.features(inputs[Key.OBS]))}

    def _cnn(self, shape: list[int], filters: list[list[int]]) -> nn.Module:
        example = as_image(torch.zeros(1, *shape), len(shape), self._stacked)
        layers = TorchCNN(input_dims=example.shape[1:], cnn_filter_specifiers=filters, cnn_activation="relu")
        return nn.Sequential(
            layers, nn.Flatten(), nn.Linear(layers(example).numel(), _IMAGE_FEATURES), nn.ReLU()
        )


def _encoder_config(model: dict[str, Any], for_critic: bool) -> ModelConfig:
    parts = PartsEncoderConfig(model=model, for_critic=for_critic)
    if not model.get("use_lstm"):
        return parts
    return RecurrentEncoderConfig(
        recurrent_layer_type="lstm",
        hidden_dim=model["lstm_cell_size"],
        num_layers=1,
        batch_major=True,
        tokenizer_config=parts,
    )


class _PartsCatalog:
    """A mixin for one of RLlib's catalogs, whose module then acts through a `PartsEncoder`."""

    def __init__(self, observation_space: Any, action_space: Any, model_config_dict: dict[str, Any]) -> None:
        # The heads are sized by the last dense layer, which is the same as with RLlib's own encoder.
        super().__init__(observation_space, action_space, model_config_dict)  # type: ignore[call-arg]
        self.model = model_config_dict

    def build_encoder(self, framework: str) -> Any:
        return _encoder_config(self.model, for_critic=False).build(framework)


class ActorCriticPartsCatalog(_PartsCatalog, PPOCatalog):
    """For PPO and APPO."""

    def build_actor_critic_encoder(self, framework: str) -> Any:
        self.actor_critic_encoder_config.base_encoder_config = _encoder_config(self.model, for_critic=False)
        encoder = super().build_actor_critic_encoder(framework)
        if getattr(encoder, "critic_encoder", None):
            encoder.critic_encoder = _encoder_config(self.model, for_critic=True).build(framework)
        return encoder


class DQNPartsCatalog(_PartsCatalog, DQNCatalog):
    """For DQN."""


class SACPartsCatalog(_PartsCatalog, SACCatalog):
    """For SAC, whose critics stay RLlib's, and read the whole row."""

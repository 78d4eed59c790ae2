"""RLlib's default modules, or the user's own, for a policy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.core.rl_module.apis import QNetAPI, TargetNetworkAPI, ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn

from rlops.config.policies import network_of
from rlops.config.schema import Config
from rlops.config.targets import load_target
from rlops.envs.contract import AgentSpec
from rlops.envs.spaces import ActionCodec
from rlops.errors import ConfigError
from rlops.models.policy_set import PolicySpec
from rlops.sampling.columns import Arrays, to_arrays
from rlops.sampling.distributions import Distribution, EpsilonGreedy, SquashedGaussian, scored_distribution


@dataclass(frozen=True)
class ModuleFamily:
    """A kind of RLModule: RLlib's default one, what a user's must subclass, and how its outputs are read."""

    default: type
    bases: tuple[type, ...]
    distribution: Callable[[ActionCodec], Distribution]

    @property
    def is_actor_critic(self) -> bool:
        return ValueFunctionAPI in self.bases


# A checkpoint names a family and never an algorithm's class, so a policy acts without what trained it.
FAMILIES = {
    "ppo": ModuleFamily(DefaultPPOTorchRLModule, (TorchRLModule, ValueFunctionAPI), scored_distribution),
    "appo": ModuleFamily(
        DefaultAPPOTorchRLModule, (TorchRLModule, ValueFunctionAPI, TargetNetworkAPI), scored_distribution
    ),
    "dqn": ModuleFamily(
        DefaultDQNTorchRLModule, (TorchRLModule, QNetAPI, TargetNetworkAPI), EpsilonGreedy.of
    ),
    "sac": ModuleFamily(DefaultSACTorchRLModule, (DefaultSACTorchRLModule,), SquashedGaussian.of),
}


def policy_spec(config: Config, name: str, agent: AgentSpec) -> PolicySpec:
    network = network_of(config, name)
    of_algorithm = config.algo.model_config(agent, network)
    model: dict[str, Any] = {"head_fcnet_hiddens": [], "vf_share_layers": False}
    if network.filters:
        _require_image(agent)
        model["conv_filters"] = [list(each) for each in network.filters]
        model["conv_activation"] = model["head_fcnet_activation"] = network.activation
        model["head_fcnet_hiddens"] = network.hidden
    else:
        model |= {"fcnet_hiddens": network.hidden, "fcnet_activation": network.activation}
    if network.cell_size:
        model |= {"use_lstm": True, "lstm_cell_size": network.cell_size, "max_seq_len": network.max_seq_len}
    return PolicySpec(config.algo.module_family, agent, model | of_algorithm | network.kwargs, network.target)


def _require_image(agent: AgentSpec) -> None:
    box = agent.observation.box
    if box is None or len(box.shape) not in (2, 3):
        raise ConfigError(
            f"policy=cnn needs one image, a Box of 2 or 3 axes, and the env has {agent.observation.space}. "
            "Use policy=mlp."
        )
    if agent.task_inputs:
        raise ConfigError(
            "tasks.observe=true cannot add the task to an image. Use policy=mlp, or turn it off."
        )


def module_spec(spec: PolicySpec) -> RLModuleSpec:
    shape = spec.module_input(torch.zeros(spec.agent.size)).shape
    return RLModuleSpec(
        module_class=_module_class(spec),
        observation_space=spaces.Box(-np.inf, np.inf, tuple(shape)),
        action_space=spec.agent.action.policy_space,
        model_config=spec.model_config,
    )


def _module_class(spec: PolicySpec) -> type:
    if spec.target is None:
        return FAMILIES[spec.algo].default
    found = load_target(spec.target, "policy.target")
    for needed in FAMILIES[spec.algo].bases:
        if not (isinstance(found, type) and issubclass(found, needed)):
            raise ConfigError(
                f"policy.target={spec.target}: for algo={spec.algo}, subclass RLlib's {needed.__name__}."
            )
    return found


def first_weights(spec: PolicySpec) -> Arrays:
    """Drawn from torch's global generator."""
    module = module_spec(spec).build()
    if spec.target is None and FAMILIES[spec.algo].is_actor_critic:
        _initialise_orthogonally(module)
    return to_arrays(module.state_dict())


def _initialise_orthogonally(module: Any) -> None:
    """As PPO's reference implementations do. The small last layer makes the first policy near uniform."""
    layers = {name: each for name, each in module.named_modules() if isinstance(each, nn.Linear | nn.Conv2d)}
    last = {name.partition(".")[0]: name for name in layers}
    for name, layer in layers.items():
        nn.init.orthogonal_(layer.weight, {last["pi"]: 0.01, last["vf"]: 1.0}.get(name, math.sqrt(2)))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)

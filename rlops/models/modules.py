"""RLlib's default modules, or the user's own, for a policy."""

import math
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
from torch import Tensor, nn

from rlops.config.algos import DQNConfig, SACConfig
from rlops.config.policies import network_of
from rlops.config.schema import Config
from rlops.config.targets import load_target
from rlops.envs.contract import AgentSpec
from rlops.errors import ConfigError
from rlops.models.policy_set import PolicySpec
from rlops.sampling.columns import Arrays, to_arrays

_DEFAULTS = {
    "ppo": DefaultPPOTorchRLModule,
    "appo": DefaultAPPOTorchRLModule,
    "dqn": DefaultDQNTorchRLModule,
    "sac": DefaultSACTorchRLModule,
}
_NEEDS = {
    "ppo": (TorchRLModule, ValueFunctionAPI),
    "appo": (TorchRLModule, ValueFunctionAPI, TargetNetworkAPI),
    "dqn": (TorchRLModule, QNetAPI, TargetNetworkAPI),
    "sac": (DefaultSACTorchRLModule,),
}
_MOST_CHANNELS_FIRST = 4


def policy_spec(config: Config, name: str, agent: AgentSpec) -> PolicySpec:
    _require_fit(config, name, agent)
    network, algo = network_of(config, name), config.algo
    model: dict[str, Any] = {"head_fcnet_hiddens": [], "vf_share_layers": False}
    if network.filters:
        model["conv_filters"] = [list(each) for each in network.filters]
        model["conv_activation"] = model["head_fcnet_activation"] = network.activation
        model["head_fcnet_hiddens"] = network.hidden
    else:
        model |= {"fcnet_hiddens": network.hidden, "fcnet_activation": network.activation}
    if network.cell_size:
        model |= {"use_lstm": True, "lstm_cell_size": network.cell_size, "max_seq_len": network.max_seq_len}
    if isinstance(algo, DQNConfig):
        model |= {"double_q": algo.double_q, "dueling": algo.dueling, "epsilon": algo.epsilon}
        model |= {
            key: algo.rllib.get(key, value)
            for key, value in (("num_atoms", 1), ("v_min", -10), ("v_max", 10))
        }
    elif isinstance(algo, SACConfig):
        model["twin_q"] = algo.twin_q
        # The critics join observation and action in these layers, which would otherwise be 2 x 256.
        model |= {"fusionnet_hiddens": network.hidden[-1:], "fusionnet_activation": network.activation}
    else:
        # RLlib's head with a free standard deviation cannot take a time axis.
        model["free_log_std"] = not agent.action.choices and not network.cell_size
    return PolicySpec(algo.name, agent, model | network.kwargs, network.target)


def _require_fit(config: Config, name: str, agent: AgentSpec) -> None:
    action, box = agent.action, agent.observation.box
    if config.algo.name == "dqn" and not isinstance(action.space, spaces.Discrete):
        raise ConfigError(f"algo=dqn needs Discrete actions, and the env has {action.space}. Use algo=ppo.")
    if config.algo.name == "sac" and (action.choices or not action.bounded):
        raise ConfigError(
            f"algo=sac needs a bounded Box of actions, and the env has {action.space}. Use algo=ppo."
        )
    if network_of(config, name).filters:
        if box is None or len(box.shape) not in (2, 3):
            raise ConfigError(
                "policy=cnn needs one image, a Box of 2 or 3 axes, "
                f"and the env has {agent.observation.space}. "
                "Use policy=mlp."
            )
        if agent.task_inputs:
            raise ConfigError(
                "tasks.observe=true cannot add the task to an image. Use policy=mlp, or turn it off."
            )


def module_input(spec: PolicySpec, obs: Tensor) -> Tensor:
    """[..., size] rows as the module takes them: floats, and images with their channels last."""
    if obs.dtype == torch.uint8:
        obs = obs / 255
    box, is_cnn = spec.agent.observation.box, "conv_filters" in spec.model_config
    if box is None or spec.agent.task_inputs or not (is_cnn or spec.target):
        return obs
    obs = obs.unflatten(-1, box.shape or (1,))
    if is_cnn and len(box.shape) == 2:
        return obs[..., None]
    return obs.movedim(-3, -1) if is_cnn and box.shape[0] <= _MOST_CHANNELS_FIRST < box.shape[2] else obs


def module_spec(spec: PolicySpec) -> RLModuleSpec:
    shape = module_input(spec, torch.zeros(spec.agent.size)).shape
    return RLModuleSpec(
        module_class=_module_class(spec),
        observation_space=spaces.Box(-np.inf, np.inf, tuple(shape)),
        action_space=spec.agent.action.policy_space,
        model_config=spec.model_config,
    )


def _module_class(spec: PolicySpec) -> type:
    if spec.target is None:
        return _DEFAULTS[spec.algo]
    found = load_target(spec.target, "policy.target")
    for needed in _NEEDS[spec.algo]:
        if not (isinstance(found, type) and issubclass(found, needed)):
            raise ConfigError(
                f"policy.target={spec.target}: for algo={spec.algo}, subclass RLlib's {needed.__name__}."
            )
    return found


def first_weights(spec: PolicySpec) -> Arrays:
    """Drawn from torch's global generator."""
    module = module_spec(spec).build()
    if spec.target is None and spec.algo in ("ppo", "appo"):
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

"""RLlib's default modules, or the user's own, for a policy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
from rlops.config.schema import Config, PolicyConfig
from rlops.config.targets import load_target
from rlops.config.yaml_files import group_defaults
from rlops.envs.actions import ActionCodec
from rlops.envs.contract import AgentSpec
from rlops.envs.row_parts import parts_of_row, require_image
from rlops.errors import ConfigError
from rlops.models.encoders import ActorCriticPartsCatalog, DQNPartsCatalog, SACPartsCatalog
from rlops.models.policy_set import PolicySpec
from rlops.sampling.columns import Arrays, to_arrays
from rlops.sampling.distributions import Distribution, EpsilonGreedy, SquashedGaussian, scored_distribution


@dataclass(frozen=True)
class ModuleFamily:
    """A kind of RLModule: RLlib's default one, what a user's must subclass, and how its outputs are read."""

    default: type
    bases: tuple[type, ...]
    distribution: Callable[[ActionCodec], Distribution]
    parts_catalog: type
    has_cnn: bool = True

    @property
    def is_actor_critic(self) -> bool:
        return ValueFunctionAPI in self.bases


# A checkpoint names a family and never an algorithm's class, so a policy acts without what trained it.
FAMILIES = {
    "ppo": ModuleFamily(
        DefaultPPOTorchRLModule,
        (TorchRLModule, ValueFunctionAPI),
        scored_distribution,
        ActorCriticPartsCatalog,
    ),
    "appo": ModuleFamily(
        DefaultAPPOTorchRLModule,
        (TorchRLModule, ValueFunctionAPI, TargetNetworkAPI),
        scored_distribution,
        ActorCriticPartsCatalog,
    ),
    "dqn": ModuleFamily(
        DefaultDQNTorchRLModule, (TorchRLModule, QNetAPI, TargetNetworkAPI), EpsilonGreedy.of, DQNPartsCatalog
    ),
    "sac": ModuleFamily(
        DefaultSACTorchRLModule,
        (DefaultSACTorchRLModule,),
        SquashedGaussian.of,
        SACPartsCatalog,
        has_cnn=False,
    ),
}


def policy_spec(config: Config, name: str, agent: AgentSpec, by_parts: bool = True) -> PolicySpec:
    network = network_of(config, name)
    of_algorithm = config.algo.model_config(agent, network)
    model: dict[str, Any] = {"head_fcnet_hiddens": [], "vf_share_layers": False}
    model |= (of_parts := _parts_config(config, network, agent) if by_parts or network.target else {})
    if config.env.frame_stack > 1:
        model["frame_stack"] = config.env.frame_stack
    if network.filters and not of_parts:
        require_image(agent, config.env.frame_stack > 1)
        model["conv_filters"] = [list(each) for each in network.filters]
        model["conv_activation"] = model["head_fcnet_activation"] = network.activation
        model["head_fcnet_hiddens"] = network.hidden
    else:
        model |= {"fcnet_hiddens": network.hidden, "fcnet_activation": network.activation}
    if network.cell_size:
        model |= {"use_lstm": True, "lstm_cell_size": network.cell_size, "max_seq_len": network.max_seq_len}
    return PolicySpec(config.algo.module_family, agent, model | of_algorithm | network.kwargs, network.target)


def _parts_config(config: Config, network: PolicyConfig, agent: AgentSpec) -> dict[str, Any]:
    """The entries of `model_config` for a module that reads an observation part by part; else none."""
    scales = not config.env.normalize_obs
    if network.target:
        if not getattr(load_target(network.target, "policy.target"), "nested_observations", False):
            return {}
        if agent.task_inputs and (not scales or not isinstance(agent.observation.space, spaces.Dict)):
            raise ConfigError(
                f"policy.target={network.target} has nested_observations, "
                "where tasks.observe=true adds the key "
                "`task`. That needs a Dict observation, and env.normalize_obs=false."
            )
        return {"nested_observations": True, "scales_pixels": scales}
    has_cnn = FAMILIES[config.algo.module_family].has_cnn
    parts = parts_of_row(agent, network, config.env.frame_stack > 1, scales, has_cnn)
    if not parts or (network.filters and not any(part["image"] for part in parts)):
        return {}
    if network.kwargs.get("vf_share_layers") and any(part["critic_only"] for part in parts):
        raise ConfigError(
            "policy.kwargs.vf_share_layers=true gives the critic the actor's encoder, "
            "which policy.critic_only "
            "keeps parts from. Turn it off, or set 'policy.critic_only=[]'."
        )
    filters = network.filters or group_defaults("policy", "cnn")["filters"]
    return {"parts": parts, "part_filters": [list(each) for each in filters]}


def module_spec(spec: PolicySpec) -> RLModuleSpec:
    return RLModuleSpec(
        module_class=_module_class(spec),
        observation_space=spec.module_space(),
        action_space=spec.agent.action.policy_space,
        model_config=spec.model_config,
        catalog_class=FAMILIES[spec.algo].parts_catalog if "parts" in spec.model_config else None,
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

"""An RLModule as the sampler's network."""

import math
from collections.abc import Callable
from typing import Any

import torch
import tree
from gymnasium import spaces
from ray.rllib.core.columns import Columns as Key
from torch import Tensor

from rlops.errors import ConfigError
from rlops.models.dense import dense
from rlops.models.modules import module_input, module_spec
from rlops.models.policy_set import PolicySpec, SavedPolicy
from rlops.sampling.columns import Arrays, to_tensors
from rlops.sampling.distributions import distribution_for
from rlops.sampling.policy import Policy


class ModuleNetwork:
    def __init__(self, spec: PolicySpec, module: Any) -> None:
        self.spec = spec
        self.module = module
        self._state_layout = module.get_initial_state()
        self._state_shapes = [tuple(each.shape) for each in tree.flatten(self._state_layout)]
        self.initial_state: Tensor | None = None
        if self._state_shapes:
            self.initial_state = torch.cat(
                [torch.as_tensor(each).flatten() for each in tree.flatten(self._state_layout)]
            )
        # The public methods walk the whole module to set its mode, which the default ones do not heed.
        self._forward_inference = module.forward_inference if spec.target else module._forward_inference
        self.forward_train = module.forward_train if spec.target else module._forward_train
        self._actor = self._critic = None
        is_plain = spec.target is None and not self._state_shapes and "conv_filters" not in spec.model_config
        if is_plain and spec.algo in ("ppo", "appo") and hasattr(module.encoder, "actor_encoder"):
            # RLlib's forward also runs the critic, behind enough wrappers to double a small network's time.
            self._actor = _actor_of(module)
            self._critic = dense([*module.encoder.critic_encoder.net.mlp, *module.vf.net.mlp])

    def outputs(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self._actor is not None:
            return self._actor(module_input(self.spec, obs)), None
        if self.spec.algo == "dqn":
            return self.module.compute_q_values(self.batch(obs, None))["qf_preds"], None
        if state is None:
            return self._forward_inference(self.batch(obs, None))[Key.ACTION_DIST_INPUTS], None
        result = self._forward_inference(self.batch(obs[:, None], state))
        parts = [each.flatten(1) for each in tree.flatten(result[Key.STATE_OUT])]
        return result[Key.ACTION_DIST_INPUTS][:, 0], torch.cat(parts, dim=1)

    def values(self, obs: Tensor, state: Tensor | None) -> Tensor:
        if self._critic is not None:
            return self._critic(module_input(self.spec, obs))[:, 0]
        return self.module.compute_values(self.batch(obs if state is None else obs[:, None], state)).reshape(
            -1
        )

    def outputs_and_values(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """For training. With a state, `obs` is [B, T, size] and the state is each sequence's first."""
        if self._actor is not None:
            return self.outputs(obs, None)[0], self.values(obs, None)
        batch = self.batch(obs, state)
        result = self.forward_train(batch)
        values = self.module.compute_values(batch, embeddings=result.get(Key.EMBEDDINGS))
        return result[Key.ACTION_DIST_INPUTS], values.reshape(obs.shape[:-1])

    def batch(self, obs: Tensor, state: Tensor | None) -> dict[str, Any]:
        """As the module takes it."""
        batch: dict[str, Any] = {Key.OBS: module_input(self.spec, obs)}
        if state is not None:
            parts = state.split([math.prod(shape) for shape in self._state_shapes], dim=1)
            shaped = [
                part.unflatten(1, shape).contiguous()
                for part, shape in zip(parts, self._state_shapes, strict=True)
            ]
            batch[Key.STATE_IN] = tree.unflatten_as(self._state_layout, shaped)
        return batch

    def move_to(self, device: torch.device) -> None:
        self.module.to(device)
        if self.initial_state is not None:
            self.initial_state = self.initial_state.to(device)

    def load(self, weights: Arrays) -> None:
        self.module.load_state_dict(to_tensors(weights))


def _actor_of(module: Any) -> Callable[[Tensor], Tensor]:
    head = module.pi
    layers = dense([*module.encoder.actor_encoder.net.mlp, *head.net.mlp])
    if not isinstance(module.action_space, spaces.Box):
        return layers
    limit = float(head.log_std_clip_param)

    def gaussian(obs: Tensor) -> Tensor:
        outputs = layers(obs)
        if hasattr(head, "log_std"):
            return torch.cat([outputs, head.log_std.clamp(-limit, limit).expand_as(outputs)], dim=1)
        mean, log_std = outputs.chunk(2, dim=1)
        return torch.cat([mean, log_std.clamp(-limit, limit)], dim=1)

    return gaussian


def make_policy(saved: SavedPolicy) -> Policy:
    """Ready to act, on the CPU."""
    spec = saved.spec
    with torch.random.fork_rng(devices=[]):
        network = ModuleNetwork(spec, module_spec(spec).build().eval().requires_grad_(False))
    network.load(saved.weights)
    policy = Policy(network, distribution_for(spec.algo, spec.agent.action), saved.moments)
    if spec.target:
        _require_known_outputs(policy, network)
    return policy


def _require_known_outputs(policy: Policy, network: ModuleNetwork) -> None:
    spec = network.spec
    own_class = getattr(network.module, "action_dist_cls", None)
    try:
        width = network.outputs(torch.zeros(2, spec.agent.size), policy.initial_state(2))[0].shape[-1]
    except KeyError:
        width = 0
    if width != policy.distribution.width or (own_class and not own_class.__module__.startswith("ray.")):
        raise ConfigError(
            f"policy.target={spec.target} must return {policy.distribution.width} action_dist_inputs for "
            f"RLlib's usual distribution over {spec.agent.action.space}; it returns {width}."
        )

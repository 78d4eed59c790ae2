"""A run's policies as plain data, and their two files in a checkpoint. Neither names a class of ours."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rlops.config.policies import network_of
from rlops.config.schema import Config
from rlops.envs.contract import AgentSpec
from rlops.envs.spaces import space_from_json, space_to_json
from rlops.runs.folder import require_format, write_json
from rlops.sampling.columns import Arrays, to_arrays, to_tensors
from rlops.sampling.policy import Moments

FORMAT_VERSION = 1
_DESCRIPTION = "policies.json"
_TENSORS = "policies.pt"
_MAX_CHANNELS_FIRST = 4


@dataclass(frozen=True)
class PolicySpec:
    """All that it takes to build a policy's RLModule."""

    algo: str
    """The module's family: a key of `modules.FAMILIES`."""
    agent: AgentSpec
    model_config: dict[str, Any]
    target: str | None = None
    """The user's own RLModule."""

    def module_input(self, obs: torch.Tensor) -> torch.Tensor:
        """[..., size] rows as the module takes them: floats, and images with their channels last."""
        if obs.dtype == torch.uint8:
            obs = obs / 255
        box, is_cnn = self.agent.observation.box, "conv_filters" in self.model_config
        if box is None or self.agent.task_inputs or not (is_cnn or self.target):
            return obs
        obs = obs.unflatten(-1, box.shape or (1,))
        if is_cnn and len(box.shape) == 2:
            return obs[..., None]
        return obs.movedim(-3, -1) if is_cnn and box.shape[0] <= _MAX_CHANNELS_FIRST < box.shape[2] else obs


@dataclass(frozen=True)
class SavedPolicy:
    """One policy as plain data: its spec, weights and observation statistics."""

    spec: PolicySpec
    weights: Arrays
    """The RLModule's state dict, without target networks."""
    moments: Moments | None = None
    frozen: bool = False
    masked: bool = False
    """The env has given it action masks."""


@dataclass(frozen=True)
class PolicySet:
    """A run's policies by name, and which of them acts for each agent."""

    policies: dict[str, SavedPolicy]
    assignment: dict[str, str]
    """Each agent's policy."""
    multi_agent: bool
    tasks: tuple[str, ...] = ()
    """The pool's names, in the order of the one-hot input."""

    @property
    def trained(self) -> list[str]:
        return [name for name, policy in self.policies.items() if not policy.frozen]

    def with_changes(self, field: str, values: dict[str, Any]) -> "PolicySet":
        """With one field of the named policies replaced."""
        changed = {name: replace(self.policies[name], **{field: value}) for name, value in values.items()}
        return replace(self, policies=self.policies | changed)


def write_policy_set(policy_set: PolicySet, folder: Path) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        "assignment": policy_set.assignment,
        "multi_agent": policy_set.multi_agent,
        "tasks": policy_set.tasks,
        "policies": {name: _describe(policy) for name, policy in policy_set.policies.items()},
    }
    write_json(folder / _DESCRIPTION, description)
    tensors: dict[str, Any] = {}
    for name, policy in policy_set.policies.items():
        tensors[name] = {"weights": to_tensors(policy.weights)}
        if moments := policy.moments:
            tensors[name]["moments"] = {key: torch.tensor(value) for key, value in vars(moments).items()}
    save_tensors(tensors, folder / _TENSORS)


def read_policy_set(folder: Path, config: Config | None = None) -> PolicySet:
    """`folder` is a checkpoint. A `config` says where the file of the user's own RLModule is now."""
    description = json.loads((folder / _DESCRIPTION).read_bytes())
    require_format(folder / _DESCRIPTION, description.get("format_version"), FORMAT_VERSION)
    tensors = load_tensors(folder / _TENSORS)
    policies = {}
    for name, entry in description["policies"].items():
        spaces = (space_from_json(entry[key]) for key in ("observation_space", "action_space"))
        agent = AgentSpec(name, next(spaces), next(spaces), entry["task_inputs"])
        target = entry["target"]
        if target and config and not entry["frozen"]:
            target = network_of(config, name).target or target
        moments = None
        if saved := tensors[name].get("moments"):
            moments = Moments(int(saved["count"]), saved["mean"].numpy(), saved["variance"].numpy())
        spec = PolicySpec(entry["algo"], agent, entry["model_config"], target)
        policies[name] = SavedPolicy(
            spec, to_arrays(tensors[name]["weights"]), moments, entry["frozen"], entry["masked"]
        )
    return PolicySet(
        policies, description["assignment"], description["multi_agent"], tuple(description["tasks"])
    )


def save_tensors(data: Any, path: Path) -> None:
    # Through a Python file, so that a full disk raises OSError and not one of torch's internal errors.
    with path.open("wb") as file:
        try:
            torch.save(data, file)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load_tensors(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def _describe(policy: SavedPolicy) -> dict[str, Any]:
    spec = policy.spec
    return {
        "algo": spec.algo,
        "observation_space": space_to_json(spec.agent.observation.space),
        "action_space": space_to_json(spec.agent.action.space),
        "task_inputs": spec.agent.task_inputs,
        "model_config": spec.model_config,
        "target": spec.target,
        "frozen": policy.frozen,
        "masked": policy.masked,
    }

"""Gives an env's agents their policies: new ones, those of an earlier run, or a checkpoint's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rlops.config.policies import map_agents
from rlops.config.schema import Config, NamedPolicyConfig
from rlops.envs.build import same_weights
from rlops.envs.contract import AgentSpec
from rlops.errors import ConfigError, did_you_mean
from rlops.models.modules import first_weights, policy_spec
from rlops.models.policy_set import PolicySet, SavedPolicy
from rlops.sampling.policy import Moments


def new_policy_set(
    config: Config, agents: Sequence[AgentSpec], multi_agent: bool, policy_set_of: Callable[[str], PolicySet]
) -> PolicySet:
    """`policy_set_of` opens the run that a policy's `load` names."""
    assignment = map_agents(config, [agent.name for agent in agents])
    policies: dict[str, SavedPolicy] = {}
    with same_weights(config.seed):
        for agent in agents:
            name = assignment[agent.name]
            if name not in policies:
                policies[name] = _new_policy(config, name, agent, policy_set_of)
    policy_set = PolicySet(policies, assignment, multi_agent, tuple(config.tasks.pool))
    require_fit(policy_set, agents)
    return policy_set


def require_fit(policy_set: PolicySet, agents: Sequence[AgentSpec]) -> None:
    for agent in agents:
        if agent.name not in policy_set.assignment:
            raise ConfigError(
                f"The env has the agent {agent.name}, and the run has policies for "
                f"{', '.join(policy_set.assignment)} alone. Use an env with those agents."
            )
        name = policy_set.assignment[agent.name]
        expected = policy_set.policies[name].spec.agent
        if not expected.fits(agent):
            raise ConfigError(
                f"The policy {name} does not fit the env's {agent.name}.\n  policy: {expected}\n  env: "
                f"   {agent}\n"
                "Use an env with the policy's spaces, "
                "and share a policy only between agents with equal spaces."
            )


def _new_policy(
    config: Config, name: str, agent: AgentSpec, policy_set_of: Callable[[str], PolicySet]
) -> SavedPolicy:
    entry = config.policies.get(name, NamedPolicyConfig())
    earlier = _earlier_policy(name, entry, policy_set_of(entry.load)) if entry.load else None
    if earlier and entry.frozen:
        # It keeps its own algorithm and network.
        return replace(earlier, frozen=True)
    spec = policy_spec(config, name, agent)
    moments = Moments.empty(agent.size) if config.env.normalize_obs else None
    fresh = SavedPolicy(spec, first_weights(spec), moments, entry.frozen)
    if earlier is None:
        return fresh
    if _shape_of(earlier) != _shape_of(fresh):
        raise ConfigError(
            f"policies.{name}.load={entry.load} was trained with another algorithm, "
            "network or env.normalize_obs: "
            f"{earlier.spec.algo}, {earlier.spec.model_config}. Match them, "
            f"or set policies.{name}.frozen=true."
        )
    return replace(fresh, weights=earlier.weights, moments=earlier.moments)


def _shape_of(policy: SavedPolicy) -> object:
    activations = {key: value for key, value in policy.spec.model_config.items() if "activation" in key}
    return {key: each.shape for key, each in policy.weights.items()}, activations, policy.moments is None


def _earlier_policy(name: str, entry: NamedPolicyConfig, policy_set: PolicySet) -> SavedPolicy:
    wanted = entry.load_policy or (next(iter(policy_set.policies)) if len(policy_set.policies) == 1 else name)
    if wanted not in policy_set.policies:
        raise ConfigError(
            f"policies.{name}.load={entry.load} has no policy {wanted}. "
            f"Name one in policies.{name}.load_policy. " + did_you_mean(wanted, policy_set.policies)
        )
    return policy_set.policies[wanted]

"""Which policy acts for which agent, and with what network."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase

from rlops.config.schema import Config, PolicyConfig
from rlops.config.tree import merged
from rlops.config.validation import validate
from rlops.config.yaml_files import group_defaults
from rlops.errors import ConfigError


def network_of(config: Config, policy_name: str) -> PolicyConfig:
    return _with_algorithms_module(config, _configured_network(config, policy_name))


def _with_algorithms_module(config: Config, network: PolicyConfig) -> PolicyConfig:
    target = network.target or config.algo.module_target
    return network if target == network.target else replace(network, target=target)


def _configured_network(config: Config, policy_name: str) -> PolicyConfig:
    entry = config.policies.get(policy_name)
    if entry is None or not entry.network:
        return config.policy
    path = ("policies", policy_name, "network")
    network = validate(PolicyConfig, merged(asdict(config.policy), entry.network), path)
    if network.name == config.policy.name:
        return network
    return validate(PolicyConfig, merged(group_defaults("policy", network.name), entry.network), path)


def networks(config: Config) -> dict[str, PolicyConfig]:
    """Every network that the config describes, by the key that sets it."""
    own = [name for name, entry in config.policies.items() if entry.network]
    common = _with_algorithms_module(config, config.policy)
    return {"policy": common} | {f"policies.{name}.network": network_of(config, name) for name in own}


def has_central_critic(config: Config) -> bool:
    return any(network.critic == "central" for network in networks(config).values())


def recurrent_choices(config: Config) -> list[str]:
    """The overrides that choose a network with memory, for messages."""
    names = {key: network.name for key, network in networks(config).items() if network.cell_size}
    return [f"{key}={name}" if key == "policy" else f"{key}.name={name}" for key, name in names.items()]


def map_agents(config: Config, agents: Sequence[str]) -> dict[str, str]:
    """Each agent's policy. An agent that no entry of `policies` matches gets one of its own."""
    listing = f"The env's agents are: {', '.join(agents)}."
    mapping: dict[str, str] = {}
    for name, entry in config.policies.items():
        for pattern in entry.agents or [name]:
            matched = [agent for agent in agents if agent == pattern or fnmatchcase(agent, pattern)]
            if not matched:
                raise ConfigError(f"policies.{name}.agents: {pattern} matches no agent. {listing}")
            for agent in matched:
                if mapping.setdefault(agent, name) != name:
                    raise ConfigError(
                        f"Agent {agent} is matched by both policies.{mapping[agent]} and policies.{name}. "
                        f"Narrow the `agents` of one. {listing}"
                    )
    for agent in agents:
        if agent not in mapping and agent in config.policies:
            raise ConfigError(
                f"policies.{agent} is named after an agent that it does not match. "
                f"Add {agent} to its `agents`, or rename it. {listing}"
            )
    mapping = {agent: mapping.get(agent, agent) for agent in agents}
    if all(name in config.policies and config.policies[name].frozen for name in mapping.values()):
        raise ConfigError(f"Every policy is frozen, so nothing would learn. Unfreeze one. {listing}")
    return mapping

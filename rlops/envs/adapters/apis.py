"""The APIs of envs that run one slot each (Gymnasium, PettingZoo, RLlib), behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gymnasium import Space

from rlops.envs.contract import SINGLE_AGENT
from rlops.errors import ConfigError

AgentSpaces = dict[Any, tuple[Space, Space]]
_ALL = "__all__"


class StepResult(NamedTuple):
    """What one env's reset or step gave. The mappings are by the env's own agent ids."""

    observations: Mapping[Any, Any]
    infos: Mapping[Any, Any]
    acting: Collection[Any]
    """Who acts next, unless they have ended."""
    rewards: Mapping[Any, Any] = {}
    terminated: Mapping[Any, Any] = {}
    truncated: Mapping[Any, Any] = {}
    done: bool = False
    """The episode has ended for every agent."""


class EnvAdapter(ABC):
    """One user env, of any API, with its observations, actions and rewards in dicts by agent."""

    multi_agent = True

    def __init__(self, env: Any) -> None:
        self.env = env

    def spaces(self) -> AgentSpaces:
        """The observation and action space of every agent that may ever appear."""
        env = self.env
        return {
            agent: (env.observation_space(agent), env.action_space(agent))
            for agent in self._possible_agents()
        }

    def _possible_agents(self) -> list[Any]:
        for name in ("possible_agents", "agents", "observation_spaces"):
            if agents := getattr(self.env, name, None):
                return list(agents)
        raise ConfigError(
            f"{type(self.env).__name__} must list every agent that may appear in possible_agents."
        )

    @abstractmethod
    def reset(self, seed: int | None) -> StepResult: ...

    @abstractmethod
    def step(self, actions: dict[Any, Any], last: bool) -> StepResult:
        """`last`: the time limit ends the episode here, so every agent needs an observation."""

    def _reset_pair(self, seed: int | None) -> tuple[Any, Any]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise old_api(self.env, "reset() must return (observation, info)")
        return result

    def _step_five(self, action: Any) -> tuple[Any, ...]:
        result = self.env.step(action)
        if len(result) != 5:
            raise old_api(self.env, "step() must return (observation, reward, terminated, truncated, info)")
        return result


def old_api(env: Any, rule: str) -> ConfigError:
    return ConfigError(
        f"{type(env).__name__} follows the old gym API: {rule}. Update it, or wrap it with shimmy."
    )


class GymAdapter(EnvAdapter):
    """The adapter of a Gymnasium Env, which has one agent."""

    multi_agent = False
    _ACTING = (SINGLE_AGENT,)

    def spaces(self) -> AgentSpaces:
        return {SINGLE_AGENT: (self.env.observation_space, self.env.action_space)}

    def reset(self, seed: int | None) -> StepResult:
        observation, info = self._reset_pair(seed)
        return StepResult({SINGLE_AGENT: observation}, {SINGLE_AGENT: info}, self._ACTING)

    def step(self, actions: dict[Any, Any], last: bool) -> StepResult:
        observation, reward, terminated, truncated, info = self._step_five(actions[SINGLE_AGENT])
        common = {SINGLE_AGENT: observation}, {SINGLE_AGENT: info}, self._ACTING, {SINGLE_AGENT: reward}
        if terminated or truncated:
            return StepResult(*common, {SINGLE_AGENT: terminated}, {SINGLE_AGENT: truncated}, True)
        return StepResult(*common)


class ParallelEnvAdapter(EnvAdapter):
    """The adapter of a PettingZoo ParallelEnv."""

    def reset(self, seed: int | None) -> StepResult:
        observations, infos = self._reset_pair(seed)
        return StepResult(observations, infos, self.env.agents)

    def step(self, actions: dict[Any, Any], last: bool) -> StepResult:
        observations, rewards, terminated, truncated, infos = self._step_five(actions)
        # Many envs leave an agent that has ended in their list.
        remaining = [
            agent for agent in self.env.agents if not (terminated.get(agent) or truncated.get(agent))
        ]
        return StepResult(observations, infos, remaining, rewards, terminated, truncated, not remaining)


class AECEnvAdapter(EnvAdapter):
    """The adapter of a PettingZoo AECEnv. One step is one agent's move."""

    def reset(self, seed: int | None) -> StepResult:
        self.env.reset(seed=seed)
        agent = self.env.agent_selection
        return StepResult({agent: self.env.observe(agent)}, dict(self.env.infos), (agent,))

    def step(self, actions: dict[Any, Any], last: bool) -> StepResult:
        env = self.env
        env.step(actions[env.agent_selection])
        rewards, terminated, truncated = dict(env.rewards), dict(env.terminations), dict(env.truncations)
        infos = dict(env.infos)
        ended = {agent for agent in env.agents if terminated[agent] or truncated[agent]}
        observations = {agent: env.observe(agent) for agent in env.agents if last or agent in ended}
        while env.agents and env.agent_selection in ended:
            env.step(None)
        acting = (env.agent_selection,) if env.agents else ()
        observations.update({agent: env.observe(agent) for agent in acting})
        return StepResult(observations, infos, acting, rewards, terminated, truncated, not acting)


class MultiAgentEnvAdapter(EnvAdapter):
    """The adapter of an RLlib MultiAgentEnv: whoever gets an observation acts next."""

    def spaces(self) -> AgentSpaces:
        env, agents = self.env, self._possible_agents()
        return {agent: (env.get_observation_space(agent), env.get_action_space(agent)) for agent in agents}

    def reset(self, seed: int | None) -> StepResult:
        observations, infos = self._reset_pair(seed)
        return StepResult(observations, infos, observations.keys())

    def step(self, actions: dict[Any, Any], last: bool) -> StepResult:
        observations, rewards, terminated, truncated, infos = self._step_five(actions)
        done = bool(terminated.get(_ALL) or truncated.get(_ALL))
        if done and not terminated.get(_ALL):
            truncated = dict.fromkeys(self._possible_agents(), True)
        return StepResult(observations, infos, observations.keys(), rewards, terminated, truncated, done)


# By the name of a base class, so that neither PettingZoo nor Ray is imported.
_ADAPTERS: dict[str, type[EnvAdapter]] = {
    "MultiAgentEnv": MultiAgentEnvAdapter,
    "ParallelEnv": ParallelEnvAdapter,
    "AECEnv": AECEnvAdapter,
}


def adapter_class(env: Any) -> type[EnvAdapter] | None:
    """None for an object that has none of these APIs."""
    bases = {base.__name__ for base in type(env).__mro__}
    for name, adapter in _ADAPTERS.items():
        if name in bases:
            return adapter
    needed = ("reset", "step", "observation_space", "action_space")
    return GymAdapter if all(hasattr(env, name) for name in needed) else None

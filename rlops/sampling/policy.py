"""From encoded observations to actions. Training, evaluation and export all act through this."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Generator, Tensor

from rlops.envs.actions import ActionCodec
from rlops.envs.contract import SlotEnv
from rlops.sampling.distributions import Distribution, apply_mask
from rlops.sampling.moments import Moments, Normalizer, as_floats


class CriticInput:
    """Makes a central critic's rows: the agent's own, then the global state, then the agent as a one-hot."""

    def __init__(self, agents: list[str], normalized_columns: list[int]) -> None:
        self.agents = agents
        """In the order of the one-hot."""
        self.columns = normalized_columns
        self._normalizer: Normalizer | None = None

    def set_moments(self, moments: Moments | None, device: torch.device) -> None:
        self._normalizer = Normalizer(moments, device, self.columns) if moments else None

    def normalized_part(self, table: Tensor) -> Tensor:
        return table[:, self.columns]

    def join(self, obs: Tensor, table: Tensor, index: Tensor) -> Tensor:
        """`obs` is [..., size] and normalised. `index` is [..., 2]: a row of `table`, and the agent."""
        states = table[index[..., 0]]
        states = self._normalizer(states) if self._normalizer else as_floats(states)
        who = index[..., 1:] == torch.arange(len(self.agents), device=index.device)
        return torch.cat([as_floats(obs), states, who], dim=-1)


class Network(Protocol):
    """What a policy needs of its neural network.

    `obs` is [n, size], normalised or uint8. `state` is the [n, S] recurrent state, or None if there is none.
    """

    initial_state: Tensor | None
    """[S]"""

    def outputs(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The distribution's [n, width] inputs, and the next state."""

    def values(self, obs: Tensor, state: Tensor | None) -> Tensor:
        """[n]"""

    def move_to(self, device: torch.device) -> None: ...


class Decision(NamedTuple):
    """A policy's output for n observations: [n, ...] actions, [n, width] inputs and an [n, S] state."""

    actions: Tensor
    dist_inputs: Tensor
    state: Tensor | None
    """After the decision."""


class Policy:
    """A network with its observation normalisation and its action distribution."""

    def __init__(
        self,
        network: Network,
        distribution: Distribution,
        moments: Moments | None = None,
        action: ActionCodec | None = None,
        normalized_columns: list[int] | None = None,
        critic_input: CriticInput | None = None,
    ) -> None:
        """`action` is the codec that it was trained with, if that may differ from the env's."""
        self.action = action
        self.normalized_columns = normalized_columns
        self.network = network
        self.distribution = distribution
        self.critic_input = critic_input
        """Of a policy with a central critic."""
        self.explore: Callable[[Tensor, Generator], Tensor] | None = None
        """In training: the algorithm's choice of actions, in place of a sample of the distribution."""
        self.device = torch.device("cpu")
        self.set_moments(moments)
        self.set_global_moments(None)

    def set_global_moments(self, moments: Moments | None) -> None:
        self._global_moments = moments
        if self.critic_input:
            self.critic_input.set_moments(moments, self.device)

    def set_moments(self, moments: Moments | None) -> None:
        self.moments = moments
        self._normalizer = moments and Normalizer(moments, self.device, self.normalized_columns)

    def normalized_part(self, obs: Tensor) -> Tensor:
        """Returns the columns that its statistics describe."""
        assert self._normalizer
        return self._normalizer.select(obs)

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self.network.move_to(device)
        self.set_moments(self.moments)
        self.set_global_moments(self._global_moments)

    def normalize(self, obs: Tensor) -> Tensor:
        return self._normalizer(obs) if self._normalizer else obs

    def initial_state(self, count: int) -> Tensor | None:
        state = self.network.initial_state
        return None if state is None else state.expand(count, -1)

    def decide(
        self,
        obs: Tensor,
        mask: Tensor | None,
        state: Tensor | None,
        generator: Generator | None,
        global_state: tuple[Tensor, Tensor] | None = None,
    ) -> Decision:
        """Greedy without a generator. All tensors are on the policy's device.

        `global_state` is a table and an index into it. It moves a central critic's memory, and no action.
        """
        rows = self.normalize(obs)
        if global_state and self.critic_input:
            rows = self.critic_input.join(rows, *global_state)
        inputs, state = self.network.outputs(rows, state)
        inputs = apply_mask(inputs, mask)
        if generator is None:
            return Decision(self.distribution.greedy(inputs), inputs, state)
        return Decision((self.explore or self.distribution.sample)(inputs, generator), inputs, state)


class PolicyInput(NamedTuple):
    """A copy of what one policy observes: [B, size] observations, and a [B, choices] action mask if any."""

    obs: Tensor
    mask: Tensor | None
    global_state: Tensor | None = None
    """[N, size], for a central critic. All policies get the same tensor."""


class PolicyGroup:
    """One policy, the agents that it acts for, and their [B, S] recurrent state.

    Its batch has B = agents x slots entries, agent by agent.
    """

    def __init__(self, policy: Policy, agents: list[int], env: SlotEnv) -> None:
        self.policy = policy
        self.agents = agents
        self.state = policy.initial_state(len(agents) * env.slots)
        self.global_index: Tensor | None = None
        """[B, 2], if its critic reads the env's global state: each entry's slot and agent."""
        if env.global_state and (critic := policy.critic_input):
            names = [env.agents[agent].name for agent in agents]
            own = torch.tensor([critic.agents.index(name) for name in names])
            self.global_index = torch.cartesian_prod(own, torch.arange(env.slots)).flip(1).to(policy.device)

    def select(self, by_agent: Tensor) -> Tensor:
        """This group's [..., B] entries of an [..., A, N] tensor."""
        own = by_agent if len(self.agents) == by_agent.shape[-2] else by_agent[..., self.agents, :]
        return own.flatten(-2).to(self.policy.device)


class MultiAgentPolicy:
    """The policies of all of an env's agents, with one forward pass per policy. One agent is a case of it."""

    def __init__(
        self,
        env: SlotEnv,
        policies: Mapping[str, Policy],
        assignment: Mapping[str, str],
        generator: Generator | None,
    ) -> None:
        """`assignment` maps each agent's name to its policy's. Actions are greedy without a `generator`."""
        self._env = env
        self._generator = generator
        names = [assignment[agent.name] for agent in env.agents]
        self.groups = {
            name: PolicyGroup(
                policies[name], [index for index, each in enumerate(names) if each == name], env
            )
            for name in dict.fromkeys(names)
        }
        codecs = [(each.policy.action, env.agents[each.agents[0]].action) for each in self.groups.values()]
        self._conversions = [None if own is None else own.conversion_to(other) for own, other in codecs]

    def observe(self) -> list[PolicyInput]:
        """One input per group, from the env's current frame."""
        frame, inputs = self._env.frame, []
        masked, shared = frame.masked.tolist(), None
        for group in self.groups.values():
            device = group.policy.device
            obs = torch.cat([frame.obs[agent] for agent in group.agents]).to(device)
            has_mask = any(masked[agent] for agent in group.agents)
            mask = torch.cat([frame.mask[agent] for agent in group.agents]).to(device) if has_mask else None
            if group.global_index is None:
                inputs.append(PolicyInput(obs, mask))
                continue
            shared = frame.global_state.to(device, copy=True) if shared is None else shared
            inputs.append(PolicyInput(obs, mask, shared))
        return inputs

    def act(self, inputs: list[PolicyInput]) -> tuple[list[Tensor], list[Tensor | None], list[Decision]]:
        """Each agent's [N, ...] actions; then each group's state before it decided, and its decision."""
        frame = self._env.frame
        states, decisions = [], []
        actions: list[Tensor] = [frame.done] * len(self._env.agents)
        for group, (obs, mask, table), conversion in zip(
            self.groups.values(), inputs, self._conversions, strict=True
        ):
            if group.state is not None and self._env.multi_agent:
                # An agent that comes back, or the next one in a spare row, starts afresh.
                ended = group.select(frame.terminated | frame.truncated)[:, None]
                group.state = group.state.where(~ended, group.policy.network.initial_state)  # type: ignore[arg-type]
            index = None if group.state is None else group.global_index
            for_critic = None if table is None or index is None else (table, index)
            decision = group.policy.decide(obs, mask, group.state, self._generator, for_critic)
            states.append(group.state)
            decisions.append(decision)
            if group.state is not None and decision.state is not None:
                # An agent's state advances only at the steps at which it acts.
                group.state = decision.state.where(group.select(frame.active)[:, None], group.state)
            chosen = decision.actions.to(frame.done.device)
            if conversion is not None:
                offset, factor = conversion.to(chosen)
                chosen = offset + factor * chosen
            parts = chosen.chunk(len(group.agents)) if len(group.agents) > 1 else (chosen,)
            for agent, part in zip(group.agents, parts, strict=True):
                actions[agent] = part
        return actions, states, decisions

    def reset_state(self, slots: np.ndarray) -> None:
        """Give slots that begin a new episode the initial recurrent state."""
        for group in self.groups.values():
            initial = group.policy.network.initial_state
            if group.state is not None and initial is not None:
                state = group.state.clone(memory_format=torch.contiguous_format)
                state.view(len(group.agents), self._env.slots, -1)[:, slots] = initial
                group.state = state

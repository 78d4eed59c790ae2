"""All policies acting on an env's frame: one forward pass per policy per step.

A policy's lanes are its agents' slots, agent after agent: L = agents x N.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from rlops.envs.contract import SlotEnv
from rlops.rollout.policy import Decision, Policy


class View(NamedTuple):
    """A copy of what a policy's lanes see."""

    obs: Tensor
    mask: Tensor | None


class Squad:
    """One policy, the agents it acts for, and their memory."""

    def __init__(self, policy: Policy, agents: list[int], slots: int) -> None:
        self.policy = policy
        self.agents = agents
        self.state = policy.initial_state(len(agents) * slots)

    def lanes(self, by_agent: Tensor) -> Tensor:
        """[..., A, N] as [..., L]."""
        own = by_agent if len(self.agents) == by_agent.shape[-2] else by_agent[..., self.agents, :]
        return own.flatten(-2).to(self.policy.device)


class Team:
    def __init__(self, env: SlotEnv, policies: Mapping[str, Policy], assignment: Mapping[str, str]) -> None:
        """`assignment` maps each agent's name to its policy's. The policies are on one device."""
        self._env = env
        names = [assignment[agent.name] for agent in env.agents]
        self.squads = {
            name: Squad(
                policies[name], [index for index, each in enumerate(names) if each == name], env.slots
            )
            for name in dict.fromkeys(names)
        }

    def look(self) -> list[View]:
        """One view per squad."""
        frame, views = self._env.frame, []
        masked = frame.masked.tolist()
        for squad in self.squads.values():
            device = squad.policy.device
            obs = torch.cat([frame.obs[agent] for agent in squad.agents]).to(device)
            has_mask = any(masked[agent] for agent in squad.agents)
            mask = torch.cat([frame.mask[agent] for agent in squad.agents]).to(device) if has_mask else None
            views.append(View(obs, mask))
        return views

    def decide(self, views: list[View], generator: Generator | None) -> tuple[list[Decision], list[Tensor]]:
        """A decision per squad, and the actions per agent for `SlotEnv.step`. Greedy without a generator."""
        frame = self._env.frame
        decisions = []
        actions: list[Tensor] = [frame.done] * len(self._env.agents)
        for squad, view in zip(self.squads.values(), views, strict=True):
            decision = squad.policy.decide(view.obs, view.mask, squad.state, generator)
            if squad.state is not None and decision.state is not None:
                # An agent remembers only the steps at which it acted.
                squad.state = decision.state.where(squad.lanes(frame.active)[:, None], squad.state)
            decisions.append(decision)
            chosen = decision.actions.to(frame.done.device)
            parts = chosen.chunk(len(squad.agents)) if len(squad.agents) > 1 else (chosen,)
            for agent, part in zip(squad.agents, parts, strict=True):
                actions[agent] = part
        return decisions, actions

    def forget(self, slots: np.ndarray) -> None:
        """Clear the memory of slots that begin a new episode."""
        for squad in self.squads.values():
            initial = squad.policy.network.initial_state
            if squad.state is not None and initial is not None:
                state = squad.state.clone(memory_format=torch.contiguous_format)
                state.view(len(squad.agents), self._env.slots, -1)[:, slots] = initial
                squad.state = state

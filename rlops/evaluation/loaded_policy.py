"""`rlops.load_policy`: a saved policy for people who write their own loop."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlops.config.schema import Config
from rlops.envs.contract import MISFITS, SINGLE_AGENT
from rlops.errors import did_you_mean
from rlops.models.network import make_policy
from rlops.models.policy_set import PolicySet, SavedPolicy
from rlops.sampling.policy import Policy


def restore_policy(saved: SavedPolicy) -> Policy:
    """As `make_policy`, without RLlib's warning about a deprecated call that RLlib itself makes."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "RLModule(config=" not in record.getMessage()

    logger = logging.getLogger("ray._common.deprecation")
    logger.addFilter(is_wanted)
    try:
        return make_policy(saved)
    finally:
        logger.removeFilter(is_wanted)


class LoadedPolicy:
    """A saved policy that acts in one env. Call `reset` at each episode's start, and `act` at each step."""

    def __init__(
        self,
        policy_set: PolicySet,
        stochastic: bool = False,
        seed: int | None = None,
        config: Config | None = None,
    ) -> None:
        self._config = config
        self._policy_set = policy_set
        self._policies = {name: restore_policy(saved) for name, saved in policy_set.policies.items()}
        self._generator = torch.Generator() if stochastic else None
        if self._generator:
            self._generator.seed() if seed is None else self._generator.manual_seed(seed)
        self._states: dict[str, Tensor | None] = {}
        self._task: int | None = None

    def reset(self, task: str | None = None) -> None:
        """Clears the recurrent state. A policy trained with tasks.observe must be told the episode's task."""
        tasks = self._policy_set.tasks
        if task is not None and task not in tasks:
            raise ValueError(
                f"The run has no task {task}. {did_you_mean(task, tasks) if tasks else ''}".strip()
            )
        self._states = {}
        self._task = None if task is None else tasks.index(task)

    def act(self, observation: Any, info: Any = None) -> Any:
        """What the env's `step` takes. With several agents, all three are dicts by the agents who act."""
        if not self._policy_set.multi_agent:
            return self._act_for(SINGLE_AGENT, observation, info)
        agents = self._policy_set.assignment
        if not isinstance(observation, Mapping) or any(str(agent) not in agents for agent in observation):
            raise ValueError(f"Give a dict of observations by agent. The run has {', '.join(agents)}.")
        return {
            agent: self._act_for(str(agent), own, None if info is None else info.get(agent, {}))
            for agent, own in observation.items()
        }

    __call__ = act

    def _act_for(self, agent: str, observation: Any, info: Any) -> Any:
        name = self._policy_set.assignment[agent]
        saved, policy = self._policy_set.policies[name], self._policies[name]
        row = self._encode(saved, observation)
        state = self._states.get(agent, policy.initial_state(1))
        with torch.no_grad():
            decision = policy.decide(row, _mask(saved, observation, info), state, self._generator)
        self._states[agent] = decision.state
        return saved.spec.agent.action.one_by_one(decision.actions)[0]

    def _encode(self, saved: SavedPolicy, observation: Any) -> Tensor:
        agent = saved.spec.agent
        codec = agent.observation
        row = torch.zeros(1, agent.size, dtype=codec.dtype)
        try:
            codec.write_one(observation, row.numpy()[0])
        except MISFITS as error:
            raise ValueError(
                f"Give one observation of {codec.space}. This one does not fit: {error}"
            ) from None
        if agent.task_inputs:
            if self._task is None:
                raise ValueError(
                    f"This policy observes its task. Call reset(task) with one of {self._policy_set.tasks}."
                )
            row[:, codec.size :] = agent.task_columns(torch.tensor([self._task]))
        return row


def _mask(saved: SavedPolicy, observation: Any, info: Any) -> Tensor | None:
    agent = saved.spec.agent
    mask = agent.observation.mask_in(observation, info)
    if mask is None:
        if saved.masked and info is None:
            raise ValueError("This policy was trained with info['action_mask']. Call act(observation, info).")
        return None
    parts = mask if isinstance(mask, tuple) else [mask]
    legal = np.concatenate([np.asarray(part).ravel() for part in parts]).astype(bool)
    if len(legal) != sum(agent.action.choices):
        raise ValueError(f"An action_mask of {len(legal)} entries does not fit {agent.action.space}.")
    return torch.from_numpy(legal)[None]

"""The rewards of a PettingZoo AECEnv, step by step, so that they add up to what its `last()` pays."""

from contextlib import suppress
from typing import Any

import numpy as np


class TurnRewards:
    """Reads `rewards` at each move, and adds whatever else `last()` shows when an agent's turn comes."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._pays_by_last = False
        self.reset()

    def reset(self) -> None:
        self._since_turn: dict[Any, Any] = {}
        self._in_episode: dict[Any, Any] = {}
        self._ended: set[Any] = set()

    def after_step(self, is_move: bool = True, is_cut: bool = False) -> dict[Any, Any]:
        """Returns the step's rewards. An ended agent's step is no move. `is_cut`: no turn will follow."""
        env = self._env
        rewards = dict(env.rewards) if is_move else {}
        for agent, reward in rewards.items():
            self._since_turn[agent] = self._since_turn.get(agent, 0) + reward
            self._in_episode[agent] = self._in_episode.get(agent, 0) + reward
        selected, terminated, truncated = env.agent_selection, env.terminations, env.truncations
        for agent in env.agents:
            has_ended = is_cut or terminated[agent] or truncated[agent]
            if (has_ended or agent == selected) and agent not in self._ended:
                # Some envs keep no sums, and could not run in PettingZoo's own loop.
                with suppress(AttributeError, KeyError):
                    shown = env.last(False)[1] if agent == selected else env._cumulative_rewards[agent]
                    rewards[agent] = rewards.get(agent, 0) + self._unseen(agent, shown)
            (self._ended.add if has_ended else self._ended.discard)(agent)
        return rewards

    def _unseen(self, agent: Any, shown: Any) -> Any:
        """An env that never adds up its rewards, or never clears the sum, has paid in `rewards` alone."""
        seen = self._since_turn.pop(agent, 0)
        known = (seen, 0, self._in_episode.get(agent, 0))
        self._pays_by_last = self._pays_by_last or not any(np.array_equal(shown, each) for each in known)
        return shown - seen if self._pays_by_last else 0

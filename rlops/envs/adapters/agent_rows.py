"""Which row of the frame holds each agent of one slot. Agents that the env did not list share spare rows."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from rlops.envs.contract import ShapeMismatch
from rlops.envs.options import EnvOptions, UnmetNeed

_FIRST_SPARES, _MOST_SPARES = 4, 1024


class RowLayout:
    """The rows that all slots have: one for each listed agent, then spares for each policy with a pattern."""

    def __init__(self, listed: Sequence[Any], options: EnvOptions) -> None:
        self.listed = list(listed)
        self._patterns = options.patterns
        self._count = options.needs.spare_agents
        self.like = list(range(len(listed)))
        """By row: the listed agent whose spaces, policy and curves it shares."""
        self.spares: dict[str, range] = {}
        for policy in self._patterns:
            if own := [row for row, agent in enumerate(listed) if self.policy_of(agent) == policy]:
                self.spares[policy] = range(len(self.like), len(self.like) + self._count)
                self.like += own[:1] * self._count

    def policy_of(self, agent: Any) -> str | None:
        matching = (
            name for name, own in self._patterns.items() if any(fnmatchcase(str(agent), p) for p in own)
        )
        return next(matching, None)

    def require_policy(self, agent: Any) -> str:
        if (policy := self.policy_of(agent)) is None or policy not in self.spares:
            raise ShapeMismatch(
                f"The env named the agent {agent!r}. Add it to possible_agents, which has {self.listed}, or "
                "give it a policy by a pattern that also matches one of those, "
                "such as '+policies.all.agents=[*]'."
            )
        return policy

    def no_room(self) -> Exception:
        if self._count >= _MOST_SPARES:
            return ShapeMismatch(
                f"Over {_MOST_SPARES} unlisted agents are in one episode at once. End those that leave."
            )
        return UnmetNeed(
            "The env has agents that it did not list.", spare_agents=2 * self._count or _FIRST_SPARES
        )


class AgentRows:
    """One slot's agents in the current episode."""

    def __init__(self, layout: RowLayout) -> None:
        self._layout = layout
        self.ids: list[Any] = []
        """By row; None where a spare one is free."""
        self.by_id: dict[Any, int] = {}
        self.ended: set[int] = set()
        self.acting: list[int] = []
        self.end_infos: dict[str, Mapping[str, Any]] = {}
        """By listed agent's name: the info with which it ended."""
        self.forget_unlisted()

    def forget_unlisted(self) -> None:
        listed = self._layout.listed
        if len(self.by_id) != len(listed):
            self.ids = listed + [None] * (len(self._layout.like) - len(listed))
            self.by_id = {agent: row for row, agent in enumerate(listed)}

    def admit(self, agent: Any) -> int:
        spares = self._layout.spares[self._layout.require_policy(agent)]
        row = next((row for row in spares if self.ids[row] is None), None)
        if row is None:
            raise self._layout.no_room()
        self.ids[row], self.by_id[agent] = agent, row
        return row

    def free_spares(self) -> None:
        """Before a step, once the last observations in those rows have been read."""
        for row in [row for row in self.ended if row >= len(self._layout.listed)]:
            del self.by_id[self.ids[row]]
            self.ids[row] = None
            self.ended.remove(row)

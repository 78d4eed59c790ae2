"""Mean returns over the most recent episodes: in all, by agent, by policy and by task."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlops.sampling.transitions import Episodes

WINDOW = 100


class RecentReturns:
    def __init__(self, assignment: Mapping[str, str], tasks: Sequence[str]) -> None:
        self._assignment = assignment
        self._recent = np.empty((0, len(assignment) + 1))
        """Each agent's return, then the length."""
        self._by_task: dict[str, list[float]] = {task: [] for task in tasks}
        self._task_counts = dict.fromkeys(tasks, 0)
        self.episodes = 0

    def add(self, episodes: Episodes) -> None:
        self.episodes += len(episodes.lengths)
        self._recent = np.vstack([self._recent, np.column_stack([episodes.returns, episodes.lengths])])[
            -WINDOW:
        ]
        for index, task in enumerate(self._by_task):
            totals = episodes.returns[episodes.tasks == index].sum(axis=1)
            self._by_task[task] = (self._by_task[task] + totals[-WINDOW:].tolist())[-WINDOW:]
            self._task_counts[task] += len(totals)

    @property
    def mean(self) -> float | None:
        """Summed over agents."""
        return sum(self.by_agent.values()) if len(self._recent) else None

    @property
    def by_agent(self) -> dict[str, float]:
        if not len(self._recent):
            return {}
        return dict(zip(self._assignment, self._recent[:, :-1].mean(axis=0).tolist(), strict=True))

    @property
    def by_task(self) -> dict[str, float]:
        return {task: float(np.mean(totals)) for task, totals in self._by_task.items() if totals}

    def recent_of(self, task: str) -> list[float]:
        return self._by_task[task]

    def metrics(self, multi_agent: bool) -> dict[str, float]:
        metrics: dict[str, float] = {"episodes": self.episodes}
        if self.mean is not None:
            metrics |= {"return_mean": self.mean, "episode_length_mean": float(self._recent[:, -1].mean())}
        by_agent = self.by_agent if multi_agent else {}
        metrics |= {f"agent_return/{agent}": value for agent, value in by_agent.items()}
        for policy in {self._assignment[agent] for agent in by_agent}:
            own = [value for agent, value in by_agent.items() if self._assignment[agent] == policy]
            metrics[f"policy_return/{policy}"] = float(np.mean(own))
        metrics |= {f"task_return/{task}": value for task, value in self.by_task.items()}
        return metrics | {f"task_episodes/{task}": count for task, count in self._task_counts.items()}

    def state(self) -> dict[str, Any]:
        tasks = {
            task: {"returns": totals, "episodes": self._task_counts[task]}
            for task, totals in self._by_task.items()
        }
        return {"episodes": self.episodes, "recent": self._recent.tolist(), "tasks": tasks}

    def restore(self, state: dict[str, Any]) -> None:
        self.episodes = state["episodes"]
        self._recent = np.array(state["recent"]).reshape(-1, self._recent.shape[1])
        for task, saved in state["tasks"].items():
            self._by_task[task], self._task_counts[task] = saved["returns"], saved["episodes"]

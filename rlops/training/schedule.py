"""The task schedule. It lives on the driver and in the checkpoint, so no worker has a say in it."""

from collections import deque
from statistics import fmean
from typing import Any

from rlops.config.schema import TasksConfig
from rlops.rollout.dealing import TaskOrder
from rlops.rollout.episodes import Episodes


class TaskSchedule:
    def __init__(self, config: TasksConfig) -> None:
        self._config = config
        self._names = list(config.pool)
        self._level = 0
        """Of a curriculum."""
        self._level_returns: deque[float] = deque(maxlen=config.window)

    def order(self, env_steps: int) -> TaskOrder | None:
        config, everything = self._config, tuple(range(len(self._names)))
        match config.name:
            case "round_robin":
                return TaskOrder(everything)
            case "weighted":
                return TaskOrder(
                    everything, tuple((config.weights or {}).get(name, 1) for name in self._names)
                )
            case "phases":
                return TaskOrder((self._phase(env_steps),), truncate=bool(config.truncate))
            case "curriculum":
                return TaskOrder((self._level,), truncate=bool(config.truncate))
        return None

    def observe(self, episodes: Episodes) -> None:
        if self._config.name != "curriculum" or self._level == len(self._names) - 1:
            return
        recent = self._level_returns
        recent.extend(episodes.returns[episodes.tasks == self._level].sum(axis=1).tolist())
        if len(recent) == recent.maxlen and fmean(recent) >= self._of_task(
            self._config.threshold, self._level
        ):
            self._level += 1
            recent.clear()

    def state(self) -> dict[str, Any]:
        return {"level": self._level, "level_returns": list(self._level_returns)}

    def restore(self, state: dict[str, Any]) -> None:
        self._level = state["level"]
        self._level_returns.extend(state["level_returns"])

    def _phase(self, env_steps: int) -> int:
        last = len(self._names) - 1
        lengths = [
            self._of_task(self._config.steps, task) for task in range(last + bool(self._config.repeat))
        ]
        if self._config.repeat:
            env_steps %= sum(lengths)
        for task, length in enumerate(lengths):
            if env_steps < length:
                return task
            env_steps -= length
        return last

    def _of_task(self, setting: Any, task: int) -> Any:
        return setting[self._names[task]] if isinstance(setting, dict) else setting

"""What child processes and env actors have in common: each holds a part of a worker's slots."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rlops.config.schema import Config
from rlops.envs.arrays import ArrayEnv
from rlops.envs.build import Share, build_env
from rlops.envs.contract import AgentSpec, Frame, SlotEnv
from rlops.envs.model import Model, build_model
from rlops.envs.processes.messages import ProcessFault
from rlops.errors import Failure, Refusal
from rlops.runs.output import Censor, guard_output

CLOSE_S = 1.5
Description = tuple[list[AgentSpec], bool]
Calls = dict[int, tuple[Any, ...]]
"""By part: the name of a `Part` method, then its arguments."""


def split_slots(slots: int, parts: int) -> list[slice]:
    size, larger = divmod(slots, parts)
    ends = list(accumulate(size + (index < larger) for index in range(parts)))
    return [slice(start, end) for start, end in zip([0, *ends[:-1]], ends, strict=True)]


def by_slot(frame: Frame) -> list[np.ndarray]:
    """Views of all but `masked`, each with the slot as its first axis."""
    by_agent = (frame.active, frame.reward, frame.terminated, frame.truncated)
    return [each.numpy() for each in (*frame.obs, *frame.mask, frame.done, *(each.T for each in by_agent))]


class Part:
    """Some slots, in the process that steps them."""

    def __init__(self, config: Config, share: Share, shared_model: Model | None) -> None:
        guard_output(Censor(config))
        self._build: Callable[[], SlotEnv] = lambda: build_env(
            config, share, shared_model or build_model(config, share.device)
        )
        self._strategy = config.parallel.name
        self.arrays: list[np.ndarray] = []
        self.masked = np.zeros(0, bool)

    def open(self) -> Description:
        self._env = env = self._build()
        if isinstance(env, ArrayEnv):
            raise Refusal(
                f"parallel={self._strategy} spreads separate env objects over processes, and "
                f"{type(env.env).__name__} steps all of its slots in one call. Use parallel=workers, "
                "which gives each process a batched env of its own."
            )
        # As under the sampler in the worker's own process.
        torch.set_grad_enabled(False)
        self.arrays, self.masked = by_slot(env.frame), env.frame.masked.numpy()
        return env.agents, env.multi_agent

    def restart(self, seeds: list[int], tasks: list[int] | None) -> None:
        self._env.restart(np.array(seeds), None if tasks is None else np.array(tasks))

    def reset(self, slots: list[int], tasks: list[int] | None) -> None:
        self._env.reset(np.array(slots), None if tasks is None else np.array(tasks))

    def step(self, actions: Sequence[np.ndarray]) -> None:
        self._env.step([torch.from_numpy(each) for each in actions])

    def close(self) -> None:
        if self.arrays:
            self._env.close()


class SpreadEnv(SlotEnv):
    def __init__(self, share: Share, parts: int) -> None:
        self.slots = share.slots
        self._rows = split_slots(share.slots, parts)
        self._shares = [
            replace(
                share,
                slots=rows.stop - rows.start,
                first_slot=share.first_slot + rows.start,
                first_vector_index=share.first_vector_index + rows.start,
            )
            for rows in self._rows
        ]
        self._places = [
            (part, index) for part, each in enumerate(self._shares) for index in range(each.slots)
        ]

    @abstractmethod
    def _call(self, calls: Calls) -> list[Any]:
        """All at once. Afterwards the frame shows what those parts show."""

    def restart(self, seeds: np.ndarray, tasks: np.ndarray | None) -> None:
        self._call(
            {
                part: ("restart", seeds[rows].tolist(), None if tasks is None else tasks[rows].tolist())
                for part, rows in enumerate(self._rows)
            }
        )

    def reset(self, slots: np.ndarray, tasks: np.ndarray | None) -> None:
        calls: Calls = {}
        for position, slot in enumerate(slots.tolist()):
            part, index = self._places[slot]
            _, own_slots, own_tasks = calls.setdefault(part, ("reset", [], None if tasks is None else []))
            own_slots.append(index)
            if tasks is not None:
                own_tasks.append(int(tasks[position]))
        self._call(calls)

    def _to_all(self, *call: Any) -> Calls:
        return dict.fromkeys(range(len(self._rows)), call)

    def _open_parts(self) -> None:
        descriptions: list[Description] = self._call(self._to_all("open"))
        self.agents, self.multi_agent = descriptions[0]
        names = [agent.name for agent in self.agents]
        for rows, (agents, _) in zip(self._rows, descriptions, strict=True):
            if [agent.name for agent in agents] != names or not all(map(AgentSpec.fits, self.agents, agents)):
                raise Refusal(
                    f"The envs of slots 0 and {rows.start} differ in their agents or spaces. "
                    "Give every copy of the env the same ones."
                )

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, ProcessFault):
                raise Failure(f"A worker could not start: {error}") from None
            raise

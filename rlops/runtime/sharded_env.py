"""A worker's slots, sharded over other processes."""

import mmap
import os
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from rlops.config.schema import Config
from rlops.envs.adapters.arrays import ArrayEnv
from rlops.envs.build import EnvShard, Model, build_env, build_model
from rlops.envs.contract import AgentSpec, Frame, SlotEnv
from rlops.errors import ConfigError, Failure
from rlops.runs.output import SecretMasker, guard_output
from rlops.runtime.pool import ProcessFault, ProcessPool, encode_call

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

    def __init__(self, config: Config, share: EnvShard, shared_model: Model | None) -> None:
        guard_output(SecretMasker(config))
        self._build: Callable[[], SlotEnv] = lambda: build_env(
            config, share, shared_model or build_model(config, share.device)
        )
        self._strategy = config.parallel.name
        self.arrays: list[np.ndarray] = []
        self.masked = np.zeros(0, bool)

    def open(self) -> Description:
        self._env = env = self._build()
        if isinstance(env, ArrayEnv):
            raise ConfigError(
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

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._env.call_method(name, args, kwargs)

    def close(self) -> None:
        if self.arrays:
            self._env.close()


class ShardedEnv(SlotEnv):
    def __init__(self, share: EnvShard, parts: int) -> None:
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

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        by_shard = self._call(self._to_all("call_method", name, args, kwargs))
        return [result for results in by_shard for result in results]

    def _to_all(self, *call: Any) -> Calls:
        return dict.fromkeys(range(len(self._rows)), call)

    def _open_parts(self) -> None:
        descriptions: list[Description] = self._call(self._to_all("open"))
        self.agents, self.multi_agent = descriptions[0]
        names = [agent.name for agent in self.agents]
        for rows, (agents, _) in zip(self._rows, descriptions, strict=True):
            if [agent.name for agent in agents] != names or not all(map(AgentSpec.fits, self.agents, agents)):
                raise ConfigError(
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


_ALIGNMENT = 64


def nameless_file() -> BinaryIO:
    """It leaves nothing behind after a kill, and does not count against a container's small /dev/shm."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rlops-board"), "r+b")
    return tempfile.TemporaryFile()


class SharedBuffer:
    def __init__(self, descriptor: int, agents: Sequence[AgentSpec], slots: int) -> None:
        """The first one on a file sizes it, and starts with a blank frame."""
        blank = Frame.blank(agents, slots)
        contents = {each.name: getattr(blank, each.name) for each in fields(blank)}
        actions = [_blank_actions(agent, slots) for agent in agents]
        tensors = [each for value in (*contents.values(), actions) for each in _listed(value)]
        size = sum(_padded(each) for each in tensors)
        self._is_new, self._offset = not os.fstat(descriptor).st_size, 0
        if self._is_new:
            os.ftruncate(descriptor, size)
        self._memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        self.frame = Frame(
            **{
                name: [self._place(each) for each in value] if isinstance(value, list) else self._place(value)  # type: ignore[arg-type]
                for name, value in contents.items()
            }
        )
        self.actions = [self._place(each) for each in actions]

    def _place(self, like: Tensor) -> Tensor:
        placed = self._memory[self._offset : self._offset + like.nbytes].view(like.dtype).view(like.shape)
        self._offset += _padded(like)
        return placed.copy_(like) if self._is_new else placed


def _blank_actions(agent: AgentSpec, slots: int) -> Tensor:
    dtype = torch.int64 if agent.action.choices else torch.float32
    return torch.zeros(slots, *(agent.action.policy_space.shape or ()), dtype=dtype)


def _listed(value: Tensor | list[Tensor]) -> list[Tensor]:
    return value if isinstance(value, list) else [value]


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


class SubprocessEnv(ShardedEnv):
    def __init__(self, config: Config, share: EnvShard, processes: int, fork: bool) -> None:
        super().__init__(share, processes)
        self._steps = self._to_all("step_from_board")
        with nameless_file() as file:
            jobs = [
                partial(_serve, config, own, file.fileno(), rows)
                for own, rows in zip(self._shares, self._rows, strict=True)
            ]
            self._pool = ProcessPool(jobs, fork, [file.fileno()])
            with self._starting():
                self._open_parts()
                board = SharedBuffer(file.fileno(), self.agents, self.slots)
                self.frame, self._actions = board.frame, board.actions
                self._call(self._to_all("attach", self.agents, self.slots))

    def step(self, actions: Sequence[Tensor]) -> None:
        for target, chosen in zip(self._actions, actions, strict=True):
            target.copy_(chosen)
        self._call(self._steps)

    def close(self) -> None:
        for child in range(len(self._pool)):
            self._pool.send(child, ("close",))
        self._pool.close(CLOSE_S)

    def _call(self, calls: Calls) -> list[Any]:
        for child, call in calls.items():
            self._pool.send(child, call)
        return [self._pool.receive(child) for child in calls]


class _Child(Part):
    def __init__(self, config: Config, share: EnvShard, descriptor: int, rows: slice) -> None:
        super().__init__(config, share, None)
        self._descriptor, self._rows = descriptor, rows
        self._shown: list[np.ndarray] = []

    def attach(self, agents: list[AgentSpec], slots: int) -> None:
        board = SharedBuffer(self._descriptor, agents, slots)
        self._shown = [each[self._rows] for each in by_slot(board.frame)]
        self._shown_masked = board.frame.masked.numpy()
        self._actions = [each.numpy()[self._rows] for each in board.actions]

    def step_from_board(self) -> None:
        self.step(self._actions)

    def show(self) -> None:
        if self._shown:
            for target, values in zip(self._shown, self.arrays, strict=True):
                target[...] = values
            # All children write these, so none may write a False.
            self._shown_masked[self.masked] = True


def _serve(config: Config, share: EnvShard, descriptor: int, rows: slice, line: Connection) -> None:
    child, name = _Child(config, share, descriptor, rows), ""
    while name != "close":
        name, *arguments = line.recv()
        reply = encode_call(getattr(child, name), *arguments)
        child.show()
        line.send_bytes(reply)

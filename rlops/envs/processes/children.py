"""`parallel=subprocess`: slots in child processes. Arrays go through shared memory, orders through pipes."""

import pickle
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from torch import Tensor

from rlops.config.schema import Config
from rlops.envs.build import Share
from rlops.envs.contract import AgentSpec
from rlops.envs.processes.board import Board, nameless_file
from rlops.envs.processes.family import Family
from rlops.envs.processes.messages import attempt
from rlops.envs.processes.spread import CLOSE_S, Calls, Part, SpreadEnv, by_slot


class SubprocessEnv(SpreadEnv):
    def __init__(self, config: Config, share: Share, processes: int, fork: bool) -> None:
        super().__init__(share, processes)
        self._steps = self._to_all("step_from_board")
        with nameless_file() as file:
            jobs = [
                partial(_serve, config, own, file.fileno(), rows)
                for own, rows in zip(self._shares, self._rows, strict=True)
            ]
            self._family = Family(jobs, fork, [file.fileno()])
            with self._starting():
                self._open_parts()
                board = Board(file.fileno(), self.agents, self.slots)
                self.frame, self._actions = board.frame, board.actions
                self._call(self._to_all("attach", self.agents, self.slots))

    def step(self, actions: Sequence[Tensor]) -> None:
        for target, chosen in zip(self._actions, actions, strict=True):
            target.copy_(chosen)
        self._call(self._steps)

    def close(self) -> None:
        for child in range(len(self._family.lines)):
            self._family.send(child, pickle.dumps(("close",)))
        self._family.close(CLOSE_S)

    def _call(self, calls: Calls) -> list[Any]:
        for child, call in calls.items():
            self._family.send(child, pickle.dumps(call))
        return [self._family.receive(child) for child in calls]


class _Child(Part):
    def __init__(self, config: Config, share: Share, descriptor: int, rows: slice) -> None:
        super().__init__(config, share, None)
        self._descriptor, self._rows = descriptor, rows
        self._shown: list[np.ndarray] = []

    def attach(self, agents: list[AgentSpec], slots: int) -> None:
        board = Board(self._descriptor, agents, slots)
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


def _serve(config: Config, share: Share, descriptor: int, rows: slice, line: Connection) -> None:
    child, name = _Child(config, share, descriptor, rows), ""
    while name != "close":
        name, *arguments = pickle.loads(line.recv_bytes())
        reply = attempt(getattr(child, name), *arguments)
        child.show()
        line.send_bytes(reply)

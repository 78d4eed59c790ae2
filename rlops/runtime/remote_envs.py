"""`parallel=remote_envs`: slots in Ray actors, on any node."""

import pickle
from collections.abc import Sequence
from typing import Any

import ray
import torch
from ray.exceptions import RayError
from torch import Tensor

from rlops.config.schema import Config
from rlops.envs.build import EnvShard, Model
from rlops.envs.contract import Frame
from rlops.runtime.pool import ProcessFault, decode_reply, encode_call
from rlops.runtime.reservation import wait_for
from rlops.runtime.sharded_env import CLOSE_S, Calls, Part, ShardedEnv, by_slot


@ray.remote(enable_task_events=False)
class EnvActor:
    """Plain bytes go both ways, since Ray's own serialisation costs more than a cheap env's step."""

    def __init__(self, config: Config, share: EnvShard, shared_model: Model | None) -> None:
        torch.set_num_threads(1)
        self._part = Part(config, share, shared_model)

    def call(self, message: bytes) -> bytes:
        return encode_call(self._run, *pickle.loads(message))

    def _run(self, name: str, *arguments: Any) -> tuple[Any, ...]:
        part = self._part
        return getattr(part, name)(*arguments), part.arrays, part.masked


class RemoteEnv(ShardedEnv):
    def __init__(
        self, config: Config, share: EnvShard, options: list[dict[str, Any]], shared_model: Model | None
    ) -> None:
        """One actor for each entry of `options`. They die with this process."""
        super().__init__(share, len(options))
        self._actors = [
            EnvActor.options(**each).remote(config, own, shared_model)  # type: ignore[attr-defined]
            for each, own in zip(options, self._shares, strict=True)
        ]
        self._shown: list[list[Any]] = []
        with self._starting():
            self._open_parts()
        self.frame = Frame.blank(self.agents, self.slots)
        self._masked = self.frame.masked.numpy()
        self._shown = [[each[rows] for each in by_slot(self.frame)] for rows in self._rows]

    def step(self, actions: Sequence[Tensor]) -> None:
        arrays = [each.numpy() for each in actions]
        self._call({part: ("step", [each[rows] for each in arrays]) for part, rows in enumerate(self._rows)})

    def close(self) -> None:
        actors, self._actors = self._actors, []
        try:
            closing = [actor.call.remote(pickle.dumps(("close",))) for actor in actors]
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_S)
        finally:
            for actor in actors:
                ray.kill(actor)

    def _call(self, calls: Calls) -> list[Any]:
        pending = [self._actors[part].call.remote(pickle.dumps(call)) for part, call in calls.items()]
        try:
            replies = [decode_reply(each) for each in wait_for(pending)]
        except RayError as error:
            raise ProcessFault(f"one of its env actors died ({type(error).__name__}).") from None
        if self._shown:
            for part, (_, arrays, masked) in zip(calls, replies, strict=True):
                self._masked |= masked
                for target, values in zip(self._shown[part], arrays, strict=True):
                    target[...] = values
        return [result for result, _, _ in replies]

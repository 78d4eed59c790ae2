"""The actor that holds the shared model, and the proxy that envs call."""

import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from rlops.config.schema import Config
from rlops.envs.build import Model, build_model
from rlops.envs.seeding import seed_globals
from rlops.errors import Failure
from rlops.plan.model import Plan, device_for
from rlops.processes.actors import wait_for
from rlops.processes.faults import Fault
from rlops.processes.local_socket import LocalSocket
from rlops.processes.replies import decode_reply, encode_call, encode_reply
from rlops.runs.output import SecretMasker, guard_output
from rlops.utils import keep_freed_memory
from rlops.workers.shared_model.batcher import DynamicBatcher
from rlops.workers.shared_model.serialization import PackedValue, join_tensors, split_tensors

_RETRIES = 5
_METRICS_WAIT_S = 1
# For evaluation, metrics, and calls whose worker has died.
_SPARE_THREADS = 8


@ray.remote(max_restarts=-1, max_task_retries=_RETRIES, enable_task_events=False)
class ModelActor:
    """The actor that holds the model. If it dies, Ray restarts it and repeats the calls under way."""

    def __init__(self, config: Config, device: str, threads: int, clients: int, socket: LocalSocket) -> None:
        guard_output(SecretMasker(config))
        self._checksum: int | None = None
        explain = partial(Fault.raised, "its factory")
        self._build_reply = encode_call(explain, self._build, config, device, threads, clients)
        socket.serve(self.call)

    def _build(self, config: Config, device: str, threads: int, clients: int) -> int:
        keep_freed_memory()
        seed_globals(config.seed)
        model = build_model(config, device)
        assert model is not None
        self._batcher = DynamicBatcher(model, device, threads, clients)
        self._checksum = _weights_checksum(model)
        return self._checksum

    def build_reply(self) -> bytes:
        """Returns the encoded checksum of the weights, or the error that building the model raised."""
        return self._build_reply

    def call(self, message: bytes) -> bytes:
        inputs, wait_s, checksum = pickle.loads(message)
        if self._checksum is None:
            return self._build_reply
        if checksum != self._checksum:
            return encode_reply(
                error=Failure(
                    "The shared model died, and env.model.target has now made one with other weights. "
                    "Make it load or draw the same ones every time, then resume the run."
                )
            )
        return self._batcher.call(inputs, wait_s)

    def metrics(self) -> dict[str, float]:
        if not torch.cuda.is_initialized():
            return self._batcher.metrics()
        return self._batcher.metrics() | {"gpu/model_peak_mb": torch.cuda.max_memory_allocated() / 2**20}


@dataclass(frozen=True)
class SharedModel:
    """A proxy that is called as the model is. Outputs are on the device of the first tensor argument."""

    _actor: Any
    _checksum: int
    """Of the first weights, to notice a restart that has changed them."""
    _socket: LocalSocket
    wait_s: float = 0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        structure, tensors = split_tensors((arguments, keywords))
        message = pickle.dumps((PackedValue.of(structure, tensors), self.wait_s, self._checksum))
        try:
            encoded = self._socket.call(message) or wait_for(self._actor.call.remote(message))
            reply: PackedValue = decode_reply(encoded)
        except RayError as error:
            raise Fault(f"the shared model keeps dying ({type(error).__name__}).") from None
        return join_tensors(reply.structure, reply.tensors(tensors[0].device if tensors else "cpu"))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"With env.model.host=shared the env can only call its model, so there is no model.{name}. "
            "Move that into the model's forward or its factory."
        )

    def metrics(self) -> dict[str, float]:
        try:
            return ray.get(self._actor.metrics.remote(), timeout=_METRICS_WAIT_S)
        except RayError:
            return {}


@contextmanager
def open_shared_model(
    config: Config, plan: Plan, options: dict[str, Any], check: Callable[[], None]
) -> Iterator[SharedModel]:
    clients, socket = plan.workers * max(1, plan.env_processes), LocalSocket()
    # Threads that spin between passes would take the cores on which the workers prepare the next one.
    environment = {"OMP_NUM_THREADS": str(plan.model_threads), "OMP_WAIT_POLICY": "PASSIVE"}
    actor = ModelActor.options(  # type: ignore[attr-defined]
        **options, max_concurrency=clients + _SPARE_THREADS, runtime_env={"env_vars": environment}
    ).remote(config, device_for(plan.env_gpu), plan.model_threads, clients, socket)
    try:
        yield SharedModel(actor, _wait_until_built(actor, check), socket)
    finally:
        ray.kill(actor)


def _wait_until_built(actor: Any, check: Callable[[], None]) -> int:
    try:
        return decode_reply(wait_for(actor.build_reply.options(max_task_retries=0).remote(), check))
    except Fault as fault:
        raise Failure(f"The shared model could not start: {fault}") from None
    except RayError as error:
        raise Failure(
            f"The shared model's process died while env.model.target was built ({type(error).__name__}). "
            "Check that the network fits in memory."
        ) from None


def _weights_checksum(model: Model) -> int:
    total = 0
    for tensor in model.parameters() if isinstance(model, torch.nn.Module) else ():
        total = zlib.crc32(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data, total)
    return total

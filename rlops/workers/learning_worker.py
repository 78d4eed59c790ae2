"""A worker of `parallel=data_parallel`: it keeps what it samples, and has a learner to learn from it."""

import os
import socket
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil
import ray
from torch import distributed

from rlops.algorithms.learner import ColumnLearner, LearnerResult, weights_of
from rlops.algorithms.learner_group import ArrayLearners, Samples
from rlops.algorithms.peers import PeerLost, Peers
from rlops.algorithms.shared_sum import open_shared_sum
from rlops.envs.seeding import preserve_random_state
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.games.players import Player
from rlops.models.policy_set import PolicySet
from rlops.processes.faults import Fault
from rlops.sampling.columns import to_arrays, to_tensors
from rlops.utils import temporary_environment
from rlops.workers.remote_workers import WorkerActor
from rlops.workers.worker import Fragment, SampleRequest
from rlops.workers.worker_group import merge_fragments

# The driver notices a lost worker long before. This ends a wait between workers that cannot reach each other.
_EXCHANGE_TIMEOUT = timedelta(minutes=10)
_INTERFACE = "GLOO_SOCKET_IFNAME"


class ExchangeFailed(Fault):
    """This worker is sound, and another one has left the group."""


class LearningWorker(WorkerActor):
    """Envs, policies and a learner in one Ray actor."""

    _learner: ColumnLearner | None = None

    def set_policies(self, policy_set: PolicySet) -> None:
        super().set_policies(policy_set)
        # RLlib's learner seeds the global generators alike in every process, and the envs draw from them.
        with preserve_random_state():
            self._learners = ArrayLearners(self._config, self._plan, policy_set)
        self._learner = self._learners.call(lambda learner: learner)
        self._kept: list[Fragment] = []
        self._left_groups: list[Any] = []

    def sample(
        self, request: SampleRequest, steps: int, opponents: dict[int, Player] | None = None
    ) -> Fragment:
        """A request without weights is for the learner's. The reply has the batches' columns, and no rows."""
        if not any(request.weights.values()):
            own = weights_of(self._learner)
            request = replace(request, weights={name: own[each] for name, each in self._learners.ids.items()})
        self._kept.append(fragment := super().sample(request, steps, opponents))
        empty = {
            name: to_arrays({key: values[:0] for key, values in batch.items()})
            for name, batch in fragment.batches.items()
        }
        return replace(fragment, batches=empty, global_states={})

    def learn(
        self, shared: Samples, env_steps: int, compiled: bool, with_weights: bool
    ) -> tuple[LearnerResult, int] | None:
        """`shared` has the totals of all workers, and empty batches. Also returns the weights' checksum."""
        assert self._learner
        kept, self._kept = self._kept, []
        batches = {name: to_tensors(each) for name, each in shared.batches.items()}
        own = merge_fragments(kept, self._policy_set) if kept else shared
        batches |= {name: each for name, each in own.batches.items() if name in batches}
        samples = replace(shared, batches=batches, global_states=own.global_states, policies=self._policy_set)
        try:
            result = self._learners.update(samples, env_steps, compiled)
        except PeerLost as error:
            raise ExchangeFailed(f"it cannot reach the other workers: {error}") from None
        except (ConfigError, Failure):
            raise
        except Exception as error:
            raise Failure(
                f"The update raised in worker {self._index + 1}:\n{user_traceback(error)}"
            ) from None
        if result is None:
            return None
        checksum = 0
        for weights in result.weights.values():
            for each in weights.values():
                checksum = zlib.crc32(each.tobytes(), checksum)
        return result if with_weights else replace(result, weights={}), checksum

    def call_learner(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        return self._learners.call(function, **arguments)

    def open_store(self) -> tuple[str, int]:
        """Where a new group meets. It listens on this node's address alone, as Ray does."""
        address = ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])
        port = listener.getsockname()[1]
        self._store = distributed.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return address, port

    def join(self, store_at: tuple[str, int], rank: int, count: int) -> None:
        assert self._learner
        if distributed.is_initialized():
            if self._learner.peers and self._learner.peers.has_open_exchange:
                # Freeing a group waits for its last exchange, which a lost node never answers.
                self._left_groups.append(distributed.group.WORLD)
            distributed.destroy_process_group()
        self._learner.peers = None
        if count == 1:
            return
        # NCCL refuses two processes on one card.
        backend = "cpu:gloo,cuda:nccl" if self._plan.learner_gpu and self._has_own_card else "gloo"
        try:
            store = distributed.TCPStore(*store_at, timeout=_EXCHANGE_TIMEOUT) if rank else self._store
            with temporary_environment({_INTERFACE: os.environ.get(_INTERFACE) or _own_interface()}):
                distributed.init_process_group(
                    backend, store=store, rank=rank, world_size=count, timeout=_EXCHANGE_TIMEOUT
                )
            shared = open_shared_sum(ray.get_runtime_context().get_node_id())
        except RuntimeError as error:
            raise ExchangeFailed(f"it cannot reach the other workers: {error}") from None
        self._learner.peers = Peers(has_whole_batch=False, shared=shared)

    @ray.method(concurrency_group="watchdog")
    def cancel_exchange(self) -> None:
        if self._learner and self._learner.peers:
            self._learner.peers.is_cancelled = True

    def heartbeat(self) -> int:
        """One that waits for another worker, or for the compiler, is not the one that hangs."""
        learner = self._learner
        if learner and (learner.is_compiling or (learner.peers and learner.peers.is_waiting)):
            return time.monotonic_ns()
        return super().heartbeat() + (learner.gradient_steps if learner else 0)

    @property
    def _has_own_card(self) -> bool:
        return next(each.gpus for each in self._plan.bundles if each.role == "worker") > 0.5


def _own_interface() -> str:
    """The one with Ray's address for this node. Gloo would go by the host's name, which may be loopback."""
    address, interfaces = ray.util.get_node_ip_address(), psutil.net_if_addrs()
    own = [name for name, each in interfaces.items() if any(one.address == address for one in each)]
    if not own:
        raise ExchangeFailed(f"no network interface has its address {address}. Name one in {_INTERFACE}.")
    return own[0]

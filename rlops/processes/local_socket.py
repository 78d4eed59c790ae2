"""A shortcut to an actor on the same host. A call through Ray takes milliseconds of CPU."""

import os
import secrets
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener

_POLL_S = 0.2
_FAULTS = (OSError, EOFError, AuthenticationError)
# By process, since a fork must not read its parent's replies.
_idle: dict[tuple[int, str], deque[Connection]] = defaultdict(deque)


@dataclass(frozen=True)
class LocalSocket:
    """An abstract Unix socket, which leaves no file and reaches no other host, and the key to it."""

    address: str = field(default_factory=lambda: f"\0rlops-{secrets.token_hex(16)}")
    key: bytes = field(default_factory=secrets.token_bytes, repr=False)

    def serve(self, answer: Callable[[bytes], bytes]) -> None:
        """Answers calls from now on, with a thread for each caller. Only Linux has such sockets."""

        def converse(connection: Connection) -> None:
            with suppress(*_FAULTS), connection:
                while True:
                    connection.send_bytes(answer(connection.recv_bytes()))

        def accept(listener: Listener) -> None:
            while True:
                with suppress(*_FAULTS):
                    threading.Thread(target=converse, args=(listener.accept(),), daemon=True).start()

        with suppress(OSError):
            if sys.platform == "linux":
                listener = Listener(self.address, backlog=128, authkey=self.key)
                threading.Thread(target=accept, args=(listener,), daemon=True).start()

    def call(self, message: bytes) -> bytes | None:
        """Returns the reply, or None if nothing serves it on this host, or that has died."""
        idle = _idle[os.getpid(), self.address]
        with suppress(*_FAULTS):
            # It is put back only after its reply, so an interrupted call leaves none for the next to read.
            try:
                connection = idle.pop()
            except IndexError:
                connection = Client(self.address, authkey=self.key)
            connection.send_bytes(message)
            while not connection.poll(_POLL_S):
                pass
            reply = connection.recv_bytes()
            idle.append(connection)
            return reply
        return None

"""Carries what callbacks have set with `call_envs` through a checkpoint, to the envs of a resumed run."""

import logging
import pickle
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlops.runs.checkpoints import Checkpoint, listed_file
from rlops.runs.folder import require_format
from rlops.workers.env_calls import EnvCall, EnvCallLog, is_command, pickled

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILE = "env_calls.pkl"


class SavedEnvCalls:
    """Makes a run's calls on its envs, and keeps them."""

    def __init__(self, call_envs: Callable[[EnvCall], list[Any]]) -> None:
        self._call_envs = call_envs
        self.log = EnvCallLog()
        self._setup: Counter[bytes] = Counter()
        """The commands that `on_start` has given in any launch."""
        self._given_now: Counter[bytes] = Counter()
        self._nothing: list[None] = []
        """What a command returns, once a resume has made the saved calls again."""
        self._unsaved: set[str] = set()

    def call(self, call: EnvCall, is_starting: bool) -> list[Any]:
        """Makes the call, unless it is a command of `on_start` that a resume has already made again."""
        data = pickled(call)
        if is_starting and data:
            self._given_now[data] += 1
            if self._given_now[data] <= self._setup[data] and self._nothing:
                return list(self._nothing)
        results = self._call_envs(call)
        self.log.add(call, data, results)
        if is_starting and data and is_command(results):
            self._setup[data] = max(self._setup[data], self._given_now[data])
        if data is None and call[0] not in self._unsaved:
            self._unsaved.add(call[0])
            log.warning(
                f"the arguments of call_envs({call[0]!r}) do not pickle, so a resume lacks that call."
            )
        return results

    def write(self, folder: Path) -> None:
        if calls := [(each.data, each.times) for each in self.log.entries() if each.data]:
            saved = {"format_version": FORMAT_VERSION, "calls": calls, "setup": dict(self._setup)}
            (folder / _FILE).write_bytes(pickle.dumps(saved))

    def replay(self, checkpoint: Checkpoint) -> None:
        if not (file := listed_file(checkpoint, _FILE)):
            return
        saved = pickle.loads(file.read_bytes())
        require_format(file, saved["format_version"], FORMAT_VERSION)
        self._setup, failed = Counter(saved["setup"]), set()
        for data, times in saved["calls"]:
            try:
                for _ in range(times):
                    self._nothing = [None] * len(self.call(pickle.loads(data), is_starting=False))
            except Exception as error:
                failed.add(f"{type(error).__name__}: {error}")
        for reason in sorted(failed):
            log.warning(f"the resumed envs lack a call that a callback had made with call_envs. {reason}")

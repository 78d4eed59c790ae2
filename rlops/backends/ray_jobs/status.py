"""A job of the Jobs API as its launcher follows it."""

import logging
import shlex
import time
from typing import Any

from rlops.backends.dev_cluster.state import DevCluster
from rlops.backends.jobs_api import ENDED, JobsApi, NotFound, Unreachable
from rlops.backends.log_relay import LogRelay
from rlops.backends.request import EXIT_STOPPED
from rlops.errors import EXIT_FAILED, Failure

log = logging.getLogger(__name__)

_USUAL_START_S = 20


class RayJobHandle:
    """A job that was submitted to the Jobs API."""

    def __init__(self, api: JobsApi, name: str) -> None:
        self.name = name
        self._is_on_dev_cluster = bool(DevCluster.at(api.address))
        address = [] if self._is_on_dev_cluster else [f"cluster.address={api.shown}"]
        self.arguments = shlex.join([name, *address])
        self._api = api
        self._pending_message, self._since = "", time.monotonic()

    def poll(self, relay: LogRelay) -> int | None:
        try:
            info = self._api.job(self.name)
        except NotFound:
            raise Failure(f"The Ray cluster at {self._api.shown} has no job {self.name}.") from None
        except Unreachable:
            if relay.outcome:
                return relay.outcome.exit_code
            if self._is_on_dev_cluster and not DevCluster.at(self._api.address):
                log.warning(f"the cluster was taken down, and {self.name} with it.")
                return EXIT_STOPPED
            raise
        status, message = info["status"], info.get("message") or ""
        ended = status in ENDED
        if status == "PENDING":
            if message != self._pending_message and time.monotonic() - self._since > _USUAL_START_S:
                log.warning(message)
                self._pending_message = message
            return None
        try:
            relay.update(self._api.log(self.name), final=ended)
        except Failure:
            # The log lives on the driver's node, whose loss may be what ended the job.
            if not ended:
                raise
        return self._exit_code(info, relay) if ended else None

    def stop(self) -> None:
        self._api.stop(self.name)

    def _exit_code(self, info: dict[str, Any], relay: LogRelay) -> int:
        if info["status"] != "FAILED":
            return 0 if info["status"] == "SUCCEEDED" else EXIT_STOPPED
        if relay.outcome and relay.outcome.exit_code:
            return relay.outcome.exit_code
        # The rest of Ray's message repeats the log.
        reason = info["message"].partition(", last available logs")[0].rstrip(".")
        killed = info.get("driver_exit_code") in (-9, 137)
        hint = " A killed driver has most often run out of memory." if killed else ""
        log.warning(f"the job {self.name} failed: {reason}.{hint}")
        return EXIT_FAILED

"""A RayJob, as something to follow."""

import time
from contextlib import suppress

from rlops.backends.following import EXIT_STOPPED, Relay, say
from rlops.backends.jobs_api import NotFound
from rlops.backends.kuberay.api import Kubernetes
from rlops.backends.kuberay.pods import COMPONENT_LABEL, JOB_LABEL, Manifest
from rlops.backends.kuberay.troubles import event_troubles, pod_troubles
from rlops.errors import EXIT_FAILED, EXIT_REFUSED, ConfigError, Failure

_OPERATOR_S = 20
_NO_OPERATOR = "no operator has taken the job up. Check that KubeRay runs, and watches this namespace."


class WatchedJob:
    def __init__(self, api: Kubernetes, name: str, arguments: str, start_s: float | None = None) -> None:
        """A job that is neither queued nor running for `start_s` is deleted, lest it start unseen."""
        self.name = name
        self.arguments = arguments
        self._api = api
        self._start_s = start_s
        self._waiting_since = time.monotonic()
        self._stage = ""
        self._troubles: dict[str, None] = {}

    def poll(self, relay: Relay) -> int | None:
        try:
            job = self._api.job(self.name)
        except NotFound:
            say(f"the RayJob {self.name} was deleted.")
            return EXIT_STOPPED
        status = job.get("status", {})
        stage = status.get("jobDeploymentStatus", "")
        if stage != self._stage:
            say(f"RayJob {self.name}: {stage}{' (waiting in its queue)' if stage == 'Suspended' else ''}")
            self._stage = stage
        ended = stage in ("Complete", "Failed", "ValidationFailed")
        pods = self._api.pods(JOB_LABEL, self.name)
        self._relay_log(pods, relay, ended)
        self._explain(job, pods)
        if ended:
            return self._exit_code(status, relay)
        self._limit_the_wait(status)
        return None

    def stop(self) -> None:
        with suppress(NotFound):
            self._api.delete_job(self.name)

    def _relay_log(self, pods: list[Manifest], relay: Relay, ended: bool) -> None:
        started = [
            pod["metadata"]
            for pod in pods
            if pod["metadata"]["labels"].get(COMPONENT_LABEL) == "submitter"
            and pod.get("status", {}).get("phase", "Pending") != "Pending"
        ]
        if started:
            newest = max(started, key=lambda about: about["creationTimestamp"])["name"]
            # The RayJob's status decides the result, with or without the log.
            with suppress(Failure, ConfigError):
                relay.update(self._api.log(newest, "submitter"), newest, final=ended)

    def _explain(self, job: Manifest, pods: list[Manifest]) -> None:
        status = job.get("status", {})
        found = [trouble for pod in pods for trouble in pod_troubles(pod)]
        if status.get("jobStatus") != "RUNNING":
            if standing := job["spec"].get("clusterSelector", {}).get("ray.io/cluster"):
                found += [
                    each for pod in self._api.pods("ray.io/cluster", standing) for each in pod_troubles(pod)
                ]
            found += event_troubles(self._api.warnings(), {self.name, status.get("rayClusterName")})
        patience = min(_OPERATOR_S, _OPERATOR_S if self._start_s is None else self._start_s / 2)
        if not status and time.monotonic() - self._waiting_since >= patience:
            found.append(_NO_OPERATOR)
        for trouble in found:
            if trouble not in self._troubles:
                self._troubles[trouble] = None
                say(trouble)

    def _limit_the_wait(self, status: Manifest) -> None:
        # The operator's own status stays Running while Ray's is PENDING, which Ray limits itself.
        if status.get("jobStatus") or self._stage in ("Suspended", "Suspending"):
            self._waiting_since = time.monotonic()
        elif self._start_s is not None and time.monotonic() - self._waiting_since > self._start_s:
            self.stop()
            last = f" Last seen: {next(reversed(self._troubles))}" if self._troubles else ""
            raise Failure(
                f"The RayJob {self.name} did not start within cluster.wait_s={self._start_s:g}, "
                f"and was deleted.{last}"
            )

    def _exit_code(self, status: Manifest, relay: Relay) -> int:
        stage, result = status["jobDeploymentStatus"], status.get("jobStatus")
        if stage == "Complete" and result in ("SUCCEEDED", "STOPPED"):
            return 0 if result == "SUCCEEDED" else EXIT_STOPPED
        if stage == "ValidationFailed":
            say(f"the operator rejects the RayJob {self.name}: {status.get('message')}")
            return EXIT_REFUSED
        reason = status.get("reason") or result or "no result"
        if reason == "AppFailed" and relay.outcome and relay.outcome.exit_code:
            return relay.outcome.exit_code
        hint = " Raise cluster.deadline_s." if reason == "DeadlineExceeded" else ""
        say(f"the RayJob {self.name} failed ({reason}): {status.get('message', '')}{hint}")
        return EXIT_FAILED

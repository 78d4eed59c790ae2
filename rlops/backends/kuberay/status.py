"""A RayJob's status as an exit code, and why a RayJob is stuck or died."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from rlops.backends.jobs_api import NotFound
from rlops.backends.kuberay.api import KubernetesApi
from rlops.backends.kuberay.manifests import COMPONENT_LABEL, JOB_LABEL, Manifest
from rlops.backends.remote import EXIT_STOPPED, LogRelay
from rlops.errors import EXIT_FAILED, EXIT_REFUSED, ConfigError, Failure

log = logging.getLogger(__name__)

_OPERATOR_S = 20
_NO_OPERATOR = "no operator has taken the job up. Check that KubeRay runs, and watches this namespace."
_PULL = (
    "cannot pull its image. Push it where the cluster can reach it, and check cluster.image, "
    "cluster.gpu_image and cluster.pull_secrets"
)
_CONTAINER_PROBLEMS = {
    "ErrImagePull": _PULL,
    "ImagePullBackOff": _PULL,
    "InvalidImageName": _PULL,
    "ErrImageNeverPull": _PULL,
    "CreateContainerConfigError": "cannot be set up. Check that the Secrets in cluster.env_from exist",
    "CrashLoopBackOff": "keeps crashing. See `kubectl logs`",
    "OOMKilled": "ran out of memory. Raise cluster.memory_gb_per_cpu, or use fewer slots",
}


class KubeRayJobHandle:
    """A RayJob on Kubernetes.

    One that is neither queued nor running for `start_s` is deleted, so that it cannot start unattended.
    """

    def __init__(self, api: KubernetesApi, name: str, arguments: str, start_s: float | None = None) -> None:
        self.name = name
        self.arguments = arguments
        self._api = api
        self._start_s = start_s
        self._waiting_since = time.monotonic()
        self._stage = ""
        self._problems: list[str] = []

    def poll(self, relay: LogRelay) -> int | None:
        try:
            job = self._api.job(self.name)
        except NotFound:
            log.warning(f"the RayJob {self.name} was deleted.")
            return EXIT_STOPPED
        status = job.get("status", {})
        stage = status.get("jobDeploymentStatus", "")
        if stage != self._stage:
            log.warning(
                f"RayJob {self.name}: {stage}{' (waiting in its queue)' if stage == 'Suspended' else ''}"
            )
            self._stage = stage
        ended = stage in ("Complete", "Failed", "ValidationFailed")
        pods = self._api.pods(JOB_LABEL, self.name)
        self._relay_log(pods, relay, ended)
        self._explain(job, pods)
        if ended:
            return self._exit_code(status, relay)
        self._enforce_start_timeout(status)
        return None

    def stop(self) -> None:
        with suppress(NotFound):
            self._api.delete_job(self.name)

    def _relay_log(self, pods: list[Manifest], relay: LogRelay, ended: bool) -> None:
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
        found = [problem for pod in pods for problem in _pod_problems(pod)]
        if status.get("jobStatus") != "RUNNING":
            if existing := job["spec"].get("clusterSelector", {}).get("ray.io/cluster"):
                found += [
                    each for pod in self._api.pods("ray.io/cluster", existing) for each in _pod_problems(pod)
                ]
            found += _event_problems(self._api.warnings(), {self.name, status.get("rayClusterName")})
        grace_s = min(_OPERATOR_S, _OPERATOR_S if self._start_s is None else self._start_s / 2)
        if not status and time.monotonic() - self._waiting_since >= grace_s:
            found.append(_NO_OPERATOR)
        for problem in found:
            if problem not in self._problems:
                self._problems.append(problem)
                log.warning(problem)

    def _enforce_start_timeout(self, status: Manifest) -> None:
        # The operator's own status stays Running while Ray's is PENDING, which Ray limits itself.
        if status.get("jobStatus") or self._stage in ("Suspended", "Suspending"):
            self._waiting_since = time.monotonic()
        elif self._start_s is not None and time.monotonic() - self._waiting_since > self._start_s:
            self.stop()
            last = f" Last seen: {self._problems[-1]}" if self._problems else ""
            raise Failure(
                f"The RayJob {self.name} did not start within cluster.wait_s={self._start_s:g}, "
                f"and was deleted.{last}"
            )

    def _exit_code(self, status: Manifest, relay: LogRelay) -> int:
        stage, result = status["jobDeploymentStatus"], status.get("jobStatus")
        if stage == "Complete" and result in ("SUCCEEDED", "STOPPED"):
            return 0 if result == "SUCCEEDED" else EXIT_STOPPED
        if stage == "ValidationFailed":
            log.warning(f"the operator rejects the RayJob {self.name}: {status.get('message')}")
            return EXIT_REFUSED
        reason = status.get("reason") or result or "no result"
        if reason == "AppFailed" and relay.outcome and relay.outcome.exit_code:
            return relay.outcome.exit_code
        hint = " Raise cluster.deadline_s." if reason == "DeadlineExceeded" else ""
        log.warning(f"the RayJob {self.name} failed ({reason}): {status.get('message', '')}{hint}")
        return EXIT_FAILED


def _pod_problems(pod: Manifest) -> Iterator[str]:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    if status.get("reason") == "Evicted":
        yield f"the pod {name} was evicted: {status.get('message', '')}"
    for condition in status.get("conditions", []):
        if condition.get("reason") == "Unschedulable":
            yield (
                f"the pod {name} is unschedulable: {condition.get('message', '')} Unless nodes are coming, "
                "lower cluster.pod_cpus, or check cluster.node_selector and cluster.tolerations."
            )
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        for state in (*container.get("state", {}).values(), *container.get("lastState", {}).values()):
            if explanation := _CONTAINER_PROBLEMS.get(state.get("reason")):
                yield f"the pod {name} ({container['image']}) {explanation}."


def _event_problems(warnings: list[Manifest], names: Collection[str]) -> Iterator[str]:
    """A pod that was never created, or an invalid RayCluster, shows only as an event."""
    for event in warnings:
        about = event["involvedObject"]
        if about.get("name") in names and about.get("kind") != "Pod":
            yield f"{about.get('kind')} {about['name']}: {event.get('reason')}: {event.get('message')}"

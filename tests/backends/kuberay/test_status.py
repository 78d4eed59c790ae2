"""What a RayJob's status means. test_on_api_server.py has the same on a real API server, but is slow."""

from types import SimpleNamespace

import pytest

from rlops.backends.kuberay.status import KubeRayJobHandle
from rlops.backends.remote import LogRelay
from rlops.errors import Failure

UNSCHEDULABLE = {
    "metadata": {"name": "head", "labels": {}},
    "status": {"conditions": [{"reason": "Unschedulable", "message": "0/3 nodes."}]},
}


def handle(status, pods=(), start_s=None):
    deleted = []
    api = SimpleNamespace(
        job=lambda _: {"spec": {}, "status": status},
        pods=lambda *_: pods,
        warnings=list,
        delete_job=deleted.append,
    )
    return KubeRayJobHandle(api, "job", "", start_s), deleted


@pytest.mark.parametrize(
    ("stage", "job_status", "code"),
    [
        ("Running", "RUNNING", None),
        ("Complete", "SUCCEEDED", 0),
        ("Complete", "STOPPED", 143),
        ("Complete", "RUNNING", 1),
        ("ValidationFailed", "", 2),
    ],
)
def test_only_a_job_that_succeeded_exits_with_zero(stage, job_status, code):
    job, _ = handle({"jobDeploymentStatus": stage, "jobStatus": job_status})
    assert job.poll(LogRelay()) == code


def test_a_problem_is_explained_once(capsys):
    job, _ = handle({"jobDeploymentStatus": "Initializing"}, [UNSCHEDULABLE])
    assert [job.poll(LogRelay()) for _ in range(2)] == [None, None]
    assert capsys.readouterr().err.count("rlops: the pod head is unschedulable: 0/3 nodes.") == 1


def test_a_job_that_does_not_start_is_deleted_with_its_last_problem():
    job, deleted = handle({"jobDeploymentStatus": "Initializing"}, [UNSCHEDULABLE], start_s=0)
    with pytest.raises(Failure, match=r"did not start.*Last seen: the pod head is unschedulable"):
        job.poll(LogRelay())
    assert deleted == ["job"]

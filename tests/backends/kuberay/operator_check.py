"""`make test-pods`: the stand-in operator goes through the stages that KubeRay 1.7.0 did in recorded/.

Each recording is also the script: its `did` lines say what was done to a plain RayJob.
"""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import pytest

from rlops.config.clusters import DEFAULT_IMAGE
from tests.backends.kuberay.node import running_node
from tests.backends.tools import Background, wait_for

pytestmark = pytest.mark.timeout(3600)

RECORDINGS = {
    path.stem: list(map(json.loads, path.read_text().splitlines()))
    for path in sorted(Path(__file__).with_name("recorded").glob("*.jsonl"))
}
ROLES = {"delete the head's pod": "ray.io/node-type=head", "delete the submitter's pod": "job-name=job"}


def outline(statuses):
    """Each stage with its reason and the failures so far, and Ray's last word."""
    stages = [
        (each.get("jobDeploymentStatus"), each.get("reason"), each.get("failed", 0)) for each in statuses
    ]
    return [stage for stage, _ in groupby(stages)], statuses[-1].get("jobStatus")


class Replay:
    """One RayJob in a namespace of its own. Its pods need a label of the node's that no others do."""

    def __init__(self, node, name):
        self.node, self.name = node, name

    def kubectl(self, *arguments, **options):
        return self.node.kubectl(f"--namespace={self.name}", *arguments, **options)

    def play(self):
        """The statuses that the job had, and whether Ray still runs it."""
        (created, *lines), node = RECORDINGS[self.name], self.node
        self.kubectl("create", "namespace", self.name)
        self.kubectl("label", "node/node", f"{self.name}=yes")
        changes = node.command(
            "get", f"--raw=/apis/ray.io/v1/namespaces/{self.name}/rayjobs?watch=true&resourceVersion=0"
        )
        with Background(node.folder / f"{self.name}.jsonl", *changes) as self.watch:
            try:
                self.create(**{key: value for key, value in created.items() if key not in ("s", "did")})
                for line in lines:
                    if "did" in line:
                        self.do(line["did"])
                last = outline([line["status"] for line in lines if "status" in line])
                self.wait(lambda status: outline([status]) == (last[0][-1:], last[1]))
                if "ray_still_runs_it" in lines[-1]:
                    time.sleep(20)
                return self.statuses(), "RUNNING" in self.ray_job("status")
            finally:
                self.kubectl("delete", "namespace", self.name, "--wait=false")

    def create(self, standing, **spec):
        def template(**container):
            container |= {"name": "ray", "image": DEFAULT_IMAGE}
            container["resources"] = {"limits": {"cpu": "1", "memory": "3Gi"}}
            return {"spec": {"containers": [container], "nodeSelector": {self.name: "yes"}}}

        head = {
            "template": template(command=["echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml"]),
            "rayStartParams": {"object-store-memory": "100000000"},
        }
        cluster = {"rayVersion": "2.61.0", "authOptions": {"mode": "token"}, "headGroupSpec": head}
        if standing:
            self.apply("RayCluster", "standing", cluster)
            self.kubectl(
                "wait", "raycluster/standing", "--for=jsonpath={.status.state}=ready", "--timeout=5m"
            )
            spec["clusterSelector"] = {"ray.io/cluster": "standing"}
        else:
            spec |= {"rayClusterSpec": cluster, "shutdownAfterJobFinishes": True}
        spec["submitterPodTemplate"] = template()
        spec["submitterPodTemplate"]["spec"]["restartPolicy"] = "Never"
        self.apply("RayJob", "job", spec)

    def apply(self, kind, name, spec):
        manifest = {"apiVersion": "ray.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "-f-", feed=manifest)

    def do(self, action):
        if action == "set suspend to False":
            self.wait(lambda status: status.get("jobDeploymentStatus") == "Suspended")
        else:
            self.wait(self.is_running)
            time.sleep(15)  # The submitter then follows the log.
        if action in ROLES:
            if self.name == "head-has-no-node":
                self.kubectl("label", "node/node", f"{self.name}-")
            self.kubectl("delete", "pod", *self.node.pods(ROLES[action], self.name))
        elif action == "ray job stop":
            self.ray_job("stop")
        elif action == "delete the RayJob":
            self.kubectl("delete", "rayjob/job")
        else:
            suspend = {"set suspend to True": True, "set suspend to False": False}[action]
            self.kubectl(
                "patch", "rayjob/job", "--type=merge", "-p", json.dumps({"spec": {"suspend": suspend}})
            )

    def is_running(self, status):
        has_submitter = status.get("jobStatus") == "RUNNING" and self.node.pods("job-name=job", self.name)
        return has_submitter and "RUNNING" in self.ray_job("status")

    def ray_job(self, verb):
        ask = (
            "ray",
            "job",
            verb,
            "--address=http://127.0.0.1:8265",
            self.statuses()[-1].get("jobId", "none"),
        )
        return "".join(
            subprocess.run(
                self.node.command(f"--namespace={self.name}", "exec", head, "--", *ask),
                capture_output=True,
                text=True,
            ).stdout
            for head in self.node.pods("ray.io/node-type=head", self.name)
        )

    def statuses(self):
        events = map(json.loads, self.watch.output().split("\n")[:-1])
        gone = {"jobDeploymentStatus": "(gone)"}
        found = (gone if each["type"] == "DELETED" else each["object"].get("status") for each in events)
        return [each for each in found if each is not None]

    def wait(self, holds):
        wait_for(lambda: any(map(holds, self.statuses()[-1:])), lambda: outline(self.statuses()), 900)


@pytest.fixture(scope="module")
def replays(request, tmp_path_factory):
    """They mostly wait, so three run at a time."""
    chosen = [each.callspec.params["name"] for each in request.session.items if each.module is request.module]
    with (
        running_node(tmp_path_factory.mktemp("node"), silent_head_s=150) as node,
        ThreadPoolExecutor(3) as pool,
    ):
        yield {name: pool.submit(Replay(node, name).play) for name in chosen}


@pytest.mark.parametrize("name", sorted(RECORDINGS, key=lambda name: -RECORDINGS[name][-1]["s"]))
def test_the_stand_in_agrees_with_the_recording(replays, name):
    statuses, still_runs = replays[name].result()
    recorded = RECORDINGS[name]
    assert outline(statuses) == outline([line["status"] for line in recorded if "status" in line])
    assert still_runs == recorded[-1].get("ray_still_runs_it", still_runs)

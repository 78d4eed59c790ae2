"""What the operator and a kubelet do with a RayJob's submitter, done against a real Ray cluster."""

import base64
import json
import shlex
from pathlib import Path

import yaml

from tests.backends.tools import Background, run


def start_submitter(job, parts, job_id, address, root, environment):
    """The pod's volumes lie under `root`. Its log is the returned process's output."""
    spec = job["spec"]
    pod = spec["submitterPodTemplate"]["spec"]
    (prepare,), (submitter,) = pod["initContainers"], pod["containers"]
    projected = next(volume["name"] for volume in pod["volumes"] if "projected" in volume)
    mount = next(each["mountPath"] for each in prepare["volumeMounts"] if each["name"] == projected)
    Path(f"{root}{mount}").mkdir(parents=True)
    for part in parts:
        for name, content in part["binaryData"].items():
            Path(f"{root}{mount}", name).write_bytes(base64.b64decode(content))
    run(*prepare["command"], cwd=f"{root}{prepare['workingDir']}")
    # As the operator does, the runtime env goes between double quotes, and the entrypoint goes in bare.
    runtime_env = json.dumps(json.dumps(yaml.safe_load(spec["runtimeEnvYAML"])))
    target = f"--address {shlex.quote(address)}"
    cpus = f"--entrypoint-num-cpus {spec['entrypointNumCpus']:f}" if "entrypointNumCpus" in spec else ""
    script = (
        f"ray job submit {target} --no-wait --runtime-env-json {runtime_env} --submission-id {job_id} "
        f"{cpus} -- {spec['entrypoint']} ; ray job logs {target} --follow {job_id}"
    )
    return Background(
        root / "log", "bash", "-ce", script, cwd=f"{root}{submitter['workingDir']}", env=environment
    )

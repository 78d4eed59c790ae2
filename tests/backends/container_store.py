"""A podman store for the tests alone, and the settings that build the image in it.

As a script, runs its arguments with those settings. It needs only the standard library.
"""

import os
import resource
import sys
from pathlib import Path


def store_environment(tools):
    """Variables that point podman, buildah and `make image` at the store under `tools`."""
    store = Path(tools) / "containers"
    for name in ("run", "tmp", "networks"):
        (store / name).mkdir(parents=True, exist_ok=True)
    (store / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\nrunroot = "{store}/run"\ngraphroot = "{store}/layers"\n'
    )
    # Suits a machine that is itself a sandbox: no systemd, and no right to raise a limit.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    (store / "containers.conf").write_text(
        f"""
        engine.cgroup_manager = "cgroupfs"
        engine.events_logger = "file"
        engine.pull_policy = "never"
        engine.runtime = "runc"
        engine.tmp_dir = "{store}/tmp"
        network.network_backend = "netavark"
        network.network_config_dir = "{store}/networks"
        containers.cgroups = "no-conmon"
        containers.default_ulimits = ["nproc=4096:4096", "nofile={files}:{files}"]
        containers.log_driver = "k8s-file"
        """
    )
    options = ["--network=host", "--volume=/etc/ssl/certs:/etc/ssl/certs:ro"]
    pip = ["--cert=/etc/ssl/certs/ca-certificates.crt", "--timeout=180"]
    wheels = os.environ.get("PIP_FIND_LINKS", "")
    if os.path.isdir(wheels):
        # The machine's own CPU build of PyTorch takes the place of PyTorch's index.
        options += [f"--volume={wheels}:/wheels:ro", "--build-arg=TORCH_OPTIONS=--find-links=/wheels"]
    return {
        "CONTAINERS_CONF": str(store / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(store / "storage.conf"),
        "ENGINE": "podman",
        "BASE_IMAGE": "localhost/rlops-base",
        "BUILD_OPTIONS": " ".join([*options, f"--build-arg='PIP_OPTIONS={' '.join(pip)}'"]),
    }


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | store_environment(os.environ["RLOPS_TEST_TOOLS"]))

"""The test node's images, which take no time to build or import.

The one that stands for the product's is an empty root. Every container gets this machine's /usr and the
tests' Python as read-only mounts. The checkout is not among them, so rlops has to come with the job.
"""

import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
from importlib import metadata
from pathlib import Path

from rlops.config.clusters import DEFAULT_IMAGE
from tests.backends.sandbox import own_address
from tests.backends.tools import REPO, run, tool

PAUSE = "localhost/pause:test"
_VENV = "/opt/venv"


def write_runtime_spec(folder):
    """The file on which containerd bases each container."""
    site = shutil.copytree(own_address("")["PYTHONPATH"], folder / "site")
    # Not the venv's own path, which a pod's volume on /tmp could hide.
    mounts = {_VENV: sys.prefix, "/site": site}
    for each in ("/usr", "/etc/alternatives", "/etc/fonts", sys.base_prefix):
        mounts |= {each: each} if os.path.isdir(each) else {}
    spec = json.loads(run(tool("ctr"), "oci", "spec"))
    del spec["process"]["rlimits"]
    spec["mounts"] += [
        {"type": "bind", "source": str(source), "destination": target, "options": ["rbind", "ro"]}
        for target, source in mounts.items()
    ]
    (path := folder / "runtime-spec.json").write_text(json.dumps(spec))
    return path


def write_images(folder, gateway):
    pause = {"User": "65535", "Entrypoint": ["/pause", "-P"]}
    _write_image(folder / "image-pause.tar", PAUSE, pause, {"pause": Path(tool("catatonit")).read_bytes()})
    variables = _dockerfiles_variables() | own_address(gateway)
    variables |= {"PYTHONPATH": "/site", "PATH": f"/opt/bin:{_VENV}/bin:/usr/bin"}
    settings = {
        "User": "1000:1000",
        "WorkingDir": "/home/rlops",
        "Env": [f"{name}={value}" for name, value in variables.items()],
    }
    files = {
        "etc/passwd": b"rlops:x:1000:1000::/home/rlops:/bin/sh\n",
        "etc/group": b"rlops:x:1000:\n",
        **{f"opt/bin/{name}": _script(name) for name in ("ray", "mlflow")},
        **dict.fromkeys(("tmp", "home/rlops", "data")),
        **{name: f"usr/{name}" for name in ("bin", "lib", "lib64", "sbin")},
    }
    _write_image(folder / "image-rlops.tar", DEFAULT_IMAGE, settings, files)


def _script(name):
    """The venv's own names its Python by a path that a container does not have."""
    entry = metadata.entry_points(group="console_scripts")[name]
    return f"#!{_VENV}/bin/python\nfrom {entry.module} import {entry.attr}\n{entry.attr}()\n".encode()


def _dockerfiles_variables():
    lines = (REPO / "docker/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return dict(pair.split("=", 1) for line in lines if line.startswith("ENV ") for pair in line.split()[1:])


def _write_image(path, name, settings, files):
    layer = _tar(files)
    config = {
        "os": "linux",
        "architecture": run("dpkg", "--print-architecture").strip(),
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    described = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    path.write_bytes(_tar(described | {"layer.tar": layer}))


def _tar(files):
    """Bytes make a file, text a link, and None a folder that anyone can write."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if content is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            elif isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
            else:
                entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content) if entry.size else None)
    return buffer.getvalue()

"""rlops runs from any folder, installed from a wheel or a git URL."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT, TINY
from tests.tracking.stores import fresh_store


def run(*command, **options):
    done = subprocess.run([str(each) for each in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("rlops", "conf", "docker", "k8s"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    identity = ("-c", "user.name=rlops", "-c", "user.email=rlops@localhost")
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Package"]):
        run("git", *step, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_launches_from_another_folder(tmp_path, repository, source):
    package = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, repository)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        package,
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import rlops; print(rlops.__file__)", **options).startswith(str(site))
    launch = (sys.executable, "-m", "rlops.launch", "env=batched")
    assert "2 workers" in run(*launch, "parallel=workers", "parallel.workers=2", "dry_run=true", **options)
    shipped = "from rlops.backends.dev_cluster.host import shipped; print(shipped('k8s'), shipped('docker'))"
    k8s, docker = map(Path, run(sys.executable, "-c", shipped, **options).split())
    assert k8s.is_relative_to(site) and (k8s / "base/raycluster.yaml").is_file()
    assert (docker / "compose.yaml").is_file()
    if source == "wheel":
        run(*launch, *TINY, "run.dir=run", f"tracking.uri={fresh_store(tmp_path)}", **options)
        assert json.loads((tmp_path / "run" / "result.json").read_text())["status"] == "finished"

import subprocess

import psutil

from rlops.tracking.provenance import provenance_tags, write_package_versions


def git(*args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(
        ["git", *identity, *args], check=True, capture_output=True, text=True
    ).stdout.strip()


def test_the_commit_and_its_dirtiness_are_the_working_folders(tmp_path):
    git("init")
    assert "mlflow.source.git.commit" not in provenance_tags()
    (tmp_path / "env.py").write_text("1")
    git("add", "env.py")
    git("commit", "-m", "first")
    (tmp_path / "untracked.log").touch()
    tags = provenance_tags()
    assert (tags["mlflow.source.git.commit"], tags["git.dirty"]) == (git("rev-parse", "HEAD"), "false")
    (tmp_path / "env.py").write_text("22")
    assert provenance_tags()["git.dirty"] == "true"


def test_versions_are_recorded_without_git(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    packages = ("python", "rlops", "ray", "torch", "gymnasium", "mlflow")
    assert {f"version.{name}" for name in packages} <= provenance_tags().keys()
    write_package_versions(tmp_path / "packages.txt")
    assert f"psutil=={psutil.__version__}" in (tmp_path / "packages.txt").read_text().splitlines()

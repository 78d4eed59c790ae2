"""`make install`, with programs that only note how they were called."""

import os
import shutil
import subprocess

import pytest

from tests.commands import ROOT

PYTHON = """#!/bin/sh
case "$*" in
  --version) echo "Python VERSION" ;;
  -c*) [ VERSION = 3.11.9 ] ;;
  "-m venv"*) rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python; [ -z "$NO_VENV" ] ;;
  "-m pip install"*) echo "$*" >>calls; case "$*" in *--index-url*) [ -z "$NO_INDEX" ] ;; esac ;;
esac
"""


@pytest.fixture
def install(tmp_path):
    def program(name, text):
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)

    (tmp_path / "bin").mkdir()
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name, version in (("python3", "3.11.9"), ("old", "3.10.4")):
        program(name, PYTHON.replace("VERSION", version))
    program("nvidia-smi", '#!/bin/sh\n[ -n "$GPU" ]\n')

    def run(*args, **variables):
        environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", **variables}
        done = subprocess.run(
            ["make", "install", *args], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        calls = tmp_path / "calls"
        return done, calls.read_text().splitlines() if calls.exists() else []

    return run


@pytest.mark.parametrize(("name", "said"), [("old", "old is Python 3.10.4"), ("absent", "absent is missing")])
def test_an_old_python_is_named_and_leaves_nothing(install, tmp_path, name, said):
    done, calls = install(f"PYTHON={name}")
    assert done.returncode and "needs Python 3.11" in done.stderr and said in done.stderr
    assert not calls and not (tmp_path / ".venv").exists()


def test_a_venv_that_cannot_be_made_is_removed(install, tmp_path):
    done, calls = install(NO_VENV="1")
    assert done.returncode and not calls and not (tmp_path / ".venv").exists()


def test_a_venv_of_an_old_python_is_replaced_and_a_good_one_is_kept(install, tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    shutil.copy(tmp_path / "bin/old", tmp_path / ".venv/bin/python")
    assert install()[0].returncode == 0 and "3.11.9" in (tmp_path / ".venv/bin/python").read_text()
    (tmp_path / ".venv/.installed").unlink()
    assert install("PYTHON=old")[0].returncode == 0


@pytest.mark.parametrize(
    ("args", "variables", "tries_cpu"),
    [
        ((), {}, True),
        ((), {"NO_INDEX": "1"}, True),
        ((), {"GPU": "1"}, False),
        (("ACCELERATOR=cuda",), {}, False),
        (("ACCELERATOR=cpu",), {"GPU": "1"}, True),
    ],
)
def test_the_cpu_build_is_tried_first_without_a_gpu(install, tmp_path, args, variables, tries_cpu):
    done, (*first, last) = install(*args, **variables)
    assert done.returncode == 0 and (tmp_path / ".venv/.installed").exists()
    assert "--editable" in last and "--quiet" not in last and "--index-url" not in last
    assert len(first) == tries_cpu
    for part in ("--constraint constraints.txt", "--retries 0", "--no-deps", "/whl/cpu torch") * tries_cpu:
        assert part in first[0]
    assert ("No CPU build" in done.stdout) == ("NO_INDEX" in variables)

import subprocess
import sys

import pytest

from rlops.plan import machine
from tests.config.support import load

TORCH = """
import os, types
cuda = types.SimpleNamespace(device_count=lambda: {listed})

class Tensor(int):
    __add__ = item = lambda self, *_: self

def ones(size, device):
    if int(device[5:]) >= {working}:
        {fault}
    return Tensor()
"""
TOO_OLD = "raise RuntimeError('CUDA error: no kernel image is available')"


@pytest.fixture
def torch_with(tmp_path, monkeypatch):
    """Puts a stand-in for a CUDA build where the child process finds it."""

    def install(listed, working, fault=TOO_OLD):
        (tmp_path / "torch.py").write_text(TORCH.format(listed=listed, working=working, fault=fault))

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(machine.metadata, "version", lambda name: "2.13.0")
    machine._ask_torch.cache_clear()
    yield install
    machine._ask_torch.cache_clear()


@pytest.mark.parametrize(
    ("cards", "said"),
    [
        ((2, 2), None),
        ((0, 0), None),
        ((2, 1), "GPU 1"),
        ((1, 0), "no kernel image"),
        ((1, 0, "os._exit(139)"), "code 139"),
    ],
)
def test_a_gpu_counts_only_if_torch_can_compute_on_it(torch_with, caplog, cards, said):
    torch_with(*cards)
    assert machine.usable_gpus(load("gpu=auto")) == cards[1]
    assert said in caplog.text if said else not caplog.text


def test_torch_is_asked_only_if_a_config_wants_a_gpu(torch_with):
    torch_with(1, 1)
    assert machine.usable_gpus(load("")) == 0
    assert machine.usable_gpus(load(""), load("gpu.learner=0.5")) == 1


def test_a_driver_that_hangs_gives_no_gpu(torch_with, monkeypatch, caplog):
    torch_with(1, 0, "__import__('time').sleep(60)")
    monkeypatch.setattr(machine, "_PROBE_S", 0.2)
    assert machine.usable_gpus(load("gpu=auto")) == 0 and "did not answer" in caplog.text


def test_memory_is_within_a_containers_limit_and_a_ulimit(tmp_path, monkeypatch):
    (tmp_path / "v2").write_text("max\n")
    (tmp_path / "v1").write_text("123456\n")
    monkeypatch.setattr(machine, "_CGROUP_LIMITS", [tmp_path / name for name in ("v2", "v1", "absent")])
    assert machine.machine_memory() == 123456
    code = "from rlops.plan.machine import process_memory; print(process_memory())"
    command = ["sh", "-c", 'ulimit -d 1000000; exec "$0" -c "$1"', sys.executable, code]
    assert int(subprocess.check_output(command)) == 1_024_000_000

import os
import subprocess
import sys

import pytest

from rlops.tracking.sender import SystemMonitor

CHILD = "import sys; held = b'x' * 200 * 2**20; print(flush=True); sys.stdin.read()"


def test_the_job_includes_its_children():
    monitor = SystemMonitor(os.getpid())
    _, before = monitor.sample()
    with subprocess.Popen(
        [sys.executable, "-c", CHILD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        _, after = monitor.sample()
    grown = after["system/job_memory_megabytes"] - before["system/job_memory_megabytes"]
    assert grown == pytest.approx(210, abs=30)
    assert after["system/job_processes"] == before["system/job_processes"] + 1
    assert after["system/job_cpu_cores"] > 0


def test_each_gpu_reports_what_it_can(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '87, 1024, 250.5'; echo '3, 12, [N/A]'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    _, values = SystemMonitor(os.getpid()).sample()
    assert {key: value for key, value in values.items() if "gpu" in key} == {
        "system/gpu_0_utilization_percentage": 87,
        "system/gpu_0_memory_usage_megabytes": 1024,
        "system/gpu_0_power_usage_watts": 250.5,
        "system/gpu_1_utilization_percentage": 3,
        "system/gpu_1_memory_usage_megabytes": 12,
    }

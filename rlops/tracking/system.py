"""What a job's processes use of the machine, under the names of MLflow's System metrics tab."""

import shutil
import subprocess
import time
from contextlib import suppress

import psutil

Sample = tuple[int, dict[str, float]]
"""Time in milliseconds, and values by key."""

_GPU_FIELDS = {
    "utilization.gpu": "utilization_percentage",
    "memory.used": "memory_usage_megabytes",
    "power.draw": "power_usage_watts",
}


class SystemMonitor:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._nvidia_smi = shutil.which("nvidia-smi")
        self._cpu_seconds: dict[int, float] = {}
        self._sampled_at = time.monotonic()
        self._job()
        psutil.cpu_percent()

    def sample(self) -> Sample:
        """CPU figures are means since the sample before."""
        values = {
            "cpu_utilization_percentage": psutil.cpu_percent(),
            "system_memory_usage_percentage": psutil.virtual_memory().percent,
            **self._job(),
            **self._gpus(),
        }
        return int(time.time() * 1000), {f"system/{key}": value for key, value in values.items()}

    def _job(self) -> dict[str, float]:
        before, self._cpu_seconds, memory = self._cpu_seconds, {}, 0
        for process in self._processes():
            with suppress(psutil.Error), process.oneshot():
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                memory += process.memory_info().rss
        used = sum(max(0.0, seconds - before.get(pid, 0.0)) for pid, seconds in self._cpu_seconds.items())
        since, self._sampled_at = self._sampled_at, time.monotonic()
        return {
            "job_cpu_cores": used / max(self._sampled_at - since, 1e-3),
            "job_memory_megabytes": memory / 2**20,
            "job_processes": len(self._cpu_seconds),
        }

    def _processes(self) -> list[psutil.Process]:
        try:
            job = psutil.Process(self._pid)
            return [job, *job.children(recursive=True)]
        except psutil.Error:
            return []

    def _gpus(self) -> dict[str, float]:
        if not self._nvidia_smi:
            return {}
        command = [self._nvidia_smi, f"--query-gpu={','.join(_GPU_FIELDS)}", "--format=csv,noheader,nounits"]
        try:
            table = subprocess.run(command, capture_output=True, text=True, timeout=3, check=True).stdout
        except (OSError, subprocess.SubprocessError):
            return {}
        values = {}
        for index, row in enumerate(table.splitlines()):
            for name, cell in zip(_GPU_FIELDS.values(), row.split(","), strict=False):
                with suppress(ValueError):  # "[N/A]"
                    values[f"gpu_{index}_{name}"] = float(cell)
        return values

"""Which process runs a job, and whether that process is certainly gone."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Owner:
    host: str
    pid_space: str
    """Names the boot and the container: a process id means something only inside one."""
    pid: int
    folder: str

    @classmethod
    def this_process(cls, folder: Path) -> "Owner":
        return cls(socket.gethostname(), _pid_space(), os.getpid(), str(folder.resolve()))

    def is_alive(self) -> bool | None:
        """None where this process cannot tell."""
        if self.pid_space != _pid_space():
            return None
        try:
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True

    def worked_in(self, folder: Path) -> bool:
        return self.host == socket.gethostname() and self.folder == str(folder.resolve())


def _pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()

"""A batch scheduler in small: each job is a background shell in a folder of its own, with a log file."""

import io
import logging
import os
import signal
import subprocess
import zipfile
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from rlops.backends import bundle
from rlops.backends.base import ListedJob, RemoteBackend
from rlops.backends.local import LocalBackend
from rlops.backends.remote import find_route
from rlops.backends.request import ENTRYPOINT
from rlops.plan.model import Capacity, Node

log = logging.getLogger(__name__)


class ShellJob:
    def __init__(self, folder):
        self.name, self._folder = folder.name, folder
        self.arguments = f"{folder.name} cluster=shell cluster.folder={folder.parent}"

    def poll(self, relay):
        code = (self._folder / "code").read_text()
        relay.update((self._folder / "log").read_text(), final=bool(code))
        return int(code) if code else None

    def stop(self):
        os.killpg(int((self._folder / "pid").read_text()), signal.SIGTERM)


class ShellBackend(RemoteBackend):
    def capacity(self):
        return Capacity((Node(self.cluster.cpus, 0),))

    def route(self):
        return find_route(self.config, self.cluster)

    def dry_run(self, job, plan):
        log.info(f"{plan}\nIt would start in {self.cluster.folder}.")

    def submit(self, job):
        request = replace(job.request, environment=job.mlflow.environment(True) | job.mlflow.shown())
        archive = bundle.pack(job.code, request, bundle.UploadLimit(100 * bundle.MIB, "send less"))
        folder = Path(self.cluster.folder, bundle.job_name(self.config, self.cluster))
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
        (folder / "code").touch()
        with (folder / "log").open("w") as file:
            script = f"trap : TERM; {ENTRYPOINT}; echo $? >code"
            shell = subprocess.Popen(
                script, shell=True, cwd=folder, stdout=file, stderr=file, process_group=0
            )
        (folder / "pid").write_text(str(shell.pid))
        return ShellJob(folder)

    def attach(self, name):
        return ShellJob(Path(self.cluster.folder, name))

    def list_jobs(self):
        return [
            ListedJob(
                datetime.fromtimestamp(each.stat().st_mtime),
                f"code {each.read_text().strip()}",
                each.parent.name,
            )
            for each in Path(self.cluster.folder).glob("*/code")
        ]

    def on_node(self, request):
        return LocalBackend(self.config)

"""The keys of `cluster=shell`."""

from typing import Literal

from rlops.config.clusters import RemoteCluster
from rlops.config.types import Count, section


@section
class ShellCluster(RemoteCluster):
    backend = "rlops.backends.shell.backend:ShellBackend"

    name: Literal["shell"]
    folder: str
    cpus: Count

"""The keys of `cluster=ray`."""

from typing import Literal

from rlops.config.clusters import RemoteCluster
from rlops.config.types import section


@section
class RayCluster(RemoteCluster):
    """`cluster=ray`: a running Ray cluster, through its Jobs API."""

    backend = "rlops.backends.ray_jobs.backend:RayJobsBackend"

    name: Literal["ray"]
    address: str | None
    autoscaling: bool | Literal["auto"] = "auto"

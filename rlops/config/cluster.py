"""The keys of the `cluster` group. conf/cluster/ holds their defaults and meanings."""

from typing import Literal

from rlops.config.types import Count, NonNegative, Positive, Whole, section


@section
class NodeConfig:
    cpus: Positive
    gpus: Whole = 0
    count: Count = 1


@section
class ClusterConfig:
    name: Literal["local", "ray", "kuberay"]
    address: str | None
    nodes: list[NodeConfig]
    wait_s: NonNegative

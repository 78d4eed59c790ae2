"""What the config says about the capacity."""

from rlops.config.schema import Config
from rlops.errors import Refusal
from rlops.plan.model import Capacity, Node

MAX_NODES = 10_000
MAX_GPUS_PER_NODE = 256


def described_capacity(config: Config) -> Capacity | None:
    """None when `cluster.nodes` is empty, so that the real machine or cluster is asked."""
    groups = config.cluster.nodes
    if not groups:
        return None
    if sum(group.count for group in groups) > MAX_NODES or max(g.gpus for g in groups) > MAX_GPUS_PER_NODE:
        raise Refusal(
            f"cluster.nodes may describe up to {MAX_NODES:,} nodes of up to {MAX_GPUS_PER_NODE} GPUs each."
        )
    return Capacity(tuple(Node(group.cpus, group.gpus) for group in groups for _ in range(group.count)))


def is_one_machine(config: Config, capacity: Capacity) -> bool:
    """There, processes may outnumber cores; a cluster would leave them waiting for ever."""
    return config.cluster.name == "local" and not config.cluster.nodes and not capacity.elastic

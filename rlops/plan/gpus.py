"""Turn the `gpu` group into a share for each learner, policy and env."""

from bisect import bisect_left
from dataclasses import replace

from rlops.config.schema import Config
from rlops.plan.capacity import is_one_machine
from rlops.plan.layout import Layout
from rlops.plan.model import Capacity
from rlops.plan.packing import WHOLE, units
from rlops.plan.processes import Processes, Shares, list_processes
from rlops.plan.traits import has_model

ROLES = ("learner", "policy", "env")
# NCCL wants each learner on a card of its own, and two of these cannot share one.
_OVER_HALF = 0.51
_STEPS = 1000


def is_reservable(processes: Processes) -> bool:
    """A process has part of one card, or whole cards."""
    return all(units(gpus) <= WHOLE or units(gpus) % WHOLE == 0 for gpus in processes.gpus_of_each)


def gpu_shares(config: Config, layout: Layout, capacity: Capacity) -> Shares:
    """`auto` is the largest even share that fits. If none does, the shares returned do not fit."""
    wanted = {role: getattr(config.gpu, role) for role in ROLES}
    given = Shares(**{role: share for role, share in wanted.items() if share != "auto"})
    automatic = [role for role, share in wanted.items() if share == "auto"]
    optional = config.gpu.name == "auto"
    if optional:
        automatic = [role for role in automatic if _has_use_for_gpu(role, config, layout, capacity)]
    if not automatic:
        return given
    if shares := _largest_even(config, layout, capacity, given, automatic):
        return shares
    if optional:
        return given
    # Nothing there fits, so ask for as much as each process can use.
    return _largest_even(config, layout, None, given, automatic) or replace(
        given, **dict.fromkeys(automatic, 1 / _STEPS)
    )


def _has_use_for_gpu(role: str, config: Config, layout: Layout, capacity: Capacity) -> bool:
    if not capacity.gpus or (role == "env" and not has_model(config)):
        return False
    in_driver = list_processes(config, layout, Shares(**{role: 1})).driver.gpus > 0
    return not in_driver or capacity.nodes[0].gpus > 0


def _largest_even(
    config: Config, layout: Layout, capacity: Capacity | None, given: Shares, roles: list[str]
) -> Shares | None:
    """Without a capacity, only the one card that a process can use is a bound."""
    without = list_processes(config, layout, given)
    most_given = max(1, *without.gpus_of_each)
    nodes = capacity.nodes if capacity else ()
    # A node's cores can bound how many shares it takes. If cores are short anyway, that is said later.
    on_cluster = capacity is not None and not is_one_machine(config, capacity)
    count_cpus = on_cluster and without.fit(nodes, count_cpus=True)

    def shares_at(step: int) -> Shares:
        even = dict.fromkeys(roles, step / _STEPS)
        if "learner" in even and config.algo.num_learners > 1:
            even["learner"] = max(even["learner"], _OVER_HALF)
        return replace(given, **even)

    def too_much(step: int) -> bool:
        processes = list_processes(config, layout, shares_at(step))
        if max(processes.gpus_of_each) > most_given or not is_reservable(processes):
            return True
        return capacity is not None and not processes.fit(nodes, count_cpus)

    largest = bisect_left(range(1, _STEPS + 1), True, key=too_much)
    return shares_at(largest) if largest else None

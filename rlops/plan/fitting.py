"""Fit the processes to the capacity, or say what is short and which config would fit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from rlops.config.builtin import group_defaults
from rlops.config.schema import Config
from rlops.errors import Refusal
from rlops.plan.capacity import is_one_machine
from rlops.plan.combinations import check_combinations
from rlops.plan.gpus import ROLES, gpu_shares, is_reservable
from rlops.plan.layout import Layout, make_layout
from rlops.plan.model import Capacity
from rlops.plan.processes import Processes, Shares, list_processes
from rlops.plan.traits import counted

Changes = dict[str, Any]


@dataclass(frozen=True)
class Placement:
    layout: Layout
    shares: Shares
    processes: Processes
    fits: bool


def place(config: Config, capacity: Capacity) -> Placement:
    placement = _best_placement(config, capacity)
    if not is_reservable(placement.processes):
        raise Refusal(
            f"The gpu shares of one process add up to {max(placement.processes.gpus_of_each):g}. A process "
            "takes part of one card or whole cards: lower gpu.learner, gpu.policy or gpu.env, or use auto."
        )
    if not placement.fits and not capacity.elastic:
        raise Refusal(f"{_shortage(config, placement, capacity)} {_remedy(config, capacity)}")
    if capacity.nodes and placement.processes.driver.gpus > capacity.nodes[0].gpus:
        raise Refusal(
            f"The driver needs {counted(placement.processes.driver.gpus, 'GPU')}, and its node has "
            f"{capacity.nodes[0].gpus}. New nodes would not help: move its work to them, with "
            "algo.num_learners=1 for learning and parallel=workers for sampling."
        )
    return placement


def _best_placement(config: Config, capacity: Capacity) -> Placement:
    """Counts that were left to their defaults take as many cores as leave room for the rest."""

    def using(cores: float) -> Placement:
        layout = make_layout(config, cores)
        shares = gpu_shares(config, layout, capacity)
        processes = list_processes(config, layout, shares)
        count_cpus = not is_one_machine(config, capacity)
        fitting = processes.fit(capacity.nodes, count_cpus)
        return Placement(layout, shares, processes, fitting and is_reservable(processes))

    cores = max(2, int(capacity.cpus))
    if (placement := using(cores)).fits:
        return placement
    most = bisect_left(range(1, cores), True, key=lambda fewer: not using(fewer).fits)
    return using(most or 2)


def _shortage(config: Config, placement: Placement, capacity: Capacity) -> str:
    driver, actors = placement.processes.driver, placement.processes.actors
    kinds = {"driver": (1, driver)} | {str(role): kind for role, kind in actors.items()}
    gpus_fit = placement.processes.fit(capacity.nodes, count_cpus=False)
    resource, unit = ("cpus", "CPU") if gpus_fit else ("gpus", "GPU")
    parts = {role: (count, getattr(demand, resource)) for role, (count, demand) in kinds.items()}
    need, supply = sum(count * each for count, each in parts.values()), getattr(capacity, resource)
    detail = ", ".join(f"{counted(count, role)} x {each:g}" for role, (count, each) in parts.items() if each)
    place = "this machine" if is_one_machine(config, capacity) else "the cluster"
    cause = "" if gpus_fit or config.gpu.name == "none" else f" with gpu={config.gpu.name}"
    text = f"The plan needs {counted(need, unit)}{cause} ({detail}), and {place} has {supply:g}."
    if need > supply:
        return text
    if getattr(driver, resource) > getattr(capacity.nodes[0], resource):
        return (
            f"{text} The driver runs on the first node, which has {getattr(capacity.nodes[0], resource):g}."
        )
    return f"{text} They do not pack: a process lies on one node, and a GPU share on one card."


def _remedy(config: Config, capacity: Capacity) -> str:
    steps = list(_concessions(config))
    # A share given as a key would outlast gpu=none.
    no_gpu = {"gpu": "none"} | {f"gpu.{role}": 0 for role in _given_shares(config)}
    for last_resort in ({}, no_gpu):
        usable = [step for step in steps if not (last_resort and next(iter(step)).startswith("gpu."))]
        for count in range(len(usable) + 1):
            for chosen in combinations(usable, count):
                changes = {key: value for step in (*chosen, last_resort) for key, value in step.items()}
                if _works(config, changes, capacity):
                    nearest = _raised(config, changes, capacity)
                    return f"This fits: {' '.join(f'{key}={value}' for key, value in nearest.items())}"
    return "Add nodes, or use parallel=vector with algo.num_learners=0 and env.model.host=worker."


def _given_shares(config: Config) -> list[str]:
    """The roles whose share is not the one that the `gpu` choice comes with."""
    usual = group_defaults("gpu", config.gpu.name)
    return [role for role in ROLES if getattr(config.gpu, role) not in (0, usual[role])]


def _concessions(config: Config) -> Iterator[Changes]:
    """Ways to ask for less, the mildest first."""
    parallel, learners = config.parallel, config.algo.num_learners
    if given := _given_shares(config):
        yield {f"gpu.{role}": "auto" for role in given}
    if (parallel.threads or 1) > 1:
        yield {"parallel.threads": 1}
    if parallel.workers != 1:
        yield {"parallel.workers": 1}
    if parallel.name in ("subprocess", "remote_envs"):
        yield {"parallel.env_processes": 1}
    if learners != 1:
        yield {"algo.num_learners": 1}


def _raised(config: Config, changes: Changes, capacity: Capacity) -> Changes:
    """`changes`, with each count as close to what was asked as still fits."""
    for key in ("parallel.workers", "parallel.env_processes", "algo.num_learners", "parallel.threads"):
        section, name = key.split(".")
        if key in changes:
            asked = getattr(getattr(config, section), name) or 1
            changes = changes | {key: _most_below(asked, key, config, changes, capacity)}
    return changes


def _most_below(asked: int, key: str, config: Config, changes: Changes, capacity: Capacity) -> int:
    counts = range(2, asked)
    return 1 + bisect_left(
        counts, True, key=lambda count: not _works(config, changes | {key: count}, capacity)
    )


def _works(config: Config, changes: Changes, capacity: Capacity) -> bool:
    for key, value in changes.items():
        section, _, name = key.partition(".")
        fields = {name: value} if name else {"name": value, **dict.fromkeys(ROLES, 0)}
        config = replace(config, **{section: replace(getattr(config, section), **fields)})
    try:
        check_combinations(config)
        return _best_placement(config, capacity).fits
    except Refusal:
        return False

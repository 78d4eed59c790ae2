"""The layouts that `parallel=auto` compares, and the table of how they did."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from rlops.autotune.cost_model import RAY_ASSUMPTIONS, LayoutCandidate, LayoutEstimate
from rlops.config.schema import Config, ParallelConfig, Strategy
from rlops.errors import ConfigError
from rlops.plan.layout import SHORT_FRAGMENT
from rlops.plan.model import Capacity
from rlops.plan.placement import place
from rlops.plan.planner import make_plan
from rlops.plan.traits import is_batched, iteration_steps, shares_model, shortest_fragment
from rlops.utils import format_table

_MOST_ENV_PROCESSES = 128
_HEADINGS = ("parallel", "workers", "slots each", "env processes", "overlap", "sampling ms", "steps/s")
_FASTEST_SHOWN = 3


def list_candidates(config: Config, capacity: Capacity) -> list[LayoutCandidate]:
    """Returns the layouts that fit, keep what the user fixed, and leave the learning problem as it is."""
    candidates, errors = [], []
    for parallel in _layouts(config, capacity):
        laid_out = replace(config, parallel=parallel)
        try:
            candidates.append(LayoutCandidate(laid_out, make_plan(laid_out, capacity)))
        except ConfigError as error:
            errors.append(error)
    if not candidates:
        raise errors[0]
    # A cluster that autoscales takes any plan, but has only these nodes for certain.
    fitting = [each for each in candidates if not capacity.elastic or place(each.config, capacity).fits]
    return fitting or [min(candidates, key=lambda each: each.complexity)]


def _layouts(config: Config, capacity: Capacity) -> Iterator[ParallelConfig]:
    given, usual_slots = config.parallel, make_plan(config, capacity).envs_per_worker
    cores = max(1, int(capacity.cpus))
    overlaps = (False, True) if given.overlap == "auto" else (given.overlap,)
    # One core fewer leaves one for the learner or the shared model.
    counts = [given.workers] if given.workers else sorted({*_doublings(cores), max(1, cores - 1)})
    for workers, overlap in product(counts, overlaps):
        for slots in _slot_counts(config, workers, usual_slots):
            sized = replace(given, workers=workers, envs_per_worker=slots, overlap=overlap)
            if given.env_processes is None:
                yield replace(sized, name="workers" if workers > 1 else "vector")
                # Its estimate rests on costs that were measured on CPUs.
                if workers > 1 and not config.gpu.learner:
                    yield replace(sized, name="data_parallel")
            if given.env_processes or not is_batched(config):
                yield from _sharded_layouts(config, capacity, sized, workers, slots)


def _slot_counts(config: Config, workers: int, usual: int) -> list[int]:
    """Returns counts that divide the batch, and leave fragments as long as the plan wants or makes."""
    if config.parallel.envs_per_worker:
        return [config.parallel.envs_per_worker]
    steps = iteration_steps(config)[1]
    most = max(usual, steps // max(SHORT_FRAGMENT, shortest_fragment(config))) // workers
    least = config.parallel.env_processes or 1
    dividing = {next(n for n in range(limit, 0, -1) if steps % n == 0) for limit in _doublings(max(1, most))}
    counts = dividing | ({usual} if usual <= most else set())
    return sorted(each for each in counts if least <= each <= most) or (
        [least] if _is_only(config, workers) else []
    )


def _is_only(config: Config, workers: int) -> bool:
    """Whether there is no smaller count of workers to fall back on."""
    return workers == (config.parallel.workers or 1)


def _sharded_layouts(
    config: Config, capacity: Capacity, sized: ParallelConfig, workers: int, slots: int
) -> Iterator[ParallelConfig]:
    nodes = [node.cpus for node in capacity.nodes] or [1]
    in_driver = workers == 1 and not sized.overlap
    # Child processes are cheaper than actors, unless these can use other nodes or call the shared model.
    cores: dict[Strategy, float] = {}
    if not shares_model(config):
        cores["subprocess"] = nodes[0] if in_driver else min(max(nodes), sum(nodes) / workers)
    if shares_model(config) or len(nodes) > 1:
        cores["remote_envs"] = max(0, sum(nodes) - 1 - config.algo.num_learners) / workers
    for name, own_cores in cores.items():
        most = min(slots, _MOST_ENV_PROCESSES // workers)
        counts = {*_doublings(most), min(most, int(own_cores))} - {0, 1}
        for count in [sized.env_processes] if sized.env_processes else sorted(counts):
            fraction = min(1, max(1, math.floor(1000 * own_cores / count)) / 1000)
            cpus = fraction if sized.cpus_per_env_process == 1 else sized.cpus_per_env_process
            yield replace(sized, name=name, env_processes=count, cpus_per_env_process=cpus)


def _doublings(most: int) -> set[int]:
    return {2**power for power in range(most.bit_length())} | {most}


def describe_layouts(estimates: Sequence[LayoutEstimate], chosen: LayoutCandidate) -> str:
    """Returns a table of those that had a trial, the fastest few, and the best of each strategy."""
    ranked = sorted(estimates, key=lambda each: -each.speed)
    best_of_kind = {
        (each.candidate.plan.strategy, each.candidate.plan.overlap): each for each in ranked[::-1]
    }
    notable = [*ranked[:_FASTEST_SHOWN], *best_of_kind.values()]
    shown = [each for each in ranked if each.measured or each.candidate == chosen or each in notable]
    lines = format_table([("", *_HEADINGS, ""), *(_cells(each, each.candidate == chosen) for each in shown)])
    learning = estimates[0].learning
    note = (
        "The learner could not be timed, so steps/s is of sampling alone."
        if learning is None
        else f"Learning adds {1000 * learning:,.0f} ms to an iteration, unless it overlaps."
    )
    lines.append(f"{note} {len(estimates)} layouts were compared; * marks the choice.")
    if any(each.candidate.plan.needs_ray for each in shown):
        lines.append(RAY_ASSUMPTIONS)
    return "\n".join(lines)


def _cells(estimate: LayoutEstimate, is_chosen: bool) -> tuple[str, ...]:
    plan, speed = estimate.candidate.plan, estimate.speed
    measured = "measured, Ray's part estimated" if plan.needs_ray else "measured"
    return (
        "*" if is_chosen else "",
        plan.strategy,
        str(plan.workers),
        str(plan.envs_per_worker),
        str(plan.env_processes or "-"),
        "yes" if plan.overlap else "no",
        f"{1000 * estimate.sampling:,.0f}",
        f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}",
        measured if estimate.measured else "estimated",
    )

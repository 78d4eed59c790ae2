"""`parallel=auto`: times the env, the policy and the learner, and picks a layout.

All measuring happens in other processes, so it can be cut off at the deadline and leaves the run untouched.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from rlops.config.schema import Config
from rlops.envs.build import WrongSlotCount
from rlops.plan.model import Capacity
from rlops.plan.planner import make_plan
from rlops.runtime.autotune.candidates import Candidate, list_candidates
from rlops.runtime.autotune.estimates import Row, pick
from rlops.runtime.autotune.search import serve_search
from rlops.runtime.autotune.table import describe_rows
from rlops.runtime.pool import ProcessFault, ProcessPool, can_fork

_POLL_S = 0.1


def choose_layout(config: Config, capacity: Capacity, logs: Path, heartbeat: Callable[[], None]) -> Config:
    budget_s, log = config.parallel.budget_s, logs / "tuning.log"
    # Every optimiser imports this, which takes seconds. The run needs it anyway, and forks inherit it.
    import_module("torch._dynamo")
    print(f"Timing the env, the policy and the learner, for up to {budget_s:g} s.", flush=True)
    deadline = time.monotonic() + budget_s
    candidates = list_candidates(config, capacity)
    try:
        rows = _measure(config, capacity, candidates, log, deadline, heartbeat)
    except WrongSlotCount as refusal:
        if config.parallel.envs_per_worker or not isinstance(refusal.found, int) or refusal.found < 1:
            raise
        config = replace(config, parallel=replace(config.parallel, envs_per_worker=refusal.found))
        candidates = list_candidates(config, capacity)
        rows = _measure(config, capacity, candidates, log, deadline, heartbeat)
    if rows:
        chosen = pick(rows).candidate
        print(describe_rows(rows, chosen))
    else:
        usual = make_plan(config, capacity).envs_per_worker
        chosen = min(candidates, key=lambda each: (each.plan.envs_per_worker != usual, each.complexity))
        print(
            f"No env step could be timed within parallel.budget_s={budget_s:g}, so the plainest layout runs. "
            f"Raise the budget if the env is slow; if it failed, see {log}."
        )
    print(f"To pin this choice: {chosen.overrides}", flush=True)
    return chosen.config


def _measure(
    config: Config,
    capacity: Capacity,
    candidates: Sequence[Candidate],
    log: Path,
    deadline: float,
    heartbeat: Callable[[], None],
) -> list[Row]:
    """The last rows that the search sent in time."""
    log.parent.mkdir(parents=True, exist_ok=True)
    job = partial(serve_search, config, capacity, candidates, log, deadline)
    pool = ProcessPool([job], fork=can_fork())
    rows: list[Row] = []
    try:
        while (left := deadline - time.monotonic()) > 0:
            heartbeat()
            if pool.wait(min(left, _POLL_S)):
                if (newer := pool.receive(0)) is None:
                    break
                rows = newer
    except ProcessFault as fault:
        # The watchdog decides whether the env is fit to train on.
        print(f"Timing ended early: {fault}")
    finally:
        pool.close()
    return rows

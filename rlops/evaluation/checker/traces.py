"""Checks that compare traces of random actions: of seeds, of slots that affect each other, and of tasks."""

import copy
from typing import Any

import numpy as np
from torch import Tensor

from rlops.envs.batched import BatchedEnvBase
from rlops.envs.contract import LocalEnv, slot_seeds
from rlops.envs.layers import base_names
from rlops.envs.seeding import seed_globals
from rlops.evaluation.checker.harness import CheckReport, EnvUnderTest, of_slot, same
from rlops.sampling.random_play import RandomRunner, Trace

_OTHER_SEED = 10_007
_PLAIN = (bool, int, float, list, dict, set, np.ndarray, Tensor)
_ATTEMPTS = 4


def check_seeding(target: EnvUnderTest, report: CheckReport, steps: int) -> bool:
    """Returns whether the same seed and actions give the same trace."""
    seed, task = target.config.seed, target.first_task
    # Every slot gets the same actions, so that only its seed can set it apart.
    action_seeds = [0] * target.slots
    with target.build(seed) as env:
        first, again = (RandomRunner(env, task, action_seeds).trace(seed, steps) for _ in range(2))
        remedy = _remedy(env.user_env(0), target.batched)
    with target.build(seed) as env:
        seed_globals(seed + _OTHER_SEED)
        twin = RandomRunner(env, task, action_seeds).trace(seed, steps)
    with target.build(seed + _OTHER_SEED) as env:
        other = RandomRunner(env, task, action_seeds).trace(seed + _OTHER_SEED, steps)
    if not same(first, twin):
        with target.build(seed) as env:
            repeated = RandomRunner(env, task, action_seeds).trace(seed, steps)
        if same(first, repeated):
            report.notes.append(
                "The env draws from a global generator. rlops seeds those, so a run repeats, but an episode "
                "depends on the slots beside it."
            )
        else:
            report.problem(
                "seed", f"The seed is ignored: the same seed and actions played differently. {remedy}"
            )
        return False
    if same(first, other) and not same(first, again):
        report.problem(
            "seed",
            f"The seed is ignored: the env draws the same numbers whatever it is, so workers repeat "
            f"each other. {remedy}",
        )
    elif same(first, other):
        report.notes.append("The seed made no difference. That is right only for an env with nothing random.")
    elif target.slots > 1 and _slots_agree(first) and _slots_agree(other):
        report.problem(
            "seed", f"All slots draw the same numbers, although each has a seed of its own. {remedy}"
        )
    elif not same(first, again):
        report.notes.append(
            "A second reset with the same seed played differently, so an evaluation episode cannot be "
            f"repeated from its seed. Some state outlasts a reset. {remedy}"
        )
    return True


def _slots_agree(trace: Trace) -> bool:
    return all(same(of_slot(trace, 0), of_slot(trace, slot)) for slot in range(1, len(trace[0])))


def _remedy(env: object, batched: bool) -> str:
    if isinstance(env, BatchedEnvBase):
        return "Draw from self.random(slots, ...), or seed your own generators in seed_slots(seeds)."
    if "EnvPoolMixin" in base_names(env):
        return "EnvPool is seeded only when it is made: pass it your factory's `seed` argument."
    each = ", once for each slot" if batched else ""
    return (
        f"Call super().reset(seed=seed) in reset, and draw from self.np_random{each}: "
        "not from a global, fixed or unseeded generator."
    )


def check_copies(target: EnvUnderTest, report: CheckReport, steps: int, repeatable: bool) -> None:
    """The first copy of an env must behave beside others as it does alone."""
    seed, task = target.config.seed, target.first_task
    with target.build(seed) as env:
        one, another = (getattr(each, "unwrapped", each) for each in map(env.user_env, (0, 1)))
        if one is another:
            report.problem(
                "shared", "All slots share one env object. Make a new one at each call of the target."
            )
            return
        changed: set[str] = set()
        runner = RandomRunner(env, task)
        runner.restart(seed)
        before = copy.deepcopy(_common_values(one, another))
        together = [runner.snapshot()]
        for _ in runner.steps(steps):
            together.append(runner.snapshot())
            now = _common_values(one, another)
            changed |= {name for name in before.keys() & now.keys() if repr(before[name]) != repr(now[name])}
    with target.build(seed, slots=1) as env:
        alone = RandomRunner(env, task).trace(seed, steps)
    # Only a differing trace is evidence, since a value in common may be a harmless cache.
    if not same(of_slot(together, 0), of_slot(alone, 0)) and (repeatable or changed):
        where = f" They have {', '.join(sorted(changed))} in common." if changed else ""
        report.problem(
            "shared",
            f"The copies share one state: a copy plays differently when others step beside it.{where} "
            "Keep state on self, made in __init__ or reset, and not on the class or in a global.",
        )


def _common_values(one: Any, another: Any) -> dict[str, Any]:
    """Data on their class, and containers that both hold."""
    own, theirs = getattr(one, "__dict__", {}), getattr(another, "__dict__", {})
    held = {
        name: value for name, value in own.items() if value is theirs.get(name) and not np.isscalar(value)
    }
    on_class = {name: value for name, value in vars(type(one)).items() if name not in own}
    return {name: value for name, value in (on_class | held).items() if isinstance(value, _PLAIN)}


def check_slots(target: EnvUnderTest, report: CheckReport, steps: int) -> None:
    """A slot of a batched env must not notice what the others do."""
    task = target.first_task
    with target.build(target.config.seed) as env:
        for attempt in range(_ATTEMPTS):
            seed, slot = target.config.seed + attempt, attempt * (target.slots - 1) // (_ATTEMPTS - 1)
            usual = [attempt * target.slots + each for each in range(target.slots)]
            changed = [own if each == slot else own + 10**6 for each, own in enumerate(usual)]
            traces = [
                RandomRunner(env, task, action_seeds).trace(seed, steps // _ATTEMPTS)
                for action_seeds in (usual, usual, changed)
            ]
            # Resets may draw from one generator for all slots, so only what precedes the first one counts.
            length = min(map(_steps_to_first_end, traces))
            first, again, disturbed = (of_slot(trace[:length], slot) for trace in traces)
            if same(first, again) and not same(first, disturbed):
                report.problem(
                    "shared",
                    f"The slots share one state: slot {slot} changed when only the other slots' actions did. "
                    "Keep one row for each slot, and reduce over no slot axis.",
                )
        if isinstance(env.user_env(0), BatchedEnvBase):
            first, again, disturbed = (_after_reset(env, task, others) for others in (False, False, True))
            if same(first, again) and not same(first, disturbed):
                report.problem(
                    "shared reset",
                    "The slots share one state: reset_slots changed a slot that it was not given. "
                    "Write only to the rows in `slots`.",
                )


def _steps_to_first_end(trace: Trace) -> int:
    return next((index + 1 for index, shown in enumerate(trace) if shown[:, -1].any()), len(trace))


def _after_reset(env: LocalEnv, task: int | None, reset_others: bool) -> Trace:
    runner = RandomRunner(env, task)
    runner.trace(0, 2)
    if reset_others:
        runner.reset(np.arange(1, env.slots))
    # With the generators reseeded, only a changed state can make a difference.
    env.user_env(0).seed_slots(slot_seeds(1, 0, env.slots))
    seed_globals(1)
    next(runner.steps(1))
    return [runner.snapshot()[0]]


def check_tasks(target: EnvUnderTest, report: CheckReport, steps: int) -> None:
    """Tasks should make a difference."""
    seed, traces = target.config.seed, []
    for task in range(len(target.config.tasks.pool)):
        with target.build(seed) as env:
            traces.append(RandomRunner(env, task).trace(seed, steps))
    if all(same(traces[0], other) for other in traces[1:]):
        report.notes.append(
            "All tasks gave the same observations and rewards under random play. See that set_task keeps "
            "its params, and that reset does not overwrite them."
        )
    if not env.tasks_per_slot:
        report.notes.append(
            "All slots of a worker share one task. For one per slot, give set_task a `slots` argument, "
            "in an env that does not reset in the step that ends."
        )

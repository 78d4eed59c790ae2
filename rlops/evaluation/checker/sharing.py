"""Is each slot on its own, or does what one does show in another?"""

import copy
from typing import Any

import numpy as np
from torch import Tensor

from rlops.envs.batched import Slots
from rlops.envs.contract import LocalEnv
from rlops.envs.seeding import seed_globals, slot_seeds
from rlops.evaluation.checker.play import Player, Trace, of_slot, same
from rlops.evaluation.checker.report import Report
from rlops.evaluation.checker.subject import Subject

_PLAIN = (bool, int, float, list, dict, set, np.ndarray, Tensor)
_ROUNDS = 4


def check_copies(subject: Subject, report: Report, steps: int, repeatable: bool) -> None:
    """The first copy must play among others as it does alone."""
    seed, task = subject.config.seed, subject.first_task
    with subject.built(seed) as env:
        one, another = (getattr(each, "unwrapped", each) for each in map(env.user_env, (0, 1)))
        if one is another:
            report.problem(
                "shared", "All slots share one env object. Make a new one at each call of the target."
            )
            return
        changed: set[str] = set()
        player = Player(env, list(range(subject.slots)), task)
        player.start(seed)
        before = copy.deepcopy(_common_values(one, another))
        together = [player.shown()]
        for shown in player.onward(steps):
            together.append(shown)
            now = _common_values(one, another)
            changed |= {name for name in before.keys() & now.keys() if repr(before[name]) != repr(now[name])}
    with subject.built(seed, slots=1) as env:
        alone = Player(env, [0], task).trace(seed, steps)
    # A value in common may be a harmless cache, so it only counts where play does not clear the env.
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


def check_slots(subject: Subject, report: Report, steps: int) -> None:
    """A slot of a batched env must not notice what the others do."""
    task = subject.first_task
    with subject.built(subject.config.seed) as env:
        for turn in range(_ROUNDS):
            seed, slot = subject.config.seed + turn, turn * (subject.slots - 1) // (_ROUNDS - 1)
            usual = [turn * subject.slots + each for each in range(subject.slots)]
            changed = [hand if each == slot else hand + 10**6 for each, hand in enumerate(usual)]
            plays = [
                Player(env, hands, task).trace(seed, steps // _ROUNDS) for hands in (usual, usual, changed)
            ]
            # Resets may draw from one generator for all slots, so only what precedes the first one counts.
            length = min(map(_steps_to_first_end, plays))
            first, again, disturbed = (of_slot(play[:length], slot) for play in plays)
            if same(first, again) and not same(first, disturbed):
                report.problem(
                    "shared",
                    f"The slots share one state: slot {slot} changed when only the other slots' actions did. "
                    "Keep one row for each slot, and reduce over no slot axis.",
                )
        if isinstance(env.user_env(0), Slots):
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
    player = Player(env, list(range(env.slots)), task)
    player.trace(0, 2)
    if reset_others:
        player.reset(np.arange(1, env.slots))
    # With the generators level again, only a changed state can make a difference.
    env.user_env(0).seed_slots(slot_seeds(1, 0, env.slots))
    seed_globals(1)
    player.step()
    return [player.shown()[0]]

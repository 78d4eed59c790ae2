"""Does the seed decide what happens, and does each slot have its own?"""

from rlops.envs.batched import Slots
from rlops.envs.seeding import seed_globals
from rlops.evaluation.checker.play import Player, Trace, of_slot, same
from rlops.evaluation.checker.report import Report
from rlops.evaluation.checker.subject import Subject

_OTHER_SEED = 10_007


def check_seeding(subject: Subject, report: Report, steps: int) -> bool:
    """Returns whether the same seed and actions give the same play."""
    seed, task = subject.config.seed, subject.first_task
    # Every slot gets the same actions, so that only its seed can set it apart.
    hands = [0] * subject.slots
    with subject.built(seed) as env:
        first, again = (Player(env, hands, task).trace(seed, steps) for _ in range(2))
        remedy = _remedy(env.user_env(0), subject.batched)
    with subject.built(seed) as env:
        seed_globals(seed + _OTHER_SEED)
        twin = Player(env, hands, task).trace(seed, steps)
    with subject.built(seed + _OTHER_SEED) as env:
        other = Player(env, hands, task).trace(seed + _OTHER_SEED, steps)
    if not same(first, twin):
        report.problem("seed", f"The seed is ignored: the same seed and actions played differently. {remedy}")
        return False
    if same(first, other) and not same(first, again):
        report.problem(
            "seed",
            f"The seed is ignored: the env draws the same numbers whatever it is, so workers repeat "
            f"each other. {remedy}",
        )
    elif same(first, other):
        report.notes.append("The seed made no difference. That is right only for an env with nothing random.")
    elif subject.slots > 1 and _slots_agree(first) and _slots_agree(other):
        report.problem(
            "seed", f"All slots draw the same numbers, although each has a seed of its own. {remedy}"
        )
    elif not same(first, again):
        report.notes.append(
            "A second reset with the same seed played differently, so an evaluation episode cannot be "
            f"repeated from its seed. Clear all state at a reset. {remedy}"
        )
    return True


def _slots_agree(trace: Trace) -> bool:
    return all(same(of_slot(trace, 0), of_slot(trace, slot)) for slot in range(1, len(trace[0])))


def _remedy(env: object, batched: bool) -> str:
    if isinstance(env, Slots):
        return "Draw from self.random(slots, ...), or seed your own generators in seed_slots(seeds)."
    each = ", once for each slot" if batched else ""
    return (
        f"Call super().reset(seed=seed) in reset, and draw from self.np_random{each}: "
        "not from a global, fixed or unseeded generator."
    )

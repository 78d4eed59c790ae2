"""How long a step takes, and which parallelism suits that."""

import statistics
from dataclasses import dataclass

from rlops.evaluation.checker.play import Player
from rlops.evaluation.checker.subject import Subject

FEWEST_STEPS = 8
_MOST_STEPS, _BUDGET_S = 100, 1.0
# Below this, the policy and the learner take most of the time, and more processes gain little.
_CHEAP_SLOT_STEP_S = 100e-6
_SLOW_ENOUGH_TO_WAIT_S = 1e-3


@dataclass(frozen=True)
class Speed:
    slots: int
    batched: bool
    timings: list[tuple[float, float]]
    """Per step of all slots, its seconds on the clock and on the CPU."""

    @property
    def step_s(self) -> float:
        return statistics.median(clock for clock, _ in self.timings)

    def __str__(self) -> str:
        each = f"{self.step_s / self.slots * 1000:.3g} ms per slot, {self.slots / self.step_s:,.0f} steps/s"
        return f"a step of {self.slots} slots takes {self.step_s * 1000:.3g} ms: {each}"

    def suggestion(self) -> tuple[list[str], str]:
        """Settings, and the reason for them."""
        slot_s = self.step_s / self.slots
        clock, cpu = map(sum, zip(*self.timings, strict=True))
        if slot_s < _CHEAP_SLOT_STEP_S:
            return ["parallel=vector"], "steps are so cheap that one process keeps up"
        if not self.batched and slot_s > _SLOW_ENOUGH_TO_WAIT_S and cpu < clock / 5:
            settings = ["parallel=subprocess", "parallel.cpus_per_env_process=0.25"]
            return settings, "the env mostly waits, so many can step at once on one core"
        return ["parallel=workers"], "the env takes most of the time, so give it every core"


def measure_speed(subject: Subject) -> Speed:
    timings: list[tuple[float, float]] = []
    with subject.built(subject.config.seed) as env:
        player = Player(env, list(range(env.slots)), subject.first_task)
        player.start(subject.config.seed)
        while len(timings) < (
            _MOST_STEPS if sum(clock for clock, _ in timings) < _BUDGET_S else FEWEST_STEPS
        ):
            timings.append(player.step())
            player.reset()
    return Speed(subject.slots, subject.batched, timings)

"""Whether processes fit on nodes. A GPU share lies on one card: three of 0.6 do not fit on two."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rlops.plan.model import Node

# Ray counts resources in ten-thousandths.
WHOLE = 10_000


@dataclass(frozen=True)
class Demand:
    cpus: float
    gpus: float


def units(amount: float) -> int:
    return round(amount * WHOLE)


class _Room:
    def __init__(self, node: Node, count_cpus: bool) -> None:
        self.cpus = units(node.cpus) if count_cpus else float("inf")
        self.cards = [WHOLE] * node.gpus

    def take(self, cpus: int, gpus: int, count: int) -> int:
        """Take up to `count` such processes, and return how many are left over."""
        share, cards = min(gpus, WHOLE), -(-gpus // WHOLE)
        while count and cpus <= self.cpus:
            usable = [card for card, free in enumerate(self.cards) if free >= share][:cards]
            if len(usable) < cards:
                break
            for card in usable:
                self.cards[card] -= share
            self.cpus -= cpus
            count -= 1
        return count


def fits(
    driver: Demand, actors: Iterable[tuple[int, Demand]], nodes: Sequence[Node], count_cpus: bool = True
) -> bool:
    """The driver goes on the first node; then the largest actors first, each where it first fits.

    `actors` says how many there are of each size.
    """
    rooms = [_Room(node, count_cpus) for node in nodes]
    if not rooms or rooms[0].take(units(driver.cpus), units(driver.gpus), 1):
        return False
    for count, demand in sorted(actors, key=lambda kind: (-kind[1].gpus, -kind[1].cpus)):
        cpus, gpus = units(demand.cpus), units(demand.gpus)
        for room in rooms:
            if not (count := room.take(cpus, gpus, count)):
                break
        if count:
            return False
    return True

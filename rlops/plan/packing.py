"""Whether processes fit on nodes. A GPU share lies on one card: three of 0.6 do not fit on two."""

from collections import Counter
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

    def take(self, demand: Demand) -> bool:
        cpus, gpus = units(demand.cpus), units(demand.gpus)
        share, cards = min(gpus, WHOLE), -(-gpus // WHOLE)
        usable = [card for card, free in enumerate(self.cards) if free >= share][:cards]
        if cpus > self.cpus or len(usable) < cards:
            return False
        self.cpus -= cpus
        for card in usable:
            self.cards[card] -= share
        return True


def fits(driver: Demand, actors: Iterable[Demand], nodes: Sequence[Node], count_cpus: bool = True) -> bool:
    """The driver goes on the first node; then the largest actors first, each where it first fits."""
    rooms = [_Room(node, count_cpus) for node in nodes]
    if not rooms or not rooms[0].take(driver):
        return False
    for demand, count in sorted(Counter(actors).items(), key=lambda kind: (-kind[0].gpus, -kind[0].cpus)):
        for room in rooms:
            while count and room.take(demand):
                count -= 1
            if not count:
                break
        if count:
            return False
    return True

"""The values that a search may give one key. Each value is text, as in an override."""

import math
from dataclasses import dataclass
from random import Random

from hydra.core.override_parser.types import IntervalSweep
from hydra.errors import HydraException

from rlops.config.overrides import CommandLine, Override
from rlops.config.schema import MAX_JOBS
from rlops.config.sweeps import swept_values
from rlops.config.tree import setting
from rlops.config.values import hydra_parse
from rlops.errors import ConfigError

_DIGITS = 3


@dataclass(frozen=True)
class Choices:
    """A list of values. `range(...)` is one too."""

    values: tuple[str, ...]

    @property
    def is_ordered(self) -> bool:
        """They are numbers in order, so neighbours are alike."""
        try:
            numbers = list(map(float, self.values))
        except ValueError:
            return False
        return numbers in (sorted(numbers), sorted(numbers, reverse=True))

    def at(self, share: float) -> str:
        return self.values[min(int(share * len(self.values)), len(self.values) - 1)]

    def share_of(self, value: str) -> float:
        return (self.values.index(value) + 0.5) / len(self.values)

    def grid(self, points: int) -> list[str]:
        return list(self.values)

    def near(self, value: str, random: Random) -> str:
        place = self.values.index(value) + random.choice((-1, 1))
        return self.values[min(max(place, 0), len(self.values) - 1)]


@dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    is_log: bool = False
    is_whole: bool = False

    def at(self, share: float) -> str:
        """A uniform `share`, from 0 to 1, gives a uniform value, or one that is uniform in its logarithm."""
        low, high = self._ends
        place = low + share * (high - low)
        return self._text(math.exp(place) if self.is_log else place)

    def share_of(self, value: str) -> float:
        low, high = self._ends
        return min(max((self._scaled(float(value)) - low) / (high - low), 0), 1)

    def grid(self, points: int) -> list[str]:
        return list(dict.fromkeys(self.at(index / (points - 1)) for index in range(points)))

    def near(self, value: str, random: Random) -> str:
        """A tenth of the interval away."""
        return self.at(self.share_of(value) + random.choice((-0.1, 0.1)))

    @property
    def _ends(self) -> tuple[float, float]:
        # A whole number stands for all that round to it, at the ends too.
        margin = 0.5 * self.is_whole
        return self._scaled(self.low - margin), self._scaled(self.high + margin)

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.is_log else value

    def _text(self, value: float) -> str:
        if self.is_whole:
            return str(int(min(max(round(value), self.low), self.high)))
        # A narrow interval, such as a discount's, needs more digits.
        narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        rounded = float(f"{value:.{_DIGITS + max(0, round(math.log10(narrowness)))}g}")
        return repr(min(max(rounded, self.low), self.high))


Range = Choices | Interval


def parse_range(override: Override, line: CommandLine, is_whole: bool = False) -> Range:
    """`is_whole` says that the key takes whole numbers only."""
    try:
        sweep = hydra_parse(override.text).value()
    except HydraException:
        sweep = None
    shown = setting(override.key, override.text)
    tags: set[str] = getattr(sweep, "tags", set())
    if tags - ({"log"} if isinstance(sweep, IntervalSweep) else set()):
        raise ConfigError(f"{shown}: the only tag is log, as in tag(log,interval(1e-5,1e-2)).")
    if not isinstance(sweep, IntervalSweep):
        if len(values := tuple(dict.fromkeys(swept_values(override, line)))) > MAX_JOBS:
            raise ConfigError(f"{shown} has more than {MAX_JOBS} values. Write it as interval(low,high).")
        return Choices(values)
    is_whole |= isinstance(sweep.start, int)
    low, high = float(sweep.start or 0), float(sweep.end or 0)
    if is_whole and math.isfinite(high - low):
        low, high = math.ceil(low), math.floor(high)
    if not (low < high and math.isfinite(high - low)):
        raise ConfigError(f"{shown} has no values to choose from. Give two finite ends, the lower one first.")
    if tags and low <= 0:
        raise ConfigError(
            f"{shown}: a logarithm needs both ends above 0. Raise the lower one, or drop the tag."
        )
    return Interval(low, high, bool(tags), is_whole)

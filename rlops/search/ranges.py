"""The values that a sweep or a search may give its keys, in Hydra's grammar, and their combinations."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from hydra.core.override_parser.types import Glob, IntervalSweep
from hydra.errors import HydraException

from rlops.config.composition import group_options, is_group
from rlops.config.overrides import SWEEP_FUNCTION, CommandLine, Override, Typed
from rlops.config.schema import MAX_JOBS
from rlops.config.tree import as_text, setting
from rlops.config.values import hydra_parse, quoted, split_commas
from rlops.config.yaml_files import scalar
from rlops.errors import ConfigError

_DIGITS = 3

Settings = dict[str, Any]
"""A value for each key. Text is one of the values that the user has typed; the rest is data."""


@dataclass(frozen=True)
class Choices:
    """A list of values, as they were typed. `range(...)` is one too."""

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

    def at(self, share: float) -> float:
        """A uniform `share`, from 0 to 1, gives a uniform value, or one that is uniform in its logarithm."""
        low, high = self._ends
        place = low + share * (high - low)
        return self._rounded(math.exp(place) if self.is_log else place)

    def share_of(self, value: float) -> float:
        low, high = self._ends
        return min(max((self._scaled(float(value)) - low) / (high - low), 0), 1)

    def grid(self, points: int) -> list[float]:
        return list(dict.fromkeys(self.at(index / (points - 1)) for index in range(points)))

    def near(self, value: float, random: Random) -> float:
        """A tenth of the interval away."""
        return self.at(self.share_of(value) + random.choice((-0.1, 0.1)))

    @property
    def _ends(self) -> tuple[float, float]:
        # A whole number stands for all that round to it, at the ends too.
        margin = 0.5 * self.is_whole
        return self._scaled(self.low - margin), self._scaled(self.high + margin)

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.is_log else value

    def _rounded(self, value: float) -> float:
        if self.is_whole:
            return int(min(max(round(value), self.low), self.high))
        # A narrow interval, such as a discount's, needs more digits.
        narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        rounded = float(f"{value:.{_DIGITS + max(0, round(math.log10(narrowness)))}g}")
        return min(max(rounded, self.low), self.high)


Range = Choices | Interval


def as_overrides(settings: Settings) -> list[Override]:
    return [
        Override("++", key, Typed(each) if isinstance(each, str) else each) for key, each in settings.items()
    ]


def is_swept(override: Override) -> bool:
    text = override.text if override.is_typed else ""
    return bool(SWEEP_FUNCTION.fullmatch(text)) or len(split_commas(override.key, text)) > 1


def swept_overrides(line: CommandLine) -> dict[str, Override]:
    """Returns the overrides that give a range, by key. As in a single run, the last value of a key wins."""
    last = {each.key: each for each in line.overrides}
    return {key: each for key, each in last.items() if is_swept(each)}


def with_values(line: CommandLine, settings: Settings) -> CommandLine:
    """Returns the command line of one run: each range is replaced by its setting, or else left out."""
    given, swept = {each.key: each for each in as_overrides(settings)}, swept_overrides(line)
    own = [
        replace(each, value=given[each.key].value) if is_swept(each) else each
        for each in line.overrides
        if each.key in given or not is_swept(each)
    ]
    return replace(line, overrides=(*own, *(given[key] for key in given if key not in swept)), sweep=False)


def combinations(ranges: Mapping[str, Range], points: int = 0) -> list[Settings]:
    """Returns every combination, with `points` values from each interval. The last key changes fastest."""
    axes = [each.grid(points) for each in ranges.values()]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise ConfigError(f"The sweep has more than {MAX_JOBS} jobs, which is the limit. Sweep fewer values.")
    return [dict(zip(ranges, values, strict=True)) for values in itertools.product(*axes)]


def parse_choices(override: Override, line: CommandLine) -> Choices:
    """Reads `a,b,c`, `choice(...)`, `range(...)` or `glob(...)`, up to one value more than `MAX_JOBS`."""
    values = split_commas(override.key, override.text)
    if len(values) == 1 and SWEEP_FUNCTION.fullmatch(override.text):
        values = list(itertools.islice(_function_values(override, line), MAX_JOBS + 1))
    if not values:
        raise ConfigError(f"{setting(override.key, override.text)} has no values. Write a sweep as a,b,c.")
    return Choices(tuple(values))


def _function_values(override: Override, line: CommandLine) -> Iterator[str]:
    shown = setting(override.key, override.text)
    try:
        sweep = hydra_parse(override.text)
        if not isinstance(pattern := sweep.value(), Glob):
            for value in sweep.sweep_iterator():
                is_plain = not isinstance(value, str) or (
                    re.fullmatch(r"[\w./-]+", value) and scalar(value) is value
                )
                yield as_text(value) if is_plain else quoted(str(value))
        elif is_group(override.key, line.config_dirs):
            yield from pattern.filter(group_options(override.key, line.config_dirs))
        else:
            raise ConfigError(f"{shown}: glob() chooses among a group's options. List the values as a,b,c.")
    except HydraException:
        raise ConfigError(
            f"{shown} is not a list of values. Use a,b,c, choice(a,b), range(start,stop,step) or glob(*). "
            "With search=tpe, interval(low,high) and tag(log,interval(low,high)) work too."
        ) from None


def parse_range(override: Override, line: CommandLine, is_whole: bool = False) -> Range:
    """Reads choices or an interval. `is_whole` says that the key takes whole numbers only."""
    try:
        sweep = hydra_parse(override.text).value()
    except HydraException:
        sweep = None
    shown = setting(override.key, override.text)
    tags: set[str] = getattr(sweep, "tags", set())
    if tags - ({"log"} if isinstance(sweep, IntervalSweep) else set()):
        raise ConfigError(f"{shown}: the only tag is log, as in tag(log,interval(1e-5,1e-2)).")
    if not isinstance(sweep, IntervalSweep):
        if len(values := tuple(dict.fromkeys(parse_choices(override, line).values))) > MAX_JOBS:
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

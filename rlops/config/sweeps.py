"""Expands `-m` and its lists of values into the arguments of each job."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from rlops.config.composition import group_options, is_group
from rlops.config.overrides import (
    NOW_FLAG,
    SWEEP_FLAGS,
    SWEEP_FUNCTION,
    CommandLine,
    Override,
    parse_command_line,
)
from rlops.config.schema import MAX_JOBS
from rlops.config.tree import as_text, setting
from rlops.config.values import format_text, hydra_parse, split_commas
from rlops.errors import ConfigError


def expand_sweep(args: list[str]) -> list[list[str]] | None:
    """Each job's arguments, or None without -m. The last swept key changes fastest."""
    if not any(arg in SWEEP_FLAGS for arg in args):
        return None
    line = parse_command_line(args)
    # As in a single run, the last value of a key wins; the others would only repeat jobs.
    last = {override.key: override for override in line.overrides}
    axes = [
        [str(replace(override, text=text)) for text in swept_values(override, line)]
        for override in line.overrides
        if last[override.key] is override or "+" in override.prefix
    ]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise ConfigError(f"The sweep has more than {MAX_JOBS} jobs, which is the limit. Sweep fewer values.")
    return [[*shared_flags(line), *job] for job in itertools.product(*axes)]


def shared_flags(line: CommandLine) -> list[str]:
    """The options that give each job the same config files and the same time."""
    may_read_time = line.config_dirs or any("${now:" in override.text for override in line.overrides)
    return [*line.dir_flags, *([f"{NOW_FLAG}={line.started.timestamp()}"] if may_read_time else [])]


def is_swept(override: Override) -> bool:
    return bool(SWEEP_FUNCTION.fullmatch(override.text)) or len(split_commas(override.key, override.text)) > 1


def swept_values(override: Override, line: CommandLine) -> list[str]:
    values = split_commas(override.key, override.text)
    if len(values) == 1:
        if not SWEEP_FUNCTION.fullmatch(override.text):
            return values
        values = list(itertools.islice(_function_values(override, line), MAX_JOBS + 1))
    if not values or "" in values:
        raise ConfigError(
            f"{setting(override.key, override.text)} has an empty value. Write a sweep as a,b,c."
        )
    return values


def _function_values(override: Override, line: CommandLine) -> Iterator[str]:
    shown = setting(override.key, override.text)
    try:
        sweep = hydra_parse(override.text)
        if isinstance(pattern := sweep.value(), Glob):
            if not is_group(override.key, line.config_dirs):
                raise ConfigError(
                    f"{shown}: glob() chooses among a group's options. List the values as a,b,c."
                )
            yield from pattern.filter(group_options(override.key, line.config_dirs))
        else:
            for value in sweep.sweep_iterator():
                yield format_text(value) if isinstance(value, str) else as_text(value)
    except HydraException:
        raise ConfigError(
            f"{shown} is not a list of values. Use a,b,c, choice(a,b), range(start,stop,step) or glob(*). "
            "With search=tpe, interval(low,high) and tag(log,interval(low,high)) work too."
        ) from None

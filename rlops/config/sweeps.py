"""Expand `-m seed=0,1,2 algo.lr=1e-4,3e-4` into one command line per job."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from hydra.errors import HydraException

from rlops.config.composition import group_options, is_group
from rlops.config.overrides import SWEEP_FLAGS, SWEEP_FUNCTION, CommandLine, Override, parse_command_line
from rlops.config.tree import setting
from rlops.config.values import split_commas
from rlops.config.yaml_files import scalar
from rlops.errors import Refusal

MAX_JOBS = 1000


def expand_sweep(args: list[str]) -> list[list[str]] | None:
    """None without -m. The last swept key changes fastest."""
    if not any(arg in SWEEP_FLAGS for arg in args):
        return None
    line = parse_command_line(args)
    # As in a single run, the last value of a key wins; the others would only repeat jobs.
    last = {override.key: override for override in line.overrides}
    axes = [
        [str(replace(override, text=text)) for text in _values(override, line)]
        for override in line.overrides
        if last[override.key] is override or "+" in override.prefix
    ]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise Refusal(f"The sweep has more than {MAX_JOBS} jobs, which is the limit. Sweep fewer values.")
    return [[*line.dir_flags, *job] for job in itertools.product(*axes)]


def _as_typed(value: Any) -> str:
    if isinstance(value, str):
        plain = re.fullmatch(r"[\w./-]+", value) and scalar(value) is value
        return value if plain else QuotedString(value, Quote.single).with_quotes()
    return json.dumps(value, ensure_ascii=False)


def _values(override: Override, line: CommandLine) -> list[str]:
    values = split_commas(override.text)
    if len(values) > 1:
        values = [value.strip() for value in values]
    elif SWEEP_FUNCTION.fullmatch(override.text):
        values = list(itertools.islice(_function_values(override, line), MAX_JOBS + 1))
    else:
        return values
    if not values or "" in values:
        raise Refusal(f"{setting(override.key, override.text)} has an empty value. Write a sweep as a,b,c.")
    return values


def _function_values(override: Override, line: CommandLine) -> Iterator[str]:
    shown = setting(override.key, override.text)
    try:
        sweep = OverridesParser.create().parse_override(f"key={override.text}")
        if isinstance(pattern := sweep.value(), Glob):
            if not is_group(override.key, line.config_dirs):
                raise Refusal(f"{shown}: glob() chooses among a group's options. List the values as a,b,c.")
            yield from pattern.filter(group_options(override.key, line.config_dirs))
        else:
            yield from map(_as_typed, sweep.sweep_iterator())
    except HydraException:
        raise Refusal(
            f"{shown} is not a list of values. Use a,b,c, choice(a,b), range(start,stop,step) or glob(*)."
        ) from None

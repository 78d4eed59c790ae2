"""Runs that differ only in their seed form a group, named by what sets it apart."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rlops.config.schema import Config
from rlops.config.stored import flatten

# These do not change what is learned.
_INCIDENTAL = ("seed", "run", "tracking", "cluster", "checkpoint", "watchdog", "resume", "dry_run")
_TELLING_FIRST = ("algo", "policy", "env", "tasks")


def group_runs(configs: Sequence[Config]) -> dict[str, list[int]]:
    """Each group's name and the indices of its runs, in the order of their first runs."""
    settings = [
        {key: value for key, value in flatten(config).items() if key.partition(".")[0] not in _INCIDENTAL}
        for config in configs
    ]
    groups = sorted(_split(settings, list(range(len(configs))), []), key=lambda group: group[1])
    return {" ".join(words) or f"algo={configs[0].algo.name}": members for words, members in groups}


def _split(
    settings: Sequence[Mapping[str, str]], members: list[int], words: list[str]
) -> Iterator[tuple[list[str], list[int]]]:
    keys = dict.fromkeys(key for index in members for key in settings[index])
    differing = [key for key in keys if len({settings[index].get(key) for index in members}) > 1]
    if not differing:
        yield words, members
        return
    key = min(differing, key=_rank)
    parts: dict[str | None, list[int]] = defaultdict(list)
    for index in members:
        parts[settings[index].get(key)].append(index)
    for value, part in parts.items():
        label = key.removesuffix(".name") if _is_choice(key) else key
        yield from _split(settings, part, [*words, f"~{label}" if value is None else f"{label}={value}"])


def _is_choice(key: str) -> bool:
    return key.partition(".")[2] == "name"


def _rank(key: str) -> tuple[bool, bool, bool]:
    """A group's choice explains most of the keys that differ under it."""
    return not _is_choice(key), key.partition(".")[0] not in _TELLING_FIRST, key == "env.example"

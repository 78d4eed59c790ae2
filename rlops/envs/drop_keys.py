"""`env.drop_keys`. A part is dropped from the space alone: a codec reads only the parts that its space has."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from gymnasium import spaces

from rlops.errors import ConfigError, did_you_mean

_dropping: ContextVar[tuple[Sequence[str], set[str]] | None] = ContextVar("dropping", default=None)
"""The keys to drop, and every key that the spaces have had so far."""


@contextmanager
def dropping_keys(keys: Sequence[str]) -> Iterator[None]:
    """An adapter that is made inside this gives its agents observation spaces without these keys."""
    seen: set[str] = set()
    token = _dropping.set((keys, seen) if keys else None)
    try:
        yield
    except ConfigError as error:
        # A misspelt key is the likely reason why a part is refused.
        if seen and (missing := _missing(keys, seen)):
            raise ConfigError(f"{missing} {error}") from None
        raise
    finally:
        _dropping.reset(token)
    if missing := _missing(keys, seen):
        raise ConfigError(missing)


def kept_parts(space: spaces.Space) -> spaces.Space:
    """An observation space, without the keys of the enclosing `dropping_keys`."""
    dropping = _dropping.get()
    return space if dropping is None else _without(space, "", *dropping)


def _without(space: spaces.Space, prefix: str, keys: Sequence[str], seen: set[str]) -> spaces.Space:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return space
    parts = dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))
    seen.update(f"{prefix}{name}" for name in parts)
    inner = {name: _without(part, f"{prefix}{name}.", keys, seen) for name, part in parts.items()}
    kept = {name: part for name, part in inner.items() if f"{prefix}{name}" not in keys}
    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(kept.items()))
    # An empty Dict holds the place, so that the later parts keep their indices.
    return spaces.Tuple(kept.get(index, spaces.Dict()) for index in parts)


def _missing(keys: Sequence[str], seen: set[str]) -> str | None:
    for key in keys:
        if key not in seen:
            remedy = did_you_mean(key, seen) if seen else "It is neither a Dict nor a Tuple; remove the key."
            return f"env.drop_keys has {key}, which is no part of the observation. {remedy}"
    return None

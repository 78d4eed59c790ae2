"""Gymnasium's specs of a job's env ids, on their way to the job's other processes."""

import copy
import sys
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

_THIS_PROCESS = uuid.uuid4().hex

adopted: dict[str, Any] = {}
"""By id: the EnvSpec that the job's driver has."""


class Registrations(NamedTuple):
    """EnvSpecs by id, and the process that had them."""

    specs: dict[str, Any]
    origin: str

    @classmethod
    def of(cls, ids: Iterable[Any]) -> "Registrations":
        # Nothing is registered until Gymnasium has been imported, which takes long.
        known = getattr(sys.modules.get("gymnasium"), "registry", {}) | adopted
        specs = {each: _portable(known[each]) for each in ids if isinstance(each, str) and each in known}
        return cls(specs, _THIS_PROCESS)

    def adopt(self) -> None:
        if self.origin != _THIS_PROCESS:
            adopted.update(self.specs)


def _portable(spec: Any) -> Any:
    """Another process has another `__main__`, so a class of the script goes by value."""
    spec = copy.copy(spec)
    for key in ("entry_point", "vector_entry_point"):
        module, _, name = str(getattr(spec, key)).partition(":")
        if module == "__main__" and hasattr(sys.modules[module], name):
            setattr(spec, key, getattr(sys.modules[module], name))
    return spec

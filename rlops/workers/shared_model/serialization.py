"""Separates the tensors in a model's inputs or outputs from the structure that holds them."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from ray import cloudpickle
from torch import Tensor


def split_tensors(value: Any) -> tuple[bytes, list[Tensor]]:
    """Returns the value pickled without its tensors, and those tensors."""
    structure = io.BytesIO()
    pickler = _StructurePickler(structure)
    pickler.dump(value)
    return structure.getvalue(), pickler.tensors


def join_tensors(structure: bytes, tensors: Sequence[Tensor]) -> Any:
    return _StructureUnpickler(structure, tensors).load()


class PackedValue(NamedTuple):
    """What `split_tensors` returns, with the tensors as numpy arrays, which pickle faster."""

    structure: bytes
    arrays: list[np.ndarray]
    dtypes: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, structure: bytes, tensors: Sequence[Tensor]) -> Self:
        # Numpy has no bfloat16.
        plain = [each.view(torch.int16) if each.dtype == torch.bfloat16 else each for each in tensors]
        return cls(
            structure, [each.numpy(force=True) for each in plain], tuple(each.dtype for each in tensors)
        )

    def tensors(self, device: torch.device | str) -> list[Tensor]:
        return [
            torch.from_numpy(array).view(dtype).to(device)
            for array, dtype in zip(self.arrays, self.dtypes, strict=True)
        ]

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for two that differ only in the numbers in their tensors."""
        return self.structure, self.dtypes, *(each.shape for each in self.arrays)


class _StructurePickler(cloudpickle.CloudPickler):
    """A pickler that keeps tensors aside in a list. Classes defined in a script are pickled by value."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _StructureUnpickler(pickle.Unpickler):
    """An unpickler that takes tensors from a list."""

    def __init__(self, structure: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(structure))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]

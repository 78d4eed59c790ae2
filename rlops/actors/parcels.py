"""Any arguments or outputs of a model, taken apart into their tensors and the rest."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def take_apart(value: Any) -> tuple[bytes, list[Tensor]]:
    tensors: list[Tensor] = []
    shell = io.BytesIO()
    _Packer(shell, tensors).dump(value)
    return shell.getvalue(), tensors


def put_together(shell: bytes, tensors: Sequence[Tensor]) -> Any:
    return _Unpacker(shell, tensors).load()


class Parcel(NamedTuple):
    shell: bytes
    arrays: list[np.ndarray]
    dtypes: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, shell: bytes, tensors: Sequence[Tensor]) -> "Parcel":
        # Numpy has no bfloat16.
        plain = [each.view(torch.int16) if each.dtype == torch.bfloat16 else each for each in tensors]
        return cls(shell, [each.numpy(force=True) for each in plain], tuple(each.dtype for each in tensors))

    def tensors(self, device: torch.device | str) -> list[Tensor]:
        return [
            torch.from_numpy(array).view(dtype).to(device)
            for array, dtype in zip(self.arrays, self.dtypes, strict=True)
        ]

    @property
    def form(self) -> tuple[Any, ...]:
        """Equal for parcels that differ only in the values of their tensors."""
        return self.shell, self.dtypes, *(each.shape for each in self.arrays)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self._tensors.append(value)
        return len(self._tensors) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, shell: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(shell))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]

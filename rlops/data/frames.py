"""Large observations as indices into stores that hold each distinct frame once.

Frames are matched by content. So a frame that is in several stacks, or in one row's `obs` and another's
`new_obs`, is shared whichever slot, worker or agent the rows came from, and wherever episodes end.
"""

import math
import mmap
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from rlops.envs.contract import AgentSpec
from rlops.envs.space_parts import is_pixels

# Below these sizes, looking a frame up costs more than sharing it saves.
_SMALLEST_ROW_BYTES = 1024
_SMALLEST_FRAME_BYTES = 256
_LONGEST_STACK = 32
_SLAB_BYTES = 16 * 2**20
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class FrameLayout:
    """Consecutive columns of an observation row, seen as [leading, size, trailing].

    They hold leading x trailing frames, each of `size` values.
    """

    start: int
    leading: int
    size: int
    trailing: int
    dtype: str
    """Of the stored frames. An image inside a Dict is float32 in the row, and uint8 here."""

    @property
    def count(self) -> int:
        return self.leading * self.trailing

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.count * self.size)

    @property
    def frame_bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def view(self, rows: np.ndarray) -> np.ndarray:
        """[R, row size] as [R, leading, size, trailing], in the same memory."""
        return rows[:, self.columns].reshape(len(rows), self.leading, self.size, self.trailing)


def row_dtype(agent: AgentSpec) -> np.dtype:
    return torch.empty(0, dtype=agent.observation.dtype).numpy().dtype


def frame_layouts(agent: AgentSpec, frame_stack: int) -> list[FrameLayout]:
    """The parts of the agent's rows that are stored as frames. Small observations have none."""
    layouts = []
    for leaf in agent.observation.leaves:
        width = leaf.columns.stop - leaf.columns.start
        dtype = np.dtype(np.uint8) if is_pixels(leaf.space) else row_dtype(agent)
        if width * row_dtype(agent).itemsize >= _SMALLEST_ROW_BYTES:
            shape = leaf.shape if leaf.one_hot is None else (frame_stack, width // frame_stack)
            axes = _split_axes(shape, dtype.itemsize, frame_stack > 1)
            layouts.append(FrameLayout(leaf.columns.start, *axes, dtype.name))
    return layouts


def _split_axes(shape: tuple[int, ...], itemsize: int, is_stacked: bool) -> tuple[int, int, int]:
    """Any short axis at either end may be a stack. If it is one of colours, splitting it does no harm."""
    axes, leading, trailing = [each for each in shape if each > 1], 1, 1
    while len(axes) > 1:
        # Equal neighbours are a square image's sides, and the stack is at the other end.
        is_square = len(axes) == 3 and axes[0] == axes[1] != axes[2]
        end = 0 if is_stacked or (axes[0] <= axes[-1] and not is_square) else -1
        rest = math.prod(axes) // axes[end]
        is_short = is_stacked or axes[end] <= min(_LONGEST_STACK, rest // 8)
        if not is_short or rest * itemsize < _SMALLEST_FRAME_BYTES:
            break
        if end == 0:
            leading *= axes.pop(0)
        else:
            trailing *= axes.pop()
        is_stacked = False
    return leading, math.prod(axes), trailing


def chunks(count: int, item_bytes: int) -> Iterator[slice]:
    """Slices of about a megabyte, which keeps temporary copies small and in the cache."""
    step = max(1, _CHUNK_BYTES // item_bytes)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


class FrameStore:
    """Distinct frames of [size], by id, each with the count of its uses. An unused frame's id is reused."""

    def __init__(self, size: int, dtype: str) -> None:
        self.size, self.dtype = size, np.dtype(dtype)
        self._frame_bytes = size * self.dtype.itemsize
        self._per_slab = max(1, _SLAB_BYTES // self._frame_bytes)
        self._slabs: list[mmap.mmap] = []
        self._uses = np.zeros(0, np.int32)
        self._by_checksum: dict[int, int] = {}
        self._free: list[int] = []
        self._next_id = 0

    @property
    def allocated_bytes(self) -> int:
        return self._next_id * self._frame_bytes

    def used_ids(self) -> np.ndarray:
        return self._uses.nonzero()[0]

    def add(self, frames: np.ndarray) -> np.ndarray:
        """The ids of [F, size] frames. The caller counts their uses with `retain`."""
        return np.array([self._id_of(frame.tobytes()) for frame in frames], np.int32)

    def retain(self, ids: np.ndarray) -> None:
        distinct, counts = np.unique(ids, return_counts=True)
        self._uses[distinct] += counts

    def release(self, ids: np.ndarray) -> None:
        distinct, counts = np.unique(ids, return_counts=True)
        self._uses[distinct] -= counts
        for unused in distinct[self._uses[distinct] == 0].tolist():
            checksum = zlib.crc32(self._read(unused))
            if self._by_checksum.get(checksum) == unused:
                del self._by_checksum[checksum]
            self._free.append(unused)

    def take(self, ids: np.ndarray) -> np.ndarray:
        """[*ids.shape, size], read-only."""
        joined = b"".join(map(self._read, ids.ravel().tolist()))
        return np.frombuffer(joined, self.dtype).reshape(*ids.shape, self.size)

    def _id_of(self, frame: bytes) -> int:
        checksum = zlib.crc32(frame)
        found = self._by_checksum.get(checksum)
        # Different frames can share a checksum. The later one then takes over its entry.
        if found is not None and self._read(found) == frame:
            return found
        new = self._by_checksum[checksum] = self._free.pop() if self._free else self._allocate()
        slab, place = divmod(new, self._per_slab)
        self._slabs[slab][place * self._frame_bytes : (place + 1) * self._frame_bytes] = frame
        return new

    def _read(self, frame_id: int) -> bytes:
        slab, place = divmod(frame_id, self._per_slab)
        return self._slabs[slab][place * self._frame_bytes : (place + 1) * self._frame_bytes]

    def _allocate(self) -> int:
        if self._next_id == len(self._slabs) * self._per_slab:
            self._uses = np.pad(self._uses, (0, self._per_slab))
            # Outside the heap, where long-lived frames would pin the holes that each batch leaves.
            try:
                slab = mmap.mmap(-1, self._per_slab * self._frame_bytes, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise MemoryError from error
            self._slabs.append(slab)
        self._next_id += 1
        return self._next_id - 1


class FramedPart:
    """One part of the observation, as the ids of its frames: [R, row size] rows are [R, count] ids."""

    def __init__(self, layout: FrameLayout) -> None:
        self.layout = layout
        self.store = FrameStore(layout.size, layout.dtype)

    def can_hold(self, rows: np.ndarray) -> bool:
        """Not so if an image inside a Dict is declared as uint8 and has other values."""
        if rows.dtype == self.store.dtype:
            return True
        values = rows[:, self.layout.columns]
        with np.errstate(invalid="ignore"):
            return np.array_equal(values.astype(self.store.dtype), values)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        frames = np.ascontiguousarray(self.layout.view(rows).swapaxes(2, 3), self.store.dtype)
        return self.store.add(frames.reshape(-1, self.layout.size)).reshape(len(rows), self.layout.count)

    def decode(self, ids: np.ndarray, rows: np.ndarray) -> None:
        """Writes this part's columns of `rows`."""
        layout, target = self.layout, self.layout.view(rows)
        for some in chunks(len(ids), layout.count * layout.frame_bytes):
            frames = self.store.take(ids[some].reshape(-1, layout.leading, layout.trailing))
            # One long strided copy for each is several times as fast as one transposed copy of all.
            for index in range(layout.trailing):
                target[some, :, :, index] = frames[:, :, index]

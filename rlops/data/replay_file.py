"""The replay buffers' file in a checkpoint, written and read a piece at a time.

It is an uncompressed zip. It is added to a checkpoint that is already whole, so the manifest does not list
it, and the zip's own checksums show damage. For the policy at position P of the header, its members are:

    P/rows/BLOCK/COLUMN.npy    the buffer's blocks, oldest first
    P/frames_I/ids.npy         the ids that the column frames_I uses, in rising order
    P/frames_I/values          those frames' bytes, in that order
"""

import io
import json
import os
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from rlops.data.frames import FramedPart, FrameLayout, chunks
from rlops.data.replay_buffer import FrameReplayBuffer
from rlops.migrations import require_format

FILE = "replay.zip"
# Version 1 is replay.pt: every row in full, as one dict of tensors.
FORMAT_VERSION = 2
_HEADER = "header.json"


def write_buffers(folder: Path, buffers: dict[str, FrameReplayBuffer], state: dict[str, Any]) -> None:
    """A reader finds the whole file or none, even after a kill or a power cut."""
    # Beside the checkpoint, so that what a kill leaves is not uploaded with it, and the next save reuses it.
    partial = folder.with_name(f".{FILE}.partial")
    try:
        with partial.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                policies = {
                    name: _write_buffer(archive, str(position), buffer)
                    for position, (name, buffer) in enumerate(buffers.items())
                }
                header = {"format_version": FORMAT_VERSION, "state": state, "policies": policies}
                archive.writestr(_HEADER, json.dumps(header))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / FILE)
    finally:
        partial.unlink(missing_ok=True)


def read_buffers(folder: Path, capacity: int) -> tuple[dict[str, FrameReplayBuffer], dict[str, Any]]:
    """The buffers, with the newest rows that `capacity` holds, and the `state` that was written."""
    with zipfile.ZipFile(folder / FILE) as archive:
        header = json.loads(archive.read(_HEADER))
        require_format(folder / FILE, header["format_version"], FORMAT_VERSION)
        buffers = {
            name: _read_buffer(archive, str(position), entry, capacity)
            for position, (name, entry) in enumerate(header["policies"].items())
        }
    return buffers, header["state"]


def _write_buffer(archive: zipfile.ZipFile, prefix: str, buffer: FrameReplayBuffer) -> dict[str, Any]:
    blocks = list(buffer.ring.blocks())
    for index, block in enumerate(blocks):
        for column, values in block.items():
            _write_array(archive, f"{prefix}/rows/{index}/{column}.npy", values)
    for name, part in buffer.parts.items():
        ids = part.store.used_ids()
        _write_array(archive, f"{prefix}/{name}/ids.npy", ids)
        with archive.open(f"{prefix}/{name}/values", "w", force_zip64=True) as member:
            for some in chunks(len(ids), part.layout.frame_bytes):
                member.write(part.store.take(ids[some]).tobytes())
    layouts = [asdict(part.layout) for part in buffer.parts.values()]
    return {"layouts": layouts, "columns": [list(block) for block in blocks]}


def _read_buffer(
    archive: zipfile.ZipFile, prefix: str, entry: dict[str, Any], capacity: int
) -> FrameReplayBuffer:
    buffer = FrameReplayBuffer(capacity, [FrameLayout(**layout) for layout in entry["layouts"]])
    # The rows come first, so that the frames of those that a lower capacity drops are never loaded.
    ring = buffer.ring
    for index, columns in enumerate(entry["columns"]):
        ring.add_rows({each: _read_array(archive, f"{prefix}/rows/{index}/{each}.npy") for each in columns})
    for name, part in buffer.parts.items():
        _read_frames(archive, f"{prefix}/{name}", part, [block[name] for block in ring.blocks()])
    return buffer


def _read_frames(archive: zipfile.ZipFile, prefix: str, part: FramedPart, uses: list[np.ndarray]) -> None:
    """Loads the frames that the arrays of ids in `uses` name, and puts their new ids in those arrays."""
    saved_ids, layout = _read_array(archive, f"{prefix}/ids.npy"), part.layout
    is_needed, new_ids = np.zeros(len(saved_ids), bool), np.zeros(len(saved_ids), np.int32)
    for ids in uses:
        is_needed[saved_ids.searchsorted(ids)] = True
    with archive.open(f"{prefix}/values") as member:
        for some in chunks(len(saved_ids), layout.frame_bytes):
            count = some.stop - some.start
            frames = np.frombuffer(member.read(count * layout.frame_bytes), layout.dtype).reshape(count, -1)
            new_ids[some][is_needed[some]] = part.store.add(frames[is_needed[some]])
    for ids in uses:
        ids[:] = new_ids[saved_ids.searchsorted(ids)]
        part.store.retain(ids)


def _write_array(archive: zipfile.ZipFile, name: str, values: np.ndarray) -> None:
    with archive.open(name, "w", force_zip64=True) as member:
        np.save(member, values)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Read whole, so that the checksum is compared before numpy trusts the shape in its header.
    return np.load(io.BytesIO(archive.read(name)))

"""Row-major matrices at a known offset in a file, which are read through memory maps."""

import mmap
import sys
from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from oscmfh.data.features import group_by_block, iter_row_blocks
from oscmfh.data.lazy_features import LazyFeatures
from oscmfh.utils.errors import InputError
from oscmfh.utils.memory import is_address_space_limited

_MAX_MAP_BYTES = 1 << 28

# The map of each segment that is still referenced. Reusing it avoids a page fault for every row.
_mappings: WeakKeyDictionary[FileSegment, mmap.mmap] = WeakKeyDictionary()
_is_map_reuse_enabled = True


def disable_map_reuse() -> None:
    """Unmap after every read, for a process whose supervisor counts mapped pages as used memory."""
    global _is_map_reuse_enabled
    _is_map_reuse_enabled = False


@dataclass(frozen=True)
class FileVersion:
    """A file's absolute path, with the size and modification time that it had when it was opened."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path.resolve(), status.st_size, status.st_mtime_ns)

    def check_unchanged(self) -> None:
        status = self.path.stat() if self.path.exists() else None
        if status is None or (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise InputError(f"{self.path} was changed or removed while it was in use; load the data again")


@dataclass(frozen=True, eq=False)
class FileSegment:
    """Consecutive values in `file`, from the byte `offset`. bfloat16 values have the `dtype` uint16."""

    file: FileVersion
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_bfloat16: bool = False

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape[1:])) * self.dtype.itemsize

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return a copy of the rows at `indices`, which must not be empty."""
        self.file.check_unchanged()
        mapping = _mappings.get(self) or self._create_mapping()
        if sys.platform != "win32":
            # For scattered rows, read-ahead would fetch many times the requested bytes.
            is_scattered = 2 * len(indices) < np.ptp(indices)
            mapping.madvise(mmap.MADV_RANDOM if is_scattered else mmap.MADV_NORMAL)
        # Bytes, since `take` would first copy the whole map if the values were unaligned.
        data = np.frombuffer(mapping, np.uint8, offset=self.offset % mmap.ALLOCATIONGRANULARITY)
        values = data.reshape(-1, self.row_bytes).take(indices, axis=0).view(self.dtype)
        self.file.check_unchanged()
        # A bfloat16 is the upper half of a float32.
        values = (values.astype(np.uint32) << 16).view(np.float32) if self.is_bfloat16 else values
        return values.reshape(-1, *self.shape[1:])

    def split_rows(self, max_bytes: int) -> Iterator[FileSegment]:
        """Yield consecutive segments of at most `max_bytes`, or of one row."""
        for rows in iter_row_blocks(self.shape[0], max_bytes // self.row_bytes):
            shape = (rows.stop - rows.start, *self.shape[1:])
            yield replace(self, offset=self.offset + rows.start * self.row_bytes, shape=shape)

    def _create_mapping(self) -> mmap.mmap:
        start = self.offset - self.offset % mmap.ALLOCATIONGRANULARITY
        stop = self.offset + self.shape[0] * self.row_bytes
        if stop > self.file.size:
            raise InputError(f"{self.file.path} is truncated or damaged; download, copy or save it again")
        with self.file.path.open("rb", buffering=0) as file:
            arguments = {} if sys.platform == "win32" else {"trackfd": False}  # Shards may be thousands.
            mapping = mmap.mmap(
                file.fileno(), stop - start, access=mmap.ACCESS_READ, offset=start, **arguments
            )
        # On Windows a map would lock its file.
        if _is_map_reuse_enabled and sys.platform != "win32" and not is_address_space_limited():
            _mappings[self] = mapping
        return mapping


def map_segments(segments: Sequence[FileSegment], dtype: np.dtype) -> LazyFeatures:
    """Return the concatenated rows of the matrices `segments`, which are converted to `dtype` when read."""
    windows = [window for segment in segments for window in segment.split_rows(_MAX_MAP_BYTES)]
    row_counts = np.array([window.shape[0] for window in windows])
    shape = (int(row_counts.sum()), windows[0].shape[1])
    return LazyFeatures(shape, partial(_read_windows, windows, row_counts, dtype))


def _read_windows(
    windows: list[FileSegment], row_counts: np.ndarray, dtype: np.dtype, indices: np.ndarray
) -> np.ndarray:
    values = np.empty((len(indices), windows[0].shape[1]), dtype)
    for window_index, positions, local_indices in group_by_block(indices, row_counts):
        rows = windows[window_index].read_rows(local_indices)
        if len(positions) == len(indices):
            values[:] = rows
        else:
            values[positions] = rows.astype(dtype, copy=False)
    return values

"""A feature matrix that stays on disk, and whose rows are read when they are indexed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from oscmfh.utils.memory import check_available_memory

type Rows = np.ndarray | sparse.csr_array

_SAMPLE_ROW_COUNT = 64


@dataclass(frozen=True, eq=False)
class LazyFeatures:
    """Validated features that are too large to keep in memory. Pickling copies no rows.

    `features[rows]` reads a slice, an index array or a mask of rows into a numpy or CSR array.

    Attributes:
        read_rows: Returns the rows at an array of non-negative indices, always in one format and dtype.
    """

    shape: tuple[int, int]
    read_rows: Callable[[np.ndarray], Rows]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Rows:
        if isinstance(key, tuple):
            values = self[key[0]]
            return values[(*[slice(None)] * (values.ndim - 1), *key[1:])]
        indices = self._to_indices(key)
        # Reading also needs a temporary copy.
        check_available_memory(
            2 * indices.size * self._row_sizes[1],
            f"reading {indices.size:,} rows of {self.shape[1]:,} features",
            "use fewer rows at a time, or a larger machine",
        )
        return self.read_rows(indices) if indices.ndim else self.read_rows(indices[None])[0]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        values = self[:]
        return np.asarray(values if isinstance(values, np.ndarray) else values.toarray(), dtype)

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(self.read_rows(np.zeros(0, np.intp)).dtype)

    @property
    def size(self) -> int:
        """The number of stored values. For sparse rows it is estimated from a sample, as is `nbytes`."""
        return len(self) * self._row_sizes[0]

    @property
    def nbytes(self) -> int:
        """The memory that `self[:]` would occupy."""
        return len(self) * self._row_sizes[1]

    def select_rows(self, rows: np.ndarray | slice) -> LazyFeatures:
        """Return a view of `rows`, without reading them."""
        indices = self._to_indices(rows)
        return LazyFeatures((len(indices), self.shape[1]), partial(_read_selected, self.read_rows, indices))

    def map_rows(self, transform: Callable[[Rows], Rows]) -> LazyFeatures:
        """Return a view that applies `transform`, which must treat each row separately, to what is read."""
        return LazyFeatures(self.shape, partial(_read_transformed, self.read_rows, transform))

    @cached_property
    def _row_sizes(self) -> tuple[int, int]:
        """The mean number of stored values and of bytes per row."""
        empty = self.read_rows(np.zeros(0, np.intp))
        if isinstance(empty, np.ndarray) or not len(self):
            return self.shape[1], self.shape[1] * empty.dtype.itemsize
        sample = self.read_rows(np.linspace(0, len(self) - 1, _SAMPLE_ROW_COUNT).astype(np.intp))
        value_count = -(-int(sample.size) // _SAMPLE_ROW_COUNT)
        return value_count, 12 * value_count + 4

    def _to_indices(self, rows: Any) -> np.ndarray:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(len(self)))
        indices = np.asarray(rows)
        if indices.dtype == bool and indices.shape == (len(self),):
            return np.flatnonzero(indices)
        if not indices.size:
            return np.zeros(0, np.intp)
        if indices.dtype.kind not in "iu" or indices.min() < -len(self) or indices.max() >= len(self):
            raise IndexError(f"row indices must be integers within ±{len(self):,}, or a mask of all rows")
        return np.asarray(indices % len(self), np.intp)


def _read_selected(read_rows: Callable[[np.ndarray], Rows], selected: np.ndarray, rows: np.ndarray) -> Rows:
    return read_rows(selected[rows])


def _read_transformed(
    read_rows: Callable[[np.ndarray], Rows], transform: Callable[[Rows], Rows], rows: np.ndarray
) -> Rows:
    return transform(read_rows(rows))

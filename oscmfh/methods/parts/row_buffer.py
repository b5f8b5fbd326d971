"""An array with amortised constant-time append."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.state import Schema, State


class RowBuffer(State):
    """Rows in insertion order, in a buffer whose capacity grows geometrically."""

    saved_as = Schema("growing_rows", {"rows": "_buffer"})

    def __init__(self, rows: np.ndarray | None = None) -> None:
        self._buffer = np.zeros((0, 0)) if rows is None else rows
        self.count = len(self._buffer)

    def append(self, rows: np.ndarray) -> None:
        """Copy `rows` to the end of the buffer."""
        end = self.count + len(rows)
        if not self._buffer.shape[-1] and rows.ndim > 1:  # The first rows set the column count and dtype.
            self._buffer = rows[:0]
        if end > len(self._buffer):
            self._buffer = pad_with_zeros(self.array, end + end // 2, *rows.shape[1:])
        self._buffer[self.count : end] = rows
        self.count = end

    @property
    def array(self) -> np.ndarray:
        """The stored rows, as a view of the buffer."""
        return self._buffer[: self.count]

    def _serialize_state(self) -> dict[str, Any]:
        """Omit the unused capacity."""
        return {"rows": self.array}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        RowBuffer.__init__(self, saved["rows"])

    def _get_derived_attributes(self) -> Iterable[str]:
        return ["count"]

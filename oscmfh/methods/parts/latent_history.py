"""The latent vectors of all rows so far, under linear transforms that are applied lazily."""

import numpy as np

from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.state import Schema, State


class LatentHistory(State):
    """The matrix H and its mean row. Each update H ← HT is deferred, so a round reads no old row."""

    saved_as = Schema("ocmfh_history", {"mean": "mean", "rows": "_rows", "moves": "_pending_transforms"})

    def __init__(self, bits: int) -> None:
        self.mean = np.zeros(bits)
        self._rows = RowBuffer()
        self._pending_transforms: list[tuple[int, np.ndarray]] = []  # (row count at the time, T)

    def apply_transform(self, transform: np.ndarray) -> None:
        """H ← H · transform."""
        self.mean = self.mean @ transform
        self._pending_transforms.append((self._rows.count, transform))
        # With small chunks, the pending transforms would take more memory than the rows.
        if len(self._pending_transforms) * len(transform) > self._rows.count:
            self._rows.array[:] = self.compute_rows()
            self._pending_transforms = []

    def append(self, v: np.ndarray) -> None:
        """Append the rows of `v` to H."""
        self._rows.append(v)
        self.mean = self.mean + (v.mean(axis=0) - self.mean) * (len(v) / self._rows.count)

    def compute_rows(self) -> np.ndarray:
        """Return H as a new array, with all pending transforms applied."""
        h, product = self._rows.array.copy(), None
        starts = [0, *(end for end, _ in self._pending_transforms)]
        for start, (end, transform) in reversed(list(zip(starts, self._pending_transforms, strict=False))):
            product = transform if product is None else transform @ product
            h[start:end] = h[start:end] @ product
        return h

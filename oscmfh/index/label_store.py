"""Sparse labels of many items, with each distinct label set stored once."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.state import Schema, State


class LabelStore(State):
    """The distinct label sets as a binary matrix `sets` (sets × classes), and each row's index into it."""

    saved_as = Schema("labelling", {"sets": "sets", "set_of_row": "_set_indices"})

    def __init__(self) -> None:
        self.sets = sparse.csr_array((0, 0), dtype=np.uint8)
        self._set_indices = RowBuffer(np.zeros(0, np.uint32))

    def __len__(self) -> int:
        return len(self.set_indices)

    @property
    def set_indices(self) -> np.ndarray:
        return self._set_indices.array

    def get_labels(self, rows: np.ndarray) -> sparse.csr_array:
        """Return the binary label matrix of `rows`."""
        return self.sets[self.set_indices[rows]]

    def match_classes(self, class_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that have at least one of the classes in `class_mask`."""
        is_match: np.ndarray = self.sets @ class_mask.astype(np.int64) > 0
        return is_match.take(self.set_indices)

    def append_rows(self, labels: sparse.csr_array) -> None:
        """Append `labels`, whose columns are the existing classes followed by any new ones."""
        index_by_key = self._set_index_by_key
        indices = np.array(
            [index_by_key.setdefault(key, len(index_by_key)) for key in _make_keys(labels)], "u4"
        )
        distinct, first_rows = np.unique(indices, return_index=True)
        new_sets = labels[first_rows[distinct >= self.sets.shape[0]]]
        self.sets.resize(self.sets.shape[0], labels.shape[1])
        if new_sets.shape[0]:
            self.sets = sparse.vstack([self.sets, new_sets], format="csr", dtype=np.uint8)
        self._set_indices.append(indices)

    def replace_rows(self, rows: np.ndarray, labels: sparse.csr_array) -> None:
        row_count = len(self)
        self.append_rows(labels)
        self.set_indices[rows] = self.set_indices[row_count:]
        self.retain_rows(np.arange(len(self)) < row_count)

    def retain_rows(self, row_mask: np.ndarray) -> None:
        """Delete the rows outside `row_mask`, and the label sets that become unused."""
        indices = self.set_indices[row_mask]
        is_used = np.bincount(indices, minlength=self.sets.shape[0]) > 0
        self._set_indices = RowBuffer((np.cumsum(is_used) - 1).astype(np.uint32)[indices])
        self._replace_sets(self.sets[np.flatnonzero(is_used)])

    def retain_classes(self, class_mask: np.ndarray) -> None:
        """Delete the columns outside `class_mask`, which must be zero."""
        self._replace_sets(self.sets[:, np.flatnonzero(class_mask)])

    def _replace_sets(self, sets: sparse.csr_array) -> None:
        self.sets = sets
        vars(self).pop("_set_index_by_key", None)

    @cached_property
    def _set_index_by_key(self) -> dict[bytes, int]:
        return {key: index for index, key in enumerate(_make_keys(self.sets))}

    def _serialize_state(self) -> dict[str, Any]:
        dtype = np.min_scalar_type(self.sets.shape[0])
        return {"sets": self.sets, "set_of_row": self.set_indices.astype(dtype)}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        self.sets, self._set_indices = saved["sets"], RowBuffer(saved["set_of_row"].astype(np.uint32))


def scatter_rows(matrix: sparse.csr_array, rows: np.ndarray, row_count: int) -> sparse.csr_array:
    """Return a matrix of `row_count` rows that has `matrix` in the distinct `rows`, and zeros elsewhere."""
    entries = matrix.tocoo()
    return sparse.csr_array(
        (entries.data, (rows[entries.row], entries.col)), shape=(row_count, matrix.shape[1])
    )


def _make_keys(labels: sparse.csr_array) -> Iterable[bytes]:
    """Return each row's sorted column indices as a hashable key."""
    columns = labels.sorted_indices().indices.astype(np.uint16)
    buffer = columns.tobytes()
    return (buffer[start:stop] for start, stop in pairwise((labels.indptr * columns.itemsize).tolist()))

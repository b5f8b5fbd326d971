"""The classes and label sets observed in a stream."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from oscmfh.data.labels import ClassName, Labels, check_class_count
from oscmfh.methods.arrays import stack_with_padding
from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.state import Schema, State
from oscmfh.retrieval.codes import group_labels, pack_bits
from oscmfh.utils.errors import InputError


class ClassRegistry(State):
    """Assigns each class a permanent column index. New classes are appended."""

    saved_as = Schema("classes", {"names": "names", "are_named": "are_named"})

    def __init__(self) -> None:
        self.names: list[ClassName] = []
        self.are_named = False

    def register_labels(self, labels: Labels) -> np.ndarray:
        """Register the new classes in `labels`, and return its indicator matrix over all registered classes.

        Raises:
            InputError: If `labels` is inconsistent with earlier labels. The registry is then unchanged.
        """
        is_named, column_count = labels.names is not None, labels.matrix.shape[1]
        if column_count == 0:
            return labels.expand_to_classes(self.names)
        if self.names and is_named != self.are_named:
            form = "class ids or names" if self.are_named else "a 0/1 matrix"
            raise InputError(f"earlier labels were {form}; pass `labels` in the same form")
        if labels.names is None:
            if column_count < len(self.names):
                raise InputError(
                    f"labels have {column_count} columns but earlier labels had {len(self.names)}; "
                    "keep every column, and append new classes as the last columns"
                )
            self.names = list(range(column_count))
            return labels.matrix
        labels = labels.match_known_classes(self.names)
        names = list(dict.fromkeys([*self.names, *(labels.names or [])]))
        check_class_count(len(names))
        self.names, self.are_named = names, True
        return labels.expand_to_classes(names)


class LabelSets(State):
    """The distinct label sets of a stream, and each row's index among them."""

    saved_as = Schema("label_sets", {"sets": "_matrix", "set_of_row": "_set_ids"})

    def __init__(self) -> None:
        self._matrix = np.zeros((0, 0), np.uint8)
        self._set_ids = RowBuffer(np.zeros(0, np.uint32))
        self._pending: list[np.ndarray] = []
        self._pending_row_count = 0

    def append(self, labels: np.ndarray) -> None:
        """Append the rows of `labels`. Grouping reads every known set, so it is done in batches."""
        self._pending.append(labels.copy())
        self._pending_row_count += len(labels)
        if self._pending_row_count >= len(self._matrix):
            self._group_pending_rows()

    @property
    def matrix(self) -> np.ndarray:
        """One indicator row per label set, in order of first appearance."""
        self._group_pending_rows()
        return self._matrix

    @property
    def set_ids(self) -> np.ndarray:
        """The label set index of every row, in stream order."""
        self._group_pending_rows()
        return self._set_ids.array

    def compute_codes(self, weights: np.ndarray, row_range: slice = slice(None)) -> np.ndarray:
        """Return the packed codes sgn(L · weights) of the rows in `row_range`, computed once per set."""
        return pack_bits(self.matrix[:, : len(weights)] @ weights).take(self.set_ids[row_range], axis=0)

    def _serialize_state(self) -> dict[str, Any]:
        return {"sets": self.matrix, "set_of_row": self.set_ids}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        LabelSets.__init__(self)
        self._matrix, self._set_ids = saved["sets"], RowBuffer(saved["set_of_row"])

    def _get_derived_attributes(self) -> Iterable[str]:
        return ["_pending", "_pending_row_count"]

    def _group_pending_rows(self) -> None:
        if self._pending:
            all_labels = stack_with_padding([self._matrix, *self._pending])
            first_indices, set_ids = group_labels(all_labels)
            self._set_ids.append(set_ids[len(self._matrix) :])
            self._matrix, self._pending, self._pending_row_count = all_labels[first_indices], [], 0

"""Deduplication of a chunk's rows, for methods whose updates depend only on a row's labels and code."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from oscmfh.methods.arrays import normalize_rows
from oscmfh.retrieval.codes import group_labels


@dataclass
class RowGroups:
    """The labels L and codes B of a chunk, stored once for each group of identical rows.

    Attributes:
        labels: L, with one row per group.
        codes: B as ±1, with one row per group.
        group_ids: The group of each row of the chunk.
    """

    labels: np.ndarray
    codes: np.ndarray
    group_ids: np.ndarray

    @classmethod
    def from_rows(cls, labels: np.ndarray, codes: np.ndarray) -> Self:
        """Return one group per row."""
        return cls(labels, codes, np.arange(len(codes)))

    def merge_duplicates(self) -> RowGroups:
        """Return the grouping in which groups with equal labels and equal codes are one."""
        first_indices, merged_ids = group_labels(np.hstack([self.codes > 0, self.labels > 0]))
        return RowGroups(self.labels[first_indices], self.codes[first_indices], merged_ids[self.group_ids])

    def expand_rows(self, row_indices: np.ndarray | slice = slice(None)) -> RowGroups:
        """Return the chunk's rows at `row_indices`, with one group per row."""
        group_ids = self.group_ids[row_indices]
        return RowGroups.from_rows(self.labels[group_ids], self.codes[group_ids])

    def correlate(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return leftᵀ · right summed over the chunk's rows, for matrices with one row per group."""
        if len(left) < len(self.group_ids):
            left = left * np.bincount(self.group_ids)[:, None]
        product: np.ndarray = left.T @ right
        return product

    @cached_property
    def unit_labels(self) -> np.ndarray:
        """`labels` with rows of unit norm."""
        return normalize_rows(self.labels)

    @cached_property
    def label_sets(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct rows of `labels`, and each group's index among them."""
        first_indices, set_ids = group_labels(self.labels)
        return self.labels[first_indices], set_ids

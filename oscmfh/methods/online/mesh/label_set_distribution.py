"""Summaries of the training labels that are independent of the order of the stream."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, to_dense
from oscmfh.methods.online.mesh.row_hashing import find_unique_sets
from oscmfh.methods.state import Schema, State
from oscmfh.utils.jit import compiled

MAX_LABEL_SETS = 1024
# A matrix of this many rows × label sets fits in the CPU cache.
CACHED_BLOCK_ROWS = 64
# Above this class count the label covariance is diagonal, because solving with a full one takes cubic time.
MAX_CORRELATED_CLASSES = 256


@dataclass(eq=False)
class LabelSetDistribution(State):
    """An approximation of the empirical distribution of label sets, with a support of bounded size.

    Attributes:
        sets: The support, as a 0/1 matrix of about `MAX_LABEL_SETS` label sets × classes.
        weights: The probability of each label set.
    """

    saved_as = Schema("mesh_census", {"sets": "sets", "weights": "weights"})

    sets: sparse.csr_array
    weights: np.ndarray

    @classmethod
    def from_labels(cls, labels: sparse.csr_array) -> Self:
        if not labels.shape[0]:  # One empty set keeps every shape valid.
            labels = sparse.csr_array((1, labels.shape[1]), dtype=np.uint8)
        indices, weights = sample_groups(labels, find_unique_sets(labels)[1])
        return cls(labels[indices].sorted_indices(), weights)

    @cached_property
    def is_multi_label(self) -> bool:
        """Whether most samples have several labels."""
        return bool(self.weights @ (np.diff(self.sets.indptr) > 1) > 0.5)

    @cached_property
    def matrix(self) -> Features:
        """`sets` as float64: dense for few classes and sparse for many, whichever multiplies faster."""
        matrix = self.sets.astype(np.float64)
        return matrix if matrix.shape[1] > MAX_CORRELATED_CLASSES else matrix.toarray()

    def compute_jaccard(self, sets: sparse.csr_array) -> sparse.csr_array:
        """Return the float32 Jaccard index of each row of `sets` with each label set of the support."""
        jaccard = sets.astype(np.float32) @ self.sets.T.astype(np.float32)
        size_sums = (
            np.repeat(np.diff(sets.indptr), np.diff(jaccard.indptr))
            + np.diff(self.sets.indptr)[jaccard.indices]
        )
        jaccard.data /= size_sums.astype(np.float32) - jaccard.data
        return jaccard

    def estimate_overlaps(self, probabilities: Features) -> tuple[np.ndarray, np.ndarray]:
        """Return two float32 matrices of label sets × rows, for rows of independent class `probabilities`.

        The first is the probability that the row shares a label with the set. The second is the Jaccard index
        of the expected intersection, given that it does.
        """
        class_major = np.ascontiguousarray(to_dense(probabilities).T.clip(0, 1), np.float32)
        relevance, jaccard = np.empty((2, len(self.weights), class_major.shape[1]), np.float32)
        _fill_overlaps(class_major, self.sets.indptr, self.sets.indices, relevance, jaccard)
        return relevance, jaccard


class LabelMoments(NamedTuple):
    """The labels' mean and covariance. Above `MAX_CORRELATED_CLASSES`, `covariance` is the diagonal only."""

    mean: np.ndarray
    covariance: np.ndarray


def compute_label_moments(labels: sparse.csr_array) -> LabelMoments:
    row_count = max(labels.shape[0], 1)
    labels = labels.astype(np.float64)
    mean = labels.sum(axis=0) / row_count
    if len(mean) > MAX_CORRELATED_CLASSES:
        return LabelMoments(mean, mean * (1 - mean))
    return LabelMoments(mean, (labels.T @ labels).toarray() / row_count - np.outer(mean, mean))


def sample_groups(labels: sparse.csr_array, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a row index for each of about `MAX_LABEL_SETS` groups, and weights that sum to 1.

    `group_ids` numbers the groups from 0, and the rows of a group have equal `labels`.
    """
    _, indices, counts = np.unique(group_ids, return_index=True, return_counts=True)
    # Lexicographic order makes similar sets adjacent, which stratifies the systematic sample.
    order = np.argsort(labels[indices].sorted_indices() @ 0.5 ** np.arange(labels.shape[1]), kind="stable")
    indices, counts = indices[order], counts[order]
    sets, weights = labels[indices], subsample_counts(counts, MAX_LABEL_SETS)
    # A class that is absent from the support could never be predicted.
    sets_by_class = sets.tocsc()
    for column in np.setdiff1d(sets.indices, sets[weights > 0].indices):
        members = sets_by_class.indices[sets_by_class.indptr[column] : sets_by_class.indptr[column + 1]]
        most_frequent = members[counts[members].argmax()]
        weights[most_frequent] = counts[most_frequent]
    return indices[weights > 0], weights[weights > 0] / weights.sum()


def subsample_counts(counts: np.ndarray, max_nonzero: int) -> np.ndarray:
    """Return weights with the same sum as `counts` and at most `max_nonzero` non-zero entries.

    Large counts are retained exactly, and small ones are sampled systematically.
    """
    if len(counts) <= max_nonzero:
        return counts.astype(np.float64)
    descending = np.sort(counts)[::-1]
    # If the k largest counts are retained, the sampling interval of the others is intervals[k].
    intervals = np.cumsum(descending[::-1])[::-1][:max_nonzero] / np.arange(max_nonzero, 0, -1)
    interval = intervals[np.argmax(descending[:max_nonzero] <= intervals)]
    cumulative_samples = np.floor(np.cumsum(np.where(counts < interval, counts, 0)) / interval + 0.5)
    return np.where(counts < interval, interval * np.diff(cumulative_samples, prepend=0), counts)


@compiled
def _fill_overlaps(
    probabilities: np.ndarray,
    set_indptr: np.ndarray,
    set_classes: np.ndarray,
    relevance: np.ndarray,
    jaccard: np.ndarray,
) -> None:
    """Write the results of `estimate_overlaps` for `probabilities` (classes × rows)."""
    row_count, zero, one = probabilities.shape[1], np.float32(0), np.float32(1)
    expected_sizes = probabilities.sum(axis=0)
    relevance[:], jaccard[:] = 0, 0
    for s in range(len(set_indptr) - 1):
        for position in range(set_indptr[s], set_indptr[s + 1]):
            c = set_classes[position]
            for row in range(row_count):
                relevance[s, row] += (one - relevance[s, row]) * probabilities[c, row]
                jaccard[s, row] += probabilities[c, row]
        set_size = np.float32(max(set_indptr[s + 1] - set_indptr[s], 1))
        for row in range(row_count):
            intersection = min(max(jaccard[s, row] / (relevance[s, row] + np.float32(1e-6)), one), set_size)
            jaccard[s, row] = intersection / (set_size + max(expected_sizes[row] - intersection, zero))

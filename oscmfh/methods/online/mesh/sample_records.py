"""The per-sample state of MESH: labels, a feature hash and, optionally, class scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, to_dense
from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.online.mesh.row_hashing import hash_features
from oscmfh.methods.state import Schema, State

# Class scores are stored as int8 multiples of this value.
SCORE_RESOLUTION = 0.01
# An int8 value and an int32 column index.
_BYTES_PER_SPARSE_SCORE = 5


@dataclass(eq=False)
class SampleRecords(State):
    """An immutable table with one row per training sample, in order of arrival.

    Attributes:
        labels: The observed labels.
        scores: The class scores predicted from the features on arrival, in units of `SCORE_RESOLUTION`.
            They are dense or CSR, whichever is smaller.
        feature_hashes: The result of `hash_features`, or 0 if the hash is unknown.
        is_in_statistics: Whether the sample arrived with a label, and is thus in the sufficient statistics.
        masks: Whether the sample has each modality, as rows × modalities.
    """

    saved_as = Schema(
        "mesh_ledger",
        {
            "labels": "labels",
            "scores": "scores",
            "fingerprints": "feature_hashes",
            "is_summed": "is_in_statistics",
            "masks": "masks",
        },
        version=2,
    )

    labels: sparse.csr_array
    scores: Features
    feature_hashes: np.ndarray
    is_in_statistics: np.ndarray
    masks: np.ndarray

    def __post_init__(self) -> None:
        self.labels = _narrow_indices(self.labels)
        if sparse.issparse(self.scores):
            is_dense = _is_smaller_as_dense([self.scores], self.scores.shape[1])
            self.scores = to_dense(self.scores) if is_dense else _narrow_indices(self.scores)

    @classmethod
    def create_empty(cls) -> Self:
        labels, scores = sparse.csr_array((0, 0), dtype=np.uint8), sparse.csr_array((0, 0), dtype=np.int8)
        return cls(labels, scores, np.zeros(0, np.uint32), np.zeros(0, bool), np.zeros((0, 2), bool))

    @classmethod
    def concatenate(cls, segments: Sequence[SampleRecords]) -> Self:
        """Concatenate the rows of `segments`, whose class counts may differ."""
        class_count = max(segment.labels.shape[1] for segment in segments)

        def stack_matrices(matrices: list[sparse.csr_array]) -> sparse.csr_array:
            padded_matrices = [
                sparse.csr_array((m.data, m.indices, m.indptr), (m.shape[0], class_count)) for m in matrices
            ]
            return sparse.vstack(padded_matrices, format="csr")

        blocks = [segment.scores for segment in segments]
        if _is_smaller_as_dense(blocks, class_count):
            scores = np.vstack(
                [pad_with_zeros(to_dense(each), each.shape[0], class_count) for each in blocks]
            )
        else:
            scores = stack_matrices(list(map(sparse.csr_array, blocks)))
        return cls(
            stack_matrices([segment.labels for segment in segments]),
            scores,
            np.concatenate([segment.feature_hashes for segment in segments]),
            np.concatenate([segment.is_in_statistics for segment in segments]),
            np.concatenate([segment.masks for segment in segments]),
        )

    def __len__(self) -> int:
        return len(self.feature_hashes)

    @property
    def has_labels(self) -> np.ndarray:
        return np.asarray(np.diff(self.labels.indptr) > 0)

    @property
    def has_scores(self) -> np.ndarray:
        if isinstance(self.scores, np.ndarray):
            return np.asarray(self.scores.any(axis=1))
        return np.asarray(np.diff(self.scores.indptr) > 0)

    @property
    def statistics_masks(self) -> np.ndarray:
        """Whether each modality's sufficient statistics include each sample, as modalities × rows."""
        masks: np.ndarray = self.masks.T & self.is_in_statistics
        return masks

    def select_rows(self, indices: np.ndarray) -> Self:
        return type(self)(
            self.labels[indices],
            self.scores[indices],
            self.feature_hashes[indices],
            self.is_in_statistics[indices],
            self.masks[indices],
        )

    def remap_classes(self, old_columns: np.ndarray, new_columns: np.ndarray, class_count: int) -> Self:
        """Return a copy with `class_count` classes, in which only `old_columns` remain, at `new_columns`."""
        mapping = sparse.csr_array(
            (np.ones(len(old_columns), bool), (old_columns, new_columns)),
            shape=(self.labels.shape[1], class_count),
        )
        labels, scores = (
            (sparse.csr_array(matrix) @ mapping).sorted_indices() for matrix in (self.labels, self.scores)
        )
        return replace(self, labels=labels, scores=scores)

    def match_features(self, indices: np.ndarray, features: Sequence[Features]) -> np.ndarray:
        """Return whether each pair of `features` has the hash stored at its index. Unknown hashes match."""
        stored_hashes, hashes = self.feature_hashes[indices], hash_features(features, self.masks[indices])
        is_match: np.ndarray = (stored_hashes == hashes) | (stored_hashes == 0)
        return is_match

    def count_labels(self) -> np.ndarray:
        """Return the number of samples that have each modality and each label, as modalities × classes."""
        counts: np.ndarray = self.masks.T.astype(np.int64) @ self.labels
        return counts

    def to_dense(self, indices: np.ndarray, class_columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the class scores and the observed labels of the rows at `indices`, as dense arrays."""
        scores, labels = (
            np.ascontiguousarray(to_dense(matrix[indices][:, class_columns]))
            for matrix in (self.scores, self.labels)
        )
        return scores * SCORE_RESOLUTION, labels

    def _serialize_state(self) -> dict[str, Any]:
        """Serialise the sparse matrices with 16-bit column indices and row lengths."""
        saved = super()._serialize_state()
        for key in ("labels", "scores"):
            matrix = sparse.csr_array(saved[key])
            saved[key] = {
                "classes": matrix.shape[1],
                "counts": np.diff(matrix.indptr).astype(np.uint16),
                "columns": matrix.indices.astype(np.uint16),
                "values": matrix.data,
            }
        return saved

    def _restore_state(self, saved: dict[str, Any]) -> None:
        for key in ("labels", "scores"):
            fields = saved[key]
            indptr = np.concatenate([[0], np.cumsum(fields["counts"], dtype=np.int64)])
            shape = (len(indptr) - 1, fields["classes"])
            saved[key] = sparse.csr_array((fields["values"], fields["columns"], indptr), shape=shape)
        super()._restore_state(saved)


def _is_smaller_as_dense(blocks: Sequence[Features], class_count: int) -> bool:
    stored_count, row_count = sum(block.size for block in blocks), sum(block.shape[0] for block in blocks)
    return bool(_BYTES_PER_SPARSE_SCORE * stored_count > row_count * class_count)


def _narrow_indices(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return `matrix` with int32 indices where they suffice, which halves its size."""
    dtype = sparse.get_index_dtype(maxval=max(matrix.nnz, *matrix.shape))
    indices, indptr = (array.astype(dtype, copy=False) for array in (matrix.indices, matrix.indptr))
    return sparse.csr_array((matrix.data, indices, indptr), matrix.shape)

"""The sufficient statistics of one modality, which can be added and subtracted exactly."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse

from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.online.mesh.features import BLOCK_ROWS, FeatureMap, MappedRows
from oscmfh.methods.state import Schema, State
from oscmfh.utils.jit import compiled


@dataclass(eq=False)
class SufficientStatistics(State):
    """Sums over the labelled samples, with features φ and labels l. Every update returns a new object.

    Attributes:
        feature_sum: Σφ.
        gram: Σφφᵀ. Only the lower triangle is valid.
        class_sums: Σlφᵀ, as classes × features.
    """

    saved_as = Schema(
        "mesh_sums",
        {
            "feature_map": "feature_map",
            "count": "sample_count",
            "total": "feature_sum",
            "gram": "gram",
            "by_class": "class_sums",
        },
    )

    feature_map: FeatureMap
    sample_count: int
    feature_sum: np.ndarray
    gram: np.ndarray
    class_sums: np.ndarray

    @classmethod
    def create_empty(cls, feature_map: FeatureMap) -> Self:
        size = feature_map.output_count
        return cls(feature_map, 0, np.zeros(size), np.zeros((size, size)), np.zeros((0, size)))

    def add_samples(self, rows: Features, labels: sparse.csr_array, sign: int = 1) -> Self:
        """Return the statistics with `rows` added, or subtracted if `sign` is −1."""
        sample_count = self.sample_count + sign * rows.shape[0]
        # Removing the last sample resets the sums, so that no rounding residue remains.
        previous = self if sample_count else self.create_empty(self.feature_map)
        class_sums = np.zeros((labels.shape[1], len(self.feature_sum)))
        class_sums[: len(previous.class_sums)] = previous.class_sums
        updated = type(self)(
            self.feature_map, sample_count, previous.feature_sum.copy(), previous.gram.copy(), class_sums
        )
        for block in iter_row_blocks(rows.shape[0] if sample_count else 0, BLOCK_ROWS):
            updated._accumulate_block(self.feature_map(rows[block]), labels[block], sign)
        return updated

    def merge(self, other: SufficientStatistics, columns: np.ndarray, class_count: int) -> Self:
        """Return the sum with `other`, which has the same feature map. Its class c becomes `columns[c]`."""
        class_sums = pad_with_zeros(self.class_sums, class_count, len(self.feature_sum)).copy()
        class_sums[columns] += other.class_sums
        return type(self)(
            self.feature_map,
            self.sample_count + other.sample_count,
            self.feature_sum + other.feature_sum,
            self.gram + other.gram,
            class_sums,
        )

    def remap_classes(self, old_columns: np.ndarray, new_columns: np.ndarray, class_count: int) -> Self:
        """Return a copy with `class_count` classes, in which only `old_columns` remain, at `new_columns`."""
        class_sums = np.zeros((class_count, len(self.feature_sum)))
        class_sums[new_columns] = self.class_sums[old_columns]
        return replace(self, class_sums=class_sums)

    def compute_scaled_covariance(
        self, feature_count: int, dtype: type[np.floating] = np.float64
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean, the scale factors and the scaled covariance of the first `feature_count` features.

        The covariance is in Fortran order, and only its upper triangle is valid.
        """
        sample_count = max(self.sample_count, 1)
        mean = self.feature_sum[:feature_count] / sample_count
        variances = np.maximum(self.gram.diagonal()[:feature_count] / sample_count - mean**2, 0)
        scales = self.feature_map.compute_scales(variances)
        covariance = np.zeros((feature_count, feature_count), dtype)
        _fill_covariance(self.gram, sample_count, mean, scales, covariance)
        return mean, scales, covariance.T

    def _accumulate_block(self, mapped: MappedRows, labels: sparse.csr_array, sign: int) -> None:
        linear, fourier = mapped
        split = linear.shape[1]
        present_classes = np.unique(labels.indices)
        membership = labels[:, present_classes].T.tocsr().astype(np.float32) * sign
        self.feature_sum[:split] += sign * linear.sum(axis=0)
        self.class_sums[present_classes, :split] += membership @ linear
        if isinstance(linear, np.ndarray):
            # Without Fourier features this block is the whole matrix, and BLAS updates it in place.
            block = self.gram[:split, :split].T
            block[...] = linalg.blas.dsyrk(sign, linear.T, 1, block, overwrite_c=True)
        else:
            product = sparse.tril(linear.T @ linear)
            self.gram[product.row, product.col] += sign * product.data
        if fourier.size:
            self.feature_sum[split:] += sign * fourier.sum(axis=0)
            self.class_sums[present_classes, split:] += membership @ fourier
            self.gram[split:, :split] += sign * (fourier.astype(np.float64).T @ linear)
            self.gram[split:, split:] += linalg.blas.ssyrk(sign, fourier.T).T

    def _serialize_state(self) -> dict[str, Any]:
        return super()._serialize_state() | {"gram": self.gram[np.tri(len(self.gram), dtype=bool)]}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        super()._restore_state(saved)
        size = len(self.feature_sum)
        self.gram = np.zeros((size, size))
        self.gram[np.tri(size, dtype=bool)] = saved["gram"]


@compiled
def _fill_covariance(
    gram: np.ndarray, sample_count: int, mean: np.ndarray, scales: np.ndarray, covariance: np.ndarray
) -> None:
    """Write the lower triangle of the scaled covariance in one pass."""
    for row in range(len(mean)):
        for column in range(row + 1):
            centred = gram[row, column] / sample_count - mean[row] * mean[column]
            covariance[row, column] = centred * scales[row] * scales[column]

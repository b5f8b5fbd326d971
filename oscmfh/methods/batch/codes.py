"""The training codes B of a batch method during optimisation, with the statistics that other updates read."""

from collections.abc import Iterable, Sequence

import numpy as np

from oscmfh.data.features import iter_row_blocks
from oscmfh.methods.batch.matrices import BLOCK_SIZE
from oscmfh.methods.centring import Centred
from oscmfh.methods.parts.bit_flips import correlate_flips, find_flips
from oscmfh.methods.parts.discrete import compute_signs, sweep_bits
from oscmfh.methods.parts.float32 import Float32Features
from oscmfh.retrieval.codes import group_labels
from oscmfh.utils.jit import compiled

type RowBlocks = Iterable[tuple[slice, np.ndarray]]


def project_label_sets(labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (L − mean(L)) · weights for each distinct label set, and each row's label set index."""
    first_rows, set_indices = group_labels(labels)
    return (labels[first_rows] - labels.mean(axis=0)) @ weights, set_indices


class TrainingCodes:
    """B as booleans (True is +1), and `cross_products`, which holds XᵀB for each X of `matrices`.

    Few bits flip in an iteration, so the products are updated incrementally.
    """

    def __init__(self, bits: np.ndarray, matrices: Sequence[Centred]) -> None:
        self.bits, self._matrices = bits, matrices
        self.cross_products = [x.correlate(lambda block: compute_signs(bits[block])) for x in matrices]

    def set_bits(self, bits: np.ndarray) -> np.ndarray:
        """Replace B, and return the indices of the rows that changed."""
        flips = find_flips(self.bits, bits, max_sparse_fraction=1)
        for product, x in zip(self.cross_products, self._matrices, strict=True):
            product += correlate_flips(x, flips)
        self.bits = bits
        rows: np.ndarray = flips.nonzero()[0]
        return rows[np.flatnonzero(np.diff(rows, prepend=-1))]


class CodesWithGram(TrainingCodes):
    """Training codes that also maintain `gram` = BᵀB, as discrete cyclic coordinate descent requires."""

    def __init__(self, bits: np.ndarray, matrices: Sequence[Centred]) -> None:
        super().__init__(bits, matrices)
        self.gram = _compute_sign_gram(bits)

    @classmethod
    def from_labels(
        cls, labels: np.ndarray, weights: np.ndarray, matrices: Sequence[Centred]
    ) -> CodesWithGram:
        """Initialise B = sgn((L − mean(L)) · weights)."""
        scores, set_indices = project_label_sets(labels, weights)
        return cls((scores >= 0)[set_indices], matrices)

    def set_bits(self, bits: np.ndarray) -> np.ndarray:
        old_bits, changed_rows = self.bits, super().set_bits(bits)
        self.gram += _compute_sign_gram(bits[changed_rows]) - _compute_sign_gram(old_bits[changed_rows])
        return changed_rows

    def descend(self, targets: RowBlocks, coupling: np.ndarray, sweep_count: int) -> bool:
        """Decrease tr(BABᵀ) − 2 tr(BHᵀ) bit by bit, and return whether any bit flipped.

        A is `coupling`, and `targets` yields H in blocks of rows.
        """
        bits = self.bits.copy()
        for block, block_targets in targets:
            signs = compute_signs(bits[block])
            if sweep_bits(signs, block_targets, coupling, sweep_count, zero=1):
                bits[block] = signs > 0
        return bool(len(self.set_bits(bits)))


def _compute_sign_gram(bits: np.ndarray) -> np.ndarray:
    """Return BᵀB for boolean rows. A block's product is a small multiple of 1/4, so float32 is exact."""
    total = np.zeros((bits.shape[1], bits.shape[1]))
    for block in iter_row_blocks(len(bits), BLOCK_SIZE):
        halves = bits[block] - np.float32(0.5)
        total += halves.T @ halves
    return 4 * total


class IncrementalSigns:
    """Computes Σ X_t W_t ≥ 0 for a sequence of weights, skipping the columns that cannot have changed.

    No element of an X_t may exceed 2 in magnitude. A column of the sum then changes by at most twice the L1
    change of its weights, and is recomputed only when that bound reaches its smallest absolute value.
    """

    def __init__(self, matrices: Float32Features, feature_counts: Sequence[int], bit_count: int) -> None:
        self._matrices, self._split_indices = matrices, np.cumsum(feature_counts)[:-1]
        self._bits = np.zeros((matrices.row_count, bit_count), bool)
        # Each column's weights and smallest absolute value when it was last computed.
        self._weights, self._margins = np.zeros((sum(feature_counts), bit_count)), np.zeros(bit_count)

    def compute_bits(self, weights: Sequence[np.ndarray]) -> np.ndarray:
        """Return Σ X_t W_t ≥ 0 as a new boolean matrix, where `weights` holds the W_t."""
        stacked = np.vstack(weights)
        stale_columns = np.flatnonzero(2 * np.abs(stacked - self._weights).sum(axis=0) >= self._margins)
        self._weights[:, stale_columns] = stacked[:, stale_columns]
        margins = np.full(len(stale_columns), np.inf, np.float32)
        stale_weights = np.split(stacked[:, stale_columns], self._split_indices)
        for block, values in self._matrices.iter_products(stale_weights):
            _store_signs(values, stale_columns, self._bits[block], margins)
        self._margins[stale_columns] = margins
        return self._bits.copy()


@compiled(fastmath={"nnan", "nsz"})
def _store_signs(values: np.ndarray, columns: np.ndarray, bits: np.ndarray, margins: np.ndarray) -> None:
    """Write values ≥ 0 to `columns` of `bits`, and reduce `margins` to each column's minimum of |values|."""
    for row in range(len(values)):
        for j in range(len(columns)):
            margins[j] = min(margins[j], abs(values[row, j]))
        for j in range(len(columns)):
            bits[row, np.uint64(columns[j])] = values[row, j] >= 0

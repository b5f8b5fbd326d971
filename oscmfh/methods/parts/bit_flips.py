"""Incremental updates of XᵀB when some bits of the ±1 codes B flip: XᵀB += XᵀD, where D is the change."""

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features
from oscmfh.methods.centring import Centred
from oscmfh.methods.parts.float32 import Float32Matrix
from oscmfh.utils.jit import compiled

type Flips = np.ndarray | sparse.coo_array


def find_flips(old_bits: np.ndarray, new_bits: np.ndarray, max_sparse_fraction: float = 0.08) -> Flips:
    """Return D = B_new − B_old, with elements −2, 0 and 2, from boolean matrices in which True is +1.

    D is a COO array in row-major order, unless more than `max_sparse_fraction` of the bits flipped. Above
    the default fraction, a dense product is faster.
    """
    is_flipped = old_bits != new_bits
    if np.count_nonzero(is_flipped) > max_sparse_fraction * is_flipped.size:
        return 2.0 * (new_bits.view(np.int8) - old_bits.view(np.int8))
    flat_indices = np.flatnonzero(is_flipped)
    deltas = 4.0 * new_bits.reshape(-1)[flat_indices] - 2
    return sparse.coo_array((deltas, np.divmod(flat_indices, new_bits.shape[1])), shape=new_bits.shape)


def correlate_flips(x: Centred | Float32Matrix, flips: Flips) -> np.ndarray:
    """Return XᵀD for the D of `find_flips`. For a sparse D it takes O(flips × features) and copies no row."""
    if isinstance(flips, np.ndarray):
        return x.correlate(flips)
    if isinstance(x, Float32Matrix):
        return _sum_flipped_rows(x.values, np.zeros(x.values.shape[1], np.float32), flips)
    product = _sum_flipped_rows(x.view.rows, x.view.origin, flips)
    return x.recentre_product(product, np.bincount(flips.col, flips.data, flips.shape[1]))


def _sum_flipped_rows(rows: Features, origin: np.ndarray, flips: sparse.coo_array) -> np.ndarray:
    """Return (rows − origin)ᵀ · flips in the dtype of `origin`, which must be zero for sparse `rows`."""
    total = np.zeros((flips.shape[1], len(origin)), origin.dtype)
    deltas = flips.data.astype(origin.dtype, copy=False)
    if isinstance(rows, np.ndarray):
        _add_dense_rows(total, rows, origin, flips.row, flips.col, deltas)
    else:
        _add_csr_rows(total, rows.indptr, rows.indices, rows.data, flips.row, flips.col, deltas)
    return total.T


@compiled
def _add_dense_rows(
    total: np.ndarray,
    rows: np.ndarray,
    origin: np.ndarray,
    row_indices: np.ndarray,
    bit_indices: np.ndarray,
    deltas: np.ndarray,
) -> None:
    for flip in range(len(deltas)):
        sums, row, delta = total[bit_indices[flip]], rows[row_indices[flip]], deltas[flip]
        for feature in range(len(row)):
            sums[feature] += delta * (row[feature] - origin[feature])


@compiled
def _add_csr_rows(
    total: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    row_indices: np.ndarray,
    bit_indices: np.ndarray,
    deltas: np.ndarray,
) -> None:
    for flip in range(len(deltas)):
        for entry in range(indptr[row_indices[flip]], indptr[row_indices[flip] + 1]):
            total[bit_indices[flip], indices[entry]] += deltas[flip] * values[entry]

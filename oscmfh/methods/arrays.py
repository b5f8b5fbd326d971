"""Elementary operations on dense and sparse arrays."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features
from oscmfh.utils.jit import compiled


def pad_with_zeros(array: np.ndarray, *shape: int) -> np.ndarray:
    """Return `array` extended to `shape` with zeros, or `array` itself if it already has that shape."""
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def add_with_padding(total: np.ndarray, term: np.ndarray) -> np.ndarray:
    """Return total + term as a new array. `total` is zero-padded, since `term` may have new classes."""
    result: np.ndarray = pad_with_zeros(total, *term.shape) + term
    return result


def stack_with_padding(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate label matrices vertically, each zero-padded to the column count of the last."""
    return np.vstack([pad_with_zeros(block, len(block), blocks[-1].shape[1]) for block in blocks])


def multiply_skinny(matrix: Features, skinny: Features) -> np.ndarray:
    """Return matrix · skinny, for `skinny` with few columns. BLAS is up to 2× faster on the transpose."""
    product: np.ndarray = (skinny.T @ matrix.T).T if isinstance(matrix, np.ndarray) else matrix @ skinny
    return product


def compute_squared_norms(rows: Features) -> np.ndarray:
    """Return ‖x‖² of each row, as float64."""
    squared_norms: np.ndarray
    if isinstance(rows, np.ndarray):
        squared_norms = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    else:
        squared_norms = rows.power(2) @ np.ones(rows.shape[1])
    return squared_norms


def normalize_rows[Rows: Features](rows: Rows) -> Rows:
    """Return a float64 copy of `rows` with unit L2 norms. Zero rows stay zero, and sparse rows sparse."""
    norms = np.sqrt(compute_squared_norms(rows))
    norms[norms == 0] = 1
    if isinstance(rows, np.ndarray):
        return cast(Rows, rows / norms[:, None])
    values = rows.data / np.repeat(norms, np.diff(rows.indptr))
    return cast(Rows, sparse.csr_array((values, rows.indices.copy(), rows.indptr.copy()), shape=rows.shape))


def sum_gram_terms(
    weight: float,
    gram: Features,
    rank_one_terms: Sequence[tuple[float, np.ndarray]],
    base: np.ndarray | None = None,
) -> np.ndarray:
    """Return base + weight · gram + Σ c · vvᵀ over the pairs (c, v) of `rank_one_terms`, as a new array.

    The matrices exceed the CPU cache, so all terms are added in one pass.
    """
    vectors = np.array([vector for _, vector in rank_one_terms]).reshape(len(rank_one_terms), gram.shape[0])
    scaled_vectors = np.array([coefficient for coefficient, _ in rank_one_terms])[:, None] * vectors
    result, empty = np.empty(gram.shape), np.empty((0, 0))
    dense_gram = gram if isinstance(gram, np.ndarray) else empty
    _sum_dense_terms(empty if base is None else base, weight, dense_gram, scaled_vectors, vectors, result)
    if not isinstance(gram, np.ndarray):
        _add_csr(result, gram.indptr, gram.indices, weight * gram.data)
    return result


@compiled
def _sum_dense_terms(
    base: np.ndarray, weight: float, gram: np.ndarray, left: np.ndarray, right: np.ndarray, out: np.ndarray
) -> None:
    """Set `out` to base + weight · gram + leftᵀ · right. An empty `base` or `gram` is omitted."""
    size, has_base, has_gram = len(out), len(base) > 0, len(gram) > 0
    for row in range(size):
        for column in range(size):
            base_value = base[row, column] if has_base else 0.0
            out[row, column] = base_value + weight * gram[row, column] if has_gram else base_value
        for term in range(len(left)):
            factor = left[term, row]
            for column in range(size):
                out[row, column] += factor * right[term, column]


@compiled
def _add_csr(total: np.ndarray, indptr: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    """Add a CSR matrix to the dense `total` in place, which scipy does not support."""
    for row in range(len(total)):
        # Unsigned indices avoid numba's check for negative indices.
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            total[row, np.uint64(indices[entry])] += values[entry]

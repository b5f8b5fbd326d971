"""Principal components from a partial eigendecomposition."""

from contextlib import suppress

import numpy as np
from scipy.linalg import blas

from oscmfh.methods.arrays import multiply_skinny, pad_with_zeros, sum_gram_terms
from oscmfh.methods.linalg import EPSILON

# The Lanczos iteration is faster than a dense decomposition for up to this fraction of the eigenvectors.
_LANCZOS_MAX_FRACTION = 1 / 7
_LANCZOS_TOLERANCE = 1e-10


def compute_principal_components(rows: np.ndarray, gram: np.ndarray, component_count: int) -> np.ndarray:
    """Return rows · P, where P holds the leading eigenvectors of the covariance of `rows`, largest first.

    `gram` is rowsᵀ · rows. Components beyond the rank of the covariance are zero.
    """
    mean = rows.mean(axis=0)
    if len(rows) < rows.shape[1]:
        centred = rows - mean
        values, left_vectors = _compute_leading_eigenpairs(centred @ centred.T, component_count)
        directions = centred.T @ left_vectors
    else:
        scatter = sum_gram_terms(1.0, gram, [(-len(rows), mean)])
        values, directions = _compute_leading_eigenpairs(scatter, component_count)
    directions = directions[:, values > max(rows.shape) * EPSILON * gram.trace()]
    directions /= np.linalg.norm(directions, axis=0)
    return pad_with_zeros(multiply_skinny(rows, normalize_signs(directions)), len(rows), component_count)


def normalize_signs(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` with each column negated if its element of largest magnitude is negative."""
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])])
    normalized: np.ndarray = vectors * signs
    return normalized


def _compute_leading_eigenpairs(gram: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` eigenvalues of `gram` in descending order, and their eigenvectors."""
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    size = len(gram)
    if count <= _LANCZOS_MAX_FRACTION * size:
        operator = LinearOperator(gram.shape, lambda x: blas.dsymv(1.0, gram.T, x), dtype=np.float64)
        initial_vector = np.random.default_rng(0).standard_normal(size)
        # The eigenvalues of kernel features decay quickly, so a small Krylov subspace suffices.
        subspace_size = min(size, 3 * count // 2 + 16)
        with suppress(ArpackError):
            values, vectors = eigsh(
                operator, count, which="LA", v0=initial_vector, ncv=subspace_size, tol=_LANCZOS_TOLERANCE
            )
            # For repeated eigenvalues, ARPACK's eigenvectors are not deterministic.
            if np.diff(values, prepend=0).min() > _LANCZOS_TOLERANCE * values[-1]:
                return values[::-1], vectors[:, ::-1]
    values, vectors = np.linalg.eigh(gram)
    return values[::-1][:count], vectors[:, ::-1][:, :count]

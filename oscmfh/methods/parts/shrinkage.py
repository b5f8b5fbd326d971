"""The proximal operators of the L1 norm and the nuclear norm."""

import numpy as np

from oscmfh.methods.linalg import compute_positive_eigenpairs


def soft_threshold(values: np.ndarray, threshold: float) -> np.ndarray:
    """Return sign(z) · max(|z| − threshold, 0) for each element z of `values`.

    >>> soft_threshold(np.array([-3.0, 0.5, 2.0]), 1.0)
    array([-2.,  0.,  1.])
    """
    shrunk: np.ndarray = values - values.clip(-threshold, threshold)
    return shrunk


def shrink_singular_values(matrix: np.ndarray, threshold: float) -> np.ndarray:
    """Return `matrix` with `soft_threshold` applied to its singular values. Fastest for a tall matrix."""
    eigenvalues, right = compute_positive_eigenpairs(matrix.T @ matrix)
    values = np.sqrt(eigenvalues)
    shrunk: np.ndarray = matrix @ ((right * (soft_threshold(values, threshold) / values)) @ right.T)
    return shrunk

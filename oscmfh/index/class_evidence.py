"""How well one modality's features predict each class, which limits the class's influence on a ranking."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from oscmfh.index.cca import compute_ridge
from oscmfh.index.sketches import SketchStore, sample_labelled_rows
from oscmfh.methods.linalg import add_ridge
from oscmfh.utils.threads import blas_threads

_SAMPLE_SIZE, _RIDGE_FACTOR = 2048, 0.5
# Rare classes add up to the maximum number of rows each to the sample, or fewer if there are many classes.
_MIN_ROWS_PER_CLASS, _MAX_ROWS_PER_CLASS = 4, 16
# A class's weight rises from 0 to 1 between these z-scores.
_Z_SCORE_RANGE = (3, 6)
# The fraction of its frequency that is subtracted from a class's probability falls from 1 to 0 between these
# values of R². For a weakly predictable class, the probability is mostly that frequency.
_R_SQUARED_RANGE = (0.05, 0.15)


class ClassEvidence(NamedTuple):
    """Per class: its weight in the label overlap, and the fraction of its prior probability to subtract."""

    weights: np.ndarray
    prior_fractions: np.ndarray


@blas_threads(1)
def estimate_class_evidence(
    sketches: SketchStore, rows: np.ndarray, labels: sparse.csr_array
) -> ClassEvidence:
    """Test whether a ridge regression on the sketches of `rows` predicts each column of `labels`.

    With the hat matrix H and a standardised label column y, T = Σ_{i≠j} H_ij y_i y_j uses no row to predict
    its own label. T/n estimates the held-out R². If y is independent of the sketches, T has mean 0 and
    variance 2 Σ_{i≠j} H_ij².
    """
    rows_per_class = np.clip(2 * _SAMPLE_SIZE // labels.shape[1], _MIN_ROWS_PER_CLASS, _MAX_ROWS_PER_CLASS)
    sample = sample_labelled_rows(labels, _SAMPLE_SIZE, int(rows_per_class))
    vectors, targets = sketches.reconstruct_vectors(rows[sample]), labels[sample].astype(np.float32).T
    vectors -= vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    scatter = (vectors.T @ vectors).astype(np.float64)
    ridge = compute_ridge(scatter, len(sample), _RIDGE_FACTOR)
    whitener = linalg.lapack.dtrtri(linalg.cholesky(add_ridge(scatter, ridge), lower=True), lower=True)[0]
    whitened = vectors @ whitener.T.astype(np.float32)  # H = whitened · whitenedᵀ.
    leverages = np.einsum("rb,rb->r", whitened, whitened).astype(np.float64)

    frequencies = targets.sum(axis=1).astype(np.float64) / len(sample)
    variances = frequencies * (1 - frequencies)
    diagonal_terms = (1 - 2 * frequencies) * (targets @ leverages) + frequencies**2 * leverages.sum()
    statistics = np.square(targets @ whitened).sum(axis=1) - diagonal_terms
    statistics = np.divide(statistics, variances, out=np.zeros(len(variances)), where=variances > 0)
    hat_norm_squared = np.square(add_ridge(-ridge * (whitener @ whitener.T), 1)).sum()
    z_scores = statistics / np.sqrt(2 * max(hat_norm_squared - leverages @ leverages, 1e-6))
    return ClassEvidence(
        np.interp(z_scores, _Z_SCORE_RANGE, (0, 1)),
        np.interp(statistics / len(sample), _R_SQUARED_RANGE, (1, 0)),
    )

"""A ridge regression from φ to the labels, and its conversion to a posterior over label sets."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.methods.linalg import TridiagonalSolver, add_ridge
from oscmfh.methods.online.mesh.features import FeatureMap
from oscmfh.methods.online.mesh.label_set_distribution import (
    CACHED_BLOCK_ROWS,
    MAX_CORRELATED_CLASSES,
    LabelMoments,
    LabelSetDistribution,
)
from oscmfh.methods.online.mesh.statistics import SufficientStatistics
from oscmfh.methods.state import Schema, State

# The candidate ridge penalties, as multiples of the mean eigenvalue of the covariance.
RELATIVE_PENALTIES = np.logspace(-4, 3, 29)
_MAX_DEGREES_OF_FREEDOM_PER_SAMPLE = 0.7
# Keeps covariances invertible if labels are linearly dependent, like one-hot labels, or predicted exactly.
_JITTER = 1e-5
# The additional error variance of the class scores, per unit of label noise.
_NOISE_VARIANCE_SCALE = 0.5


class Predictor(State):
    """Predicts a sample's label set from the features of one modality.

    The logit of a label set is the sum of φ · weights over its classes, plus the set's entry in `offsets`.
    """

    saved_as = Schema(
        "mesh_predictor",
        {"feature_map": "feature_map", "census": "distribution", "weights": "weights", "offsets": "offsets"},
    )

    def __init__(
        self,
        feature_map: FeatureMap,
        distribution: LabelSetDistribution,
        weights: np.ndarray,
        offsets: np.ndarray,
    ) -> None:
        self.feature_map, self.distribution = feature_map, distribution
        self.weights, self.offsets = weights, offsets

    def predict_classes(self, features: Features) -> np.ndarray:
        """Return the marginals of the posterior over the support of `distribution`, as rows × classes."""
        scores, sets = self.feature_map(features) @ self.weights, self.distribution.matrix
        for block in iter_row_blocks(len(scores), CACHED_BLOCK_ROWS):
            logits = scores[block] @ sets.T
            logits += self.offsets
            logits -= logits.max(axis=1, keepdims=True)
            # np.exp is vectorised in float32. The lower bound avoids denormal numbers, which are slow.
            posterior = np.exp(logits.astype(np.float32).clip(min=-30)).astype(np.float64)
            scores[block] = posterior @ sets / posterior.sum(axis=1, keepdims=True)
        return scores


class RidgeFit(NamedTuple):
    """The centred class scores are (φ − mean) · weights. `error_covariance` is estimated out of sample."""

    weights: np.ndarray
    mean: np.ndarray
    error_covariance: np.ndarray


def fit_ridge(statistics: SufficientStatistics, class_columns: np.ndarray, moments: LabelMoments) -> RidgeFit:
    """Regress the observed labels in `class_columns`, which have these `moments`, on φ.

    Generalised cross-validation (GCV; Golub, Heath and Wahba, 1979) selects the penalty and estimates the
    error covariance. The covariance of φ is tridiagonalised once, so each penalty takes linear time.
    """
    sample_count = max(statistics.sample_count, 1)
    mean, scales, covariance = statistics.compute_scaled_covariance(len(statistics.feature_sum))
    solver = TridiagonalSolver(covariance)
    cross_covariance = statistics.class_sums[class_columns] / sample_count - np.outer(moments.mean, mean)
    targets = solver.rotate((cross_covariance * scales).T)
    is_diagonal = moments.covariance.ndim == 1
    variances = moments.covariance if is_diagonal else moments.covariance.diagonal()

    eigenvalues = solver.compute_eigenvalues()
    penalties = RELATIVE_PENALTIES * max(eigenvalues.mean(), 1e-12)
    degrees_of_freedom = 1 + (eigenvalues / (eigenvalues + penalties[:, None])).sum(axis=1)
    gcv_denominators = np.maximum(1 - degrees_of_freedom / sample_count, 1e-3) ** 2
    sampled = slice(None, None, 1 + len(class_columns) // MAX_CORRELATED_CLASSES)
    residuals = []
    for penalty in penalties:
        weights = solver.solve_rotated(penalty, targets[:, sampled])
        residuals.append(
            variances[sampled].sum() - np.sum(weights * (targets[:, sampled] + penalty * weights))
        )
    # Near interpolation the GCV score tends to 0 / 0, so those penalties are excluded.
    is_allowed = degrees_of_freedom <= _MAX_DEGREES_OF_FREEDOM_PER_SAMPLE * sample_count
    is_allowed[-1] = True
    best = np.argmin(np.where(is_allowed, residuals / gcv_denominators, np.inf))

    weights = solver.solve_rotated(penalties[best], targets)
    shifted_targets = targets + penalties[best] * weights
    explained = np.sum(weights * shifted_targets, axis=0) if is_diagonal else weights.T @ shifted_targets
    error_covariance = (moments.covariance - explained) / gcv_denominators[best]
    return RidgeFit(solver.unrotate(weights) * scales[:, None], mean, error_covariance)


def fit_discriminant(
    ridge_fit: RidgeFit,
    observed: LabelMoments,
    true: LabelMoments,
    attenuation: float,
    distribution: LabelSetDistribution,
    confidence: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and offsets of a `Predictor`, by linear discriminant analysis over label sets.

    If φ is Gaussian about a linear function of the labels l, then log p(l | s) = log p(l) + lᵀE⁻¹s −
    ½ lᵀ(E⁻¹ − C⁻¹)l for centred l and scores s, error covariance E and label covariance C. Co-occurrence and
    calibration therefore need no additional statistics. Label noise multiplies the scores by `attenuation`,
    which is P(observed | true) − P(observed | false), so they are divided by it first.
    """
    errors = true.covariance - (observed.covariance - ridge_fit.error_covariance) / attenuation**2
    noise_variance = _NOISE_VARIANCE_SCALE * (1 - attenuation)
    jitter = _JITTER + noise_variance * np.sum(true.mean * (1 - true.mean)) / max(len(true.mean), 1)
    sets = distribution.matrix
    if true.covariance.ndim == 1:
        variances = true.covariance + jitter
        precisions = 1 / np.clip(errors + jitter, _JITTER * variances, variances)
        weights = ridge_fit.weights * precisions
        quadratic_terms = sets @ ((precisions - 1 / variances) * (1 - 2 * true.mean))
    else:
        unexplained, axes = linalg.eigh(add_ridge(errors, jitter), add_ridge(true.covariance, jitter))
        precisions = 1 / np.clip(unexplained, max(_JITTER, noise_variance), 1)
        weights = ridge_fit.weights @ ((axes * precisions) @ axes.T)
        quadratic_terms = (sets @ axes - true.mean @ axes) ** 2 @ (precisions - 1)
    weights *= confidence / attenuation
    offsets = (
        np.log(distribution.weights) - confidence / 2 * quadratic_terms - sets @ (ridge_fit.mean @ weights)
    )
    return weights, offsets

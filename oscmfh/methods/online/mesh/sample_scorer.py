"""Class scores of arriving samples. They are computed on arrival because the features are not stored."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.online.mesh.features import BLOCK_ROWS
from oscmfh.methods.online.mesh.label_model import MAX_NOISE_MODEL_CLASSES
from oscmfh.methods.online.mesh.sample_records import SCORE_RESOLUTION
from oscmfh.methods.online.mesh.statistics import SufficientStatistics
from oscmfh.methods.state import Schema, State

# Above `MAX_NOISE_MODEL_CLASSES`, only a sample's highest scores are stored.
_TOP_SCORE_COUNT = 16
# The ridge penalty, as a multiple of one sample's total variance.
_RIDGE_PENALTY = 3.0
# The regression is refitted when a class count exceeds factor · previous count + margin.
_REFIT_FACTOR, _REFIT_MARGIN = 1.5, 10
_MAX_EXPLAINED_VARIANCE, _MAX_LEVERAGE = 0.9, 0.95


class _LinearRegression:
    """A ridge regression from one modality's linear features to the labels.

    It uses float32, which is twice as fast and sufficient: the penalty is large, and scores have two digits.
    """

    def __init__(self, statistics: SufficientStatistics, class_counts: np.ndarray) -> None:
        self._sample_count = count = max(statistics.sample_count, 1)
        self.prior = prior = class_counts / count
        self.mean, self._scales, covariance = statistics.compute_scaled_covariance(
            statistics.feature_map.linear_count, np.float32
        )
        total_variance = max(covariance.trace(dtype=np.float64), 1e-12)
        covariance[np.diag_indices(len(covariance))] += max(_RIDGE_PENALTY / count, 1e-5) * total_variance
        self._cholesky = linalg.cholesky(covariance, overwrite_a=True, check_finite=False)
        cross_covariance = statistics.class_sums[:, : len(self.mean)] / count - np.outer(prior, self.mean)
        whitened = self._whiten_rows((cross_covariance * self._scales).astype(np.float32))
        self.explained_variance = np.minimum(
            (whitened**2).sum(axis=1) / np.maximum(prior * (1 - prior), 1e-12), _MAX_EXPLAINED_VARIANCE
        )
        self.weights = linalg.blas.strsm(1, self._cholesky, whitened.T) * self._scales[:, None]

    def compute_leverages(self, linear: Features) -> np.ndarray:
        """Return the diagonal of the hat matrix for the rows of `linear`, as a column vector."""
        if isinstance(linear, np.ndarray):
            centred = np.subtract(linear, self.mean, out=np.empty(linear.shape, np.float32))
            centred *= self._scales.astype(np.float32)
            whitened = self._whiten_rows(centred)
        else:
            whitened = linear.astype(np.float32) @ self._whitener
            whitened -= self.mean.astype(np.float32) @ self._whitener
        leverages: np.ndarray = (np.einsum("ij,ij->i", whitened, whitened) + 1) / self._sample_count
        return leverages.clip(max=_MAX_LEVERAGE).reshape(-1, 1)

    def _whiten_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return rows · U⁻¹, where UᵀU is the regularised covariance. `rows` is overwritten."""
        return np.asarray(linalg.blas.strsm(1, self._cholesky, rows.T, trans_a=True, overwrite_b=True).T)

    @cached_property
    def _whitener(self) -> np.ndarray:
        """diag(scales) · U⁻¹. For sparse rows, this product is faster than a triangular solve."""
        inverse: np.ndarray = linalg.lapack.strtri(self._cholesky.T, lower=True)[0].T
        inverse *= self._scales.astype(np.float32)[:, None]
        return inverse


class SampleScorer(State):
    """The regressions of both modalities, combined per class as independent Gaussian measurements.

    `class_counts` is modalities × classes, at the time of the fit.
    """

    saved_as = Schema(
        "mesh_row_scorer",
        {
            "class_counts": "class_counts",
            "prior": "prior",
            "means": "means",
            "weights": "weights",
            "shares": "fusion_weights",
        },
        version=2,
    )

    def __init__(
        self, regressions: Sequence[_LinearRegression], class_counts: np.ndarray, prior: np.ndarray
    ) -> None:
        self.class_counts, self.prior = class_counts, prior
        self.means = [regression.mean for regression in regressions]
        self.weights = [regression.weights for regression in regressions]
        precisions = [1 / (1 - regression.explained_variance) for regression in regressions]
        self.fusion_weights = [precision / (sum(precisions) - 1) for precision in precisions]

    def is_stale(self, class_counts: np.ndarray) -> bool:
        """Return whether a class is new, or has grown past the refit threshold, since the last fit."""
        previous = pad_with_zeros(self.class_counts, *class_counts.shape)
        thresholds = np.where(previous > 0, _REFIT_FACTOR * previous + _REFIT_MARGIN, 0)
        return bool((class_counts > thresholds).any())


def score_samples(
    scorer: SampleScorer | None,
    statistics: Sequence[SufficientStatistics],
    class_counts: np.ndarray,
    features: Sequence[Features],
    masks: np.ndarray,
    labels: sparse.csr_array,
) -> tuple[SampleScorer, sparse.csr_array]:
    """Return the scorer for the next round, and the quantised out-of-sample class scores of new samples.

    `statistics` already include the labelled samples. `scorer` was fitted without them, and is used unless
    it is stale. After a refit, a sample with labels l, leverage h and score s gets the leave-one-out score
    (s − h · l) / (1 − h). A sample that has one modality gets that modality's score.
    """
    regressions: list[_LinearRegression] = []
    if scorer is None or scorer.is_stale(class_counts):
        prior = class_counts.sum(axis=0) / max(sum(modality.sample_count for modality in statistics), 1)
        regressions = list(map(_LinearRegression, statistics, class_counts, strict=True))
        scorer = SampleScorer(regressions, class_counts, prior)
    blocks = []
    for block in iter_row_blocks(labels.shape[0], BLOCK_ROWS):
        observed = labels[block]
        is_labelled = np.diff(observed.indptr) > 0
        is_complete = masks[block].all(axis=1, keepdims=True)
        scores = np.tile(scorer.prior, (observed.shape[0], 1))
        for modality, rows in enumerate(features):
            linear = statistics[modality].feature_map(rows[block], include_fourier=False).linear
            weights = scorer.weights[modality]
            deviations = linear @ weights - scorer.means[modality] @ weights
            if regressions and is_labelled.any():
                leverages = regressions[modality].compute_leverages(linear)
                leverages[~is_labelled] = 0
                targets = observed.toarray() - regressions[modality].prior
                deviations = (deviations - leverages * targets) / (1 - leverages)
            fusion_weights = np.where(
                is_complete, scorer.fusion_weights[modality], masks[block, modality, None]
            )
            scores += fusion_weights * deviations
        blocks.append(_quantize_scores(pad_with_zeros(scores, *observed.shape)))
    return scorer, sparse.vstack(blocks, format="csr")


def _quantize_scores(scores: np.ndarray) -> sparse.csr_array:
    if scores.shape[1] > MAX_NOISE_MODEL_CLASSES:
        thresholds = np.partition(scores, -_TOP_SCORE_COUNT, axis=1)[:, [-_TOP_SCORE_COUNT]]
        scores = np.where(scores > thresholds.clip(min=0), scores, 0)
        scores /= np.maximum(scores.sum(axis=1, keepdims=True), 1e-12).clip(max=1)
    return sparse.csr_array(np.rint(scores / SCORE_RESOLUTION).clip(-127, 127).astype(np.int8))

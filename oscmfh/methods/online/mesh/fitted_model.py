"""The label model and predictors, which are fitted to the training state when codes are requested."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from oscmfh.data.features import iter_row_blocks
from oscmfh.methods.online.mesh.codebook import Codebook
from oscmfh.methods.online.mesh.label_model import MAX_NOISE_MODEL_CLASSES, LabelModel, fit_label_model
from oscmfh.methods.online.mesh.label_set_distribution import LabelSetDistribution, compute_label_moments
from oscmfh.methods.online.mesh.predictor import Predictor, fit_discriminant, fit_ridge
from oscmfh.methods.online.mesh.row_hashing import find_unique_sets
from oscmfh.methods.online.mesh.sample_records import SampleRecords
from oscmfh.methods.online.mesh.statistics import SufficientStatistics
from oscmfh.methods.sharing import shared
from oscmfh.methods.state import Schema, State

_BLOCK_ROWS = 2048
_MIN_ATTENUATION = 0.2
_MIN_LABEL_MODEL_ROWS, _MAX_LABEL_MODEL_ROWS = 30, 3000


class FittedModel(State):
    """The fitted components that are independent of the code length.

    Attributes:
        class_columns: The label columns of the non-empty classes, sorted by class name. The other
            attributes index classes in this order.
        label_model: None if no sample needs it, or if too few labelled samples have class scores.
        distribution: The distribution of the estimated true label sets.
        predictors: One predictor per element of `statistics`, which is empty if only rows are to be encoded.
    """

    saved_as = Schema(
        "mesh_solution",
        {
            "classes": "class_columns",
            "label_model": "label_model",
            "census": "distribution",
            "predictors": "predictors",
        },
    )

    def __init__(
        self,
        statistics: Sequence[SufficientStatistics],
        records: SampleRecords,
        class_columns: np.ndarray,
        confidence: float,
    ) -> None:
        self.class_columns = class_columns
        self.label_model = _fit_label_model_to_subsample(records, class_columns)
        observed = records.labels[records.is_in_statistics][:, class_columns]
        labels, attenuation = self.estimate_labels(records)
        self.distribution = LabelSetDistribution.from_labels(labels)
        self.predictors = []
        for modality, modality_statistics in enumerate(statistics):
            mask = records.masks[records.is_in_statistics, modality]
            observed_moments = compute_label_moments(observed[mask])
            true_moments = compute_label_moments(labels[mask]) if self.noise_rate else observed_moments
            ridge_fit = fit_ridge(modality_statistics, class_columns, observed_moments)
            weights, offsets = fit_discriminant(
                ridge_fit, observed_moments, true_moments, attenuation, self.distribution, confidence
            )
            self.predictors.append(
                Predictor(modality_statistics.feature_map, self.distribution, weights, offsets)
            )

    @property
    def noise_rate(self) -> float:
        """The estimated fraction of true labels that were not observed, or 0 if no noise was detected."""
        return self.label_model.false_negative_rate if self.label_model else 0.0

    def encode_database(
        self, records: SampleRecords, codebook: Codebook, amplification: float | None = None
    ) -> np.ndarray:
        """Return packed codes of the observed labels, or of the label posterior for noisy or missing ones."""
        is_trusted = records.has_labels
        if self.noise_rate:
            is_trusted &= ~records.has_scores
        codes = np.empty((len(records), (codebook.bits + 7) // 8), np.uint8)
        sets, set_indices = shared(
            ("mesh sets", self, records),
            lambda: find_unique_sets(records.labels[is_trusted][:, self.class_columns]),
        )
        codes[is_trusted] = codebook.encode_sets(sets).take(set_indices, axis=0)
        for indices, _, probabilities in self._iter_posteriors(records, np.flatnonzero(~is_trusted)):
            codes[indices] = codebook.encode(probabilities, amplification)
        return codes

    def _iter_posteriors(
        self, records: SampleRecords, indices: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield `(indices, observed labels, posterior class probabilities)` for blocks of `indices`."""
        for block in iter_row_blocks(len(indices), _BLOCK_ROWS):
            scores, observed = records.to_dense(indices[block], self.class_columns)
            if self.label_model:
                yield indices[block], observed, self.label_model.compute_posterior(scores, observed)
            else:
                yield indices[block], observed, scores.clip(0, 1)

    def estimate_labels(self, records: SampleRecords) -> tuple[sparse.csr_array, float]:
        """Return the labelled samples' most probable labels, and P(observed | true) − P(observed | false)."""
        if not self.noise_rate:
            return records.labels[records.is_in_statistics][:, self.class_columns], 1.0
        blocks, true_positives, true_total, observed_total, entry_count = [], 0.0, 0.0, 0, 0
        for _, observed, posterior in self._iter_posteriors(
            records, np.flatnonzero(records.is_in_statistics)
        ):
            estimated = posterior > 0.5
            estimated[np.arange(len(estimated)), posterior.argmax(axis=1)] = True
            blocks.append(sparse.csr_array(estimated.view(np.uint8)))
            true_positives += np.vdot(posterior, observed)
            true_total += posterior.sum()
            observed_total += int(observed.sum())
            entry_count += observed.size
        false_positive_rate = (observed_total - true_positives) / (entry_count - true_total)
        attenuation = true_positives / true_total - false_positive_rate
        return sparse.vstack(blocks, format="csr"), max(float(attenuation), _MIN_ATTENUATION)


def _fit_label_model_to_subsample(records: SampleRecords, class_columns: np.ndarray) -> LabelModel | None:
    """Fit the label model to evenly spaced samples among those that have both labels and class scores."""
    indices = np.flatnonzero(records.has_labels & records.has_scores)
    if len(indices) < _MIN_LABEL_MODEL_ROWS or not 1 < len(class_columns) <= MAX_NOISE_MODEL_CLASSES:
        return None
    subsample = np.linspace(0, len(indices) - 1, min(len(indices), _MAX_LABEL_MODEL_ROWS)).round().astype(int)
    scores, observed = records.to_dense(indices[subsample], class_columns)
    return fit_label_model(scores, observed, unlabelled_fraction=float(np.mean(~records.has_labels)))

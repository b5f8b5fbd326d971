"""The training state of MESH, which is independent of the code length."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features
from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.online.mesh.features import FeatureMap
from oscmfh.methods.online.mesh.fitted_model import FittedModel
from oscmfh.methods.online.mesh.label_model import MAX_NOISE_MODEL_CLASSES
from oscmfh.methods.online.mesh.row_hashing import hash_features
from oscmfh.methods.online.mesh.sample_records import SampleRecords
from oscmfh.methods.online.mesh.sample_scorer import SampleScorer, score_samples
from oscmfh.methods.online.mesh.statistics import SufficientStatistics
from oscmfh.methods.state import Schema, State


@dataclass(eq=False)
class TrainingState(State):
    """The sufficient statistics of each modality, the sample records, and the most recent sample scorer.

    Every update returns a new object, so runs with different code lengths can share a state, and a failed
    update leaves it unchanged.
    """

    saved_as = Schema(
        "mesh_knowledge", {"sums": "statistics", "ledger": "record_segments", "scorer": "scorer"}
    )

    statistics: list[SufficientStatistics]
    record_segments: list[SampleRecords]
    scorer: SampleScorer | None = None

    @classmethod
    def create_empty(cls, feature_maps: Sequence[FeatureMap]) -> Self:
        statistics = [SufficientStatistics.create_empty(feature_map) for feature_map in feature_maps]
        return cls(statistics, [SampleRecords.create_empty()])

    @property
    def feature_maps(self) -> list[FeatureMap]:
        return [statistics.feature_map for statistics in self.statistics]

    @property
    def records(self) -> SampleRecords:
        """All sample records. Segments are concatenated lazily, so a round's cost is constant."""
        if len(self.record_segments) > 1:
            self.record_segments = [SampleRecords.concatenate(self.record_segments)]
        return self.record_segments[0]

    @property
    def has_samples(self) -> np.ndarray:
        """Whether any sample has each label."""
        return np.bincount(self.records.labels.indices, minlength=self.records.labels.shape[1]) > 0

    @cached_property
    def class_counts(self) -> np.ndarray:
        """The number of samples that have each modality and each label, as modalities × classes."""
        return self.records.count_labels()

    def add_samples(
        self, features: Sequence[Features], masks: np.ndarray, labels: sparse.csr_array, trust_labels: bool
    ) -> Self:
        """Return the state after one round. Each modality has a matrix in `features`, a column in `masks`."""
        is_labelled = np.diff(labels.indptr) > 0
        no_scores = sparse.csr_array(labels.shape, dtype=np.int8)
        segment = SampleRecords(labels, no_scores, hash_features(features, masks), is_labelled, masks)
        statistics = self._update_statistics(features, segment, sign=1)
        class_counts = segment.count_labels()
        class_counts += pad_with_zeros(self.class_counts, *class_counts.shape)

        scorer, is_scored = self.scorer, np.ones(len(is_labelled), bool)
        if trust_labels or labels.shape[1] > MAX_NOISE_MODEL_CLASSES:
            is_scored = ~is_labelled
        if is_scored.any() and class_counts.any():
            scored_features = [_select_rows(rows, is_scored) for rows in features]
            scorer, scores = score_samples(
                scorer, statistics, class_counts, scored_features, masks[is_scored], labels[is_scored]
            )
            scores = sparse.eye_array(len(is_scored), dtype=np.int8, format="csr")[:, is_scored] @ scores
            segment = replace(segment, scores=scores.sorted_indices())

        updated = type(self)(statistics, [*self.record_segments, segment], scorer)
        updated.class_counts = class_counts
        return updated

    def remove_samples(self, indices: np.ndarray, features: Sequence[Features]) -> Self:
        """Return the state without the samples at `indices`, and without the scorer fitted to them."""
        statistics = self._update_statistics(features, self.records.select_rows(indices), sign=-1)
        retained_indices = np.delete(np.arange(len(self.records)), indices)
        return type(self)(statistics, [self.records.select_rows(retained_indices)])

    def merge(self, other: TrainingState, columns: np.ndarray, class_count: int) -> Self:
        """Return the state with the samples of `other` appended. Its class c becomes class `columns[c]`."""
        statistics = [
            left.merge(right, columns, class_count)
            for left, right in zip(self.statistics, other.statistics, strict=True)
        ]
        appended = other.records.remap_classes(np.arange(len(columns)), columns, class_count)
        return type(self)(statistics, [self.records, appended])

    def remap_classes(self, old_columns: np.ndarray, new_columns: np.ndarray, class_count: int) -> Self:
        """Return a copy with `class_count` classes, in which only `old_columns` remain, at `new_columns`."""
        mapping = old_columns, new_columns, class_count
        statistics = [previous.remap_classes(*mapping) for previous in self.statistics]
        return type(self)(statistics, [self.records.remap_classes(*mapping)])

    def fit_model(self, class_columns: np.ndarray, confidence: float) -> FittedModel:
        """Return the model over the classes in `class_columns`. The result is cached."""
        key = (class_columns.tobytes(), confidence)
        if key not in self._fitted_models:
            self._fitted_models[key] = FittedModel(self.statistics, self.records, class_columns, confidence)
        return self._fitted_models[key]

    def _update_statistics(
        self, features: Sequence[Features], records: SampleRecords, sign: int
    ) -> list[SufficientStatistics]:
        return [
            previous.add_samples(_select_rows(rows, mask), records.labels[mask], sign)
            for previous, rows, mask in zip(self.statistics, features, records.statistics_masks, strict=True)
        ]

    @cached_property
    def _fitted_models(self) -> dict[tuple[bytes, float], FittedModel]:
        return {}

    def _serialize_state(self) -> dict[str, Any]:
        return super()._serialize_state() | {"ledger": self.records}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        super()._restore_state(saved | {"ledger": [saved["ledger"]]})


def _select_rows(rows: Features, mask: np.ndarray) -> Features:
    return rows if mask.all() else rows[np.flatnonzero(mask)]

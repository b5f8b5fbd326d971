"""The in-memory state of an index, and the predictions that are derived from it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.index.calibration_captions import CALIBRATION_CAPTIONS
from oscmfh.index.cca import MAX_DEFERRED_FRACTION, MIN_ROWS_TO_DEFER
from oscmfh.index.class_evidence import estimate_class_evidence
from oscmfh.index.items import HAS_MODALITY, TRAINED, ItemTable
from oscmfh.index.label_store import LabelStore, scatter_rows
from oscmfh.index.model_adapter import ModelAdapter
from oscmfh.index.pseudo_labels import (
    PseudoLabels,
    TopClassScores,
    fit_sketch_classifier,
    make_sketch_predictor,
)
from oscmfh.index.similarity import SketchSimilarity
from oscmfh.index.sketches import SketchStore
from oscmfh.methods.base import Linear, get_modality_index
from oscmfh.methods.parts.classes import ClassRegistry
from oscmfh.methods.state import Schema, State
from oscmfh.utils.errors import InputError

if TYPE_CHECKING:
    from oscmfh.encoders.encoder import Encoder

BLOCK_ROWS = 1024


class IndexState(State):
    """The contents of an index file.

    Attributes:
        similarity: The sketches, or None if the index has none.
        top_scores: The substitute for sketches in an index without them.
        feature_counts: By modality index, from the first item with that modality.
        headings: By modality index, the column headings of the first data frame that had any.
        encoder_info: The name and fingerprint of the pretrained encoder, if any.
        is_consistent: False during a modification, and so after an interrupted one.
    """

    saved_as = Schema(
        "index",
        {
            "learner": "model",
            "items": "items",
            "labels": "labels",
            "widths": "feature_counts",
            "likeness": "similarity",
            "kept_scores": "top_scores",
            "encoder": "encoder_info",
            "headings": "headings",
        },
        cache={
            "guesses": "_pseudo_labels",
            "class_evidence": "_class_evidence",
            "label_change_counts": "_label_change_counts",
        },
        version=2,
    )
    is_consistent = True

    def __init__(self, model: ModelAdapter, similarity: SketchSimilarity | None) -> None:
        self.model, self.similarity = model, similarity
        self.items, self.labels = ItemTable([], np.zeros(0, np.uint8)), LabelStore()
        self.feature_counts: dict[int, int] = {}
        self.top_scores = TopClassScores()
        self.encoder_info: dict[str, str] | None = None
        self.headings: dict[int, tuple[str, ...]] = {}
        self._pseudo_labels: PseudoLabels | None = None
        self._class_evidence: dict[int, np.ndarray] | None = None
        # Per class, the number of labels that have been added or removed since the predictions were fitted.
        self._label_change_counts: np.ndarray | None = None

    def set_encoder(self, encoder: Encoder) -> None:
        """Configure an empty index for the features of `encoder`."""
        self.encoder_info = {"name": encoder.name, "fingerprint": encoder.fingerprint}
        self.feature_counts = {
            get_modality_index(name): encoder.get_feature_count(name) for name in encoder.modalities
        }
        if self.similarity and len(encoder.modalities) == 2:
            self.similarity.shared_space = True
            self.similarity.create_stores(self.feature_counts)
            vectors = self.similarity.sketches[1].rotate_features(encoder.encode_texts(CALIBRATION_CAPTIONS))
            self.similarity.prior_means[1] = vectors.mean(axis=0)

    def merge_feature_counts(self, features: dict[int, Features]) -> dict[int, int]:
        """Return the feature counts after adding `features`, or raise InputError if they are inconsistent."""
        counts = self.feature_counts | {modality: rows.shape[1] for modality, rows in features.items()}
        if not (self.similarity and self.similarity.shared_space):
            return counts
        if len(set(counts.values())) > 1:
            raise InputError(
                f"image rows have {counts[0]:,} features and text rows {counts[1]:,}, so they do not share "
                "a space; create the index without shared_space"
            )
        return dict.fromkeys((0, 1), max(counts.values()))

    def extend_classes(self, classes: ClassRegistry) -> None:
        """Replace the class registry with `classes`, of which it must be a prefix."""
        if len(classes.names) > len(self.model.classes.names):
            self.invalidate_predictions()
        self.model.extend_classes(classes)
        self.labels.sets.resize(self.labels.sets.shape[0], len(classes.names))

    def get_training_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the model's rows for the trained items at `indices`."""
        rows: np.ndarray = self.model.get_item_rows()[self.items.compute_rows(TRAINED)[indices]]
        return rows

    def get_training_labels(self, indices: np.ndarray) -> sparse.csr_array:
        """Return the training labels of the items at `indices`, or for untrained items the current ones."""
        trained = np.flatnonzero(self.items.has_flags(TRAINED, indices))
        changes = self.model.label_changes[self.get_training_rows(indices[trained])]
        return self.labels.get_labels(indices).astype(np.int8) - scatter_rows(changes, trained, len(indices))

    def has_trained_label(self) -> np.ndarray:
        return self.labels.match_classes(self.model.class_counts > 0)

    def record_label_changes(self, changes: sparse.csr_array) -> bool:
        """Count labels that are added or removed, and return whether the predictions remain valid."""
        if not changes.nnz:
            return True
        counts = np.bincount(changes.indices, minlength=changes.shape[1])
        if self._label_change_counts is not None:
            counts += self._label_change_counts
        self._label_change_counts = counts
        is_large = self.model.row_count >= MIN_ROWS_TO_DEFER
        if is_large and (counts <= MAX_DEFERRED_FRACTION * self.model.class_counts).all():
            return True
        self.invalidate_predictions()
        return False

    def retain_pseudo_labels(self, row_mask: np.ndarray) -> None:
        """Delete the pseudo-labels outside `row_mask`, which has one element per pseudo-labelled item."""
        if self._pseudo_labels is not None:
            self._pseudo_labels.retain_rows(row_mask[: len(self._pseudo_labels)])

    def invalidate_item_caches(self) -> None:
        for name in ("pseudo_labelled_indices", "codes"):
            vars(self).pop(name, None)

    def invalidate_predictions(self) -> None:
        """Discard everything that was fitted to the labels."""
        self.model.invalidate_deferred_fit()
        self._pseudo_labels = self._class_evidence = self._label_change_counts = None
        self._classifiers.clear()
        self.invalidate_item_caches()

    @contextmanager
    def mark_inconsistent(self) -> Iterator[None]:
        """Clear `is_consistent` for the block. An exception leaves it cleared."""
        self.is_consistent = False
        yield
        self.is_consistent = True

    def prepare_save(self) -> None:
        """Compute the saved caches, so that readers need not."""
        self.model.discarded_row_count = 0
        if self.similarity:
            self.similarity.solve_cca()
            for modality in self.similarity.sketches if self.model.has_trained_classes else ():
                self.get_class_weights(modality)
        if self.model.is_trained:
            self.model.method.hash_functions()
            self.get_pseudo_labels()

    def get_pseudo_labels(self) -> PseudoLabels:
        """Return the predicted labels and codes of the items at `pseudo_labelled_indices`."""
        # The cache is detached during the update, so that an interruption cannot leave a partial one.
        pseudo_labels, self._pseudo_labels = self._pseudo_labels or PseudoLabels(self.model.method.bits), None
        indices = self.pseudo_labelled_indices[len(pseudo_labels) :]
        if len(indices):
            predict_scores = self._make_predictor()
            for block in iter_row_blocks(len(indices), BLOCK_ROWS):
                pseudo_labels.append_rows(predict_scores(indices[block]), self.model)
        self._pseudo_labels = pseudo_labels
        return pseudo_labels

    def get_class_weights(self, modality: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's weight, and the offset to subtract from its probability, for such a query."""
        self._class_evidence = self._class_evidence or {}
        if modality not in self._class_evidence:
            sketches, rows, labels = self._get_labelled_sketches(modality)
            self._class_evidence[modality] = (
                np.array(estimate_class_evidence(sketches, rows, labels))
                if len(rows)
                else np.repeat([[1.0], [0.0]], labels.shape[1], axis=1)  # Nothing contradicts the model.
            )
        weights, prior_fractions = self._class_evidence[modality]
        priors = self.model.class_counts / self.model.row_count
        return weights * self.model.compute_label_agreement(), prior_fractions * priors

    @cached_property
    def pseudo_labelled_indices(self) -> np.ndarray:
        return np.flatnonzero(~self.has_trained_label())

    @cached_property
    def codes(self) -> np.ndarray:
        """The packed code of every item."""
        learned_codes, is_current = self.model.method.database_codes(), self.items.has_flags(TRAINED)
        rows = self.model.get_item_rows()
        codes = np.empty((len(self.items), learned_codes.shape[1]), np.uint8)
        codes[is_current] = learned_codes[rows]
        is_current[np.flatnonzero(is_current)] = np.diff(self.model.label_changes.indptr)[rows] == 0
        codes[self.pseudo_labelled_indices] = self.get_pseudo_labels().codes.array
        labelled = np.flatnonzero(self.has_trained_label() & ~is_current)
        sets, inverse = np.unique(self.labels.set_indices[labelled], return_inverse=True)
        set_codes = np.empty((len(sets), codes.shape[1]), np.uint8)
        for block in iter_row_blocks(len(sets), BLOCK_ROWS):
            set_codes[block] = self.model.encode_scores(self.labels.sets[sets[block]].toarray())
        codes[labelled] = set_codes[inverse]
        return codes

    def _make_predictor(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from item indices to their scores for the trained classes."""
        class_mask = self.model.class_counts > 0
        if self.similarity:
            return make_sketch_predictor(
                self.items, self.similarity.sketches, self._get_classifier, class_mask
            )
        score_rows = np.arange(len(self.items)) - self.items.compute_rows(TRAINED)

        def get_stored_scores(indices: np.ndarray) -> np.ndarray:
            is_trained, scores = (
                self.items.has_flags(TRAINED, indices),
                np.zeros((len(indices), len(class_mask))),
            )
            scores[~is_trained] = self.top_scores.get_scores(
                score_rows[indices[~is_trained]], len(class_mask)
            )
            if is_trained.any():  # These were relabelled, and have no stored scores.
                scores[is_trained] = self.get_training_labels(indices[is_trained]).toarray()
            return np.where(class_mask, scores, 0)

        return get_stored_scores

    def _get_classifier(self, modality: int) -> Linear | None:
        """Return the classifier of the sketches of `modality`, or None if no labelled item has one."""
        if modality not in self._classifiers:
            sketches, rows, labels = self._get_labelled_sketches(modality)
            self._classifiers[modality] = fit_sketch_classifier(sketches, rows, labels) if len(rows) else None
        return self._classifiers[modality]

    def _get_labelled_sketches(self, modality: int) -> tuple[SketchStore, np.ndarray, sparse.csr_array]:
        """Return the sketches of `modality`, their rows with a trained label, and those rows' labels."""
        assert self.similarity is not None
        indices = np.flatnonzero(self.items.has_flags(HAS_MODALITY[modality]))
        rows = np.flatnonzero(self.has_trained_label()[indices])
        return self.similarity.sketches[modality], rows, self.labels.get_labels(indices[rows])

    @cached_property
    def _classifiers(self) -> dict[int, Linear | None]:
        return {}

    def _get_derived_attributes(self) -> Iterable[str]:
        return ["is_consistent"]

"""Predicted labels and codes of the items that have no label of a trained class."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.index.cca import make_ridge_solver
from oscmfh.index.items import HAS_MODALITY, ItemTable
from oscmfh.index.label_store import LabelStore
from oscmfh.index.model_adapter import ModelAdapter
from oscmfh.index.sketches import SketchStore, sample_labelled_rows
from oscmfh.methods.base import Linear
from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.state import Schema, State
from oscmfh.utils.threads import blas_threads

# An item without a sketch stores this many of its largest class scores, at four bytes each.
_STORED_SCORE_COUNT = 12
_MAX_STORED_SCORE = 1e4  # Within the range of float16.
# A class is predicted if its score is at least this fraction of the item's largest score.
_RELATIVE_THRESHOLD = 0.25
# A classifier is fitted on an evenly spaced sample of the labelled sketches, plus some rows of every class.
_SAMPLE_SIZE, _ROWS_PER_CLASS = 16_384, 16
_RIDGE_FACTOR = 0.5
_BLOCK_ROWS = 2048


@blas_threads(1)
def fit_sketch_classifier(sketches: SketchStore, rows: np.ndarray, labels: sparse.csr_array) -> Linear:
    """Fit a ridge regression from the reconstructed vectors of `rows` to their binary `labels`."""
    sample = sample_labelled_rows(labels, _SAMPLE_SIZE, _ROWS_PER_CLASS)
    rows, targets = rows[sample], labels[sample].astype(np.float32)
    blocks = list(iter_row_blocks(len(rows), _BLOCK_ROWS))
    totals = [sketches.reconstruct_vectors(rows[block]).sum(axis=0, dtype=np.float64) for block in blocks]
    mean = np.sum(totals, axis=0) / len(rows)
    scatter = np.zeros((sketches.bits, sketches.bits))
    cross_product = np.zeros((targets.shape[1], sketches.bits))
    for block in blocks:
        centred = sketches.reconstruct_vectors(rows[block]) - mean.astype(np.float32)
        scatter += centred.T @ centred
        cross_product += targets[block].T @ centred
    weights = make_ridge_solver(scatter, len(rows), _RIDGE_FACTOR).solve(cross_product.T)
    return Linear(weights.astype(np.float32), mean, -targets.mean(axis=0))


def make_sketch_predictor(
    items: ItemTable,
    sketches: dict[int, SketchStore],
    get_classifier: Callable[[int], Linear | None],
    class_mask: np.ndarray,
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from item indices to the probabilities of the classes in `class_mask`."""
    sketch_rows = [items.compute_rows(flag) for flag in HAS_MODALITY]

    def predict_probabilities(indices: np.ndarray) -> np.ndarray:
        scores = np.zeros((len(indices), len(class_mask)), np.float32)
        modality_counts = np.zeros(len(indices), np.float32)
        for modality, store in sketches.items():
            present = np.flatnonzero(items.has_flags(HAS_MODALITY[modality], indices))
            if len(present) and (classifier := get_classifier(modality)):
                scores[present] += classifier(
                    store.reconstruct_vectors(sketch_rows[modality][indices[present]])
                )
                modality_counts[present] += 1
        return _sharpen_scores(np.where(class_mask, scores / np.maximum(modality_counts, 1)[:, None], 0))

    return predict_probabilities


def _sharpen_scores(scores: np.ndarray) -> np.ndarray:
    """Convert ridge scores, which are too flat, to probabilities: cube them, and restore each row's sum."""
    scores = scores.clip(0, 1)
    cubes: np.ndarray = scores * scores * scores
    cubes *= scores.sum(axis=1, keepdims=True) / (cubes.sum(axis=1, keepdims=True) + 1e-30)
    np.minimum(cubes, 1, out=cubes)
    return cubes


class PseudoLabels(State):
    """A predicted label set and a code per pseudo-labelled item, in item order."""

    saved_as = Schema("guesses", {"labels": "labels", "codes": "codes"})

    def __init__(self, bits: int) -> None:
        self.labels = LabelStore()
        self.codes = RowBuffer(np.zeros((0, (bits + 7) // 8), np.uint8))

    def __len__(self) -> int:
        return len(self.labels)

    def append_rows(self, scores: np.ndarray, model: ModelAdapter) -> None:
        """Append items, given their `scores` over the index's classes."""
        thresholds = _RELATIVE_THRESHOLD * scores.max(axis=1, keepdims=True, initial=0)
        self.labels.append_rows(sparse.csr_array((scores >= thresholds) & (scores > 0), dtype=np.uint8))
        self.codes.append(model.encode_scores(scores))

    def retain_rows(self, row_mask: np.ndarray) -> None:
        self.labels.retain_rows(row_mask)
        self.codes = RowBuffer(self.codes.array[row_mask])


class TopClassScores(State):
    """The largest class scores of each untrained item at insertion, in an index without sketches."""

    saved_as = Schema("kept_scores", {"classes": "_classes", "scores": "_scores"})

    def __init__(self) -> None:
        self._classes = RowBuffer(np.zeros((0, _STORED_SCORE_COUNT), np.uint16))
        self._scores = RowBuffer(np.zeros((0, _STORED_SCORE_COUNT), np.float16))

    def append_items(self, features: dict[int, Features], model: ModelAdapter) -> None:
        """Append the class scores of `features`, averaged over the modalities."""
        for block in iter_row_blocks(next(iter(features.values())).shape[0], _BLOCK_ROWS):
            scores = np.zeros((block.stop - block.start, len(model.class_counts)))
            if model.has_trained_classes:
                for modality, rows in features.items():
                    scores += model.predict_scores(rows[block], modality) / len(features)
            self._append_scores(scores)

    def _append_scores(self, scores: np.ndarray) -> None:
        classes = np.argsort(-scores, axis=1)[:, :_STORED_SCORE_COUNT]
        values = np.take_along_axis(scores, classes, axis=1).clip(-_MAX_STORED_SCORE, _MAX_STORED_SCORE)
        padding = ((0, 0), (0, _STORED_SCORE_COUNT - classes.shape[1]))
        self._classes.append(np.pad(classes, padding))
        self._scores.append(np.pad(values, padding))

    def get_scores(self, rows: np.ndarray, class_count: int) -> np.ndarray:
        """Return the dense scores of `rows`, with 0 for those that are not stored."""
        scores = np.zeros((len(rows), max(class_count, 1)))
        np.add.at(
            scores, (np.arange(len(rows))[:, None], self._classes.array[rows]), self._scores.array[rows]
        )
        return scores[:, :class_count]

    def retain_rows(self, row_mask: np.ndarray) -> None:
        self._classes = RowBuffer(self._classes.array[row_mask])
        self._scores = RowBuffer(self._scores.array[row_mask])

    def retain_classes(self, class_mask: np.ndarray) -> None:
        """Delete the scores of the classes outside `class_mask`, and renumber the others."""
        classes = self._classes.array
        is_deleted = ~class_mask[classes]
        classes[:] = np.where(is_deleted, 0, np.cumsum(class_mask)[classes] - 1)
        self._scores.array[is_deleted] = 0

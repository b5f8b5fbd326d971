"""The adapter between an index's classes, items and feature units, and those of its hashing model."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, cast

import numpy as np
from scipy import sparse

from oscmfh.data.features import MODALITIES, Features, FeaturesLike, Modality, iter_row_blocks, to_memory
from oscmfh.data.labels import ClassName, Labels
from oscmfh.data.preprocessing import FeatureScaler, ScalingMode
from oscmfh.index.label_store import scatter_rows
from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.base import LabelCoder, get_modality_index
from oscmfh.methods.online.mesh import MESH
from oscmfh.methods.parts.classes import ClassRegistry
from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.registry import make_method
from oscmfh.methods.state import Schema, State
from oscmfh.utils.errors import InputError

# A method receives labels as a dense matrix, so MESH is trained on at most this many cells at a time.
_MAX_LABEL_CELLS = 1 << 25
# A batch with more feature values is trained in several rounds, so that it need not fit in memory.
_MAX_FEATURE_VALUES = 1 << 26


def make_index_method(name: str, bits: int, parameters: dict[str, object]) -> LabelCoder:
    """Create an untrained method, or raise InputError if an index cannot use it."""
    method = make_method(name, bits=bits, **parameters)
    if isinstance(method, MESH) and "trust_labels" not in parameters:
        # To model label noise, MESH would store class scores per row, and unlearning would not be exact.
        method = make_method(name, bits=bits, trust_labels=True, **parameters)
    if not isinstance(method, LabelCoder):
        raise InputError(f"{method.about.title} cannot refresh codes without features; use mesh or oscmfh")
    return method


class _ScaledMethod:
    """A proxy for a method that was trained on scaled features. It encodes unscaled features."""

    def __init__(self, method: LabelCoder, scaler: FeatureScaler) -> None:
        self._method, self._scaler = method, scaler

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` looks up attributes before `_method` is set.
            raise AttributeError(name)
        return getattr(self._method, name)

    def encode(self, features: FeaturesLike, modality: Modality) -> np.ndarray:
        return self._method.encode(self._scale_features(features, modality), modality)

    def encode_items(self, features: FeaturesLike, modality: Modality) -> np.ndarray:
        return self._method.encode_items(self._scale_features(features, modality), modality)

    def _scale_features(self, features: FeaturesLike, modality: Modality) -> Features:
        return self._scaler.apply(
            self._method.checked_features(features, modality), get_modality_index(modality)
        )


class ModelAdapter(State):
    """The hashing model, and the mapping from the index's classes and items to the model's.

    Attributes:
        classes: The classes of all items. The model knows only those of its training rows.
        class_counts: The number of training rows per class.
        row_has_item: For each training row, whether its item is still in the index.
        label_changes: Per training row, its item's current labels minus those that it was trained with.
        is_refit_deferred: Whether the model's hash functions omit its latest rows.
        projections: One projection per modality of the first training rows, if the model has no checksums for
            them. Only a migration creates them.
        discarded_row_count: The number of feature rows that the file holds and that loading discarded.
    """

    saved_as = Schema(
        "index_learner",
        {
            "method": "method",
            "scaling": "scaler",
            "classes": "classes",
            "rows_by_class": "class_counts",
            "row_is_held": "row_has_item",
            "old_fingerprints": "projections",
            "label_changes": "label_changes",
            "is_refit_deferred": "is_refit_deferred",
        },
        version=2,
    )
    discarded_row_count = 0

    def __init__(self, method: LabelCoder, scaling_mode: ScalingMode) -> None:
        if scaling_mode == "auto" and isinstance(method, MESH):
            scaling_mode = "as-is"  # "auto" only changes the units, to which MESH is invariant.
        self.method, self.scaler, self.classes = method, FeatureScaler(scaling_mode), ClassRegistry()
        self.class_counts = np.zeros(0, np.int64)
        self.row_has_item = RowBuffer(np.zeros(0, bool))
        self.projections = np.zeros((0, 2), np.float32)
        self.label_changes = sparse.csr_array((0, 0), dtype=np.int8)
        self.is_refit_deferred = False

    @property
    def is_trained(self) -> bool:
        return bool(self.method.rounds_)

    @property
    def has_trained_classes(self) -> bool:
        """False before training, and after the last item of every trained class has been removed."""
        return bool(self.class_counts.any())

    @property
    def row_count(self) -> int:
        return len(self.row_has_item.array)

    @property
    def can_unlearn(self) -> bool:
        return isinstance(self.method, MESH)

    @property
    def can_defer_refit(self) -> bool:
        return isinstance(self.method, MESH)

    @property
    def anchor_count(self) -> int:
        """The number of feature rows in the saved file."""
        return self.discarded_row_count + (self.method.kept_rows if isinstance(self.method, MESH) else 0)

    def get_public_method(self) -> LabelCoder:
        """Return the method, wrapped if necessary so that `encode` takes unscaled features."""
        if self.scaler.is_identity or not self.is_trained:
            return self.method
        return cast(LabelCoder, _ScaledMethod(self.method, self.scaler))

    def extend_classes(self, classes: ClassRegistry) -> None:
        """Replace the class registry with `classes`, of which it must be a prefix."""
        self.classes, self.class_counts = classes, pad_with_zeros(self.class_counts, len(classes.names))
        self.label_changes.resize(self.row_count, len(classes.names))

    def train_round(
        self, image: Features, text: Features, labels: sparse.csr_array, defer_refit: bool
    ) -> None:
        """Train on one chunk. The columns of `labels` are the index's classes.

        With `defer_refit`, only the statistics are updated, until `invalidate_deferred_fit` is called.
        """
        scaler, block_size = self.scaler, _MAX_FEATURE_VALUES // (image.shape[1] + text.shape[1])
        if not self.is_trained:
            scaler = FeatureScaler.fit(scaler.mode, image[:block_size], text[:block_size])
        counts = labels.sum(axis=0, dtype=np.int64)
        names: list[ClassName] | None = None
        if self.classes.are_named:
            names = [self.classes.names[column] for column in np.flatnonzero(counts)]
            labels = labels[:, np.flatnonzero(counts)]
        row_count = labels.shape[0]
        if isinstance(self.method, MESH):  # Its result does not depend on how a chunk is split.
            block_size = min(block_size, _MAX_LABEL_CELLS // len(counts))
        for block in iter_row_blocks(row_count, block_size):
            scaled = scaler.apply(image[block], 0), scaler.apply(text[block], 1)
            with cast(MESH, self.method).defer_refit() if defer_refit else nullcontext():
                self.method.partial_fit(*scaled, Labels(labels[block], names))
        self.scaler, self.class_counts = scaler, self.class_counts + counts
        self.row_has_item.append(np.ones(row_count, bool))
        self.label_changes.resize(self.row_count, len(counts))
        self.is_refit_deferred = defer_refit

    def invalidate_deferred_fit(self) -> None:
        if self.is_refit_deferred:
            cast(MESH, self.method).invalidate_fit()
            self.is_refit_deferred = False

    def record_label_changes(self, rows: np.ndarray, changes: sparse.csr_array) -> None:
        """Record that the items of the training `rows` were relabelled without training."""
        self.label_changes = self.label_changes + scatter_rows(changes, rows, self.row_count)

    def compute_label_agreement(self) -> np.ndarray:
        """Return max(1 − outdated labels / training rows, 0) per class, and 0 for an untrained class."""
        outdated_counts = np.bincount(self.label_changes.indices, minlength=len(self.class_counts))
        agreement: np.ndarray = (self.class_counts - outdated_counts).clip(0) / self.class_counts.clip(1)
        return agreement

    def match_features(self, rows: np.ndarray, features: dict[int, Features]) -> np.ndarray:
        """Return a mask of the training `rows` that were trained with the corresponding `features`."""
        assert isinstance(self.method, MESH)
        is_match = self.method.are_own_features(rows, *self._scale_pairs(features))
        projected = np.flatnonzero(rows < len(self.projections))
        for modality, values in features.items():
            projections = values[projected] @ np.cos(np.arange(values.shape[1]) ** 2.0)
            errors = np.abs(projections - self.projections[rows[projected], modality])
            is_match[projected] &= errors <= 1e-6 * abs(values[projected]).sum(axis=1)
        return is_match

    def unlearn_rows(self, rows: np.ndarray, features: dict[int, Features], labels: sparse.csr_array) -> None:
        """Delete the training `rows`, which must be detached, from the model."""
        assert isinstance(self.method, MESH)
        self.method.unlearn(rows, *self._scale_pairs(features))
        self.class_counts = self.class_counts - labels.sum(axis=0, dtype=np.int64)
        self.label_changes = self.label_changes[np.delete(np.arange(self.row_count), rows)]
        self.row_has_item = RowBuffer(np.delete(self.row_has_item.array, rows))
        self.projections = np.delete(self.projections, rows[rows < len(self.projections)], axis=0)

    def get_item_rows(self) -> np.ndarray:
        """Return the training row of each trained item, in item order."""
        return np.flatnonzero(self.row_has_item.array)

    def detach_rows(self, rows: np.ndarray) -> None:
        """Record that the items of the training `rows` have been removed."""
        self.row_has_item.array[rows] = False
        self.projections[rows[rows < len(self.projections)]] = 0

    def delete_unused_classes(self, is_used: np.ndarray) -> np.ndarray:
        """Delete the classes outside `is_used`, and return a mask of the retained columns.

        The columns of an unnamed label matrix are always retained.
        """
        names, model_names = self.classes.names, self.method.classes_.names
        unused = {names[column] for column in np.flatnonzero(~is_used)}
        if self.classes.are_named:
            deleted = [name for name in model_names if name in unused]
        else:
            deleted = [names[column] for column in np.flatnonzero(~is_used & (self.class_counts > 0))]
        if deleted and isinstance(self.method, MESH):
            self.method.forget_classes(deleted)
        elif self.classes.are_named:
            # Other methods cannot delete a class, so it is anonymised. No user's label ends in a space.
            model_names[:] = [f"{n} " if name in unused else name for n, name in enumerate(model_names)]
        is_retained = is_used if self.classes.are_named else np.ones(len(names), bool)
        self.classes.names = [names[column] for column in np.flatnonzero(is_retained)]
        self.class_counts = np.where(is_used, self.class_counts, 0)[is_retained]
        if not is_used.all():
            self.label_changes.data *= is_used[self.label_changes.indices]
            self.label_changes.eliminate_zeros()
            self.label_changes = self.label_changes[:, np.flatnonzero(is_retained)]
        return is_retained

    def encode_queries(self, features: Features, modality: int) -> np.ndarray:
        return self.method.encode(self.scaler.apply(features, modality), MODALITIES[modality])

    def predict_scores(self, features: Features, modality: int) -> np.ndarray:
        """Return estimates of the binary labels, of shape (rows, the index's classes)."""
        index_columns, model_columns = self._match_columns()
        scores = np.zeros((features.shape[0], len(self.class_counts)))
        rows = self.method.as_declared(self.scaler.apply(features, modality))
        scores[:, index_columns] = self.method.class_scores(rows, modality)[:, model_columns]
        return scores

    def encode_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the packed codes for labels or class `scores` over the index's classes."""
        index_columns, model_columns = self._match_columns()
        model_scores = np.zeros((len(scores), len(self.method.classes_.names)))
        model_scores[:, model_columns] = scores[:, index_columns]
        return self.method.codes_of_scores(model_scores)

    def _match_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns of the trained classes in the index and in the model."""
        index_columns, model_names = np.flatnonzero(self.class_counts), self.method.classes_.names
        if model_names == self.classes.names:
            return index_columns, index_columns
        column_by_name = {name: column for column, name in enumerate(model_names)}
        names = (self.classes.names[column] for column in index_columns.tolist())
        return index_columns, np.array([column_by_name[name] for name in names], np.int64)

    def _scale_pairs(self, features: dict[int, Features]) -> list[Features]:
        return [self.scaler.apply(to_memory(features[modality]), modality) for modality in (0, 1)]

    def _serialize_state(self) -> dict[str, Any]:
        return super()._serialize_state() | {"scaling": dict(vars(self.scaler))}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        super()._restore_state(saved | {"scaling": FeatureScaler(**saved["scaling"])})

    def _get_derived_attributes(self) -> Iterable[str]:
        return ["discarded_row_count"]

"""MESH: mergeable-statistics hashing. docs/mesh.md describes the method and its results.

A round updates the `TrainingState`: additive sufficient statistics, and a short record of each sample.
Everything else is computed from that state when codes are requested: the `FittedModel`, which is independent
of the code length, then the `Codebook` for database codes and a `QueryEncoder` for each modality.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from oscmfh.data.chunk import Chunk
from oscmfh.data.features import Features, iter_row_blocks, to_sparse
from oscmfh.data.labels import ClassName, Labels, match_unicode_forms, sort_class_names
from oscmfh.methods.base import About, Basis, HashFunction, LabelCoder
from oscmfh.methods.online.mesh.anchor_features import AnchorFeatures
from oscmfh.methods.online.mesh.codebook import ENCODED_AMPLIFICATION, MIXED_AMPLIFICATION, Codebook
from oscmfh.methods.online.mesh.features import BLOCK_ROWS, RandomFeatures, count_output_features
from oscmfh.methods.online.mesh.fitted_model import FittedModel
from oscmfh.methods.online.mesh.frozen import fit_codebook
from oscmfh.methods.online.mesh.query import QueryEncoder, QueryOptimizer
from oscmfh.methods.online.mesh.training_state import TrainingState
from oscmfh.methods.parameters import parameter
from oscmfh.methods.sharing import shared
from oscmfh.methods.state import Schema
from oscmfh.utils.errors import InputError
from oscmfh.utils.threads import blas_threads

_MAX_FROZEN_SAMPLE_ROWS = 16_384


class MESH(LabelCoder):
    """Mergeable-statistics hashing: one pass, no stored feature rows, with model merging and unlearning.

    >>> rng = np.random.default_rng(0)
    >>> labels = rng.integers(3, size=90)
    >>> image, text = (np.eye(3, size)[labels] + rng.normal(0, 0.1, (90, size)) for size in (8, 5))
    >>> model = MESH(bits=32, seed=0).fit(image[:60], text[:60], labels[:60])
    >>> other = MESH(bits=32, seed=0).fit(image[60:], text[60:], labels[60:])
    >>> model.merge(other).unlearn([0, 1], image[:2], text[:2]).database_codes().shape
    (88, 4)
    """

    about = About("MESH", "Mergeable-statistics hashing, described in docs/mesh.md", Basis.OWN)
    takes_sparse = True
    accepts_incomplete_rows = True
    saved_as = Schema(
        "mesh",
        {"knowledge": "_state", "frozen_codes": "_frozen_codes"},
        cache={"solution": "_fitted_model", "codebook": "_codebook", "database_codes": "_codes"},
        version=2,
    )

    confidence: float = parameter(
        0.9, "weight of the feature likelihood relative to the prior over label sets", gt=0, le=10
    )
    trust_labels: bool = parameter(
        False, "assume that labels are noise-free, and store no class scores for labelled samples"
    )
    kernel: bool = parameter(True, "add random Fourier features to a modality with fewer than 1,000 features")
    sweeps: int = parameter(8, "maximum number of bit-flip sweeps that optimise a query code", ge=0, le=100)
    frozen: bool = parameter(False, "never change a database code after its round; such models cannot merge")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._state: TrainingState | None = None
        self._fitted_model: FittedModel | None = None
        self._codebook: Codebook | None = None
        self._codes: np.ndarray | None = None
        self._frozen_codes = np.zeros((0, (self.bits + 7) // 8), np.uint8)

    @property
    def refreshes_codes(self) -> bool:
        return not self.frozen

    @property
    def kept_rows(self) -> int:
        """The number of training rows stored as kernel anchors: 0, unless the model was saved in format 1."""
        feature_maps = self._state.feature_maps if self._state else []
        return max((phi.anchor_count for phi in feature_maps if isinstance(phi, AnchorFeatures)), default=0)

    @property
    def label_noise(self) -> float:
        """The estimated fraction of incorrect labels, or 0 if the noise is not statistically significant."""
        return self._get_fitted_model().noise_rate

    def shard(self) -> Self:
        """Return an untrained model with the same parameters and feature maps, to train and `merge` later."""
        shard = type(self)(**self.get_params())
        if self._state:
            shard.widths_ = self.widths_
            shard._adopt_headings(self._column_headings)
            shard._set_state(TrainingState.create_empty(self._state.feature_maps))
        return shard

    def merge(self, other: MESH) -> Self:
        """Add the training state of `other`, append its rows to the database, and return this model.

        This model's parameters are retained. If the input is invalid, neither model changes.

        Args:
            other: A trained MESH with the same `seed`, `kernel` and feature counts. It is not modified.
                Classes are matched by name.
        """
        if not isinstance(other, MESH):
            raise InputError(f"`other` must be a MESH model, but got {type(other).__name__}")
        if other is self:
            raise InputError("merging a model with itself would count every row twice; pass another model")
        if self.frozen or other.frozen:
            raise InputError("merging changes database codes, so both models must have frozen=False")
        other_state = other._get_state()
        state = self._state or self._create_state(other.widths_)
        if self.widths_ and self.widths_ != other.widths_:
            raise InputError(
                f"the models have different (image, text) feature counts: {self.widths_} and "
                f"{other.widths_}; merge only models trained on the same features"
            )
        self._check_same_headings(other)
        if not all(a.is_equal(b) for a, b in zip(state.feature_maps, other_state.feature_maps, strict=True)):
            raise InputError(
                "the models have different feature maps; use the same `seed` and `kernel` for both or, if "
                "one was saved in format 1, create the other with its shard()"
            )
        classes, names = (
            copy.copy(self.classes_),
            match_unicode_forms(other.classes_.names, self.classes_.names),
        )
        if other.classes_.are_named:
            classes.register_labels(Labels(np.zeros((0, len(names)), np.uint8), names))
        elif names:
            classes.register_labels(
                Labels(np.zeros((0, max(len(names), len(classes.names))), np.uint8), None)
            )
        self._set_state(state.merge(other_state, _find_columns(names, classes.names), len(classes.names)))
        self.classes_, self.widths_, self.rounds_ = classes, other.widths_, self.rounds_ + other.rounds_
        self._adopt_headings(other._column_headings)
        return self

    @blas_threads(1)
    def unlearn(self, rows: ArrayLike, image: ArrayLike | Features, text: ArrayLike | Features) -> Self:
        """Remove training pairs and return this model.

        The indices of later rows decrease, and classes that have no remaining row are removed.

        Args:
            rows: The pairs' integer indices in `database_codes()`.
            image: The image features used in training, one row per index: an array, a list, a data frame or
                a sparse matrix. Other features raise an InputError, and the model does not change.
            text: The text features used in training, in the same form. The features of a modality that a
                row lacked are ignored.
        """
        indices, features = self._validate_pairs(rows, image, text)
        previous = self._get_state()
        if not (is_match := previous.records.match_features(indices, features)).all():
            raise InputError(
                f"the features for row {indices[is_match.argmin()]} differ from its training features; "
                "pass the training features, in the order of `rows`"
            )
        updated = previous.remove_samples(indices, features)
        self._set_state(updated)
        if self.frozen:
            self._frozen_codes = np.delete(self._frozen_codes, indices, axis=0)
        empty_columns = np.flatnonzero(previous.has_samples & ~updated.has_samples)
        return self.forget_classes([self.classes_.names[column] for column in empty_columns])

    def are_own_features(
        self, rows: ArrayLike, image: ArrayLike | Features, text: ArrayLike | Features
    ) -> np.ndarray:
        """Return whether each pair equals, as float32, the training features of the row at its index.

        Rows saved in format 1 have no feature hash, and always match.

        Args:
            rows: Integer indices in `database_codes()`.
            image: Image features, one row per index, in any form that `partial_fit` accepts.
            text: Text features, in the same form.
        """
        return self._get_state().records.match_features(*self._validate_pairs(rows, image, text))

    def forget_classes(self, names: Iterable[ClassName]) -> Self:
        """Remove all state of these classes and return this model. Their rows retain their other labels.

        Args:
            names: Class names or ids. If labels were passed as a 0/1 matrix, column indices; those columns
                remain, empty. Unknown names are ignored.
        """
        all_names = self.classes_.names
        removed = set(match_unicode_forms(names, all_names))
        retained = np.flatnonzero([name not in removed for name in all_names])
        if len(retained) == len(all_names):
            return self
        state = self._get_state()
        if self.classes_.are_named:
            self._set_state(state.remap_classes(retained, np.arange(len(retained)), len(retained)))
            self.classes_.names = [all_names[column] for column in retained]
            self.classes_.are_named = bool(len(retained))
        else:
            self._set_state(state.remap_classes(retained, retained, len(all_names)))
        return self

    @contextmanager
    def defer_refit(self) -> Iterator[None]:
        """Keep the current hash functions across the block's `partial_fit` calls, which must add no class.

        The new rows enter the statistics and the database. They affect the hash functions after the next
        `invalidate_fit`, or the next change outside such a block.
        """
        fitted = self._fitted_model, self._codebook, self._functions
        yield
        self._fitted_model, self._codebook, self._functions = fitted

    def invalidate_fit(self) -> None:
        """Discard the hash functions that `defer_refit` retained, so that their next use fits them again."""
        self._set_state(self._state)

    def class_scores(self, features: Features, modality: int) -> np.ndarray:
        """Return the class probabilities, as rows × classes."""
        model = self._get_fitted_model()
        scores = np.zeros((features.shape[0], len(self.classes_.names)))
        for block in iter_row_blocks(len(scores), BLOCK_ROWS):
            scores[block, model.class_columns] = model.predictors[modality].predict_classes(features[block])
        return scores

    def codes_of_scores(self, scores: Features) -> np.ndarray:
        return self._get_codebook().encode(scores[:, self._get_fitted_model().class_columns])

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Count two stored and three temporary copies of Σφφᵀ, and three blocks of mapped rows."""
        sizes = [count_output_features(feature_count, self.kernel)[1] for feature_count in widths]
        return 8 * (5 * sum(size**2 for size in sizes) + 3 * min(rows, BLOCK_ROWS) * max(*sizes, *widths))

    def _start(self, chunk: Chunk) -> None:
        if self._state is None:  # A shard already has its feature maps.
            key = ("mesh", self.seed, self.kernel)
            self._set_state(shared(key, lambda: self._create_state(self.widths_)))

    def _learn(self, chunk: Chunk) -> None:
        previous, pairs = self._state, chunk.pairs
        assert previous is not None

        def update_state() -> TrainingState:
            labels = (
                to_sparse(pairs.labels).astype(np.uint8) if chunk.classes else sparse.csr_array(pairs.labels)
            )
            masks = np.column_stack(pairs.masks)
            return previous.add_samples([pairs.image, pairs.text], masks, labels, self.trust_labels)

        self._set_state(shared(("mesh", previous, self.trust_labels), update_state))
        if self.frozen:
            self._append_frozen_codes(chunk.count)

    def _append_frozen_codes(self, row_count: int) -> None:
        """Encode the last `row_count` rows. A bounded sample represents the old rows, for a constant cost."""
        state, old_count = self._state, len(self._frozen_codes)
        assert state is not None
        old_indices = (
            np.linspace(0, old_count - 1, min(old_count, _MAX_FROZEN_SAMPLE_ROWS)).round().astype(int)
        )
        records = state.records.select_rows(np.r_[old_indices, old_count : old_count + row_count])
        class_columns = self._get_class_columns(state)
        model = shared(
            ("mesh labels", state), lambda: FittedModel([], records, class_columns, self.confidence)
        )
        codebook = fit_codebook(model, records, self._frozen_codes[old_indices], self.bits, self.seed)
        new_records = records.select_rows(np.arange(len(old_indices), len(records)))
        # Stored codes of wrong labels weaken the fit, so single-label data needs amplification here too.
        new_codes = model.encode_database(new_records, codebook, MIXED_AMPLIFICATION)
        self._frozen_codes = np.vstack([self._frozen_codes, new_codes])

    def _hash_functions(self) -> list[HashFunction]:
        optimizer = QueryOptimizer(self._get_codebook(), self.sweeps)
        return [QueryEncoder(predictor, optimizer) for predictor in self._get_fitted_model().predictors]

    def _database_codes(self, modality: int) -> np.ndarray:
        if self.frozen:
            return self._frozen_codes.copy()
        if self._codes is None:
            model, codebook = self._get_fitted_model(), self._get_codebook()
            with blas_threads(1):
                self._codes = model.encode_database(self._get_state().records, codebook)
        return self._codes.copy()

    def _encode_query_block(self, features: Features, modality: int) -> np.ndarray:
        self._check_has_classes()
        return super()._encode_query_block(features, modality)

    def _encode_item_block(self, features: Features, modality: int) -> np.ndarray:
        """Encode items with the codebook, because query codes are optimised only to rank label sets."""
        self._check_has_classes()
        probabilities = self._get_fitted_model().predictors[modality].predict_classes(features)
        return self._get_codebook().encode(probabilities, ENCODED_AMPLIFICATION)

    def _create_state(self, feature_counts: Sequence[int]) -> TrainingState:
        return TrainingState.create_empty(
            [RandomFeatures(feature_count, self.seed, self.kernel) for feature_count in feature_counts]
        )

    def _set_state(self, state: TrainingState | None) -> None:
        """Replace the training state, and invalidate everything computed from the previous one."""
        self._state = state
        self._fitted_model = self._codebook = self._codes = self._functions = None

    def _get_state(self) -> TrainingState:
        self._check_trained()
        assert self._state is not None
        return self._state

    def _get_fitted_model(self) -> FittedModel:
        if self._fitted_model is None:
            state = self._get_state()
            with blas_threads(1):
                self._fitted_model = state.fit_model(self._get_class_columns(state), self.confidence)
        return self._fitted_model

    def _get_class_columns(self, state: TrainingState) -> np.ndarray:
        """Return the label columns of the non-empty classes, sorted by class name."""
        columns = _find_columns(sort_class_names(self.classes_.names), self.classes_.names)
        return np.asarray(columns[state.has_samples[columns]])

    def _get_codebook(self) -> Codebook:
        if self._codebook is None:
            model, records = self._get_fitted_model(), self._get_state().records
            with blas_threads(1):
                self._codebook = fit_codebook(model, records, self._frozen_codes, self.bits, self.seed)
        return self._codebook

    def _check_has_classes(self) -> None:
        """Raise an InputError if no class or row remains, since all codes would then be equal."""
        if not (len(self._get_state().records) and self.classes_.names):
            raise InputError("MESH has unlearned all labelled pairs; call partial_fit before encoding")

    def _validate_pairs(
        self, rows: ArrayLike, image: ArrayLike | Features, text: ArrayLike | Features
    ) -> tuple[np.ndarray, list[Features]]:
        indices = _validate_row_indices(rows, len(self._get_state().records))
        features = [self.checked_features(image, "image"), self.checked_features(text, "text")]
        image_count, text_count = (matrix.shape[0] for matrix in features)
        if not len(indices) == image_count == text_count:
            raise InputError(
                f"`rows`, `image` and `text` must have equal lengths, but got {len(indices):,} indices, "
                f"{image_count:,} image rows and {text_count:,} text rows"
            )
        return indices, features


def _find_columns(names: Sequence[ClassName], all_names: Sequence[ClassName]) -> np.ndarray:
    """Return the index of each of `names` in `all_names`."""
    column_by_name = {name: column for column, name in enumerate(all_names)}
    return np.array([column_by_name[name] for name in names], np.int64)


def _validate_row_indices(rows: ArrayLike, row_count: int) -> np.ndarray:
    """Return `rows` as an array of distinct integers in [0, row_count), or raise an InputError."""
    requirement = "`rows` must be a one-dimensional sequence of integers"
    try:
        indices = np.atleast_1d(rows)
    except ValueError:
        raise InputError(f"{requirement}, but got a ragged sequence") from None
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise InputError(f"{requirement}, but got {indices.dtype} of shape {indices.shape}")
    if (is_out_of_range := (indices < 0) | (indices >= row_count)).any():
        raise InputError(
            f"row index {indices[is_out_of_range][0]} is out of range for a model with {row_count:,} rows"
        )
    unique_indices, counts = np.unique(indices, return_counts=True)
    if len(unique_indices) < len(indices):
        raise InputError(f"`rows` contains the duplicate index {unique_indices[counts.argmax()]}")
    return indices.astype(np.int64)

"""The method interface, and the public names that a user-defined method imports."""

import copy
import dataclasses
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np
from numpy.typing import ArrayLike

from oscmfh.data.alignment import align_columns, align_rows, get_headings, match_columns
from oscmfh.data.chunk import Chunk
from oscmfh.data.dataset import Pairs
from oscmfh.data.features import (
    MODALITIES,
    Features,
    FeaturesLike,
    Modality,
    as_features,
    iter_row_blocks,
    to_compact,
    to_memory,
)
from oscmfh.data.labels import Labels, LabelsLike, as_optional_labels
from oscmfh.methods.hash_functions import HashFunction, Linear
from oscmfh.methods.metadata import About, Basis
from oscmfh.methods.parameters import parameter, validate_parameter
from oscmfh.methods.parts.classes import ClassRegistry
from oscmfh.methods.sharing import memoization_scope
from oscmfh.methods.state import Schema, State
from oscmfh.retrieval.codes import pack_bits
from oscmfh.utils.errors import InputError, make_unknown_name_error
from oscmfh.utils.memory import check_available_memory
from oscmfh.utils.threads import blas_threads

__all__ = [
    "MAX_BITS",
    "MIN_BITS",
    "About",
    "Basis",
    "HashFunction",
    "LabelCoder",
    "Linear",
    "Method",
    "get_modality_index",
]

MIN_BITS, MAX_BITS = 4, 4096
_ENCODE_BLOCK_ROWS = 2048

# The memoisation scope of each method's last round. It is not an attribute, so that methods can be pickled.
_last_chunks: weakref.WeakKeyDictionary[Method, weakref.ref[Chunk]] = weakref.WeakKeyDictionary()


@dataclass_transform(kw_only_default=True, eq_default=False)
class _AutoDataclass(State):
    """Makes each subclass a dataclass, so that its annotated attributes are keyword arguments."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(kw_only=True, eq=False)(cls)


class Method(_AutoDataclass, ABC):
    """The base class of methods, which learn binary codes from a stream of labelled image–text pairs.

    A subclass sets `about`, declares each parameter with `parameter`, and implements four hooks. `_start`
    runs once before the first round, and `_learn` in every round. `_hash_functions` and `_database_codes`
    run only when codes are requested. In the hooks, modality 0 is the image and 1 is the text. Attributes
    may have any type that `State` supports. docs/extending.md has examples and the complete contract.

    Args:
        bits: The code length, an integer from 4 to 4096.
        seed: A non-negative integer that seeds every random draw.
    """

    about: ClassVar[About]
    is_online: ClassVar[bool] = True
    # False if training is deterministic, so that all seeds give the same result on the same chunks.
    is_random: ClassVar[bool] = True
    # False if a pair has separate database codes for its image and its text.
    shares_codes: ClassVar[bool] = True
    # True if the method accepts features as stored: sparse or dense, float32 or float64, and shared with
    # other runs. Otherwise it receives a private dense float64 copy, in training and in encoding.
    takes_sparse: ClassVar[bool] = False
    # True if the method can train on rows that lack a modality, which `chunk.masks` identifies.
    accepts_incomplete_rows: ClassVar[bool] = False
    # The RMS distance of the rows from their mean that the default parameters assume. Under `features: auto`
    # the runner scales out-of-range features to it. None selects the runner's default range and scale.
    input_scale: ClassVar[float | None] = None
    # The peak number of float64 matrices of shape (features, features) per modality.
    gram_copies: ClassVar[float] = 0
    # The peak number of float64 matrices of shape (rows, bits).
    code_copies: ClassVar[float] = 3
    # The bytes per stored feature value in the method's converted copies of the rows: 8 for one in float64.
    copy_bytes_per_value: ClassVar[int] = 0

    saved_as = Schema(
        "method",
        {
            "classes": "classes_",
            "widths": "widths_",
            "rounds": "rounds_",
            "objective": "objective_",
            "generator": "_rng",
            "headings": "_column_headings",
        },
        cache={"hash_functions": "_functions"},
    )
    # The column headings of each modality, from the first chunk that was a data frame.
    _column_headings = tuple[tuple[str, ...], ...]([(), ()])

    bits: int = parameter(32, "code length", ge=MIN_BITS, le=MAX_BITS)
    seed: int = parameter(0, "seed of every random draw", ge=0)

    def __post_init__(self) -> None:
        for name, value in self.get_params().items():
            setattr(self, name, validate_parameter(type(self), name, value))
        self.classes_ = ClassRegistry()
        self.widths_: tuple[int, ...] = ()
        self.rounds_ = 0
        # The objective after each iteration of the last round, if the method computes it.
        self.objective_: list[float] = []
        # The stream is shuffled by default_rng(seed), and a method's draws must be independent of that.
        self._rng = np.random.default_rng([self.seed, 1])
        self._functions: list[HashFunction] | None = None

    @property
    def refreshes_codes(self) -> bool | None:
        """Whether a round can change the database codes of earlier rows; None if undeclared.

        Override it with a class attribute, or with a property if it depends on a parameter.
        """
        return None

    @abstractmethod
    def _start(self, chunk: Chunk) -> None:
        """Initialise the state from the first chunk, which `_learn` receives next."""

    @abstractmethod
    def _learn(self, chunk: Chunk) -> None:
        """Train on one chunk. New classes appear as additional last label columns."""

    @abstractmethod
    def _hash_functions(self) -> list[HashFunction]:
        """Return the image and text hash functions. It must not change state, since rounds may skip it."""

    @abstractmethod
    def _database_codes(self, modality: int) -> np.ndarray:
        """Return the packed codes of all training rows, as database items of `modality`."""

    def get_params(self) -> dict[str, Any]:
        """Return every parameter by name, including `bits` and `seed`."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def fit(
        self,
        image: FeaturesLike,
        text: FeaturesLike,
        labels: LabelsLike | None = None,
        *,
        has_image: ArrayLike | None = None,
        has_text: ArrayLike | None = None,
    ) -> Self:
        """Reset the state, train on the pairs as one chunk, and return the method.

        Args:
            image: Image features, as for `partial_fit`.
            text: Text features, as for `partial_fit`.
            labels: Labels, as for `partial_fit`.
            has_image: The image mask, as for `partial_fit`.
            has_text: The text mask, as for `partial_fit`.
        """
        fitted = type(self)(**self.get_params())
        # The masks are passed only if set, since an override of partial_fit may not have these arguments.
        masks = {"has_image": has_image, "has_text": has_text}
        fitted.partial_fit(
            image, text, labels, **{name: mask for name, mask in masks.items() if mask is not None}
        )
        self.__dict__ = fitted.__dict__
        return self

    def partial_fit(
        self,
        image: FeaturesLike,
        text: FeaturesLike,
        labels: LabelsLike | None = None,
        *,
        has_image: ArrayLike | None = None,
        has_text: ArrayLike | None = None,
    ) -> Self:
        """Train on the next chunk of pairs, and return the method. Invalid input leaves the state unchanged.

        Data frames are joined by their index or id column, and their columns are matched by heading.

        Args:
            image: One row of features per pair, as an array, nested lists, a data frame or a sparse matrix.
            text: The same for the text.
            labels: A class id or name per row, a set of them per row, or a 0/1 matrix. An unlabelled row
                is None, an empty set or all zeros. New classes may appear in any chunk. An unsupervised
                method requires no labels.
            has_image: One boolean per row, False where the image is missing; None if no image is missing.
                Those rows of `image` are placeholders with any finite values, such as zeros. Only a method
                that sets `accepts_incomplete_rows` accepts missing modalities.
            has_text: The same for the text.
        """
        title = self.about.title
        if labels is None and self.about.supervised:
            raise InputError(f"{title} is supervised and requires `labels`, but got labels=None")
        image, text, labels, *masks = align_rows(
            image=image, text=text, labels=labels, has_image=has_image, has_text=has_text
        )
        headings = get_headings(image), get_headings(text)
        features = [to_memory(self.checked_features(*each)) for each in ((image, "image"), (text, "text"))]
        if self.takes_sparse:
            features = [to_compact(matrix) for matrix in features]
        chunk_labels = as_optional_labels(labels, features[0].shape[0])
        # Extend a copy of the classes, since the chunk may still be rejected.
        classes = copy.copy(self.classes_)
        pairs = Pairs(features[0], features[1], classes.register_labels(chunk_labels), *masks)
        if not len(pairs):
            raise InputError("the chunk has 0 rows; at least one pair is required")
        if self.about.supervised and not classes.names:
            raise InputError(f"{title} is supervised and requires labels, but no row has a label")
        chunk = self._prepare_chunk(Chunk(pairs))
        self.classes_ = classes
        self._adopt_headings(headings)
        self._run_round(chunk)
        return self

    def learn(self, chunk: Chunk) -> None:
        """Train on a chunk that is already validated, such as a chunk of the runner's stream.

        Args:
            chunk: A `Chunk` whose label columns are the known classes, followed by any new ones.
        """
        chunk = self._prepare_chunk(chunk)
        if len(self.classes_.names) < chunk.classes:
            self.classes_.register_labels(Labels(chunk.pairs.labels, None))
        self._run_round(chunk)

    def hash_functions(self) -> list[HashFunction]:
        """Return the image and text hash functions. They are computed on first use after each round."""
        self._check_trained()
        if self._functions is None:
            last_chunk = _last_chunks[self]() if self in _last_chunks else None
            with blas_threads(1), memoization_scope(last_chunk):
                self._functions = self._hash_functions()
        return self._functions

    def encode(self, features: FeaturesLike, modality: Modality) -> np.ndarray:
        """Return query codes, as uint8 rows of packed bits.

        Args:
            features: One row or many, as an array, nested lists, a data frame or a sparse matrix.
            modality: The modality of `features`: "image" or "text".
        """
        return self._encode_in_blocks(self._encode_query_block, features, modality)

    def encode_items(self, features: FeaturesLike, modality: Modality) -> np.ndarray:
        """Return database codes for rows outside the training stream. Only MESH's differ from `encode`.

        Args:
            features: As for `encode`.
            modality: The modality of `features`: "image" or "text".
        """
        return self._encode_in_blocks(self._encode_item_block, features, modality)

    def database_codes(self, modality: Modality | None = None) -> np.ndarray:
        """Return the learned codes of all training pairs in stream order, as uint8 rows of packed bits.

        Args:
            modality: The modality of the database items: "image" or "text". It is optional if the method
                assigns one code per pair (`shares_codes`).
        """
        self._check_trained()
        if modality is None and not self.shares_codes:
            raise InputError(
                f"{self.about.title} has separate codes for each modality; pass modality='image' or 'text'"
            )
        return self._database_codes(get_modality_index(modality or "image"))

    def checked_features(self, values: FeaturesLike, modality: Modality) -> Features:
        """Return `values` as a validated matrix. Raise an InputError if it does not fit the training data.

        Args:
            values: As the `features` of `encode`.
            modality: "image" or "text".
        """
        index = get_modality_index(modality)
        features = as_features(align_columns(values, self._column_headings[index], modality), modality)
        if self.widths_ and features.shape[1] != self.widths_[index]:
            raise InputError(
                f"{modality} rows have {features.shape[1]:,} features, but the model was trained on "
                f"{self.widths_[index]:,}; check the modality, and that rows are samples"
            )
        return features

    def as_declared(self, features: Features) -> Features:
        """Return `features` unchanged if the method sets `takes_sparse`, and otherwise a dense float64 copy.

        Args:
            features: A matrix from `checked_features`.
        """
        if self.takes_sparse:
            return features
        row_count, feature_count = features.shape
        check_available_memory(
            8 * row_count * feature_count,
            f"a dense copy of {row_count:,} rows of {feature_count:,} features",
            f"use smaller chunks, or support sparse input in {type(self).__name__} with `takes_sparse`",
        )
        return features.astype(np.float64) if isinstance(features, np.ndarray) else features.toarray()

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Estimate the peak memory of training in bytes, excluding the input data, for dense features.

        Args:
            widths: The image and text feature counts.
            rows: The row count of one chunk, or of the whole stream for a batch method.
        """
        float_count = (
            self.gram_copies * sum(width**2 for width in widths) + self.code_copies * rows * self.bits
        )
        if not self.takes_sparse:
            float_count += rows * sum(widths)
        return int(8 * float_count) + self.copy_bytes_per_value * rows * sum(widths)

    def estimate_memory(self, pairs: Pairs, row_count: int) -> int:
        """Return `memory_needed` for data with the feature counts, dtypes and sparsity of `pairs`.

        Args:
            pairs: The training pairs, or a sample of them.
            row_count: As the `rows` of `memory_needed`.
        """
        feature_counts = pairs.image.shape[1], pairs.text.shape[1]
        estimate = self.memory_needed(feature_counts, row_count)
        if not self.takes_sparse:
            return estimate
        # The `size` of a sparse matrix excludes its zeros, which no copy stores.
        zero_count = len(pairs) * sum(feature_counts) - pairs.image.size - pairs.text.size
        return int(estimate - self.copy_bytes_per_value * zero_count * row_count // max(1, len(pairs)))

    def check_memory(self, widths: Sequence[int], rows: int, pairs: Pairs | None = None) -> None:
        """Raise an InputError if the estimated peak memory of training exceeds the available memory.

        Args:
            widths: As for `memory_needed`.
            rows: As for `memory_needed`.
            pairs: As for `estimate_memory`, or None to assume dense features.
        """
        size = self.memory_needed(widths, rows) if pairs is None else self.estimate_memory(pairs, rows)
        self._require_memory(size, widths)

    def _adopt_headings(self, headings: Sequence[tuple[str, ...]]) -> None:
        """Store the column headings of each modality that has none yet."""
        if any(headings):
            pairs = zip(self._column_headings, headings, strict=True)
            self._column_headings = tuple(known or new for known, new in pairs)

    def _check_same_headings(self, other: Method) -> None:
        """Raise an InputError if the two models were trained on data frames with different columns."""
        hint = "train both on the same columns in the same order"
        for modality, *headings in zip(
            MODALITIES, other._column_headings, self._column_headings, strict=True
        ):
            if match_columns(headings[0], headings[1], ("`other`", "this model"), hint) is not None:
                raise InputError(f"the models have their {modality} columns in different orders; {hint}")

    def _require_memory(self, size: int, feature_counts: Sequence[int]) -> None:
        image_count, text_count = feature_counts
        check_available_memory(
            size,
            f"{self.about.title} on {image_count:,} image features and {text_count:,} text features",
            "use fewer features (by PCA, or a shorter vocabulary), or a larger machine",
        )

    def _prepare_chunk(self, chunk: Chunk) -> Chunk:
        """Check that the method can train on `chunk`, and return it in the form that the method declares."""
        pairs = chunk.pairs
        if not (pairs.is_complete or self.accepts_incomplete_rows):
            raise InputError(
                f"{self.about.title} requires both modalities in every row, but `has_image` or `has_text` is "
                f"False in {np.count_nonzero(~np.logical_and(*pairs.masks)):,} rows; pass only complete pairs"
            )
        if not self.rounds_:
            self.check_memory([view.feature_count for view in chunk.views], chunk.count, pairs)
        if self.takes_sparse:
            return chunk
        image, text = (self.as_declared(view.rows) for view in chunk.views)
        masks = copy.deepcopy((pairs.has_image, pairs.has_text))
        return Chunk(Pairs(image, text, pairs.labels.copy(), *masks))

    @blas_threads(1)
    def _run_round(self, chunk: Chunk) -> None:
        _last_chunks[self] = weakref.ref(chunk)
        with memoization_scope(chunk):
            if not self.rounds_:
                self.widths_ = tuple(view.feature_count for view in chunk.views)
                self._start(chunk)
            self._functions = None
            self._learn(chunk)
        self.rounds_ += 1

    def _serialize_state(self) -> dict[str, Any]:
        return {"parameters": self.get_params(), **super()._serialize_state()}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        """Restore the parameters and the state. A parameter that is not in `saved` keeps its default."""
        vars(self).update(saved.pop("parameters"))
        super()._restore_state(saved)

    def _get_derived_attributes(self) -> Iterable[str]:
        return self.get_params()

    def _encode_query_block(self, features: Features, modality: int) -> np.ndarray:
        values = self.hash_functions()[modality](features)
        if np.isnan(values).any():  # Packing would silently turn NaN into a zero bit.
            raise FloatingPointError(
                f"{self.about.title}'s {MODALITIES[modality]} hash function returned NaN"
            )
        return pack_bits(values)

    def _encode_item_block(self, features: Features, modality: int) -> np.ndarray:
        with memoization_scope(None):  # Memoised features of a whole database would not fit in memory.
            return self._encode_query_block(features, modality)

    def _encode_in_blocks(
        self, encode_block: Callable[[Features, int], np.ndarray], values: FeaturesLike, modality: Modality
    ) -> np.ndarray:
        self._check_trained()
        modality_index, features = get_modality_index(modality), self.checked_features(values, modality)
        if 0 < features.shape[0] <= _ENCODE_BLOCK_ROWS:  # Slicing a sparse row costs more than encoding it.
            return encode_block(self.as_declared(to_memory(features)), modality_index)
        codes = np.empty((features.shape[0], (self.bits + 7) // 8), np.uint8)
        for block in iter_row_blocks(len(codes), _ENCODE_BLOCK_ROWS):
            codes[block] = encode_block(self.as_declared(features[block]), modality_index)
        return codes

    def _check_trained(self) -> None:
        if not self.rounds_:
            raise InputError(f"{self.about.title} is not trained yet; train it on labelled pairs first")


class LabelCoder(Method):
    """A method whose codes are a function of class scores, so an index can refresh them without features."""

    @abstractmethod
    def class_scores(self, features: Features, modality: int) -> np.ndarray:
        """Return an estimate of each row's 0/1 labels, with shape (rows, known classes).

        Args:
            features: A matrix in the form that `as_declared` returns.
            modality: 0 for image features and 1 for text features.
        """

    @abstractmethod
    def codes_of_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return packed database codes for rows of labels or of class scores.

        Args:
            scores: An array of shape (rows, known classes).
        """


def get_modality_index(modality: str) -> int:
    """Return 0 for "image" and 1 for "text"."""
    if modality not in MODALITIES:
        raise make_unknown_name_error("modality", modality, MODALITIES)
    return MODALITIES.index(modality)

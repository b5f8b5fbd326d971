"""Conversion and validation of the arguments of `Index`."""

import copy
import os
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from oscmfh.data.alignment import align_columns, align_rows, get_headings
from oscmfh.data.features import MODALITIES, Features, FeaturesLike, as_features
from oscmfh.data.features import select_rows as select_feature_rows
from oscmfh.data.labels import ClassName, Labels, LabelsLike, as_labels, as_optional_labels, normalize_nfc
from oscmfh.index.items import Id, PhotoRecord
from oscmfh.index.model_adapter import ModelAdapter
from oscmfh.index.state import IndexState
from oscmfh.methods.parts.classes import ClassRegistry
from oscmfh.utils.errors import InputError

type IdsLike = Id | Iterable[Id] | ArrayLike
type PhotosLike = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | PhotoRecord]


class ItemBatch(NamedTuple):
    """Validated items. `features` and `headings` are keyed by modality index.

    Attributes:
        classes: The index's classes, followed by any new ones. They are the columns of `labels`.
    """

    ids: list[Id]
    features: dict[int, Features]
    headings: dict[int, tuple[str, ...]]
    classes: ClassRegistry
    labels: sparse.csr_array
    photos: list[PhotoRecord | None]

    @property
    def is_labelled(self) -> np.ndarray:
        return np.asarray(np.diff(self.labels.indptr), bool)

    @property
    def is_training(self) -> np.ndarray:
        return self.is_labelled if len(self.features) == 2 else np.zeros(len(self.ids), bool)

    def select_items(self, row_mask: np.ndarray) -> ItemBatch:
        if row_mask.all():
            return self
        return self._replace(
            ids=list(compress(self.ids, row_mask)),
            features=select_rows(self.features, row_mask),
            labels=self.labels[np.flatnonzero(row_mask)],
            photos=list(compress(self.photos, row_mask)),
        )


def select_rows(features: dict[int, Features], row_mask: np.ndarray) -> dict[int, Features]:
    if row_mask.all():
        return features
    return {
        modality: select_feature_rows(rows, np.flatnonzero(row_mask)) for modality, rows in features.items()
    }


def validate_batch(
    state: IndexState,
    ids: IdsLike,
    image: FeaturesLike | None = None,
    text: FeaturesLike | None = None,
    labels: LabelsLike | None = None,
    photos: PhotosLike | None = None,
) -> ItemBatch:
    """Convert the arguments of `Index.add`. Data frames are joined by id and by column heading."""
    if isinstance(ids, Iterator):
        ids = list(ids)
    ids, image, text, labels, photos = align_rows(
        ids=ids, image=image, text=text, labels=labels, photos=photos
    )
    id_list, features, headings = validate_ids(ids), {}, {}
    for modality, values in enumerate((image, text)):
        if values is not None:
            features[modality] = validate_features(values, modality, state)
            _check_row_count(len(id_list), features[modality].shape[0], MODALITIES[modality])
            if names := get_headings(values):
                headings[modality] = names
    if features or labels is not None:
        check_ordered(ids)
    classes, label_matrix = validate_labels(labels, len(id_list), state.model)
    return ItemBatch(
        id_list, features, headings, classes, label_matrix, validate_photos(photos, len(id_list))
    )


def check_ordered(ids: IdsLike) -> None:
    if isinstance(ids, set | frozenset) and len(ids) > 1:
        raise InputError("`ids` is a set, which has no order to match the rows; pass a list")


def convert_ids(values: IdsLike) -> list[Id]:
    """Convert one id or many to a list of non-empty strings and 64-bit integers."""
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        values = (array[:, 0] if array.shape[1:] == (1,) else array).tolist()
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        return [_convert_id(values)]
    return list(map(_convert_id, values))


def validate_ids(values: IdsLike) -> list[Id]:
    """Return `convert_ids(values)`, or raise InputError for a repeated id."""
    ids, keys = convert_ids(values), set()
    for id_ in ids:
        if (key := unicodedata.normalize("NFC", str(id_))) in keys:
            raise InputError(f"the id {id_!r} occurs twice; ids must be unique")
        keys.add(key)
    return ids


def _convert_id(value: object) -> Id:
    if isinstance(value, str) and value:
        return str(value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and abs(int(value)) < 2**63:
        return int(value)
    raise InputError(f"{value!r} cannot be an id; expected a non-empty string or an integer under 2⁶³")


def validate_features(values: FeaturesLike, modality: int, state: IndexState) -> Features:
    """Convert `values` to a feature matrix with the index's column order and feature count."""
    name, expected_count = MODALITIES[modality], state.feature_counts.get(modality)
    features = as_features(align_columns(values, state.headings.get(modality, ()), name), name)
    if expected_count not in (None, features.shape[1]):
        raise InputError(
            f"{name} rows have {features.shape[1]:,} features, but the index has {expected_count:,}; "
            "check the modality, and that rows are samples"
        )
    return features


def validate_labels(
    labels: LabelsLike | None, id_count: int, model: ModelAdapter
) -> tuple[ClassRegistry, sparse.csr_array]:
    """Return a copy of the class registry with any new classes, and the binary label matrix over it."""
    if id_count == 1 and (np.isscalar(labels) or isinstance(labels, set | frozenset)):
        labels = [labels]
    classes = copy.copy(model.classes)
    # A stored index may have two Unicode forms of one name. The model's form takes precedence.
    parsed = as_optional_labels(labels, id_count).match_known_classes(model.method.classes_.names)
    parsed = parsed.match_known_classes(classes.names)
    _check_row_count(id_count, parsed.shape[0], "label")
    classes.register_labels(Labels(np.zeros((0, parsed.shape[1]), np.uint8), parsed.names))
    column_by_name = {name: column for column, name in enumerate(classes.names)}
    columns = np.array([column_by_name[name] for name in parsed.names or range(parsed.shape[1])], np.int32)
    buffers = parsed.sparse.data, columns[parsed.sparse.indices], parsed.sparse.indptr
    return classes, sparse.csr_array(buffers, shape=(id_count, len(classes.names))).sorted_indices()


def validate_photos(photos: PhotosLike | None, id_count: int) -> list[PhotoRecord | None]:
    """Convert one path, or many paths or records, to one record per id."""
    if photos is None:
        return [None] * id_count
    values = photos if isinstance(photos, Iterable) and not isinstance(photos, str) else [photos]
    try:
        records: list[PhotoRecord | None] = [
            value if isinstance(value, PhotoRecord) else PhotoRecord(os.fsdecode(value)) for value in values
        ]
    except TypeError:
        raise InputError("`photos` must be paths, one per id") from None
    _check_row_count(id_count, len(records), "photo")
    return records


def validate_label_filter(
    labels: ClassName | Iterable[ClassName] | None, class_names: list[ClassName]
) -> frozenset[ClassName] | None:
    """Return the members of `class_names` that the `labels` argument of a search selects.

    An unknown label selects nothing: it cannot be told from a class that was erased with its last item.
    """
    if labels is None:
        return None
    try:
        distinct = set(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else {labels}
    except TypeError:
        raise InputError("`labels` must be one label or a flat list, which applies to every query") from None
    requested = set(as_labels([distinct]).names or [])
    return frozenset(name for name in class_names if normalize_nfc(name) in requested)


def _check_row_count(id_count: int, row_count: int, name: str) -> None:
    if id_count != row_count:
        raise InputError(f"there are {id_count:,} ids and {row_count:,} {name} rows; expected one row per id")

"""The public `Index` class."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from numbers import Real
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from oscmfh.data.features import FeaturesLike, Modality
from oscmfh.data.labels import ClassName, LabelsLike
from oscmfh.data.preprocessing import SCALING_MODES, ScalingMode
from oscmfh.index import updates
from oscmfh.index.items import HAS_MODALITY, TRAINED, Id, PhotoRecord
from oscmfh.index.model_adapter import ModelAdapter, make_index_method
from oscmfh.index.search import DEFAULT_SIMILARITY_WEIGHT, IndexSearcher, SearchScope
from oscmfh.index.similarity import SketchSimilarity
from oscmfh.index.state import IndexState
from oscmfh.index.transaction import TransactionManager
from oscmfh.index.validation import (
    IdsLike,
    PhotosLike,
    check_ordered,
    convert_ids,
    validate_batch,
    validate_features,
    validate_ids,
    validate_label_filter,
    validate_photos,
)
from oscmfh.methods.base import LabelCoder, get_modality_index
from oscmfh.methods.registry import get_registered_name
from oscmfh.persistence import saving
from oscmfh.retrieval.search import validate_k
from oscmfh.utils.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from oscmfh.encoders.encoder import Encoder


class ItemInfo(NamedTuple):
    id: Id
    photo: PhotoRecord | None
    labels: set[ClassName]
    has_text: bool
    is_trained: bool


class Index:
    """A file of items with user-defined ids, searchable by image or text. Use `create` or `open` to get one.

    Changes are written by `save`, or at the end of a `with` block; an exception in the block rolls them back.
    docs/index-storage.md describes locking, `wait_seconds` and threads.

    >>> import tempfile
    >>> directory = tempfile.TemporaryDirectory()
    >>> rng = np.random.default_rng(0)
    >>> labels = np.arange(60) % 3
    >>> image, text = (np.eye(3, n)[labels] + rng.normal(0, 0.1, (60, n)) for n in (40, 30))
    >>> with Index.create(f"{directory.name}/shop.h5", bits=32) as index:
    ...     index.add([f"item-{n}" for n in range(60)], image=image, text=text, labels=labels)
    >>> index = Index.open(f"{directory.name}/shop.h5")
    >>> index.search(image[7], "image", k=1)[1].tolist()
    [['item-7']]
    >>> index.search(text[7], "text", k=3, likeness=0)[1].tolist()
    [['item-1', 'item-4', 'item-7']]
    >>> directory.cleanup()

    Args:
        path: The index file, which is loaded on first use.
    """

    wait_seconds: float = 300

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._transaction = TransactionManager(self.path)
        self._searcher: IndexSearcher | None = None
        self._encoder: Encoder | None = None

    @classmethod
    def create(
        cls,
        path: str | PathLike[str],
        /,
        method: str = "mesh",
        bits: int = 64,
        *,
        shared_space: bool = False,
        sketches: bool = True,
        store_vectors: bool = False,
        features: ScalingMode = "auto",
        model: str | PathLike[str] | None = None,
        **parameters: object,
    ) -> Self:
        """Write a new, empty index.

        Args:
            path: The index file, which must not exist.
            method: The hashing method that learns the classes: "mesh" or "oscmfh".
            bits: The length of its hash codes.
            shared_space: Whether images and texts come from one joint encoder, such as SigLIP.
            sketches: Whether to store a sketch per item. Without sketches, only hash codes are searched.
            store_vectors: Whether to store the features too, as float32, for exact reranking and unlearning.
            features: The feature scaling for the method: "auto", "as-is", "unit" or "standard".
            model: The hub name or the directory of a pretrained model, which becomes `encoder`. A joint model
                implies `shared_space`. It requires the `embed` extra.
            parameters: The method's other parameters, such as `seed`.
        """
        index, hashing_method = cls(path), make_index_method(method, bits, parameters)
        for name, value in (
            ("shared_space", shared_space),
            ("sketches", sketches),
            ("store_vectors", store_vectors),
        ):
            if not isinstance(value, bool | np.bool_):
                raise InputError(f"{name} must be true or false, but got {value!r}")
        if store_vectors and not sketches:
            raise InputError("store_vectors reranks the nearest sketches, so it requires sketches")
        if features not in SCALING_MODES:
            raise make_unknown_name_error("feature scaling", features, SCALING_MODES)
        if not index.path.parent.is_dir():
            raise InputError(f"{index.path.parent}: there is no such directory; create it first")
        index._transaction.check_file_absent()
        similarity = (
            SketchSimilarity(bool(shared_space), hashing_method.seed, store_vectors) if sketches else None
        )
        state = IndexState(ModelAdapter(hashing_method, features), similarity)
        if model is not None:
            from oscmfh.encoders.opening import open_encoder

            index._encoder = open_encoder(model if isinstance(model, str) else Path(model))
            state.set_encoder(index._encoder)
        index._transaction.create_file(state, index.wait_seconds)
        return index

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        """Load the last saved state of an index.

        Args:
            path: The index file.
        """
        index = cls(path)
        with index._transaction.read_state():
            return index

    def add(
        self,
        ids: IdsLike,
        image: FeaturesLike | None = None,
        text: FeaturesLike | None = None,
        labels: LabelsLike | None = None,
        photos: PhotosLike | None = None,
    ) -> None:
        """Add one item per row. Invalid input changes nothing.

        The rows with both modalities and a label train the method as one chunk, which updates all codes.

        Args:
            ids: A new id per row: a string or an integer. 7 and "7" are the same id.
            image: Image features: an array, nested lists, a data frame or a scipy sparse matrix.
            text: Text features, in any of those forms.
            labels: Class ids or names, a set of them per row, or a dense or sparse binary matrix. A row may
                have no label, and new classes may appear at any time.
            photos: The path of each item's photo, which `photo` returns. The files are not read.
        """
        with self._write_state() as state:
            updates.add_items(state, validate_batch(state, ids, image, text, labels, photos))

    def upsert(
        self,
        ids: IdsLike,
        image: FeaturesLike | None = None,
        text: FeaturesLike | None = None,
        labels: LabelsLike | None = None,
        photos: PhotosLike | None = None,
    ) -> None:
        """Add the items with new ids, and replace the others entirely. Invalid input changes nothing.

        A pair with unchanged features keeps a single training row, and "mesh" retrains it with its new
        labels. An item with other features is removed and added again.

        Args:
            ids: One id per row, new or existing.
            image: Image features, as for `add`.
            text: Text features, as for `add`.
            labels: Labels, as for `add`. None clears an existing item's labels.
            photos: The path of each item's photo, as for `add`.
        """
        with self._write_state() as state:
            updates.upsert_items(state, validate_batch(state, ids, image, text, labels, photos))

    def set_labels(self, ids: IdsLike, labels: LabelsLike | None) -> None:
        """Replace the labels of existing items.

        Pairs are retrained if the index stores vectors. Otherwise only `upsert` retrains them.

        Args:
            ids: One id or many.
            labels: Their labels, as for `add`. None, or a row without a label, clears them.
        """
        with self._write_state() as state:
            updates.relabel_items(state, validate_batch(state, ids, labels=labels))

    def get_labels(self, ids: IdsLike) -> list[set[ClassName]]:
        """Return a list with the label set of each id. Predicted labels are not included.

        Args:
            ids: One id or many.
        """
        with self._transaction.read_state() as state:
            labels, names = state.labels.get_labels(state.items.find_indices(convert_ids(ids))), self.classes
            columns = labels.indices.tolist()
            return [
                {names[column] for column in columns[start:stop]} for start, stop in pairwise(labels.indptr)
            ]

    def rename(self, ids: IdsLike, new_ids: IdsLike, photos: PhotosLike | None = None) -> None:
        """Change the ids of items simultaneously, and optionally their photo paths.

        Args:
            ids: One id or many.
            new_ids: The new id of each. It must be unused, or one of `ids`.
            photos: The new path of each item's photo. None keeps the paths.
        """
        with self._write_state() as state:
            check_ordered(ids)
            check_ordered(new_ids)
            old_list, new_list = validate_ids(ids), validate_ids(new_ids)
            if len(old_list) != len(new_list):
                raise InputError(
                    f"there are {len(old_list):,} ids and {len(new_list):,} new ids; expected as many"
                )
            records = None if photos is None else validate_photos(photos, len(old_list))
            updates.rename_items(state, old_list, new_list, records)

    def remove(
        self, ids: IdsLike, image: FeaturesLike | None = None, text: FeaturesLike | None = None
    ) -> None:
        """Remove items, their sketches and stored vectors, and any class that no other item has.

        Pairs remain in the model's statistics, unless the index stores vectors or `image` and `text` are
        their original features: then they are unlearned. "oscmfh" cannot unlearn.

        Args:
            ids: One id or many.
            image: Their image features, one row per id.
            text: Their text features, one row per id.
        """
        with self._write_state() as state:
            batch = validate_batch(state, ids, image, text)
            updates.remove_items(state, batch.ids, batch.features)

    def search(
        self,
        features: FeaturesLike,
        modality: Modality,
        k: int = 10,
        likeness: float | None = None,
        *,
        labels: ClassName | Iterable[ClassName] | None = None,
        ids: IdsLike | None = None,
        against: Modality = "image",
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `(distances, ids)` of the `k` nearest items, with one row per query, nearest first.

        Ties are in insertion order. If fewer than `k` items are searched, there is one column per item.

        Args:
            features: One query, or one per row, in any form that `add` accepts.
            modality: The modality of `features`: "image" or "text".
            k: The number of results per query.
            likeness: The weight of sketch similarity. 0 ranks by the Hamming distances of `codes`, and 1 by
                sketches alone. The default is 0.5, or 0 in an index without sketches.
            labels: Search only items with one of these labels.
            ids: Search only these items. Unknown ids are ignored.
            against: The modality by which an item with both is compared: "image" or "text".
        """
        with self._transaction.read_state() as state:
            k, modality_index = validate_k(k), get_modality_index(modality)
            queries = validate_features(features, modality_index, state)
            if not (len(state.items) or state.model.is_trained) and labels is None and ids is None:
                raise InputError("the index has no items and no trained model; add some items first")
            scope = SearchScope(
                validate_label_filter(labels, state.model.classes.names),
                None if ids is None else convert_ids(ids),
                get_modality_index(against),
            )
            if self._searcher is None or self._searcher.state is not state or self._searcher.scope != scope:
                self._searcher = IndexSearcher(state, scope)
            weight = _validate_similarity_weight(likeness, has_sketches=state.similarity is not None)
            distances, indices = self._searcher.find_nearest(queries, modality_index, k, weight)
            return distances, state.items.get_ids(indices)

    def codes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `(packed codes, ids)` of all items."""
        with self._transaction.read_state() as state:
            return state.codes.copy(), state.items.get_ids(np.arange(len(state.items)))

    def photo(self, id_: Id) -> Path | None:
        """Return the path of an item's photo, or None. A relative path starts at the index's directory.

        Args:
            id_: The item's id.
        """
        record = self.photo_record(id_)
        return None if record is None else self.path.parent / record.path

    def photo_record(self, id_: Id) -> PhotoRecord | None:
        """Return the stored path of an item's photo and the checksums that detect changes, or None.

        Args:
            id_: The item's id.
        """
        with self._transaction.lock:
            return self._transaction.state.items.get_photo(id_)

    @property
    def ids(self) -> list[Id]:
        """The ids of all items, in insertion order."""
        with self._transaction.read_state() as state:
            return list(state.items.get_ids(np.arange(len(state.items))).tolist())

    @property
    def method(self) -> LabelCoder:
        """The hashing model, for `encode`. Train it only through the index."""
        with self._transaction.read_state() as state:
            return state.model.get_public_method()

    @property
    def encoder(self) -> Encoder:
        """The index's pretrained model, for `encode_photos` and `encode_texts`. It is loaded on first use."""
        from oscmfh.encoders.opening import open_encoder

        with self._transaction.lock:
            if (expected := self._transaction.state.encoder_info) is None:
                raise InputError(
                    f"{self.path}: the index has no model for photos or sentences; pass features, or create "
                    "an index with --model"
                )
            if self._encoder is None or self._encoder.fingerprint != expected["fingerprint"]:
                encoder = open_encoder(expected["name"])
                if encoder.fingerprint != expected["fingerprint"]:
                    raise InputError(
                        f"{self.path}: the model {expected['name']} has changed since the index was created; "
                        "restore it, or create a new index"
                    )
                self._encoder = encoder
            return self._encoder

    @property
    def widths(self) -> tuple[int | None, int | None]:
        """The image and text feature counts; None for a modality that no item has had."""
        with self._transaction.lock:
            feature_counts = self._transaction.state.feature_counts
            return feature_counts.get(0), feature_counts.get(1)

    @property
    def classes(self) -> list[ClassName]:
        """The classes of the items, or all column indices if the labels are an unnamed matrix."""
        with self._transaction.read_state() as state:
            return list(state.model.classes.names)

    def info(self) -> dict[str, Any]:
        """Return the metadata that `oscmfh index info` prints."""
        with self._transaction.read_state() as state:
            model, trained_count = state.model, int(state.items.has_flags(TRAINED).sum())
            with saving.open_saved_file(self.path, "index") as file:
                format_version = int(file.attrs["version"])
            info = {
                "method": get_registered_name(model.method),
                "parameters": model.method.get_params(),
                "items": len(self),
                "labelled pairs": trained_count,
                "other items": len(self) - trained_count,
                "classes": self.classes,
                "image and text features": list(self.widths) if state.feature_counts else [],
                "scaling": model.scaler.describe(),
                "sketches": state.similarity is not None,
                "shared space": bool(state.similarity and state.similarity.shared_space),
                "format version": format_version,
                "stored vectors": bool(state.similarity and state.similarity.vectors is not None),
            }
            if state.encoder_info:
                info["model"] = state.encoder_info["name"]
            if model.anchor_count:
                info["rows kept as anchors"] = model.anchor_count
            return info

    def save(self) -> None:
        """Write the changes atomically. After a failure they are still in memory, so it can be retried."""
        self._transaction.commit()

    def reload(self) -> bool:
        """Load what other writers have saved, and return whether the file had changed.

        An unchanged file costs one read of its header. The encoder stays loaded.
        """
        return self._transaction.reload_state()

    def __len__(self) -> int:
        with self._transaction.lock:
            return len(self._transaction.state.items)

    def __contains__(self, id_: object) -> bool:
        with self._transaction.lock:
            return id_ in self._transaction.state.items

    def __repr__(self) -> str:
        return f"<Index {self.path.name!r}: {len(self):,} items, {self.method.bits} bits>"

    def __enter__(self) -> Self:
        self._transaction.enter_block()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error_type is None:
            self.save()
        else:
            self._transaction.roll_back()

    @contextmanager
    def _write_state(self) -> Iterator[IndexState]:
        with self._transaction.write_state(self.wait_seconds) as state:
            self._searcher = None
            yield state


@contextmanager
def lock_index(index: Index) -> Iterator[None]:
    """Act as `with index`, but take the write lock first, so that reads in the block cannot be outdated."""
    with index._transaction.lock_file(index.wait_seconds), index:
        yield


def list_items(index: Index) -> list[ItemInfo]:
    """Return the metadata of every item of `index`, from one consistent state."""
    with index._transaction.read_state() as state:
        ids = index.ids
        masks = (state.items.has_flags(flag).tolist() for flag in (HAS_MODALITY[1], TRAINED))
        return list(
            map(ItemInfo, ids, map(state.items.get_photo, ids), index.get_labels(ids), *masks, strict=True)
        )


def _validate_similarity_weight(likeness: object, has_sketches: bool) -> float:
    if likeness is None:
        return DEFAULT_SIMILARITY_WEIGHT if has_sketches else 0
    if not (isinstance(likeness, Real) and 0 <= float(likeness) <= 1):
        raise InputError(
            f"likeness must be a number from 0 (hash codes) to 1 (sketches), but got {likeness!r}"
        )
    if likeness and not has_sketches:
        raise InputError(
            f"likeness is {likeness}, but the index has no sketches; use 0, or add the items to a new index"
        )
    return float(likeness)

"""The ids, flags and photo records of an index's items."""

import json
import unicodedata
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.state import Schema, State
from oscmfh.utils.errors import InputError

type Id = int | str

# Item flags: the item has an image, has a text, and has a training row in the hashing model.
HAS_MODALITY = (1, 2)
IS_PAIR = sum(HAS_MODALITY)
TRAINED = 4


class PhotoRecord(NamedTuple):
    """The path of an item's photo and, if the index read the file, the data for detecting changes.

    Attributes:
        path: Absolute, or relative to the directory of the index file.
        stamp: The file's size and modification time. A file with an unchanged stamp is not read again.
        checksum: The CRC-32 of the file.
        description: The CRC-32 of the item's text, or None. A stored one may also cover the labels.
        table: The path of the table that the item belongs to, in the form of `path`, or None.
    """

    path: str
    stamp: str | None = None
    checksum: int | None = None
    description: int | None = None
    table: str | None = None


class ItemTable(State):
    """Ids and flags in insertion order. 7 and "7" are the same id, as they are on a command line.

    An item's *index* is its position in that order. A removed item keeps its index until `compact_rows`,
    which amortises the cost of many removals.
    """

    saved_as = Schema("items", {"ids": "_ids", "flags": "_flags", "photos": "_photos"})

    def __init__(self, ids: list[Id], flags: np.ndarray) -> None:
        self._ids, self._flags = ids, RowBuffer(flags)
        self._removed_indices: list[int] = []
        # The fields of each `PhotoRecord`, keyed by `str(id)`.
        self._photos: dict[str, Sequence[Any]] = {}

    def __len__(self) -> int:
        return len(self._ids) - len(self._removed_indices)

    def __contains__(self, id_: object) -> bool:
        return _match_key(id_, self._serial_by_id) in self._serial_by_id

    @property
    def needs_compaction(self) -> bool:
        return bool(self._removed_indices)

    def has_flags(self, flags: int, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return a mask of the items at `indices` that have all of `flags`."""
        mask: np.ndarray = self._flags.array[indices] & flags == flags
        return mask

    def compute_rows(self, flags: int) -> np.ndarray:
        """Return each item's row in a table that holds only the items with `flags`."""
        mask = self.has_flags(flags)
        rows: np.ndarray = np.cumsum(mask) - mask
        return rows

    def get_ids(self, indices: np.ndarray) -> np.ndarray:
        """Return the ids at `indices`: as int64 if every id in the table is an integer, else as objects."""
        ids = [self._ids[index] for index in indices.ravel().tolist()]
        return np.array(ids, object if self._has_string_ids else np.int64).reshape(indices.shape)

    def get_photo(self, id_: Id) -> PhotoRecord | None:
        fields = self._photos.get(_match_key(id_, self._photos))
        return None if fields is None else PhotoRecord(*fields)

    def find_indices(self, ids: Iterable[object], ignore_unknown: bool = False) -> np.ndarray:
        """Return the index of each of `ids`. An unknown id raises InputError, or is omitted."""
        serial_by_id, serials = self._serial_by_id, []
        for id_ in ids:
            if (serial := serial_by_id.get(_match_key(id_, serial_by_id))) is not None:
                serials.append(serial)
            elif not ignore_unknown:
                raise InputError(f"there is no item with the id {id_!r}; the index is unchanged")
        return np.searchsorted(self._serials.array, np.array(serials, np.int64))

    def append_rows(self, ids: list[Id], flags: np.ndarray, photos: Sequence[PhotoRecord | None]) -> None:
        first = int(self._serials.array[-1]) + 1 if self._ids else 0
        self._register_ids(ids, range(first, first + len(ids)), photos)
        self._serials.append(np.arange(first, first + len(ids)))
        self._has_string_ids |= str in set(map(type, ids))
        self._ids += ids
        self._flags.append(flags)

    def rename_rows(self, indices: np.ndarray, ids: list[Id], photos: Sequence[PhotoRecord | None]) -> None:
        """Replace the ids and photo records at `indices` simultaneously, so that items can swap ids."""
        self._unregister_ids(indices)
        self._register_ids(ids, self._serials.array[indices].tolist(), photos)
        for index, id_ in zip(indices.tolist(), ids, strict=True):
            if type(id_) is not type(self._ids[index]):
                vars(self).pop("_has_string_ids", None)
            self._ids[index] = id_

    def mark_removed(self, indices: np.ndarray) -> None:
        self._unregister_ids(indices)
        self._removed_indices += indices.tolist()

    def get_retained_mask(self) -> np.ndarray:
        """Return a mask of the items that are not marked as removed."""
        is_retained = np.ones(len(self._ids), bool)
        is_retained[self._removed_indices] = False
        return is_retained

    def compact_rows(self) -> None:
        """Delete the items that are marked as removed, which renumbers the others."""
        is_retained = self.get_retained_mask()
        self._serials = RowBuffer(self._serials.array[is_retained])
        self._flags = RowBuffer(self._flags.array[is_retained])
        self._ids, self._removed_indices = list(compress(self._ids, is_retained.tolist())), []
        vars(self).pop("_has_string_ids", None)

    def _register_ids(
        self, ids: list[Id], serials: Iterable[int], photos: Sequence[PhotoRecord | None]
    ) -> None:
        self._serial_by_id.update(zip(map(str, ids), serials, strict=True))
        self._photos.update((str(id_), photo) for id_, photo in zip(ids, photos, strict=True) if photo)

    def _unregister_ids(self, indices: np.ndarray) -> None:
        for index in indices.tolist():
            del self._serial_by_id[str(self._ids[index])]
            self._photos.pop(str(self._ids[index]), None)

    @cached_property
    def _has_string_ids(self) -> bool:
        return str in set(map(type, self._ids))

    @cached_property
    def _serials(self) -> RowBuffer:
        """An increasing serial number per item, which compaction does not change."""
        return RowBuffer(np.arange(len(self._ids)))

    @cached_property
    def _serial_by_id(self) -> dict[str, int]:
        """Built lazily, because an unfiltered search does not need it."""
        return dict(zip(map(str, self._ids), self._serials.array.tolist(), strict=True))

    def _serialize_state(self) -> dict[str, Any]:
        return {
            "ids": _encode_json(self._ids),
            "flags": self._flags.array,
            "photos": _encode_json(self._photos),
        }

    def _restore_state(self, saved: dict[str, Any]) -> None:
        ItemTable.__init__(self, json.loads(saved["ids"].tobytes()), saved["flags"])
        self._photos = json.loads(saved["photos"].tobytes())

    def _get_derived_attributes(self) -> Iterable[str]:
        return ["_removed_indices"]


def _match_key(id_: object, keys: Container[str]) -> str:
    """Return `str(id_)` in the Unicode form (NFC, or NFD as in macOS file names) that `keys` contains."""
    key = str(id_)
    if key.isascii() or key in keys:
        return key
    forms = unicodedata.normalize("NFC", key), unicodedata.normalize("NFD", key)
    return next((form for form in forms if form in keys), key)


def _encode_json(value: object) -> np.ndarray:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)

"""The provenance metadata that `oscmfh embed` and `oscmfh data` store in a dataset file."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from oscmfh.data.features import iter_row_blocks

if TYPE_CHECKING:
    import h5py

_CHECKSUM_ARRAYS = ("image", "text", "labels")


@dataclass(frozen=True)
class Provenance:
    """The content of the HDF5 attribute `recipe`, a JSON object with these field names.

    Attributes:
        description: A phrase that identifies the data in captions.
        models: The encoder's name, fingerprint and precision, for "image" and for "text".
        follows: The registered dataset that the file reproduces with the paper's settings, if any.
        queries: The default number of rows to hold out as queries.
        chunk_size: The default chunk size.
        repeats_photos: Whether an image occurs in several rows, which a random split would leak.
    """

    description: str
    models: dict[str, dict[str, str]] = field(default_factory=dict)
    follows: str | None = None
    queries: int | None = None
    chunk_size: int | None = None
    repeats_photos: bool = False


def write_provenance(file: h5py.File, provenance: Provenance) -> None:
    """Store `provenance` in `file`, whose arrays must already be written.

    If `provenance.follows` is set, also store a checksum, so that modified arrays fail verification.
    """
    file.attrs["recipe"] = json.dumps({"format": 1, **asdict(provenance)})
    if provenance.follows:
        file.attrs["seal"] = _compute_checksum(file)


def read_provenance(path: Path) -> Provenance | None:
    """Return the provenance stored in `path`, or None if it has none or is not an HDF5 file."""
    try:
        with open_unlocked_hdf5(path) as file:
            serialized = file.attrs["recipe"]
    except OSError, KeyError:
        return None
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(Provenance).validate_json(serialized)
    except ValidationError:  # Another program wrote an attribute with the same name.
        return None


def has_valid_checksum(path: Path) -> bool:
    """Return whether the arrays in `path` match the checksum that `write_provenance` stored."""
    with open_unlocked_hdf5(path) as file:
        has_arrays = all(name in file for name in _CHECKSUM_ARRAYS)
        return has_arrays and file.attrs.get("seal") == _compute_checksum(file)


@contextmanager
def open_unlocked_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open `path` through a Python file object, which takes no lock and conflicts with no other reader."""
    import h5py

    with path.open("rb") as handle, h5py.File(handle, "r") as file:
        yield file


def _compute_checksum(file: h5py.File) -> str:
    checksum = 0
    for name in _CHECKSUM_ARRAYS:
        for block in iter_row_blocks(len(file[name]), 2048):
            checksum = zlib.crc32(file[name][block], checksum)
    return f"crc32:{checksum:08x}"

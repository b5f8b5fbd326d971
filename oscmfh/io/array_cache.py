"""The user's cache of arrays that were converted to .npy files so that they can be memory-mapped.

An entry is KEY.npy, with its source's name in KEY.txt. KEY hashes the content of the source's files. An entry
appears by an atomic rename, and writers hold one lock, so a killed or concurrent command cannot damage it.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from platformdirs import user_cache_path

from oscmfh.data.features import to_dense
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.formats.mapped_files import FileSegment, FileVersion
from oscmfh.utils.errors import InputError
from oscmfh.utils.filesystem import atomic_write, create_file_lock
from oscmfh.utils.progress import ProgressCallback, ProgressCounter

_FORMAT_VERSION = 1
_KEY_LENGTH = 32
_KEY_PATTERN = "[0-9a-f]" * _KEY_LENGTH
# The size of the .npy header of any matrix.
_HEADER_BYTES = 128

_logger = logging.getLogger(__name__)


class CacheEntry(NamedTuple):
    source: str
    byte_count: int
    created: datetime


def get_cache_directory() -> Path:
    """Return `converted-arrays` under $OSCMFH_CACHE, or else under the user's cache directory."""
    root = os.environ.get("OSCMFH_CACHE")
    return (Path(root).expanduser() if root else user_cache_path("oscmfh")) / "converted-arrays"


def convert_arrays(arrays: Sequence[LazyArray], progress: ProgressCallback | None) -> list[FileSegment]:
    """Return a cache file for each of `arrays`, after converting those that have none."""
    directory = _create_private_directory()
    paths = [directory / f"{_compute_key(array)}.npy" for array in arrays]
    if _find_missing(paths, arrays):
        with _lock_directory(directory):
            if missing := _find_missing(paths, arrays):  # Another command may have converted them meanwhile.
                _write_entries(directory, missing, progress)
    return [
        FileSegment(FileVersion.from_path(path), _HEADER_BYTES, array.matrix_shape, array.dtype)
        for path, array in zip(paths, arrays, strict=True)
    ]


def list_cache_entries() -> list[CacheEntry]:
    """Return the complete entries, oldest first."""
    entries = []
    for path in get_cache_directory().glob(f"{_KEY_PATTERN}.npy"):
        with suppress(FileNotFoundError):  # Another command is clearing the cache.
            status, source = path.stat(), path.with_suffix(".txt").read_text("utf-8")
            entries.append(CacheEntry(source, status.st_size, datetime.fromtimestamp(status.st_mtime)))
    return sorted(entries, key=lambda entry: entry.created)


def clear_cache() -> int:
    """Delete every entry, and return the number of bytes freed. It waits for a running conversion."""
    directory, byte_count = get_cache_directory(), 0
    if directory.exists():
        with _lock_directory(directory):
            for path in list(directory.glob(f"{_KEY_PATTERN}.*")):
                byte_count += path.stat().st_size
                path.unlink()
    return byte_count


def _create_private_directory() -> Path:
    directory = get_cache_directory()
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{directory} cannot be created ({error.strerror}); set OSCMFH_CACHE to a writable directory"
        ) from None
    if os.name == "posix" and (status := directory.stat()).st_uid != os.geteuid():
        raise InputError(f"{directory} belongs to another user; set OSCMFH_CACHE to a directory of your own")
    if os.name == "posix" and status.st_mode & 0o077:
        directory.chmod(0o700)
    return directory


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    with create_file_lock(directory / "lock"):
        for leftover in list(directory.glob(f".{_KEY_PATTERN}.*.part")):  # Its writer was killed.
            leftover.unlink()
        yield


def _compute_key(array: LazyArray) -> str:
    layout = (array.name, array.matrix_shape, array.dtype.str, array.is_load_transposed)
    content = (_FORMAT_VERSION, layout, [_hash_file(file) for file in array.list_files()])
    return hashlib.sha256(repr(content).encode()).hexdigest()[:_KEY_LENGTH]


@cache
def _hash_file(version: FileVersion) -> str:
    with version.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    version.check_unchanged()
    return digest


def _find_missing(paths: list[Path], arrays: Sequence[LazyArray]) -> dict[Path, LazyArray]:
    return {
        path: array
        for path, array in zip(paths, arrays, strict=True)
        if not (path.exists() and path.stat().st_size == _HEADER_BYTES + array.size * array.dtype.itemsize)
    }


def _write_entries(directory: Path, arrays: dict[Path, LazyArray], progress: ProgressCallback | None) -> None:
    first, *others = arrays.values()
    subject = f"{first} and {len(others):,} more shards" if others else str(first)
    byte_count = sum(array.size * array.dtype.itemsize for array in arrays.values())
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"converting {subject} needs {byte_count / 1e9:,.1f} GB in {directory}, and "
            f"{free_bytes / 1e9:,.1f} GB is free; run `oscmfh data cache --clear`, or set OSCMFH_CACHE to a "
            "directory on a larger disk"
        )
    _logger.info("Converting %s into %s (%.1f GB), once.", subject, directory, byte_count / 1e9)
    counter = ProgressCounter(progress, byte_count)
    for path, array in arrays.items():
        versions = array.list_files()
        source = f"{array.path.absolute()}:{array.name}".removesuffix(":")
        path.with_suffix(".txt").write_text(source, "utf-8", "replace")
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.matrix_shape}
            np.lib.format.write_array_header_1_0(file, header)
            for _, block in array.iter_blocks():
                counter.add(file.write(np.ascontiguousarray(to_dense(block), array.dtype).data))
            for version in versions:
                version.check_unchanged()

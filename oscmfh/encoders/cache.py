"""An on-disk cache of computed features, from which an interrupted embedding job resumes."""

import hashlib
import sqlite3
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from oscmfh.encoders.encoder import Encoder
from oscmfh.encoders.images import ImageFile
from oscmfh.utils.errors import InputError
from oscmfh.utils.filesystem import create_file_lock


class EmbeddingCache:
    """A mapping from keys to float32 feature vectors.

    A key identifies a model and an input, not a table row. Features are therefore reused after the table is
    edited, and never after the image, the text or the model has changed.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, row BLOB)")

    def __contains__(self, key: bytes) -> bool:
        return bool(self._connection.execute("SELECT 1 FROM features WHERE key = ?", (key,)).fetchone())

    def write_features(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        """Store one row of `features` per key, in a single transaction."""
        rows = (row.tobytes() for row in features.astype("<f4"))
        with self._connection:
            self._connection.executemany("REPLACE INTO features VALUES (?, ?)", zip(keys, rows, strict=True))

    def read_features(self, keys: Sequence[bytes]) -> np.ndarray:
        """Return the features of `keys`, all of which must be in the cache."""
        query = "SELECT row FROM features WHERE key = ?"
        return np.stack(
            [np.frombuffer(self._connection.execute(query, (key,)).fetchone()[0], "<f4") for key in keys]
        )


@contextmanager
def open_embedding_cache(output_path: Path) -> Iterator[EmbeddingCache]:
    """Yield the cache for the dataset `output_path`. It is deleted unless the block raises an exception."""
    path = output_path.with_name(f"{output_path.name}.unfinished")
    path.parent.mkdir(parents=True, exist_ok=True)
    # SQLite's locking fails on many cluster file systems, so `_lock_output` replaces it.
    uri = f"{path.resolve().as_uri()}?nolock=1"
    with _lock_output(output_path):
        try:
            with closing(sqlite3.connect(uri, uri=True)) as connection:
                yield EmbeddingCache(connection)
        except sqlite3.OperationalError as error:
            raise InputError(f"{path}: {error}; fix that, and run the same command to resume") from error
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path} is corrupt ({error}); remove it to restart") from error
        path.unlink()


@contextmanager
def _lock_output(output_path: Path) -> Iterator[None]:
    lock_path = output_path.with_name(f".{output_path.name}.lock")
    try:
        lock = create_file_lock(lock_path).acquire(timeout=0)
    except TimeoutError:
        raise InputError(f"another process is writing {output_path}; wait, or use another --out") from None
    with lock:
        yield
    with suppress(OSError):  # Windows cannot delete a file that the next process has already opened.
        lock_path.unlink()


def compute_image_keys(encoder: Encoder, image_files: Sequence[ImageFile]) -> list[bytes]:
    """Return each file's cache key, from its path, size and timestamps, since hashing its content is slow."""
    return [_compute_key(encoder, "image", _get_file_signature(file)) for file in image_files]


def compute_text_keys(encoder: Encoder, texts: Sequence[str]) -> list[bytes]:
    """Return each text's cache key."""
    return [_compute_key(encoder, "text", text) for text in texts]


def _compute_key(encoder: Encoder, modality: str, content: object) -> bytes:
    serialized = ascii((encoder.fingerprint, encoder.precision, modality, content))
    return hashlib.sha256(serialized.encode()).digest()


def _get_file_signature(file: ImageFile) -> tuple[object, ...]:
    if isinstance(file, zipfile.Path):
        member = file.root.getinfo(file.at)
        return file.at, member.file_size, member.CRC
    try:
        status = file.stat()
    except OSError, ValueError:  # Decoding reports the error, together with those of other files.
        return (str(file),)
    # Renaming, extracting and `exiftool -P` can preserve the size and the mtime, but not the ctime.
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

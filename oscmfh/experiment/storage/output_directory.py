"""Locking an output directory, and replacing its generated files without touching the user's."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from oscmfh.utils.errors import InputError
from oscmfh.utils.filesystem import create_file_lock, write_files_atomically

INCOMPLETE_MARKER_NAME = "OSCMFH-INCOMPLETE.txt"

_INCOMPLETE_MESSAGE = (
    b"A command is writing this directory, or was interrupted while writing it, so its tables and figures\n"
    b"may come from different runs. Run that command again. It removes this file when it finishes.\n"
)
# Maps each generated file to the digests that it may have. A file with another digest belongs to the user.
_FILE_LIST_NAME = ".oscmfh-files.json"
_LOCK_NAME = ".oscmfh.lock"
# Other commands, such as `embed`, may be writing temporary files of other types in the same directory.
_OUTPUT_SUFFIXES = {".md", ".csv", ".tex", ".json", ".txt", ".png", ".pdf", ".gz", ".npz", ".scores"}

_logger = logging.getLogger(__name__)


@contextmanager
def lock_output_directory(directory: Path, file_names: Iterable[str] = ()) -> Iterator[None]:
    """Create `directory`, wait for its exclusive lock, and remove the temporary files of killed commands.

    If the block raises before it writes anything, whatever this call created is removed again.

    Raises:
        InputError: If `directory` is not writable, or one of `file_names` is a file of the user's.
    """
    from filelock import Timeout

    lock_path = directory / _LOCK_NAME
    new_paths = [path for path in (lock_path, directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = create_file_lock(lock_path)
    except OSError as error:
        raise InputError(
            f"{directory}: cannot write there ({error.strerror}); choose another --out"
        ) from None
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _logger.info("Waiting for another command to release %s.", lock_path)
        lock.acquire()
    try:
        _check_replaceable(directory, file_names)
        _remove_temporary_files(directory)
        yield
    except BaseException:
        with suppress(OSError):
            for path in new_paths:
                path.unlink() if path == lock_path else path.rmdir()
        raise
    finally:
        lock.release()


def write_outputs(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace the generated files of `directory`, whose lock the caller holds, with `files`.

    A full disk changes no file. A kill leaves either a consistent directory or `INCOMPLETE_MARKER_NAME`.
    """
    _check_replaceable(directory, files)
    old_digests = _read_file_list(directory)
    new_digests = {name: [_compute_digest(content)] for name, content in files.items()}
    # Written first, so that after a kill both the old and the new files are recognised as generated.
    all_digests = {
        name: old_digests.get(name, []) + new_digests.get(name, []) for name in old_digests | new_digests
    }
    contents = {INCOMPLETE_MARKER_NAME: _INCOMPLETE_MESSAGE, _FILE_LIST_NAME: _to_json(all_digests), **files}
    for name in files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    write_files_atomically({directory / name: content for name, content in contents.items()})
    for name in old_digests.keys() - files.keys():
        if _is_generated(directory, name, old_digests):
            (directory / name).unlink()
    write_files_atomically({directory / _FILE_LIST_NAME: _to_json(new_digests)})
    (directory / INCOMPLETE_MARKER_NAME).unlink()


def mark_incomplete(directory: Path) -> None:
    """Mark the files of `directory` as outdated until the next `write_outputs`."""
    write_files_atomically({directory / INCOMPLETE_MARKER_NAME: _INCOMPLETE_MESSAGE})


def _remove_temporary_files(directory: Path) -> None:
    """Remove the `.NAME.RANDOM.part` files that `atomic_write` leaves after a kill."""
    for pattern in (".*.part", "store/*/.*.part"):
        for path in directory.glob(pattern):
            if Path(path.stem).with_suffix("").suffix in _OUTPUT_SUFFIXES:
                path.unlink(missing_ok=True)


def _check_replaceable(directory: Path, names: Iterable[str]) -> None:
    digests = _read_file_list(directory)
    for name in names:
        if (directory / name).exists() and not _is_generated(directory, name, digests):
            raise InputError(
                f"{directory / name}: oscmfh did not write this file, or it was edited since; "
                "move it or choose another directory"
            )


def _is_generated(directory: Path, name: str, digests: dict[str, list[str]]) -> bool:
    path = directory / name
    is_inside = path.parent.resolve().is_relative_to(directory.resolve())
    return is_inside and path.is_file() and _compute_digest(path.read_bytes()) in digests.get(name, [])


def _compute_digest(content: bytes) -> str:
    """Hash `content` with normalised line endings, because git may convert them."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _read_file_list(directory: Path) -> dict[str, list[str]]:
    try:
        return dict(json.loads((directory / _FILE_LIST_NAME).read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def _to_json(digests: dict[str, list[str]]) -> bytes:
    return (json.dumps(digests, sort_keys=True) + "\n").encode()

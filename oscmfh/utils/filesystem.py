"""Atomic file writes and inter-process file locks."""

import os
import secrets
import stat
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

_OWNER_READ_WRITE = stat.S_IRUSR | stat.S_IWUSR
# Windows cannot replace a file while a reader has it open, so the replacement is retried there.
_READER_TIMEOUT_SECONDS = 30 if sys.platform == "win32" else 0


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file beside `path`, which replaces `path` if the block ends without error.

    The temporary file has the owner and the permissions of the file that it replaces from the start.
    """
    with _create_temporary_file(path) as temporary_path:
        yield temporary_path
        _sync_and_copy_mode(temporary_path, path)
        _replace_file(temporary_path, path)


def write_files_atomically(files: Mapping[Path, bytes]) -> None:
    """Replace `files` in order, after all are synced to disk, so that a full disk changes none."""
    with ExitStack() as stack:
        temporary_paths = {}
        for path, content in files.items():
            temporary_paths[path] = stack.enter_context(_create_temporary_file(path))
            temporary_paths[path].write_bytes(content)
            _sync_and_copy_mode(temporary_paths[path], path)
        for path, temporary_path in temporary_paths.items():
            _replace_file(temporary_path, path)


def create_file_lock(path: Path, reference: Path | None = None) -> BaseFileLock:
    """Return an unacquired lock that any thread may release, with the permissions of `reference`.

    Many cluster file systems have no `flock`. There the lock is the existence of its file.
    """
    from filelock import FileLock, SoftFileLock

    with tempfile.TemporaryFile(dir=path.parent) as probe:
        has_flock, has_chmod = _supports_flock(probe.fileno()), _supports_chmod(probe.fileno())
    lock_class = FileLock if has_flock else SoftFileLock
    if not (has_chmod and reference and reference.exists()):
        return lock_class(path, thread_local=False)
    if has_flock:
        # filelock sets the mode only of a file that it makes, and never the owner.
        with suppress(FileExistsError):
            path.touch(_OWNER_READ_WRITE, exist_ok=False)
        if not path.is_symlink():
            _copy_ownership_and_mode(path, reference)
    return lock_class(
        path, thread_local=False, mode=stat.S_IMODE(reference.stat().st_mode) | _OWNER_READ_WRITE
    )


@contextmanager
def _create_temporary_file(path: Path) -> Iterator[Path]:
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        _create_with_permissions_of(temporary_path, path)
        yield temporary_path
    except OSError as error:
        # A full disk names no file, and the temporary file's name means nothing to the user.
        if error.errno and error.filename in (None, temporary_path, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _create_with_permissions_of(path: Path, reference: Path) -> None:
    """Create an empty file that is never more readable than `reference`, if that exists."""
    if not reference.exists():
        path.touch(exist_ok=False)
        return
    path.touch(_OWNER_READ_WRITE, exist_ok=False)
    _copy_ownership_and_mode(path, reference)


def _copy_ownership_and_mode(path: Path, reference: Path) -> None:
    """Copy the owner, group and permissions of `reference` to `path`, where permitted."""
    status = reference.stat()
    if sys.platform != "win32":
        with suppress(OSError):  # Only a member of the group may assign it.
            os.chown(path, -1, status.st_gid)
        with suppress(OSError):  # Only root may change the owner.
            os.chown(path, status.st_uid, -1)
    _copy_mode(status, path, _OWNER_READ_WRITE)


def _copy_mode(reference: os.stat_result, path: Path, extra_bits: int = 0) -> None:
    mode = stat.S_IMODE(reference.st_mode) | extra_bits
    if path.stat().st_gid != reference.st_gid:
        # A different group gets only the permissions of other users.
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # Some file systems have no permissions to set.
        path.chmod(mode)


def _sync_and_copy_mode(temporary_path: Path, path: Path) -> None:
    with temporary_path.open("rb+") as written:
        os.fsync(written.fileno())
    if path.exists():
        _copy_mode(path.stat(), temporary_path)


def _replace_file(temporary_path: Path, path: Path) -> None:
    deadline = time.monotonic() + _READER_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            temporary_path.replace(path)
            return
        time.sleep(0.05)
    temporary_path.replace(path)


def _supports_flock(descriptor: int) -> bool:
    if sys.platform == "win32":
        return True  # filelock uses the locks of Windows there.
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _supports_chmod(descriptor: int) -> bool:
    if sys.platform == "win32":
        return False
    try:
        os.fchmod(descriptor, _OWNER_READ_WRITE)
    except OSError:
        return False
    return True

"""Loading, locking, committing and rolling back the state of an index file."""

import glob
import secrets
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary, finalize

from filelock import BaseFileLock, Timeout

from oscmfh.index.state import IndexState
from oscmfh.index.updates import compact_items
from oscmfh.persistence import saving
from oscmfh.utils.errors import InputError
from oscmfh.utils.filesystem import create_file_lock

# The acquired file locks by (path, thread id), to detect a thread that would wait for its own lock.
_file_locks: WeakValueDictionary[tuple[Path, int], BaseFileLock] = WeakValueDictionary()


class TransactionManager:
    """Serialises access to one index file. A transaction holds the file lock from its first write to its end.

    Threads share the transaction, so a rollback is reported to every thread that wrote in it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.RLock()
        self._file_lock: BaseFileLock | None = None
        self._state: IndexState | None = None
        self._revision = ""
        self._writer_threads: set[int] = set()
        self._rolled_back_threads: set[int] = set()
        # The writer threads with uncommitted changes that precede their current `with` block.
        self._earlier_writer_threads: set[int] = set()
        # A finalizer must not commit: it cannot tell a normal exit from `sys.exit(1)` or a handled exception.
        finalize(self, _warn_if_uncommitted, path, self._writer_threads)

    @property
    def state(self) -> IndexState:
        """The lazily loaded state, which may have pending removals. The caller must hold `lock`."""
        return self._state or self._load_state()

    def create_file(self, state: IndexState, timeout: float) -> None:
        self._acquire_file_lock(timeout)
        try:
            self.check_file_absent()  # Another process may have created it during the wait.
            self._state = state
            self._write_file()
        finally:
            self._release_file_lock()

    def check_file_absent(self) -> None:
        if self.path.exists():
            raise InputError(f"{self.path}: the file exists; open it, or choose another name")

    @contextmanager
    def read_state(self) -> Iterator[IndexState]:
        """Yield the compacted state, with the uncommitted changes."""
        with self.lock:
            with self._roll_back_if_inconsistent():
                compact_items(self.state)
            yield self.state

    @contextmanager
    def lock_file(self, timeout: float) -> Iterator[None]:
        """Exclude other writers during the block, which starts from the file's latest revision."""
        with self.lock:
            self._check_not_rolled_back()
            if self._file_lock is not None:
                yield
                return
            self._acquire_file_lock(timeout)
            try:
                self.reload_state()
                yield
            finally:
                if not self._writer_threads:
                    self._release_file_lock()

    @contextmanager
    def write_state(self, timeout: float) -> Iterator[IndexState]:
        """Yield the state for modification. The file stays locked until a commit or rollback."""
        with self.lock_file(timeout), self._roll_back_if_inconsistent():
            yield self.state
            self._writer_threads.add(threading.get_ident())

    def reload_state(self) -> bool:
        """Load the file if its revision differs from the one in memory, and return whether it did."""
        with self.lock:
            if self._state is not None and saving.read_revision(self.path, "index") == self._revision:
                return False
            if self._writer_threads:
                raise InputError(f"{self.path}: reloading would discard the unsaved changes; save them first")
            self._load_state()
            return True

    def commit(self) -> None:
        """Replace the file atomically. After a failure, the transaction is still open."""
        with self.lock:
            self._check_not_rolled_back()
            if self._writer_threads:
                self._write_file()

    def enter_block(self) -> None:
        with self.lock:
            self._earlier_writer_threads |= self._writer_threads & {threading.get_ident()}

    def roll_back(self) -> None:
        """Discard the uncommitted changes. A thread that made any outside this block gets an error later."""
        with self.lock:
            notified_threads = {threading.get_ident()} - self._earlier_writer_threads
            if self._file_lock is not None:
                self._discard_state()
            self._rolled_back_threads -= notified_threads

    def _write_file(self) -> None:
        with self.read_state() as state:
            state.prepare_save()
        # This process holds the lock, so any temporary file was left by a killed writer.
        for leftover in self.path.parent.glob(f".{glob.escape(self.path.name)}.{'[0-9a-f]' * 8}.part"):
            leftover.unlink()
        revision = secrets.token_hex(8)
        saving.write_saved_file(self.path, "index", state.model.method, state, revision)
        self._revision = revision
        self._release_file_lock()

    def _load_state(self) -> IndexState:
        _, state, self._revision = saving.read_saved_file(self.path, "index")
        assert isinstance(state, IndexState)
        self._state = state
        return state

    def _discard_state(self) -> None:
        self._rolled_back_threads |= self._writer_threads
        self._state = None
        self._release_file_lock()

    @contextmanager
    def _roll_back_if_inconsistent(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._state is not None and not self._state.is_consistent:
                self._discard_state()
            raise

    def _check_not_rolled_back(self) -> None:
        # The error of a thread that has exited goes to the next caller.
        other_threads = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        if affected_threads := self._rolled_back_threads - other_threads:
            self._rolled_back_threads -= affected_threads
            raise InputError(
                f"{self.path}: a change was interrupted, so the index was rolled back to its last save; "
                "repeat the changes since then"
            )

    def _acquire_file_lock(self, timeout: float) -> None:
        key = (self.path, threading.get_ident())
        if (existing := _file_locks.get(key)) and existing.is_locked:
            raise InputError(
                f"{self.path}: another Index object in this thread has unsaved changes; save it first"
            )
        file_lock = create_file_lock(self.path.with_name(f".{self.path.name}.lock"), reference=self.path)
        try:
            file_lock.acquire(timeout=timeout)
        except Timeout:
            raise InputError(
                f"{self.path}: another writer still holds the lock after {timeout:g} s; retry after it saves"
            ) from None
        self._file_lock = _file_locks[key] = file_lock

    def _release_file_lock(self) -> None:
        if self._file_lock is not None:
            self._file_lock.release(force=True)
        self._file_lock = None
        self._writer_threads.clear()
        self._earlier_writer_threads.clear()


def _warn_if_uncommitted(path: Path, writer_threads: set[int]) -> None:
    if writer_threads:
        message = (
            f"{path}: unsaved changes were discarded; call save(), or change the index in a `with` block"
        )
        warnings.warn(message, stacklevel=1)

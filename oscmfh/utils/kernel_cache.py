"""A disk cache of compiled kernels, with one content-addressed file for each entry.

numba's own cache maps keys to numbered files through an index, which it writes first. After a failed write,
or when two CPU types share a directory, the index can point to another kernel's file. Here the file name is
a hash of everything that the machine code depends on, so an entry is either correct or absent.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from oscmfh.utils.filesystem import atomic_write


class KernelCache(FunctionCache):  # type: ignore[misc]
    """numba's function cache with other storage. A full disk or a corrupt entry causes a recompilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        prefix = Path(self.cache_path, self._impl.filename_base)
        inputs = numba.__version__, self._impl.locator.get_source_stamp(), _hash_kernel_modules()
        self._cache_file = _EntryStore(prefix, _hash(inputs))

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


class _EntryStore:
    """A replacement for numba's `IndexDataCacheFile`. A key identifies the signature and CPU type."""

    def __init__(self, prefix: Path, source_hash: str) -> None:
        self._prefix, self._source_hash = prefix, source_hash

    def load(self, key: object) -> Any:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return pickle.loads(self._get_path(key).read_bytes())
        return None

    def save(self, key: object, data: object) -> None:
        with atomic_write(self._get_path(key)) as temporary_path:
            temporary_path.write_bytes(dumps(data))

    def _get_path(self, key: object) -> Path:
        return Path(f"{self._prefix}.{_hash((self._source_hash, key))}.nbc")


@cache
def _hash_kernel_modules(package: Path = Path(__file__).parents[1]) -> str:
    """Hash every module of `package` that uses numba, since a kernel inlines those that it calls."""
    sources = (path.read_bytes() for path in sorted(package.rglob("*.py")))
    kernel_sources = [source for source in sources if b"numba" in source or b"utils.jit" in source]
    return hashlib.sha256(b"".join(kernel_sources)).hexdigest()


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]

"""The key under which a run is stored: a hash of its settings, its dataset and its code.

The key covers everything that a built-in method depends on. No key can cover what a user-defined method
depends on, so its stored runs are reused only on request, and its key adds just its source files.
"""

import hashlib
import json
import secrets
import sys
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import psutil

from oscmfh.experiment.environment import NUMERIC_LIBRARIES, PACKAGE_DIRECTORY, get_hardware, get_versions
from oscmfh.experiment.specs import RunSpec
from oscmfh.methods.base import Method

# psutil truncates the boot time, from which it derives the start time of a process, to whole seconds.
_START_TIME_TOLERANCE = 1.0

_class_tokens: WeakKeyDictionary[type[Method], str] = WeakKeyDictionary()


def compute_run_key(run: RunSpec, label: str, dataset_hash: str, code_hash: str) -> str:
    """Return the name of the run's files in a `RunStore`. A timed run's key also covers the hardware."""
    # Two user-defined classes with equal names and files can still differ, so table rows never share a run.
    method = [run.method.__module__, run.method.__qualname__, label if run.is_user_defined else None]
    settings = [method, run.parameters, run.stream, run.mode, run.database, run.frozen_codes, run.threads]
    hardware = get_hardware() if run.is_timed else None
    identity = json.dumps([settings, dataset_hash, code_hash, hardware], sort_keys=True, default=repr)
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def compute_timed_keys(keys: Collection[str]) -> dict[str, str]:
    """Map each of a timed plan's `keys` to "KEY-HASH", so that no other plan shares or replaces its runs."""
    suffix = hashlib.sha256(" ".join(sorted(keys)).encode()).hexdigest()[:12]
    return {key: f"{key}-{suffix}" for key in keys}


@cache
def compute_package_hash() -> str:
    """Return one hash of all source files of this package and the versions of its numeric libraries."""
    paths = sorted(PACKAGE_DIRECTORY.rglob("*.py"), key=Path.as_posix)
    return _hash_files(paths, " ".join(get_versions()[name] for name in NUMERIC_LIBRARIES))


def compute_source_hash(method: type[Method]) -> str:
    """Return a hash of this package and of the files that define `method` and its user-defined bases."""
    paths = [path for path in list_source_files(method) if path]
    return _hash_files(paths, compute_package_hash())


def compute_code_hash(method: type[Method], is_reloaded_on_change: bool) -> str:
    """Return `compute_source_hash(method)`, made unique to the class object if its files may not describe it.

    That is the case for a class without a file, as in a notebook; for a class that a function created; and
    for a file that was modified after this process started, since it may have been imported before the edit.

    Args:
        method: A built-in or user-defined class.
        is_reloaded_on_change: Whether the class was just loaded from `file.py:Class`, so matches its file.
    """
    source_hash = compute_source_hash(method)
    are_files_current = all(path and not _is_newer_than_process(path) for path in list_source_files(method))
    if is_reloaded_on_change or (are_files_current and "<locals>" not in method.__qualname__):
        return source_hash
    return source_hash + _class_tokens.setdefault(method, secrets.token_hex(16))


def list_user_classes(method: type[Method]) -> list[type[Method]]:
    """Return `method` and those of its `Method` bases that are defined outside this package."""
    return [
        cls
        for cls in method.__mro__
        if issubclass(cls, Method) and cls.__module__.partition(".")[0] != "oscmfh"
    ]


def list_source_files(method: type[Method]) -> list[Path | None]:
    """Return the file of each class of `list_user_classes(method)`, or None where there is none."""
    names = [getattr(sys.modules.get(cls.__module__), "__file__", None) for cls in list_user_classes(method)]
    return [Path(name) if name and Path(name).is_file() else None for name in names]


def _is_newer_than_process(path: Path) -> bool:
    return path.stat().st_mtime > psutil.Process().create_time() + _START_TIME_TOLERANCE


def _hash_files(paths: Iterable[Path], prefix: str) -> str:
    digest = hashlib.sha256(prefix.encode())
    for path in paths:
        # Line endings are normalised so that the checkouts of a cluster's machines agree.
        digest.update(hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()

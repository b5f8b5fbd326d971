"""Recursive listing of a directory's files."""

import os
from collections.abc import Iterator
from pathlib import Path

from oscmfh.utils.errors import InputError

# The thumbnail caches, recycle bins and snapshots of operating systems and NAS devices, in lower case.
_SYSTEM_DIRECTORIES = {
    "#recycle",
    "#snapshot",
    "$recycle.bin",
    "@eadir",
    "@recently-snapshot",
    "@recycle",
    "__macosx",
    "lost+found",
    "recycler",
    "system volume information",
}


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files at any depth under `directory` in sorted order, except hidden and system ones.

    Symbolic links to directories are followed, and each target is visited once, so cycles terminate.

    Raises:
        InputError: If a directory cannot be listed, since its files would otherwise appear deleted.
    """
    visited = set()
    for parent_name, subdirectories, file_names in os.walk(
        directory, onerror=_raise_listing_error, followlinks=True
    ):
        parent = Path(parent_name)
        if parent.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(parent.resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and name.lower() not in _SYSTEM_DIRECTORIES
        )
        yield from (parent / name for name in sorted(file_names) if not name.startswith("."))


def _raise_listing_error(error: OSError) -> None:
    raise InputError(
        f"{error.filename} cannot be listed ({error.strerror}); check its path and permissions"
    ) from error

"""Reading and writing a method or an index as one versioned HDF5 file, without pickle."""

import errno
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from oscmfh.methods.base import Method
from oscmfh.methods.registry import find_installed_name, is_installed, load_method_class
from oscmfh.methods.state import State, get_schema, iter_state_classes
from oscmfh.persistence.migrations import format_1
from oscmfh.persistence.serialization import Deserializer, Serializer
from oscmfh.persistence.stored import Stored
from oscmfh.persistence.tree import TreeReader, TreeWriter
from oscmfh.utils.errors import InputError, add_error_context
from oscmfh.utils.filesystem import atomic_write

type ContentType = Literal["method", "index"]

FORMAT = "oscmfh"
FORMAT_VERSION = 2

_HDF5_CHUNK_BYTES = 1 << 20
# The exceptions that h5py, json and TreeReader raise on corrupt data.
_CORRUPTION_ERRORS = (
    OSError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    RuntimeError,
)


def save_method(method: Method, path: str | PathLike[str]) -> None:
    """Save a method's complete state, so that training can continue after `load_method`.

    Args:
        method: Any `Method`, trained or not.
        path: The output file. An existing file is replaced only if it is also a saved method.
    """
    path = Path(path).expanduser().resolve()
    if path.exists():
        with open_saved_file(path, "method"):
            pass
    write_saved_file(path, "method", method, {})


def load_method(path: str | PathLike[str], cls: type[Method] | None = None) -> Method:
    """Load a method that `save_method` wrote. No code in the file, or referenced by it, is executed.

    Args:
        path: The input file.
        cls: The class of a user-defined method. It is required only if the class is neither installed nor
            imported from a module with the same name as when it was saved.
    """
    return read_saved_file(Path(path).expanduser(), "method", cls)[0]


def write_saved_file(
    path: Path, content_type: ContentType, method: Method, extras: object, revision: str = ""
) -> None:
    """Replace the file atomically. `extras` is any value that an attribute of a `State` may have."""
    root = {"name": find_installed_name(type(method)), "method": method, "extras": extras}
    datasets = TreeWriter(Serializer().serialize(root)).datasets
    # Built in memory, because HDF5 cannot close a file cleanly on a full disk.
    buffer = BytesIO()
    with h5py.File(buffer, "w", libver="v110") as file:
        # Fixed-length strings are stored in the checksummed header; variable-length strings are not.
        file.attrs.update(format=np.bytes_(FORMAT), version=FORMAT_VERSION, content=np.bytes_(content_type))
        file.attrs["revision"] = np.bytes_(revision)
        for name, array in datasets.items():
            # Equal chunks, because HDF5 stores a partial last chunk at full size.
            chunk_count = 1 + array.nbytes // _HDF5_CHUNK_BYTES
            chunk_shape = (math.ceil(array.size / chunk_count),) if array.size else None
            file.create_dataset(name, data=array, chunks=chunk_shape, fletcher32=bool(array.size))
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def read_saved_file(
    path: Path, content_type: ContentType, cls: type[Method] | None = None
) -> tuple[Method, Any, str]:
    """Return the method, the extras and the revision, all read through one file handle."""
    with open_saved_file(path, content_type) as file, add_error_context(path):
        root = _read_root(file, content_type)
        if is_installed(root["name"]):
            load_method_class(root["name"])  # The import defines the method's State subclasses.
        deserializer = Deserializer(_find_module_classes(cls, root["method"]) if cls else {})
        method, extras = deserializer.deserialize([root["method"], root["extras"]])
        expected_class = cls or Method
        if not isinstance(method, expected_class):
            raise InputError(f"the file contains {type(method).__name__}, not {expected_class.__name__}")
        return method, extras, file.attrs["revision"].decode()


def read_revision(path: Path, content_type: ContentType) -> str:
    """Return the file's revision token, without reading its datasets."""
    with open_saved_file(path, content_type) as file:
        revision: bytes = file.attrs["revision"]
        return revision.decode()


@contextmanager
def open_saved_file(path: Path, content_type: ContentType) -> Iterator[h5py.File]:
    """Open the file and check its content type and version. Corruption in the block raises InputError."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such {content_type} file")
    try:
        # With a file object, HDF5 takes no lock, and accepts a file that this process already has open.
        # Readers need no lock, since writers replace the file atomically.
        with path.open("rb") as stream, h5py.File(stream, "r") as file:
            if file.attrs.get("format") != FORMAT.encode() or file.attrs["content"] != content_type.encode():
                raise InputError(f"{path}: this is not an oscmfh {content_type} file")
            if (version := file.attrs["version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{path}: the file format is version {version}, newer than {FORMAT_VERSION}; "
                    "upgrade oscmfh"
                )
            yield file
    except InputError:
        raise
    except _CORRUPTION_ERRORS as error:
        # A failed system call is not corruption, except for a seek to a corrupt offset (EINVAL).
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise InputError(
            f"{path}: the file is damaged, or is not an oscmfh {content_type} file; restore it from a backup"
        ) from error


def _read_root(file: h5py.File, content_type: ContentType) -> dict[str, Any]:
    if file.attrs["version"] == 1:
        return format_1.read_root(file, content_type)
    reader = TreeReader(file)
    root = reader.read_tree("state/tree")
    with suppress(*_CORRUPTION_ERRORS):  # An unreadable cache is recomputed.
        reader.read_caches()
    return root


def _find_module_classes(cls: type[Method], stored_method: Stored) -> dict[str, type[State]]:
    """Return the State classes in the module of `cls`, by their type names at the time of saving."""
    saved_package = stored_method.kind.partition(".")[0]
    classes = {}
    for candidate in [*iter_state_classes(), cls]:
        if candidate.__module__ == cls.__module__:
            schema = get_schema(candidate)
            type_name = schema.kind if schema.version else f"{saved_package}.{candidate.__qualname__}"
            classes[type_name] = candidate
    return classes

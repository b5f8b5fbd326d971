"""Detection of a file's format from its contents. Nothing is ever unpickled.

To add a format, write a module in this package with `list_arrays(path, stack)`, and add it to `_FORMATS`.
"""

from collections.abc import Callable
from contextlib import ExitStack
from copy import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from oscmfh.io.formats.errors import translate_read_errors
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.formats.mapped_files import FileVersion
from oscmfh.utils.errors import InputError

ARRAY_SUFFIXES = (".mat", ".h5", ".hdf5", ".hdf", ".npz", ".npy")
# A directory's files of these formats are read only if their names spell a role.
TABLE_SUFFIXES = (".parquet", ".safetensors", ".json")
_TORCH_SUFFIXES = (".pt", ".pth")
PICKLE_SUFFIXES = (*_TORCH_SUFFIXES, ".pkl", ".pickle")


class _Format(NamedTuple):
    """`matches` takes the path and its first 1,024 bytes. `extra` installs the optional `library`."""

    module: str
    matches: Callable[[Path, bytes], bool]
    library: str = ""
    extra: str = ""


def _is_hdf5(path: Path, head: bytes) -> bool:
    # The signature follows a user block of 0 bytes, or of a power of two from 512.
    offsets = [0, *(1 << power for power in range(9, path.stat().st_size.bit_length()))]
    with path.open("rb") as file:
        has_signature = any(file.seek(at) >= 0 and file.read(8) == b"\x89HDF\r\n\x1a\n" for at in offsets)
    return has_signature or head.startswith(b"MATLAB 7.3")


def _is_numpy(path: Path, head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY") or (head.startswith(b"PK") and b"\0" in head and not _is_torch(head))


def _is_matlab(path: Path, head: bytes) -> bool:
    return head.startswith(b"MATLAB ") or (path.suffix.lower() == ".mat" and b"\0" in head[:4])


def _is_torch(head: bytes) -> bool:
    return head.startswith(b"PK") and b"data.pkl" in head


_FORMATS = (
    _Format("hdf5", _is_hdf5),
    _Format("numpy_files", _is_numpy),
    _Format("matlab", _is_matlab),
    _Format("parquet", lambda _, head: head.startswith(b"PAR1") and b"\0" in head, "pyarrow", "parquet"),
    _Format("safetensors_files", lambda _, head: head[4:9] == b"\0\0\0\0{", "safetensors", "safetensors"),
    _Format(
        "json_lists", lambda path, head: path.suffix.lower() == ".json" and not _describe_placeholder(head)
    ),
)


def open_arrays(path: Path, stack: ExitStack) -> list[LazyArray] | None:
    """Return the arrays of `path`, which are readable until `stack` closes, or None for a text file."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file; check the path")
    with translate_read_errors(path):
        with path.open("rb") as file:
            head = file.read(1024)
        if file_format := next((candidate for candidate in _FORMATS if candidate.matches(path, head)), None):
            if file_format.library and not find_spec(file_format.library):
                raise InputError(
                    f"{path}: reading this format requires {file_format.library}; "
                    f"install it with the extra `oscmfh[{file_format.extra}]`"
                )
            version = FileVersion.from_path(path)
            arrays = import_module(f"{__package__}.{file_format.module}").list_arrays(path, stack)
            return [_remove_singleton_axes(_add_file(array, version)) for array in arrays]
    if description := _describe_placeholder(head) or _describe_pickle(path, head):
        raise InputError(f"{path} {description}")
    if path.suffix.lower() in (*ARRAY_SUFFIXES, *TABLE_SUFFIXES):
        raise InputError(
            f"{path} is not a MATLAB, HDF5, NumPy, Parquet or safetensors file; "
            "save the arrays with `save -v7` or `numpy.savez`, or the labels as CSV"
        )
    return None


def _add_file(array: LazyArray, version: FileVersion) -> LazyArray:
    return replace(array, list_files=lambda: [version, *array.list_files()])


def _remove_singleton_axes(array: LazyArray) -> LazyArray:
    """Read rows × 1 × columns, which stacking batches of one sample produces, as rows × columns."""
    shape = list(array.shape)
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1 and len(shape) > 2:
            del shape[axis]
    return replace(array, shape=tuple(shape))


def _describe_placeholder(head: bytes) -> str:
    """Describe a file that a failed download leaves instead of the data; "" for any other file."""
    if not head:
        return "is empty; download, copy or save it again"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the data; run `git lfs pull` in its repository"
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page, not the data; download it again from the raw or direct link"
    return ""


def _describe_pickle(path: Path, head: bytes) -> str:
    """Describe how to convert a pickle or a PyTorch file; "" for any other file."""
    source, target = repr(str(path)), repr(str(path.with_suffix(".npy")))
    if _is_torch(head) or path.suffix.lower() in _TORCH_SUFFIXES:
        module, values = "torch", f"torch.load({source}, 'cpu').detach().float().numpy()"
    elif head.startswith(b"\x80") or path.suffix.lower() in PICKLE_SUFFIXES:
        module, values = "pickle", f"pickle.load(open({source}, 'rb'))"
    else:
        return ""
    return (
        "is a pickle, which is never loaded because it can execute code; if you trust it, convert it in "
        f"Python: import numpy, {module}; numpy.save({target}, {values})"
    )

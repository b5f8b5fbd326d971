"""MATLAB files up to version 7, read with scipy. Version 7.3 is HDF5."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from scipy import io, sparse

from oscmfh.io.formats.lazy_array import (
    MAX_NAMED_ELEMENTS,
    LazyArray,
    defer_errors,
    to_item_vector,
    validate_sparse,
    wrap_array,
)
from oscmfh.utils.memory import check_available_memory

_TYPE_NAMES = {"double": "float64", "single": "float32", "logical": "bool", "sparse": "sparse"} | {
    name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}
# Constants of MathWorks' "MAT-File Format".
_HEADER_BYTES, _COMPRESSED_TYPE, _SPARSE_CLASS, _OBJECT_CLASS = 128, 15, 5, 17


def list_arrays(path: Path, stack: ExitStack) -> Iterator[LazyArray]:
    for name, shape, matlab_class in _list_variables(path):
        if name.startswith("__"):  # MATLAB's internal storage for objects.
            continue
        if type_name := _TYPE_NAMES.get(matlab_class):
            byte_count = 0 if type_name == "sparse" else prod(shape) * np.dtype(type_name).itemsize
            load = partial(_load_variable, path, name, byte_count)
            yield LazyArray(path, name, shape, type_name, load, is_matlab=True)
        elif matlab_class == "object":
            yield LazyArray(path, name, (), "object", lambda: None)
        else:
            yield from defer_errors(path, name, _walk_variable(path, name))


def _list_variables(path: Path) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Run `whosmat` per variable, because it fails on objects and reports sparse logicals as dense."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
        if b"\0" in header[:4]:  # Version 4 has only matrices.
            yield from io.whosmat(file)
            return
        unpack_tag = struct.Struct("<II" if header[126:] == b"IM" else ">II").unpack_from
        while head := file.read(4096):
            data_type, size = unpack_tag(head)
            if file.seek(8 + size - len(head), 1) > path.stat().st_size:
                raise EOFError("the file ends inside a variable")
            head = head[: 8 + size]
            element = (
                zlib.decompressobj().decompress(head[8:], 4096) if data_type == _COMPRESSED_TYPE else head
            )
            class_id = unpack_tag(element, 16)[0] & 0xFF
            if class_id == _OBJECT_CLASS:  # Its name follows its flags, in a small or a normal data element.
                tag, length = unpack_tag(element, 24)
                encoded_name = element[28 : 28 + (tag >> 16)] if tag >> 16 else element[32 : 32 + length]
                yield encoded_name.decode("latin1"), (), "object"
            else:
                [(name, shape, matlab_class)] = io.whosmat(BytesIO(header + element))
                yield name, shape, "sparse" if class_id == _SPARSE_CLASS else matlab_class


def _walk_variable(path: Path, name: str) -> Iterator[LazyArray]:
    yield from _walk_value(path, name, _load_variable(path, name, 0))


def _load_variable(path: Path, name: str, byte_count: int) -> Any:
    check_available_memory(byte_count, f"{path}:{name}")
    value = io.loadmat(path, variable_names=[name], spmatrix=False)[name]
    return validate_sparse(value) if sparse.issparse(value) else value


def _walk_value(path: Path, name: str, value: Any) -> Iterator[LazyArray]:
    """Yield the arrays nested in `value`, named by the MATLAB expressions that reach them."""
    if sparse.issparse(value):
        yield wrap_array(path, name, validate_sparse(value), is_matlab=True)
    elif type(value) is not np.ndarray:
        yield LazyArray(path, name, (), "object", lambda: value)
    elif value.dtype.names:
        for index, record in enumerate(value.ravel("F")[:MAX_NAMED_ELEMENTS], 1):
            prefix = name if value.size == 1 else f"{name}({index})"
            for field in value.dtype.names:
                yield from _walk_value(path, f"{prefix}.{field}", record[field])
    elif _is_cell(value):
        elements = value.ravel("F")
        yield LazyArray(path, name, (value.size,), "cell", partial(_load_items, elements), is_matlab=True)
        if value.size <= MAX_NAMED_ELEMENTS and not all(map(_is_string, elements)):
            for index, element in enumerate(elements, 1):
                yield from _walk_value(path, f"{name}{{{index}}}", element)
    else:
        # The rows of a character matrix are padded to one length.
        yield wrap_array(path, name, np.strings.rstrip(value) if _is_string(value) else value, is_matlab=True)


def _is_string(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "U"


def _is_cell(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _load_items(elements: np.ndarray) -> np.ndarray:
    return to_item_vector(_load_items(item.ravel("F")) if _is_cell(item) else item for item in elements)

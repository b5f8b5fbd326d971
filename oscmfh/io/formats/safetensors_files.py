"""safetensors files, read with the `safetensors` extra."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from copy import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from oscmfh.io.formats.lazy_array import LazyArray, make_unreadable_array
from oscmfh.io.formats.mapped_files import FileSegment, FileVersion
from oscmfh.utils.memory import check_available_memory

_DTYPES = {"BOOL": "bool", "BF16": "uint16", "F16": "float16", "F32": "float32", "F64": "float64"} | {
    f"{letter}{bits}": f"{prefix}{bits}"
    for letter, prefix in (("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}


def list_arrays(path: Path, stack: ExitStack) -> Iterator[LazyArray]:
    library: Any = safetensors  # Its stubs are untyped.
    with library.safe_open(path, framework="numpy") as validated_file:
        names = validated_file.keys()
    # The library has no bfloat16 for numpy, and does not expose the offsets that a memory map needs.
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_offset, version = file.tell(), FileVersion.from_path(path)
    for name in names:
        shape, stored_type = tuple(header[name]["shape"]), header[name]["dtype"]
        if stored_type not in _DTYPES:
            yield make_unreadable_array(path, name, f"numpy has no dtype for {stored_type}")
            continue
        offset, dtype = data_offset + header[name]["data_offsets"][0], np.dtype(_DTYPES[stored_type])
        segment = FileSegment(version, offset, shape, dtype, is_bfloat16=stored_type == "BF16")
        type_name = "float32" if segment.is_bfloat16 else dtype.name
        yield LazyArray(path, name, shape, type_name, partial(_load_tensor, segment), segment=segment)


def _load_tensor(segment: FileSegment) -> np.ndarray:
    if not (value_count := prod(segment.shape)):
        return np.empty(segment.shape, segment.dtype)
    check_available_memory(2 * value_count * segment.dtype.itemsize, segment.file.path)
    return replace(segment, shape=(1, *segment.shape)).read_rows(np.zeros(1, np.intp)).reshape(segment.shape)

"""A JSON list with one id, class, list of classes or list of numbers per row."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from oscmfh.io.formats.lazy_array import LazyArray, wrap_list
from oscmfh.utils.errors import InputError
from oscmfh.utils.memory import check_available_memory


def list_arrays(path: Path, stack: ExitStack) -> Iterator[LazyArray]:
    check_available_memory(16 * path.stat().st_size, path)  # Each value becomes a Python object.
    try:
        items = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); save one list with an item per row") from None
    if not isinstance(items, list) or dict in map(type, items):
        raise InputError(f"{path} is not a JSON list of values; save one list with an item per row")
    yield wrap_list(path, "", items, has_list_rows=True)

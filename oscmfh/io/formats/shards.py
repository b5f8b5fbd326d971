"""The files that a glob pattern matches, as arrays that concatenate their rows in natural order."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from oscmfh.data.alignment import RowIds
from oscmfh.data.features import iter_feature_blocks, to_dense
from oscmfh.io.formats.detection import open_arrays
from oscmfh.io.formats.lazy_array import LazyArray, concatenate_blocks, make_unreadable_array
from oscmfh.utils.errors import InputError


def find_shards(pattern: Path) -> list[Path]:
    """Return the files that `pattern` matches, with part_2 before part_10."""
    # Existing directories are literal, even if their names contain brackets.
    root = next(parent for parent in pattern.parents if parent.is_dir() or parent == parent.parent)
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root)  # noqa: PTH207  (skips hidden files)
    return [root / name for name in sorted(names, key=_get_natural_key) if (root / name).is_file()]


def is_shard_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?[]", str(path))) and not path.exists() and bool(find_shards(path))


def open_shards(pattern: Path, stack: ExitStack) -> list[LazyArray]:
    """Return one concatenated array for each array of the first shard."""
    shards = {}
    for path in find_shards(pattern):
        if (arrays := open_arrays(path, stack)) is None:
            raise InputError(f"{path} is a text file; shards must be array files, such as .npy or Parquet")
        shards[path] = {array.name: array for array in arrays}
    arrays = [_concatenate(pattern, first, shards) for first in next(iter(shards.values())).values()]
    if len(arrays) == 1 and arrays[0].error:
        raise InputError(f"{pattern} cannot be read: {arrays[0].error}")
    return arrays


def check_matching_shards(arrays: Iterable[LazyArray]) -> None:
    """Reject two globs of equally many shards without ids, if the shards' numbers or row counts differ."""
    for first, second in combinations([array for array in arrays if array.shards and array.is_joined], 2):
        has_ids = first.id_readers[0] and second.id_readers[0] and first.read_ids() and second.read_ids()
        if len(first.shards) != len(second.shards) or has_ids:
            continue
        numbers = _find_shard_numbers(first), _find_shard_numbers(second)
        for index, (left, right) in enumerate(zip(first.shards, second.shards, strict=True)):
            if left.row_count != right.row_count or (all(numbers) and numbers[0][index] != numbers[1][index]):
                raise InputError(
                    f"{left.path} ({left.row_count:,} rows) would be paired with {right.path} "
                    f"({right.row_count:,} rows); restore any missing shard, or append :join=no to a "
                    "reference to match the rows by position"
                )


def _find_shard_numbers(array: LazyArray) -> tuple[int, ...]:
    """Return the first number that varies among the shards' paths, or () if there is none."""
    numbers = [map(int, re.findall(r"\d+", str(shard.path))) for shard in array.shards]
    return next((column for column in zip(*numbers, strict=False) if len(set(column)) > 1), ())


def _get_natural_key(name: str) -> list[int | str]:
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", name))]


def _concatenate(pattern: Path, first: LazyArray, shards: dict[Path, dict[str, LazyArray]]) -> LazyArray:
    arrays = []
    for path, arrays_by_name in shards.items():
        if (array := arrays_by_name.get(first.name)) is None:
            return make_unreadable_array(pattern, first.name, f"it is missing from {path}")
        if array.error or array.type_name == "object":
            return make_unreadable_array(pattern, first.name, array.error or "objects are never loaded")
        if not array.row_count:
            continue
        if array.shape[1:] != first.shape[1:] or array.is_numeric != first.is_numeric:
            sizes = " and ".join(f"{a} is {a.shape_text} {a.type_name}" for a in (first, array))
            return make_unreadable_array(pattern, first.name, f"the shards differ: {sizes}")
        arrays.append(array)
    shape = (sum(array.row_count for array in arrays), *first.shape[1:])
    dtype = (
        np.result_type(*(array.dtype for array in (first, *arrays))) if first.is_numeric else np.dtype(object)
    )
    stream_rows = partial(_stream_rows, arrays)
    load = partial(concatenate_blocks, pattern, shape, dtype, stream_rows)
    type_name = dtype.name if first.is_numeric else first.type_name
    if len({tuple(array.read_headings()) for array in arrays}) > 1:
        return make_unreadable_array(pattern, first.name, "the shards have different column headings")
    has_ids = all(array.id_readers[0] for array in arrays)
    id_readers = (partial(_concatenate_ids, arrays) if has_ids else None, first.id_readers[1])
    return LazyArray(
        pattern,
        first.name,
        shape,
        type_name,
        load,
        stream_rows,
        shards=tuple(arrays),
        id_readers=id_readers,
        is_id_column=first.is_id_column,
        class_names=first.class_names,
        has_list_rows=first.has_list_rows,
    )


def _stream_rows(arrays: list[LazyArray]) -> Iterator[np.ndarray]:
    for array in arrays:
        for _, matrix in array.iter_blocks():
            yield from (to_dense(block) for _, block in iter_feature_blocks(matrix))


def _concatenate_ids(arrays: list[LazyArray]) -> RowIds | None:
    row_ids = [ids for array in arrays if (ids := array.read_ids())]
    # An index that restarts in each shard only counts the rows.
    if len(row_ids) < len(arrays) or any(ids.is_default for ids in row_ids[1:]):
        return None
    return RowIds([value for ids in row_ids for value in ids.values], row_ids[0].is_explicit)

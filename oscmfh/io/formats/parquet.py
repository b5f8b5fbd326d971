"""Parquet files, read with the `parquet` extra.

Each column is an array, and a column of equally long numeric lists is a matrix. A table that has only
floats beside its ids and labels, or only integers and booleans beside its ids, has them as one matrix.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from oscmfh.data.alignment import ID_HEADING, RowIds
from oscmfh.io.formats.lazy_array import BLOCK_BYTES, IdReader, LazyArray, concatenate_blocks
from oscmfh.io.formats.text.cells import LABEL_HEADING, is_default_header
from oscmfh.utils.errors import InputError

_PANDAS_INDEX_PREFIX = "__index_level_"


def list_arrays(path: Path, stack: ExitStack) -> Iterator[LazyArray]:
    with _open_file(path) as file:
        yield from _list_columns(path, file)


def _open_file(path: Path) -> pq.ParquetFile:
    """Open `path` for buffered reads, since by default pyarrow holds a whole row group in memory.

    Each read opens the file again, so that thousands of shards do not exhaust the file descriptors.
    """
    return pq.ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False)


def _list_columns(path: Path, file: pq.ParquetFile) -> Iterator[LazyArray]:
    schema = file.schema_arrow
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    id_names = _list_id_columns(schema, indexes)
    read_ids = _find_id_reader(path, id_names, indexes)
    fields = [field for field in schema if field.name not in id_names]
    other_fields = [field for field in fields if not _is_label_column(path, field)]
    matrix_columns = set()
    if len(other_fields) > 1 and _is_matrix(path, other_fields, has_labels=other_fields != fields):
        yield _describe_table(path, file, other_fields, read_ids)
        matrix_columns = {field.name for field in other_fields}
    for field in schema:
        if not field.name.startswith(_PANDAS_INDEX_PREFIX) and field.name not in matrix_columns:
            column = _describe_column(path, file, field)
            yield replace(column, id_readers=(read_ids, None), is_id_column=field.name in id_names)


def _list_id_columns(schema: pa.Schema, indexes: list[Any]) -> list[str]:
    """Return the id columns by precedence: `id`, a named index, other id headings, an unnamed index."""
    names = [
        field.name
        for field in schema
        if field.name in indexes
        or field.name.lower() == "id"
        or (
            ID_HEADING.fullmatch(field.name.lower())
            and not (pa.types.is_nested(field.type) or pa.types.is_floating(field.type))
        )
    ]
    return sorted(
        names,
        key=lambda name: (name.lower() != "id", name.startswith(_PANDAS_INDEX_PREFIX), name not in indexes),
    )


def _find_id_reader(path: Path, id_names: list[str], indexes: list[Any]) -> IdReader | None:
    """Return a reader of the first id column, of a MultiIndex, or of a RangeIndex, which is only metadata."""
    if id_names:
        return cache(partial(_read_row_ids, path, indexes if id_names[0] in indexes else id_names[:1]))
    match indexes:
        case [{"kind": "range", "name": name, "start": start, "stop": stop, "step": step}]:
            return partial(RowIds, range(start, stop, step), bool(name))
    return None


def _is_label_column(path: Path, field: pa.Field) -> bool:
    """Whether the heading names labels. Floats must also be whole numbers, since `y` may be a feature."""
    if not LABEL_HEADING.fullmatch(field.name.lower()):
        return False
    if not pa.types.is_floating(field.type):
        return True
    values = np.nan_to_num(_load_column(path, field.name).astype(float))
    return bool(values.any() and (values % 1 == 0).all())


def _is_matrix(path: Path, fields: list[pa.Field], has_labels: bool) -> bool:
    """Whether `fields` form one matrix. Integers beside labels or floats are metadata, such as a fold."""
    if all(pa.types.is_floating(field.type) for field in fields):
        return True
    if has_labels or not all(pa.types.is_integer(f.type) or pa.types.is_boolean(f.type) for f in fields):
        return False
    first_column = _load_column(path, fields[0].name).tolist()
    return not len(set(first_column)) == len(first_column) > 2  # Distinct values may be ids.


def _describe_table(
    path: Path, file: pq.ParquetFile, fields: list[pa.Field], read_ids: IdReader | None
) -> LazyArray:
    headings = [field.name for field in fields]
    dtype = np.result_type(*(field.type.to_pandas_dtype() for field in fields))
    convert = partial(_stack_columns, path)
    matrix = _make_matrix(path, "", (file.metadata.num_rows, len(fields)), dtype, headings, convert)
    class_names = () if is_default_header(headings) else tuple(headings)
    return replace(matrix, id_readers=(read_ids, lambda: RowIds(headings)), class_names=class_names)


def _describe_column(path: Path, file: pq.ParquetFile, field: pa.Field) -> LazyArray:
    is_list = pa.types.is_nested(field.type) and hasattr(field.type, "value_type")
    if is_list and _is_numeric(value_type := field.type.value_type):
        # Lists of floats are features, so one row gives the length. Lists of integers may be classes.
        is_float = pa.types.is_floating(value_type)
        lengths: set[int | None] = set()
        for batch in file.iter_batches(1 if is_float else 65_536, columns=[field.name], use_threads=False):
            lengths.update(batch[0].value_lengths().unique().to_pylist())
            if is_float or len(lengths) > 1:
                break
        if len(lengths) == 1 and (length := lengths.pop()):
            shape, dtype = (file.metadata.num_rows, length), np.dtype(value_type.to_pandas_dtype())
            convert = partial(_stack_lists, f"{path}:{field.name}", length)
            matrix = _make_matrix(path, field.name, shape, dtype, [field.name], convert)
            return replace(matrix, has_list_rows=True)
    if _is_numeric(field.type):
        type_name = np.dtype(field.type.to_pandas_dtype()).name
    else:
        type_name = "cell" if is_list else "object" if pa.types.is_nested(field.type) else "text"
    load = partial(_load_column, path, field.name)
    return LazyArray(path, field.name, (file.metadata.num_rows,), type_name, load)


def _make_matrix(
    path: Path,
    name: str,
    shape: tuple[int, int],
    dtype: np.dtype,
    columns: list[str],
    convert_batch: Callable[[pa.RecordBatch], np.ndarray],
) -> LazyArray:
    def stream_rows() -> Iterator[np.ndarray]:
        batch_size = max(1, BLOCK_BYTES // (shape[1] * dtype.itemsize))
        with _open_file(path) as file:
            yield from map(convert_batch, file.iter_batches(batch_size, columns=columns, use_threads=False))

    load = partial(concatenate_blocks, path, shape, dtype, stream_rows)
    return LazyArray(path, name, shape, dtype.name, load, stream_rows)


def _is_numeric(data_type: pa.DataType) -> bool:
    return any(test(data_type) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean))


def _stack_columns(path: Path, batch: pa.RecordBatch) -> np.ndarray:
    for name, column in zip(batch.column_names, batch.columns, strict=True):
        if column.null_count and not pa.types.is_floating(column.type):  # Only floats can hold NaN.
            raise InputError(f"{path}:{name} has a null; fill it with 0")
    return np.array([column.to_numpy(zero_copy_only=False) for column in batch.columns]).T


def _stack_lists(location: str, length: int, batch: pa.RecordBatch) -> np.ndarray:
    if batch[0].value_lengths().unique().to_pylist() != [length]:
        raise InputError(f"{location} has a null or a list of another length; expected {length:,} per row")
    return np.asarray(batch[0].flatten().to_numpy(zero_copy_only=False)).reshape(-1, length)


def _load_column(path: Path, name: str) -> np.ndarray:
    with _open_file(path) as file:
        column = file.read([name], use_threads=False)[0]
    if _is_numeric(column.type) and not column.null_count:
        return np.asarray(column.to_numpy())
    return np.fromiter(column.to_pylist(), object, len(column))


def _read_row_ids(path: Path, names: list[str]) -> RowIds:
    first, *others = columns = [_load_column(path, name) for name in names]
    if others:
        return RowIds(list(zip(*(column.tolist() for column in columns), strict=True)))
    return RowIds(
        first.tolist(), not names[0].startswith(_PANDAS_INDEX_PREFIX) or first.dtype.kind not in "iu"
    )

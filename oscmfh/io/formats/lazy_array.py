"""An array in a file of any format, with a known shape and values that are read on demand."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from oscmfh.data.alignment import RowIds
from oscmfh.data.features import Features, iter_row_blocks, to_dense
from oscmfh.io.formats.errors import translate_read_errors
from oscmfh.io.formats.mapped_files import FileSegment, FileVersion
from oscmfh.utils.errors import InputError
from oscmfh.utils.memory import check_available_memory

# A longer MATLAB cell array holds one item per row, so its elements are not listed as arrays.
MAX_NAMED_ELEMENTS = 100
# A block of this size stays in the CPU cache while it is checked and converted.
BLOCK_BYTES = 1 << 22
_MAX_READ_BYTES = 1 << 27
# HDF5's sieve buffer: the minimum that it reads for each feature of a transposed block.
_SIEVE_BYTES = 1 << 16

type IdReader = Callable[[], RowIds | None]


@dataclass(frozen=True)
class LazyArray:
    """An array in the file `path`.

    Attributes:
        name: The array's name in the file, or "" if it is the whole file.
        type_name: A numeric dtype's name, "sparse", "text", "cell", "object", "unreadable" or "range".
        load: Returns a numpy array, a sparse array, or an HDF5 dataset.
        stream_rows: Yields the result of `load` in blocks of rows, for a format that is read in order.
        segment: The location of the result of `load`, if the file stores it uncompressed and row-major.
        list_files: Returns the files that hold the values. It returns none for a text file.
        shards: The arrays whose rows are concatenated, if `path` is a glob pattern.
        row_source: The array and the indices that the rows were taken from, if they were reordered.
        is_load_transposed: Whether `load` returns the transpose of `shape`.
        is_transposed: Whether `shape` is the transpose of the shape that the file declares.
        class_names: The class of each column, if the file names them.
        has_header: Whether a header line was skipped; None unless the file is text.
        column_indices: The columns of a text file that the array comes from.
        id_readers: Functions that return the ids of the rows and of the columns, if the file has any.
        is_id_column: Whether it is a table's column of row ids.
        is_joined: False if the user asked to match it by position.
        index_base: The index of the first row in a vector of row indices, if the user specified it.
        has_list_rows: Whether the file stores a list per row, which may hold class ids.
        remarks: How the values were changed after reading, for the summary.
        error: Why the array cannot be read, if its type is "unreadable".
    """

    path: Path
    name: str
    shape: tuple[int, ...]
    type_name: str
    load: Callable[[], Any]
    stream_rows: Callable[[], Iterator[np.ndarray]] | None = None
    segment: FileSegment | None = None
    list_files: Callable[[], list[FileVersion]] = list
    shards: tuple[LazyArray, ...] = ()
    row_source: tuple[LazyArray, np.ndarray] | None = None
    is_load_transposed: bool = False
    is_transposed: bool = False
    is_matlab: bool = False
    class_names: tuple[str, ...] = ()
    has_header: bool | None = None
    column_indices: tuple[int, ...] = ()
    id_readers: tuple[IdReader | None, IdReader | None] = (None, None)
    is_id_column: bool = False
    is_joined: bool = True
    index_base: int | None = None
    has_list_rows: bool = False
    remarks: tuple[str, ...] = ()
    error: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    @property
    def shape_text(self) -> str:
        if len(self.shape) == 1:
            return "1 row" if self.row_count == 1 else f"{self.row_count:,} rows"
        return " × ".join(f"{length:,}" for length in self.shape) or "1"

    @property
    def is_numeric(self) -> bool:
        return self.type_name.startswith(("bool", "int", "uint", "float", "sparse"))

    @property
    def is_vector(self) -> bool:
        return sum(length != 1 for length in self.shape) <= 1

    @property
    def row_count(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def column_count(self) -> int:
        return prod(self.shape[1:])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.row_count, self.column_count

    @property
    def dtype(self) -> np.dtype:
        """The dtype of a numeric array."""
        return np.dtype(np.float64 if self.type_name == "sparse" else self.type_name)

    @property
    def row_segment(self) -> FileSegment | None:
        """The location of the matrix, if each of its rows is contiguous in the file."""
        if self.segment is None or self.is_load_transposed:
            return None
        return replace(self.segment, shape=self.matrix_shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def interpretations(self) -> list[LazyArray]:
        """The candidate orientations with one sample per row, the stored one first."""
        if self.error or self.type_name == "object":
            cause = self.error or "Python and MATLAB objects are never loaded"
            raise InputError(f"{self} cannot be read ({cause}); save it as float32, integers or strings")
        if len(self.shape) > 2 or 0 in self.shape:
            raise InputError(f"{self} is {self.shape_text}; expected a matrix with one row per sample")
        return [self] if self.is_transposed or self.size == 1 else [self, self.transpose()]

    def transpose(self) -> LazyArray:
        return replace(
            self,
            shape=(self.column_count, self.row_count),
            is_load_transposed=not self.is_load_transposed,
            is_transposed=not self.is_transposed,
            id_readers=self.id_readers[::-1],
        )

    def take(self, indices: np.ndarray, axis: int, remark: str) -> LazyArray:
        """Return the rows or columns at `indices`, without ids on that axis."""
        return replace(
            self,
            shape=(self.row_count, len(indices)) if axis else (len(indices), self.column_count),
            load=cache(lambda: self.read().take(indices, axis)),
            stream_rows=None,
            segment=None,
            list_files=list,
            shards=(),
            row_source=None if axis else (self, indices),
            is_load_transposed=False,
            id_readers=(self.id_readers[0], None) if axis else (None, self.id_readers[1]),
            remarks=(*self.remarks, remark),
        )

    def select_column(self, index: int, name: str) -> LazyArray:
        """Return the column `index` as a vector called `name`."""
        column = self.take(np.array([index]), 1, "")
        return replace(column, name=name, class_names=(), remarks=self.remarks)

    def read_ids(self, axis: int = 0) -> RowIds | None:
        """Return the ids of the rows (axis 0) or the headings of the columns (axis 1), if any."""
        with translate_read_errors(self):
            return read() if (read := self.id_readers[axis]) and self.is_joined else None

    def read_headings(self) -> list[str]:
        ids = self.read_ids(axis=1)
        return list(map(str, ids.values)) if ids else []

    def has_bit_strings(self) -> bool:
        with suppress(ValueError):  # The array is unreadable, or its elements are lists.
            if self.type_name in ("text", "cell") and self.is_vector and self.row_count:
                return bool(re.fullmatch(r"[01]{2,}\s*", str(self.read()[-1:, -1].astype(str)[0])))
        return False

    def read(self) -> np.ndarray:
        """Return all values as a dense matrix."""
        with translate_read_errors(self):
            values = self.load()
            check_available_memory(self.size * values.dtype.itemsize, self)
            dense = to_dense(values) if sparse.issparse(values) else np.asarray(values[()])
        return (dense.T if self.is_load_transposed else dense).reshape(self.row_count, self.column_count)

    def iter_blocks(self) -> Iterator[tuple[slice, Features]]:
        """Yield consecutive row ranges with their values, in the file's dtype."""
        start = 0
        with translate_read_errors(self):
            for block in self._iter_matrices():
                yield slice(start, start + block.shape[0]), block
                start += block.shape[0]

    def _iter_matrices(self) -> Iterator[Features]:
        if self.stream_rows and not self.is_load_transposed:
            yield from (block.reshape(-1, self.column_count) for block in self.stream_rows())
        elif segment := self.row_segment:
            yield from (each.read_rows(np.arange(each.shape[0])) for each in segment.split_rows(BLOCK_BYTES))
        elif sparse.issparse(values := self.load()):
            yield sparse.csr_array(values.T if self.is_load_transposed else values)
        elif self.is_vector:
            yield self.read()
        else:
            yield from self._iter_dense_blocks(values)

    def _iter_dense_blocks(self, values: Any) -> Iterator[np.ndarray]:
        row_bytes = self.column_count * values.dtype.itemsize
        rows_per_block = max(1, BLOCK_BYTES // row_bytes)
        if chunks := getattr(values, "chunks", None):
            step = chunks[self._get_row_axis(values)]  # Whole chunks, so that each is decompressed once.
        else:
            step = _SIEVE_BYTES // values.dtype.itemsize if self.is_load_transposed else 1
        rows_per_read = min(max(1, rows_per_block // step) * step, _MAX_READ_BYTES // row_bytes)
        for rows in iter_row_blocks(self.row_count, rows_per_read):
            matrix = self._slice_rows(values, rows)
            for block in iter_row_blocks(len(matrix), rows_per_block):
                yield matrix[block]

    def _get_row_axis(self, values: Any) -> int:
        """Return the axis of `values` that holds the rows. `shape` omits axes of length 1."""
        return [axis for axis, length in enumerate(values.shape) if length != 1][self.is_load_transposed]

    def _slice_rows(self, values: Any, rows: slice) -> np.ndarray:
        block = np.asarray(values[(*[slice(None)] * self._get_row_axis(values), rows)])
        return (block.T if self.is_load_transposed else block).reshape(-1, self.column_count)


def concatenate_blocks(
    subject: object, shape: tuple[int, ...], dtype: np.dtype, stream_rows: Callable[[], Iterator[np.ndarray]]
) -> np.ndarray:
    """Return the blocks of `stream_rows` as one array: the `load` of a format that is read in order."""
    check_available_memory(prod(shape) * dtype.itemsize, subject)
    values, start = np.empty(shape, dtype), 0
    for block in stream_rows():
        values[start : start + len(block)] = block.reshape(len(block), *shape[1:])
        start += len(block)
    return values


def get_type_name(dtype: np.dtype) -> str:
    return {"U": "text", "S": "text", "O": "object", "V": "object"}.get(dtype.kind, dtype.name)


def wrap_array(path: Path, name: str, values: Features, **fields: Any) -> LazyArray:
    """Return a LazyArray of values that are already in memory."""
    type_name = "sparse" if sparse.issparse(values) else get_type_name(values.dtype)
    return LazyArray(path, name, values.shape, fields.pop("type_name", type_name), lambda: values, **fields)


def wrap_list(path: Path, name: str, items: list[Any], **fields: Any) -> LazyArray:
    """Return numbers, or equally long lists of them, as a numeric array, and other items as a vector."""
    with suppress(ValueError):  # The lists differ in length.
        if (values := np.array(items)).dtype.kind in "biuf":
            return wrap_array(path, name, values, **fields)
    return wrap_array(path, name, np.fromiter(items, object, len(items)), type_name="cell", **fields)


def make_unreadable_array(path: Path, name: str, error: object) -> LazyArray:
    """Return a placeholder that raises `error` only if the array is needed."""
    return LazyArray(path, name, (), "unreadable", lambda: None, error=str(error))


def defer_errors(path: Path, name: str, arrays: Iterator[LazyArray]) -> list[LazyArray]:
    """Return the arrays of the variable `name`, or an unreadable array if listing them fails."""
    try:
        return list(arrays)
    except Exception as error:
        return [make_unreadable_array(path, name, error)]


def to_item_vector(items: Iterable[Any]) -> np.ndarray:
    """Return an object vector of strings, numbers or lists of them, from arrays of any shape."""
    lists = (np.ravel(item).tolist() for item in items)
    return np.fromiter((item[0] if len(item) == 1 else item for item in lists), dtype=object)


def validate_sparse(matrix: sparse.sparray) -> sparse.sparray:
    """Check the indices of `matrix`: corrupt ones make scipy's compiled code read out of bounds."""
    if matrix.format in ("csr", "csc", "bsr"):
        matrix.check_format(full_check=True)
    return matrix

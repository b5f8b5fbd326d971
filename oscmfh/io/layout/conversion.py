"""Conversion of lazy arrays to validated features, labels and ids.

Features are copied block by block into their splits, so the whole array is never in memory beside them. Large
ones are validated in one pass and stay on disk.
"""

from collections.abc import Sequence
from numbers import Real
from typing import cast

import numpy as np
from scipy import sparse

from oscmfh.data.features import (
    SPARSE_DENSITY,
    Features,
    check_feature_count,
    check_finite,
    get_float_dtype,
    iter_feature_blocks,
    iter_row_blocks,
    to_dense,
    to_memory,
    to_sparse,
    zero_rows,
)
from oscmfh.data.labels import Labels, as_labels, check_class_count
from oscmfh.data.lazy_features import LazyFeatures
from oscmfh.io.array_cache import convert_arrays
from oscmfh.io.formats.errors import translate_read_errors
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.formats.mapped_files import map_segments
from oscmfh.utils import memory
from oscmfh.utils.errors import InputError, add_error_context
from oscmfh.utils.progress import ProgressCallback, ProgressCounter

# Transposing this many columns at a time stays in the cache: up to six times as fast as all at once.
_TRANSPOSE_COLUMN_COUNT = 16
# An array is loaded if it fits this fraction of the available memory, which leaves room for the other
# modality, a scaled copy of both, and the methods.
_MAX_MEMORY_FRACTION = 1 / 8
# A larger array stays on disk even if it fits, provided that it needs no conversion.
_MAX_MAPPABLE_LOADED_BYTES = 1 << 30


class _RowCollector:
    """Collects the rows `row_indices` of `array` from its blocks, each of which stays dense or sparse."""

    def __init__(self, array: LazyArray, row_indices: np.ndarray) -> None:
        self._array, self._shape = array, (len(row_indices), array.column_count)
        self._output_indices = np.argsort(row_indices, kind="stable")
        self._sorted_indices = row_indices[self._output_indices]
        self._is_sorted = np.array_equal(row_indices, self._sorted_indices)
        self._dense_output: np.ndarray | None = None
        self._blocks: list[tuple[slice, sparse.csr_array | None]] = []

    def add_block(self, rows: slice, values: Features) -> None:
        span = slice(*np.searchsorted(self._sorted_indices, [rows.start, rows.stop]))
        local_indices = self._sorted_indices[span] - rows.start
        if not np.array_equal(local_indices, np.arange(values.shape[0])):
            values = values[local_indices]
        if isinstance(values, np.ndarray):
            self._write_dense(span, values)
        self._blocks.append((span, None if isinstance(values, np.ndarray) else values))

    def build_matrix(self, is_sparse: bool) -> Features:
        blocks, self._blocks = self._blocks, []
        if is_sparse:
            matrices = [
                to_sparse(self._get_dense_output()[self._output_indices[span]]) if block is None else block
                for span, block in blocks
            ]
            matrix = matrices[0] if len(matrices) == 1 else sparse.vstack(matrices, format="csr")
            return matrix if self._is_sorted else matrix[np.argsort(self._output_indices)]
        for span, block in blocks:
            if block is not None:
                for rows in iter_row_blocks(block.shape[0], 1024):
                    self._write_dense(
                        slice(span.start + rows.start, span.start + rows.stop), to_dense(block[rows])
                    )
        return self._get_dense_output()

    def _get_dense_output(self) -> np.ndarray:
        if self._dense_output is None:
            dtype = np.dtype(get_float_dtype(self._array.dtype))
            memory.check_available_memory(self._shape[0] * self._shape[1] * dtype.itemsize, self._array)
            self._dense_output = np.empty(self._shape, dtype)
        return self._dense_output

    def _write_dense(self, span: slice, values: np.ndarray) -> None:
        output = self._get_dense_output()
        rows = span if self._is_sorted else self._output_indices[span]
        is_transposed = values.strides[0] < values.strides[1]
        for columns in iter_row_blocks(
            self._shape[1], _TRANSPOSE_COLUMN_COUNT if is_transposed else self._shape[1]
        ):
            output[rows, columns] = values[:, columns]


def read_features(
    array: LazyArray,
    splits: Sequence[np.ndarray] | None = None,
    mask: np.ndarray | None = None,
    progress: ProgressCallback | None = None,
) -> list[Features]:
    """Return a matrix for each index vector in `splits`, or one of all rows; sparse if mostly zero.

    A large matrix is a `LazyFeatures`, whose rows equal those that would be loaded. Dense rows where `mask`
    is false are placeholders, which may be NaN, and become zero.
    """
    check_feature_array(array)
    splits = splits or [np.arange(array.row_count)]
    if array.row_source and not array.is_load_transposed:
        source, order = array.row_source
        source_mask = None if mask is None else mask[np.argsort(order)]
        return read_features(source, [order[indices] for indices in splits], source_mask, progress)
    shards = array.shards if array.shards and not array.is_load_transposed else (array,)
    max_bytes = _MAX_MEMORY_FRACTION * memory.get_available_memory()
    if all(shard.row_segment for shard in shards):
        max_bytes = min(max_bytes, _MAX_MAPPABLE_LOADED_BYTES)
    dtype = np.dtype(get_float_dtype(array.dtype))
    with translate_read_errors(array):
        is_large = array.size * dtype.itemsize > max_bytes and all(
            shard.type_name != "sparse" and shard.list_files() for shard in shards
        )
        if matrices := _load_features(array, splits, mask, max_bytes if is_large else None):
            return matrices
    unmapped = [shard for shard in shards if not shard.row_segment]
    converted = iter(convert_arrays(unmapped, progress) if unmapped else ())
    features = map_segments([shard.row_segment or next(converted) for shard in shards], dtype)
    features = _validate_lazy_features(
        features if mask is None else cast(LazyFeatures, zero_rows(features, mask)), array, progress
    )
    views = [features.select_rows(indices) for indices in splits]
    return [view if 2 * view.nbytes > max_bytes else to_memory(view) for view in views]


def _load_features(
    array: LazyArray, splits: Sequence[np.ndarray], mask: np.ndarray | None, max_sparse_bytes: float | None
) -> list[Features]:
    """Load the splits. With `max_sparse_bytes`, return none unless all blocks are sparse and fit in it."""
    collectors = [_RowCollector(array, indices) for indices in splits]
    # Counting stops as soon as there are enough non-zeros for a dense matrix.
    nonzero_count, min_dense_count = 0, SPARSE_DENSITY * array.size
    for rows, block in array.iter_blocks():
        values = normalize_block(block, array)
        if mask is not None and isinstance(values, np.ndarray):
            values = zero_rows(values, mask[rows])
        if nonzero_count < min_dense_count:
            block_count = np.count_nonzero(values != 0) if isinstance(values, np.ndarray) else values.nnz
            nonzero_count += int(block_count)
            if isinstance(values, np.ndarray) and block_count < SPARSE_DENSITY * values.size:
                values = to_sparse(values)
        if max_sparse_bytes is not None and (
            isinstance(values, np.ndarray) or 12 * nonzero_count > max_sparse_bytes
        ):
            return []
        check_finite(values, str(array), rows.start)
        for collector in collectors:
            collector.add_block(rows, values)
    return [collector.build_matrix(is_sparse=nonzero_count < min_dense_count) for collector in collectors]


def _validate_lazy_features(
    features: LazyFeatures, array: LazyArray, progress: ProgressCallback | None
) -> LazyFeatures:
    """Check every value, and return `features`, which yield CSR rows if they are mostly zero."""
    counter = ProgressCounter(progress, array.size * array.dtype.itemsize)
    nonzero_count, min_dense_count = 0, SPARSE_DENSITY * array.size
    for rows, block in iter_feature_blocks(features):
        check_finite(block, str(array), rows.start)
        if nonzero_count < min_dense_count:
            nonzero_count += int(np.count_nonzero(block != 0))
        counter.add(block.size * array.dtype.itemsize)
    return features.map_rows(to_sparse) if nonzero_count < min_dense_count else features


def check_feature_array(array: LazyArray) -> None:
    if not array.is_numeric:
        raise InputError(f"{array} has type {array.type_name}; expected a matrix of real numbers")
    check_feature_count(array.column_count, str(array))


def equals_features(array: LazyArray, features: Features) -> bool:
    """Whether `array` equals `features`, compared block by block."""
    return (array.row_count, array.column_count) == features.shape and all(
        np.array_equal(
            to_dense(block[step]), to_dense(features[rows.start + step.start : rows.start + step.stop])
        )
        for rows, block in array.iter_blocks()
        for step in iter_row_blocks(block.shape[0], 4096)
    )


def read_labels(array: LazyArray) -> Labels:
    with add_error_context(array):
        check_class_count(array.column_count)
    values = array.read()
    with add_error_context(array):
        # Lists of equal length were read as a matrix. Counts, unlike class ids, repeat within a row.
        is_id_lists = array.has_list_rows and values.dtype.kind in "iu" and np.diff(np.sort(values)).all()
        labels = as_labels(values.tolist() if is_id_lists and array.column_count > 1 else values)
        return labels.with_class_names(array.class_names) if array.class_names else labels


def read_vector(array: LazyArray, content: str) -> np.ndarray:
    if not array.is_vector:
        raise InputError(f"{array} is {array.shape_text}; {content} must be a vector, or one column")
    return array.read().ravel()


def read_mask(array: LazyArray) -> np.ndarray:
    values = read_vector(array, "a mask")
    if not (array.is_numeric and np.isin(values, (0, 1)).all()):
        raise InputError(f"{array} must be a mask with one boolean or 0/1 value per row")
    return values.astype(bool)


def read_item_ids(array: LazyArray) -> list[int | str]:
    ids: list[int | str] = []
    for row, value in enumerate(read_vector(array, "ids").tolist(), 1):
        if isinstance(value, str | bytes) and value:
            ids.append(value if isinstance(value, str) else value.decode(errors="replace"))
        elif isinstance(value, Real) and float(value).is_integer():
            ids.append(int(cast(float, value)))
        else:
            raise InputError(f"{array} has {value!r} in row {row}; an id must be an integer or a string")
    return ids


def normalize_block(values: Features, array: LazyArray) -> Features:
    """Return a block of `array` in a dtype and format that is fast and safe to compare."""
    if values.dtype.kind == "c":
        raise InputError(f"{array} has complex values; expected real numbers")
    if isinstance(values, np.ndarray):
        # Half-precision arithmetic is slow, and overflows.
        return values.astype(np.float32) if values.dtype.name == "float16" else values
    matrix = values.astype(np.float64, copy=False)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix

"""Feature matrices: one row per sample, dense or CSR, with finite floating-point values."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from oscmfh.data.lazy_features import LazyFeatures
from oscmfh.utils.errors import InputError

# The features of a `Dataset` may also be `LazyFeatures`. Those of a `Chunk` never are.
type Features = np.ndarray | sparse.csr_array
type FeaturesLike = ArrayLike | sparse.sparray | sparse.spmatrix
type Modality = Literal["image", "text"]
MODALITIES: tuple[Modality, Modality] = ("image", "text")

# Methods store a float64 Gram matrix of the features: 3.2 GB at this limit.
MAX_FEATURE_COUNT = 20_000
# The solvers compute fourth powers of features, which must not overflow.
MAX_MAGNITUDE = 1e30
# Below this fraction of non-zeros, a sparse Gram product is faster than a dense one.
SPARSE_DENSITY = 0.1

_BLOCK_VALUE_COUNT = 1 << 20


def get_float_dtype(dtype: np.dtype) -> type[np.floating]:
    """Return float32 if it represents every value of `dtype` exactly, and otherwise float64."""
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def check_feature_count(feature_count: int, name: str) -> None:
    """Raise `InputError` if the matrix `name` has no columns, or more than `MAX_FEATURE_COUNT`."""
    if not 1 <= feature_count <= MAX_FEATURE_COUNT:
        raise InputError(
            f"{name} has {feature_count:,} features per row; expected between 1 and {MAX_FEATURE_COUNT:,}"
        )


def check_finite(features: Features, name: str, first_row: int = 0) -> None:
    """Raise `InputError` for the first value that is NaN or exceeds `MAX_MAGNITUDE`.

    `first_row` is the offset of `features` in the matrix `name`, for the row number in the message.
    """
    values = get_buffers(features)[0]
    if values.size == 0 or (values.min() >= -MAX_MAGNITUDE and values.max() <= MAX_MAGNITUDE):
        return
    flat_index = int(np.argmin(np.abs(values) <= MAX_MAGNITUDE))
    if isinstance(features, np.ndarray):
        row_index = flat_index // features.shape[1]
    else:
        row_index = int(np.searchsorted(features.indptr, flat_index, side="right")) - 1
    value = values.flat[flat_index]
    raise InputError(
        f"{name} contains {'NaN' if np.isnan(value) else f'{value:g}'} in row {first_row + row_index + 1} "
        f"(counting from 1); features must be finite and within ±{MAX_MAGNITUDE:g}, so fix or remove that row"
    )


def as_features(values: FeaturesLike, name: str) -> Features:
    """Validate a matrix or a single row and convert it to `Features`. `values` is never modified."""
    if isinstance(values, LazyFeatures):
        return values
    matrix: Any = values if sparse.issparse(values) else _as_numeric_array(values, name)
    if matrix.dtype.kind not in "biuf" or matrix.ndim not in (1, 2):
        raise InputError(
            f"{name} must be a matrix of real numbers with one row per sample, "
            f"but got {matrix.dtype} of shape {matrix.shape}"
        )
    if matrix.ndim == 1:
        matrix = matrix.reshape(1, matrix.shape[0])
    check_feature_count(matrix.shape[1], name)
    if sparse.issparse(matrix):
        features = sparse.csr_array(matrix, dtype=np.float64, copy=True)
        features.sum_duplicates()
        features.eliminate_zeros()
    else:
        features = np.ascontiguousarray(matrix, dtype=get_float_dtype(matrix.dtype))
    check_finite(features, name)
    return features


def convert_tensor(values: Any) -> Any:
    """Return a torch tensor, or each of a list of them, as a numpy array; any other value unchanged."""
    if isinstance(values, list | tuple) and values and _is_tensor(values[0]):
        return list(map(convert_tensor, values))
    if not _is_tensor(values):
        return values
    tensor = values.detach().cpu().to_dense()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()


def _is_tensor(values: object) -> bool:
    return hasattr(type(values), "detach")  # Not of the instance: a data frame has an attribute per column.


def _as_numeric_array(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(convert_tensor(values))
        if array.dtype == object:  # A pandas column of embeddings.
            array = np.array(array.tolist(), np.float64)
    except TypeError, ValueError:
        raise InputError(f"{name} must be rows of numbers, all of the same length") from None
    return array[:, 0] if array.ndim == 3 and array.shape[1] == 1 else array


def to_compact(features: Features) -> Features:
    """Return `features` as CSR if their density is below `SPARSE_DENSITY`, and otherwise as a dense array."""
    if isinstance(features, LazyFeatures):
        return features
    nonzero_count = np.count_nonzero(features != 0) if isinstance(features, np.ndarray) else features.nnz
    if nonzero_count >= SPARSE_DENSITY * (features.shape[0] * features.shape[1]):
        return to_dense(features)
    return to_sparse(features) if isinstance(features, np.ndarray) else features


def to_sparse(rows: np.ndarray) -> sparse.csr_array:
    """Convert `rows` to float64 CSR. A SIMD scan makes it several times faster than `csr_array(rows)`."""
    if rows.strides[0] < rows.strides[1]:
        return to_sparse(rows.T).T.tocsr()  # Scanning in memory order avoids a transposed copy.
    flat_indices = np.flatnonzero(rows != 0)
    row_count, feature_count = rows.shape
    index_dtype = sparse.get_index_dtype(maxval=max(len(flat_indices), feature_count))
    indptr = np.searchsorted(flat_indices, np.arange(row_count + 1) * feature_count).astype(index_dtype)
    values = rows.reshape(-1)[flat_indices].astype(np.float64)
    return sparse.csr_array((values, (flat_indices % feature_count).astype(index_dtype), indptr), rows.shape)


def to_dense(features: Features) -> np.ndarray:
    """Return `features` as a numpy array, without copying one."""
    return np.asarray(features) if isinstance(features, np.ndarray | LazyFeatures) else features.toarray()


def to_memory(features: Features) -> Features:
    """Return `features`, after reading all rows if they are on disk."""
    return features[:] if isinstance(features, LazyFeatures) else features


def select_rows(values: Any, rows: np.ndarray | slice) -> Any:
    """Return the rows of features or labels in any accepted form, by position. Rows on disk are not read."""
    if isinstance(values, LazyFeatures):
        return values.select_rows(rows)
    if isinstance(values, list | tuple):
        return [values[index] for index in np.arange(len(values))[rows]]
    return (values.tocsr() if sparse.issparse(values) else getattr(values, "iloc", values))[rows]


def count_rows(values: Any) -> int:
    """Return `len(values)`, also for a sparse matrix."""
    return int(values.shape[0]) if sparse.issparse(values) else len(values)


def zero_rows(features: Features, is_retained: np.ndarray) -> Features:
    """Return a copy of `features` with zeros in the rows where the mask `is_retained` is false."""
    if isinstance(features, LazyFeatures):
        return LazyFeatures(features.shape, partial(_read_masked_rows, features, is_retained))
    if isinstance(features, np.ndarray):
        return np.where(is_retained[:, None], features, features.dtype.type(0))
    masked = sparse.csr_array(features.multiply(is_retained[:, None]))
    masked.eliminate_zeros()
    return masked


def _read_masked_rows(features: LazyFeatures, is_retained: np.ndarray, indices: np.ndarray) -> Features:
    return zero_rows(features.read_rows(indices), is_retained[indices])


def stack_rows(blocks: Sequence[Features]) -> Features:
    """Concatenate `blocks` vertically. The result is sparse only if every block is, and lazy if any is."""
    if len(blocks) == 1:
        return blocks[0]
    if any(isinstance(block, LazyFeatures) for block in blocks):
        shape = (sum(block.shape[0] for block in blocks), blocks[0].shape[1])
        return LazyFeatures(shape, partial(_read_stacked_rows, blocks))
    if all(sparse.issparse(block) for block in blocks):
        return sparse.vstack(blocks, format="csr")
    return np.concatenate([to_dense(block) for block in blocks])


def _read_stacked_rows(blocks: Sequence[Features], indices: np.ndarray) -> Features:
    groups = list(group_by_block(indices, np.array([block.shape[0] for block in blocks])))
    # The empty slices make the format and the dtype independent of `indices`.
    rows = stack_rows([block[:0] for block in blocks] + [blocks[index][local] for index, _, local in groups])
    return rows[np.argsort(np.concatenate([indices[:0], *(positions for _, positions, _ in groups)]))]


def group_by_block(
    indices: np.ndarray, row_counts: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Group the row `indices` of concatenated blocks that have `row_counts` rows.

    Yield the index of each block that has any, their positions in `indices`, and their indices in the block.
    """
    ends = np.cumsum(row_counts)
    block_indices = np.searchsorted(ends, indices, side="right")
    order = np.argsort(block_indices, kind="stable")
    blocks, starts = np.unique(block_indices[order], return_index=True)
    for block, positions in zip(blocks.tolist(), np.split(order, starts)[1:], strict=True):
        yield block, positions, indices[positions] - (ends[block] - row_counts[block])


def get_buffers(features: Features) -> list[np.ndarray]:
    """Return the numpy arrays that store `features` in memory, if any. The first has the values."""
    if isinstance(features, LazyFeatures):
        return []
    if isinstance(features, np.ndarray):
        return [features]
    return [features.data, features.indices, features.indptr]


def iter_feature_blocks(features: Features) -> Iterator[tuple[slice, Features]]:
    """Yield consecutive row ranges of `features` with their values, in blocks that fit the CPU cache."""
    for rows in iter_row_blocks(features.shape[0], _BLOCK_VALUE_COUNT // features.shape[1]):
        yield rows, features[rows]


def iter_row_blocks(row_count: int, block_size: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `block_size` rows that cover `row_count` rows."""
    block_size = max(1, block_size)
    return (slice(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size))

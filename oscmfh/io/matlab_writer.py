"""Writing float64 and logical matrices as a MATLAB file, block by block if they are large."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, iter_row_blocks, to_dense, to_memory
from oscmfh.utils import memory
from oscmfh.utils.errors import InputError
from oscmfh.utils.filesystem import atomic_write
from oscmfh.utils.progress import ProgressCallback, ProgressCounter

if TYPE_CHECKING:
    import h5py

# The largest variable that MATLAB loads from a file of version 7 or earlier.
_MAX_VERSION_5_BYTES = 2**31
_VERSION_73_HEADER = b"MATLAB 7.3 MAT-file, written by oscmfh. HDF5 schema 1.00 .".ljust(124) + b"\x00\x02IM"
_USER_BLOCK_BYTES = 512
# The size of an HDF5 chunk, which holds whole rows so that a program can read one round at a time.
_CHUNK_BYTES = 1 << 20


def write_matlab_file(
    path: Path, variables: Mapping[str, Features], progress: ProgressCallback | None
) -> None:
    """Write the matrices as version 5 if that format and the memory allow it, or else as version 7.3."""
    sizes = [8 * matrix.size for matrix in variables.values()]
    if max(sizes) < _MAX_VERSION_5_BYTES and 3 * sum(sizes) < memory.get_available_memory():
        _write_version_5(path, variables)
    else:
        _write_version_73(path, variables, progress)


def _write_version_5(path: Path, variables: Mapping[str, Features]) -> None:
    from scipy.io import savemat

    converted = {name: _to_matlab_layout(to_memory(matrix)) for name, matrix in variables.items()}
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        savemat(file, converted)


def _get_matlab_dtype(matrix: Features) -> np.dtype:
    return np.dtype(bool if matrix.dtype == bool else np.float64)


def _to_matlab_layout(matrix: Features) -> Features:
    """Convert the dtype. A dense matrix is also made column-major, in cache-sized blocks."""
    if not isinstance(matrix, np.ndarray):
        return matrix.astype(np.float64, copy=False)
    converted = np.empty(matrix.shape, _get_matlab_dtype(matrix), order="F")
    for block in iter_row_blocks(len(matrix), 256):
        converted[block] = matrix[block]
    return converted


def _write_version_73(
    path: Path, variables: Mapping[str, Features], progress: ProgressCallback | None
) -> None:
    import h5py

    byte_count = sum(map(_count_version_73_bytes, variables.values()))
    if byte_count > (free_bytes := shutil.disk_usage(path.parent).free):
        raise InputError(
            f"{path} needs {byte_count / 1e9:,.1f} GB of disk space and {free_bytes / 1e9:,.1f} GB is free; "
            "choose a directory on a larger disk"
        )
    counter = ProgressCounter(progress, byte_count)
    with atomic_write(path) as temporary_path:
        with h5py.File(temporary_path, "w", userblock_size=_USER_BLOCK_BYTES, locking=False) as file:
            for name, matrix in variables.items():
                if sparse.issparse(matrix):
                    node = file.create_group(name)
                    _write_sparse(node, sparse.csc_array(matrix))
                    counter.add(_count_version_73_bytes(matrix))
                else:
                    node = _write_dense(file, name, matrix, counter)
                node.attrs["MATLAB_class"] = np.bytes_("logical" if matrix.dtype == bool else "double")
        with temporary_path.open("r+b") as raw_file:
            raw_file.write(_VERSION_73_HEADER)


def _count_version_73_bytes(matrix: Features) -> int:
    if sparse.issparse(matrix):
        return int(16 * matrix.size)
    return int(matrix.shape[0] * matrix.shape[1] * _get_matlab_dtype(matrix).itemsize)


def _write_sparse(group: h5py.Group, matrix: sparse.csc_array) -> None:
    group.attrs["MATLAB_sparse"] = np.uint64(matrix.shape[0])
    group.create_dataset("jc", data=matrix.indptr, dtype=np.uint64)
    if matrix.nnz:
        group.create_dataset("ir", data=matrix.indices, dtype=np.uint64)
        group.create_dataset("data", data=matrix.data, dtype=np.float64)


def _write_dense(file: h5py.File, name: str, matrix: Features, counter: ProgressCounter) -> h5py.Dataset:
    (row_count, column_count), is_logical = matrix.shape, matrix.dtype == bool
    chunk_rows = min(row_count, max(1, _CHUNK_BYTES // (8 * column_count)))
    dtype = np.uint8 if is_logical else np.float64
    node = file.create_dataset(name, (column_count, row_count), dtype, chunks=(column_count, chunk_rows))
    if is_logical:
        node.attrs["MATLAB_int_decode"] = np.int32(1)
    for rows in iter_row_blocks(row_count, 16 * chunk_rows):
        block = _to_matlab_layout(to_dense(matrix[rows]))
        node[:, rows] = block.T.view(dtype)
        counter.add(block.nbytes)
    return node

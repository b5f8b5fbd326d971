"""The row indices of each split, from index vectors, masks and ranges."""

import re

import numpy as np

from oscmfh.io.formats.delimited import parse_range
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.layout.conversion import read_vector
from oscmfh.io.layout.references import is_range
from oscmfh.utils.errors import InputError, add_error_context


def read_row_indices(vectors: dict[str, LazyArray], row_count: int) -> tuple[dict[str, np.ndarray], str]:
    """Return the zero-based indices that each range, vector or mask selects, and a remark on the base."""
    indices = {split: _expand_range(array, row_count) for split, array in vectors.items() if is_range(array)}
    values = {split: _read_integers(array) for split, array in vectors.items() if split not in indices}
    mask_splits = {
        split for split, v in values.items() if len(v) == row_count > 2 and v.min() >= 0 and v.max() <= 1
    }
    index_vectors = [(vectors[split], vector) for split, vector in values.items() if split not in mask_splits]
    base = _choose_index_base(index_vectors, row_count) if index_vectors else 0
    for split, vector in values.items():
        indices[split] = selected = np.flatnonzero(vector) if split in mask_splits else vector - base
        if not len(selected) or selected.min() < 0 or selected.max() >= row_count:
            raise InputError(
                f"{vectors[split]} must select some of the rows {base} to {row_count - 1 + base:,}, "
                f"but has values from {vector.min():,} to {vector.max():,}"
            )
    return indices, f" (rows counted from {base})" if index_vectors else ""


def _choose_index_base(vectors: list[tuple[LazyArray, np.ndarray]], row_count: int) -> int:
    """Return the index of the first row: as specified, as the values require, or as the format defines."""
    arrays = [array for array, _ in vectors]
    if specified_bases := {array.index_base for array in arrays if array.index_base is not None}:
        if len(specified_bases) > 1:
            raise InputError(f"{', '.join(map(str, arrays))} have both :base=0 and :base=1; use one base")
        return specified_bases.pop()
    if any(values.min() == 0 for _, values in vectors):
        return 0
    if any(values.max() == row_count or array.is_matlab for array, values in vectors):
        return 1
    if all(array.has_header is not None for array in arrays):  # A text file has no convention.
        raise InputError(
            f"{arrays[0]} has neither 0 nor {row_count:,}, so its row indices may count from 0 or from 1; "
            "name it in a key or an option, and append :base=0 or :base=1"
        )
    return 0


def build_indexed_split(vectors: dict[str, LazyArray], row_count: int) -> tuple[dict[str, np.ndarray], str]:
    """Return each split's row indices, and a description of the split.

    Without training rows, the training set is the database, or else all rows that are not queries.
    """
    indices, remark = read_row_indices(vectors, row_count)
    ranges = [f"{split} rows {array.name}" for split, array in vectors.items() if is_range(array)]
    if "train" not in indices and "database" in indices:
        if overlap_count := len(np.intersect1d(indices["database"], indices.get("query", []))):
            raise InputError(
                f"{vectors['database']} contains {overlap_count:,} of the queries, and would be trained on; "
                "set the key train_rows"
            )
        indices["train"] = indices.pop("database")
    for split in ("train", "query"):
        if split not in indices:
            indices[split] = np.setdiff1d(np.arange(row_count), np.concatenate(list(indices.values())))
            if not len(indices[split]):
                raise InputError(f"{next(iter(vectors.values()))} leaves no {split} rows; select fewer rows")
    if "database" in indices and np.array_equal(np.sort(indices["database"]), np.sort(indices["train"])):
        del indices["database"]
    if overlap_count := len(np.intersect1d(indices["train"], indices["query"])):
        remark += f", in which {overlap_count:,} queries are also training rows"
    return indices, (" and ".join(ranges) or "its own split") + remark


def _expand_range(array: LazyArray, row_count: int) -> np.ndarray:
    text = array.name.lower().replace(",", "")
    with add_error_context(array):
        if match := re.fullmatch(r"(first|last)\s*(\d+)", text):
            count = int(match[2])
            if not 1 <= count <= row_count:
                raise InputError(f"{count:,} is out of range; count from 1 to {row_count:,}")
            return np.arange(count) if match[1] == "first" else np.arange(row_count - count, row_count)
        if "-" in text and (indices := parse_range(text, row_count)):
            return np.asarray(indices)
        raise InputError("write a range of rows as `last 2000`, `first 2000` or `1-2000`")


def _read_integers(array: LazyArray) -> np.ndarray:
    values = read_vector(array, "row indices")
    if not array.is_numeric or not np.all((np.abs(values) < 2.0**62) & (values == np.floor(values))):
        raise InputError(f"{array} must be integer row indices, or a 0/1 mask of all rows")
    return values.astype(np.int64)

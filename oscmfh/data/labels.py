"""Conversion of labels in any common format to a binary matrix with optional class names."""

import reprlib
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse, sparray, spmatrix

from oscmfh.data.features import convert_tensor
from oscmfh.utils.errors import InputError
from oscmfh.utils.memory import check_available_memory

type ClassName = int | str
type LabelsLike = Labels | ArrayLike | Iterable[object] | sparray | spmatrix

MAX_CLASSES = 5_000
# In fewer rows, labels may all be distinct by chance, and so be mistaken for item ids.
MIN_ROWS_FOR_ID_DETECTION = 20
# scikit-learn's class id for an unlabelled row.
UNLABELLED_ID = -1
_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)
_FORMATS_HINT = "use one class id or name per row, a set of them per row, or a 0/1 matrix"


class Labels:
    """The classes of each row. The dense and the sparse matrix are computed on first access.

    Args:
        matrix: A binary uint8 array or CSR array, with one row per sample and one column per class.
        names: The class name of each column, or None if the columns are unnamed.
    """

    def __init__(self, matrix: np.ndarray | csr_array, names: list[ClassName] | None) -> None:
        self._source, self.names = matrix, names
        self.shape: tuple[int, ...] = matrix.shape

    @cached_property
    def matrix(self) -> np.ndarray:
        """The dense matrix."""
        if isinstance(self._source, np.ndarray):
            return self._source
        _check_dense_memory(*self.shape)
        return np.asarray(self._source.toarray())

    @cached_property
    def sparse(self) -> csr_array:
        """The CSR matrix, with sorted indices."""
        return csr_array(self._source, dtype=np.uint8)

    def expand_to_classes(self, names: list[ClassName]) -> np.ndarray:
        """Return a dense matrix with the columns `names`, which must include all of `self.names`."""
        column_by_name = {name: column for column, name in enumerate(names)}
        _check_dense_memory(self.shape[0], len(names))
        matrix = np.zeros((self.shape[0], len(names)), np.uint8)
        new_columns = np.array([column_by_name[name] for name in self.names or []], np.int64)
        rows, columns = self._source.nonzero()
        matrix[rows, new_columns[columns]] = 1
        return matrix

    def with_class_names(self, names: Iterable[object]) -> Labels:
        """Return the same matrix with `names` as its column names."""
        return Labels(self._source, _as_unique_class_names(names))

    def without_class(self, name: ClassName) -> Labels:
        """Return the labels without the column `name`, if they have it."""
        if not self.names or name not in self.names:
            return self
        columns = [column for column, other in enumerate(self.names) if other != name]
        return Labels(self.sparse[:, columns].sorted_indices(), [self.names[column] for column in columns])

    def match_known_classes(self, known: Iterable[ClassName]) -> Labels:
        """Return one chunk's labels in terms of the classes `known` from the stream's earlier chunks.

        Names take their Unicode form from `known`, and the id −1 is removed where it means "unlabelled".
        """
        if not self.names:
            return self
        known = set(known)
        names = match_unicode_forms(self.names, known)
        labels = self if names == self.names else Labels(self._source, names)
        if UNLABELLED_ID not in known:
            is_sentinel = _is_unlabelled_id_sentinel([set(names), known])
            return labels.without_class(UNLABELLED_ID) if is_sentinel else labels
        if known <= {-1, 1} and (new_names := set(names) - {-1, 1}):
            raise InputError(
                f"earlier labels were the two classes -1 and +1, but these include {new_names.pop()!r}; "
                "if -1 means unlabelled, start again with None in its place"
            )
        return labels


def as_labels(values: LabelsLike) -> Labels:
    """Convert class ids, class names, a collection of them per row, or a 0/1, −1/+1 or boolean matrix.

    The id −1 remains a column here. `align_labels` and `Labels.match_known_classes` interpret it, since its
    meaning depends on the other splits or chunks.

    >>> labels = as_labels([{"sky", "sea"}, {"sky"}, None])
    >>> labels.names, labels.matrix.tolist()
    (['sea', 'sky'], [[1, 1], [0, 1], [0, 0]])
    """
    if isinstance(values, Labels):
        return values
    if issparse(values):
        return _convert_sparse_matrix(values)
    array = _as_array(values)
    # For a chunk with one class, `get_dummies` returns one boolean column, which is not a column of ids.
    if array.ndim == 2 and array.shape[1] == 1 and not (array.dtype == bool and hasattr(values, "columns")):
        array = array[:, 0]
    if array.ndim == 1:
        # In a list or a pandas column, NaN is an unlabelled row.
        has_nan = array.dtype.kind == "f" and not isinstance(values, np.ndarray) and np.isnan(array).any()
        is_ids = array.dtype.kind in "biuf" and not has_nan
        return _convert_ids(array) if is_ids else _convert_rows(array.tolist())
    if array.ndim != 2:
        raise InputError(f"labels have shape {array.shape}; {_FORMATS_HINT}")
    check_class_count(array.shape[1])
    if array.dtype.kind in "biuf" and _is_binary(array):
        return Labels(np.ascontiguousarray(array > 0).view(np.uint8), _get_column_names(values))
    if array.dtype.kind in "OU" or isinstance(values, list | tuple):
        return _convert_rows(array.tolist())
    raise InputError(f"labels are a matrix with values other than 0/1 or −1/+1; {_FORMATS_HINT}")


def as_optional_labels(values: LabelsLike | None, row_count: int) -> Labels:
    """Return `as_labels(values)`, or `row_count` unlabelled rows if `values` is None."""
    return Labels(np.zeros((row_count, 0), np.uint8), []) if values is None else as_labels(values)


def align_labels(*splits: Labels) -> list[np.ndarray]:
    """Return the dense matrices of one dataset's `splits`, all with the columns `merge_class_names` lists."""
    names = merge_class_names(*splits)
    if names is None:
        column_counts = sorted({split.shape[1] for split in splits})
        if len(column_counts) > 1:
            raise InputError(
                f"label matrices have {column_counts[0]} and {column_counts[-1]} columns; "
                "all must have the same columns"
            )
        return [split.matrix for split in splits]
    if UNLABELLED_ID not in names:
        splits = tuple(split.without_class(UNLABELLED_ID) for split in splits)
    for first, second in combinations(splits, 2):
        _check_same_id_origin(set(first.names or []), set(second.names or []))
    return [split.expand_to_classes(names) for split in splits]


def merge_class_names(*splits: Labels) -> list[ClassName] | None:
    """Return the sorted class names of one dataset's `splits`, or None if their columns are unnamed."""
    if all(split.names is None for split in splits):
        return None
    if any(split.names is None for split in splits):
        raise InputError("some labels are ids or names and others are a matrix; use one format for all")
    name_sets = [set(split.names or []) for split in splits]
    names = set.union(*name_sets)
    return sort_class_names(names - {UNLABELLED_ID} if _is_unlabelled_id_sentinel(name_sets) else names)


def _is_unlabelled_id_sentinel(name_sets: Sequence[set[ClassName]]) -> bool:
    """Return whether the id −1 means "unlabelled" in splits or chunks with these class names.

    It does, unless the classes are exactly −1 and +1 or there are other negative ids.

    Raises:
        InputError: If −1 is the only id, or the ids are −1, 0 and 1 and every set has −1.
    """
    names = set.union(*name_sets)
    if UNLABELLED_ID not in names or names == {-1, 1}:
        return False
    if names == {-1} or (names == {-1, 0, 1} and all(-1 in other for other in name_sets if other)):
        raise InputError(
            f"the class ids are {sort_class_names(names)}, so -1 could be a class or mean unlabelled; "
            "renumber the classes from 0, and mark an unlabelled row by None, an empty cell or a row of zeros"
        )
    return not any(isinstance(name, int) and name < UNLABELLED_ID for name in names)


def _check_same_id_origin(first: set[ClassName], second: set[ClassName]) -> None:
    """Raise `InputError` if one set of class ids appears to count from 0 and the other from 1."""
    zero_based, one_based = (first, second) if 0 in first else (second, first)
    shifted = {name - 1 if isinstance(name, int) else name for name in one_based}
    smaller, larger = sorted((zero_based, shifted), key=len)
    is_nested = zero_based <= one_based or one_based <= zero_based
    is_shifted = smaller <= larger and len(smaller) > max(1, len(larger) / 2)
    if 0 in zero_based - one_based and is_shifted and not is_nested:
        raise InputError(
            "the class ids of two splits are off by one: one counts from 0 and the other from 1; "
            "count both from the same number, or use 0/1 matrices if their classes really differ"
        )


def sort_class_names(names: Iterable[ClassName]) -> list[ClassName]:
    """Return `names` sorted, integers before strings, after checking their count."""
    sorted_names = sorted(names, key=lambda name: (isinstance(name, str), name))
    check_class_count(len(sorted_names))
    return sorted_names


def match_unicode_forms(names: Iterable[ClassName], known: Iterable[ClassName]) -> list[ClassName]:
    """Replace each of `names` by its canonical equivalent in `known`, since saved files may store NFD."""
    names, known = list(names), set(known)
    unmatched = {normalize_nfc(name): name for name in known.difference(names)}
    return [name if name in known else unmatched.pop(normalize_nfc(name), name) for name in names]


def normalize_nfc(name: ClassName) -> ClassName:
    """Return a string in Unicode normalisation form C, and an integer unchanged."""
    return unicodedata.normalize("NFC", name) if isinstance(name, str) else name


def check_class_count(class_count: int) -> None:
    """Raise `InputError` if `class_count` exceeds `MAX_CLASSES`."""
    if class_count > MAX_CLASSES:
        raise InputError(
            f"labels have {class_count:,} classes, which exceeds the limit of {MAX_CLASSES:,}; "
            "check that they are labels and not item ids"
        )


def as_class_name(value: object) -> ClassName:
    """Return the canonical class name of `value`: an integer, or a stripped string in NFC.

    3, 3.0 and "3" are the same class, since a text file cannot distinguish them.
    """
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.strip())
        return int(text) if text.removeprefix("-").isdecimal() and str(int(text)) == text else text
    if isinstance(value, Real | np.bool_) and float(value).is_integer():
        return int(value)  # type: ignore[arg-type]
    raise InputError(
        f"labels contain {reprlib.repr(value)}, which is not a class id or name; {_FORMATS_HINT}"
    )


def is_sorted_by_class(matrix: np.ndarray) -> bool:
    """Return whether the classes of a 0/1 matrix explain over 5% of the variance of the row index.

    The excess over a random order must also be six standard deviations, so a few rows never count as sorted.
    """
    counts = matrix.sum(axis=0)
    positions = (np.arange(len(matrix)) + 0.5) / len(matrix) - 0.5  # Uniform, with mean 0 and variance 1/12.
    sums = np.einsum("r,rc->c", positions, matrix)[counts > 0]
    excess = np.sum(12 * sums**2 / counts[counts > 0]) - len(sums)  # χ² minus its degrees of freedom.
    return bool(excess > max(0.05 * counts.sum(), 6 * np.sqrt(2 * len(sums))))


def _check_dense_memory(row_count: int, class_count: int) -> None:
    check_available_memory(
        row_count * class_count, f"a label matrix of {row_count:,} rows and {class_count:,} classes"
    )


def _as_array(values: Any) -> np.ndarray:
    values = convert_tensor(values)
    try:
        array = np.asarray(values)
        if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
            array = np.asarray(values, object)  # Otherwise NaN would become the string "nan".
    except ValueError:  # The rows differ in length.
        return np.fromiter(values, dtype=object)
    if array.ndim == 2 and array.dtype == object and all(isinstance(v, Real | np.bool_) for v in array.flat):
        return array.astype(np.float64)  # A data frame whose columns differ in dtype.
    is_frame = array.ndim == 2 and array.shape[1] > 1 and hasattr(values, "isna")
    if is_frame and all(dtype.kind in "biuf" for dtype in values.dtypes) and values.isna().any(axis=None):
        raise InputError("the label matrix has empty cells; fill them with 0")
    return array


def _is_binary(matrix: np.ndarray) -> bool:
    one_count = np.count_nonzero(matrix == 1)
    return any(one_count + np.count_nonzero(matrix == negative) == matrix.size for negative in (0, -1))


def _get_column_names(values: object) -> list[ClassName] | None:
    """Return a data frame's column names, since `get_dummies` produces different columns for each chunk."""
    columns = list(getattr(values, "columns", []))
    return None if columns == list(range(len(columns))) else _as_unique_class_names(columns)


def _as_unique_class_names(values: Iterable[object]) -> list[ClassName]:
    names = [as_class_name(value) for value in values]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} label columns have the same name, {name!r}; rename or merge them")
    return names


def _build_labels(columns: ArrayLike, row_lengths: ArrayLike, names: list[ClassName]) -> Labels:
    """Build labels from the concatenated column indices of all rows."""
    indptr = np.concatenate([[0], np.cumsum(row_lengths, dtype=np.int64)])
    matrix = csr_array((np.ones(indptr[-1], bool), columns, indptr), shape=(len(indptr) - 1, len(names)))
    matrix.sum_duplicates()
    return Labels(matrix.astype(np.uint8), names)


def _convert_sparse_matrix(values: Any) -> Labels:
    if values.ndim == 2 and values.shape[1] > 1:
        check_class_count(values.shape[1])
        binary = csr_array(values != 0, dtype=np.uint8)
        if not (binary != values).nnz:
            return Labels(binary.sorted_indices(), None)
    return as_labels(values.toarray())


def _convert_ids(ids: np.ndarray) -> Labels:
    unique_ids, columns = np.unique(ids, return_inverse=True)
    names = sort_class_names(map(as_class_name, unique_ids.tolist()))
    return _build_labels(columns, np.ones(len(ids), np.int64), names)


def _convert_rows(rows: list[Any]) -> Labels:
    """Convert one class or collection per row. Equal strings and identical objects are parsed once."""
    rows = [sys.intern(row) if type(row) is str else row for row in rows]
    object_ids = np.fromiter(map(id, rows), np.int64, len(rows))
    _, first_indices, inverse = np.unique(object_ids, return_index=True, return_inverse=True)
    # Parse in row order, so that an error reports the first invalid value.
    label_sets = [_parse_row(rows[index]) for index in np.sort(first_indices).tolist()]
    names = sort_class_names({name for label_set in label_sets for name in label_set})
    column_by_name = {name: column for column, name in enumerate(names)}
    columns = [column_by_name[name] for label_set in label_sets for name in label_set]
    unique_rows = _build_labels(columns, list(map(len, label_sets)), names)
    return Labels(unique_rows.sparse[np.argsort(np.argsort(first_indices))[inverse]], names)


def _parse_row(row: Any) -> list[ClassName]:
    values = row if isinstance(row, _COLLECTION_TYPES) else [row]
    return [
        value if type(value) is int else as_class_name(value) for value in values if not _is_missing(value)
    ]


def _is_missing(value: object) -> bool:
    """Return whether `value` is None, a blank string, NaN or pandas' NA."""
    if isinstance(value, (str, bytes)):
        return not value.strip()
    if isinstance(value, (int, float, np.number)):
        return bool(value != value)
    return value is None or str(value) == "<NA>"

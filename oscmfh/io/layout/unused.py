"""Checks for arrays that have no role but may define a split. Ignoring those would change the scores."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations

import numpy as np

from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.layout.names import SPLITS, Role, parse_role
from oscmfh.io.layout.orientation import Layout
from oscmfh.io.layout.references import FileSet
from oscmfh.utils.errors import InputError

# Experiments do not use a file's validation set.
_VALIDATION_NAME = re.compile(r"(?<![A-Za-z])(va|val|dev)(?![a-z])|(?i:valid)|Val(?![a-z])")
_SPLIT_NAME = re.compile(r"(?i)idx|inds?$|index|indices|split|fold|mask|train|test|query|_t[er]$")


def check_unused_features(files: FileSet, layout: Layout) -> None:
    """Reject unused image and text features that may be the database or the training set."""
    if not (split := _find_missing_split(layout)):
        return
    feature_counts = tuple(layout[Role("query", modality)].column_count for modality in ("image", "text"))
    for image, text in permutations(_iter_feature_candidates(files, layout, feature_counts), 2):
        has_same_columns = (image.column_count, text.column_count) == feature_counts
        if has_same_columns and image.row_count == text.row_count and str(image) != str(text):
            candidates = {
                Role(split, "image"): [image],
                Role(split, "text"): [text],
                Role(split, "labels"): [],
            }
            raise _make_missing_split_error(files, split, candidates, layout)


def check_unused_index_vectors(files: FileSet, layout: Layout, row_count: int) -> None:
    """Reject unused arrays that may select a split from the arrays of all rows."""
    vectors = {role: array for role, array in layout.items() if role.content == "rows"}
    if not (split := _find_missing_split(vectors)):
        return
    unused = _list_unused_arrays(files, layout)
    candidates = [array for array in unused if not array.is_id_column and _may_be_split(array, row_count)]
    if candidates and len(vectors) < 2:
        names = ", ".join(map(files.format_reference, candidates[:4]))
        problem = f"{names} may define a split. For a random split instead, set `queries`"
        raise files.make_ambiguity_error(problem, {Role("train", "rows"): [], Role("query", "rows"): []})
    for array in candidates:
        is_subset = array.is_numeric and array.is_vector and array.size < row_count
        if is_subset and not _VALIDATION_NAME.search(files.format_reference(array)):
            raise _make_missing_split_error(files, split, {Role(split, "rows"): [array]}, vectors)


def _list_unused_arrays(files: FileSet, layout: Layout) -> list[LazyArray]:
    assigned = set(map(str, layout.values()))
    return [array for array in files.arrays if str(array) not in assigned]


def _find_missing_split(layout: Layout) -> str | None:
    splits = {role.split for role in layout}
    return next((split for split in SPLITS if split not in splits), None)


def _iter_feature_candidates(
    files: FileSet, layout: Layout, feature_counts: tuple[int, ...]
) -> Iterator[LazyArray]:
    """Yield unused matrices with one of `feature_counts` columns, and no fewer rows than the queries."""
    row_counts = {role.split: array.row_count for role, array in layout.items() if role.content == "image"}
    for array in _list_unused_arrays(files, layout):
        if (
            array.is_numeric
            and len(array.shape) == 2
            and not _VALIDATION_NAME.search(files.format_reference(array))
        ):
            for matrix in (array, array.transpose()):
                # `XAll` beside the splits only repeats their rows.
                is_union = matrix.row_count == sum(row_counts.values()) and parse_role(
                    array.name or array.path.stem
                )
                if (
                    matrix.column_count in feature_counts
                    and matrix.row_count >= row_counts["query"]
                    and not is_union
                ):
                    yield matrix


def _make_missing_split_error(
    files: FileSet, split: str, candidates: dict[Role, list[LazyArray]], layout: Layout
) -> InputError:
    names = " and ".join(files.format_reference(array) for arrays in candidates.values() for array in arrays)
    problem = f"{names} may be the {split} rows. If not, set these keys without the {split}_ ones"
    choices = {role: [array] for role, array in layout.items() if role.split in SPLITS} | candidates
    references = {role: list(map(files.format_reference, arrays)) for role, arrays in choices.items()}
    return files.make_ambiguity_error(problem, references)


def _may_be_split(array: LazyArray, row_count: int) -> bool:
    """Whether the name or the values of `array` suggest a selection of rows."""
    has_split_name = bool(_SPLIT_NAME.search(array.name))
    if not (array.is_numeric and array.is_vector and 1 < array.size <= row_count):
        return has_split_name and array.size > 1 and (array.type_name != "text" or array.size == row_count)
    with suppress(InputError):  # An unused array may be unreadable.
        values = array.read().ravel()
        distinct = np.unique(values)
        are_indices = bool(np.isin(distinct, np.arange(row_count + 1)).all())
        is_long = len(distinct) == array.size >= max(10, row_count / 200)
        if array.size < row_count:
            return are_indices and (has_split_name or is_long)
        # A mask selects rows, and so does a permutation. An increasing sequence of all rows does not.
        is_increasing = np.all(values[1:] > values[:-1])
        return distinct.tolist() == [0, 1] or (
            (has_split_name or (is_long and are_indices)) and not is_increasing
        )
    return False

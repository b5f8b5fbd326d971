"""Joining tables by row id and by column heading, for text files and pandas objects alike."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from oscmfh.utils.errors import InputError

ID_HEADING = re.compile(r"((image|img|item|photo|doc|text)[ _]?)?ids?|(file[ _]?)?name|file|path|key")

_DATA_FRAME_HINT = "pass `.to_numpy()` to match by position"


@dataclass(frozen=True)
class RowIds:
    """The id of each row of a table.

    `is_explicit` is false for integers without a heading, which may be row numbers that pandas or R added.
    """

    values: Sequence[object]
    is_explicit: bool = True

    @property
    def is_default(self) -> bool:
        """Whether the values only count the rows from 0 or 1, and so identify nothing."""
        return not self.is_explicit and any(
            all(value == index for index, value in enumerate(self.values, start)) for start in (0, 1)
        )


def has_predominant_value(values: Sequence[object]) -> bool:
    """Whether half of `values` are equal, as in counts or indicators. Ids may repeat, but less often."""
    return max(Counter(values).values(), default=0) >= max(2, len(values) / 2)


def match_rows(
    row_ids: Mapping[str, RowIds | None], hint: str, item_ids: Sequence[object] | None = None
) -> dict[str, np.ndarray]:
    """Return the row permutation of each table that is not in the order of the first table with ids.

    Args:
        row_ids: The ids of each table by its name, or None for a table without ids.
        hint: How to match by position instead. It ends each error message.
        item_ids: The contents of the table named "ids". They define the order if another table has them too.

    Raises:
        InputError: If two sets of ids differ, or if a table without ids could follow either of two orders.
    """
    identified = {name: ids for name, ids in row_ids.items() if ids and not ids.is_default}
    if item_ids is not None and _are_keyed_by_item_ids(identified, item_ids):
        identified.pop("ids", None)
        identified = {"ids": RowIds(item_ids)} | identified
    if not identified:
        return {}
    reference_name, reference = next(iter(identified.items()))
    permutations = {}
    for name, ids in identified.items():
        permutation = _find_permutation(ids.values, reference.values, "id", (name, reference_name), hint)
        if permutation is None:
            continue
        is_row_numbers = not ids.is_explicit and _is_permutation(ids.values, range(len(ids.values)))
        if is_row_numbers and reference_name == "ids":
            raise InputError(
                f"{name} has unnamed row numbers that are the ids in another order, so they may or may not "
                f"be ids; name that column or index `id` to join by it, or {hint}"
            )
        permutations[name] = permutation
    for name, optional_ids in row_ids.items():
        if name in identified or reference_name == "ids":  # Rows without ids are in the order of `ids`.
            continue
        if permutations:
            raise InputError(
                f"{reference_name} and {next(iter(permutations))} have their ids in different orders, and "
                f"{name} has no ids to join by; sort all of them in one order, or {hint}"
            )
        if optional_ids and not reference.is_explicit and is_reordered(optional_ids.values, reference.values):
            raise InputError(
                f"{name} and {reference_name} have the same row numbers in different orders; "
                f"sort both by row number, or {hint}"
            )
    return permutations


def match_columns(
    headings: Sequence[str], expected_headings: Sequence[str], table_names: tuple[str, str], hint: str
) -> np.ndarray | None:
    """Return the column permutation that gives `expected_headings`, or None to keep the columns in order.

    Columns match by position if either table has no headings, or only pandas' default 0, 1, 2, …
    """
    is_unnamed = any(
        list(names) == list(map(str, range(len(names)))) for names in (headings, expected_headings)
    )
    if is_unnamed and not _is_permutation(headings, expected_headings):
        return None
    return _find_permutation(headings, expected_headings, "column heading", table_names, hint)


def align_rows(**tables: Any) -> list[Any]:
    """Return `tables`, with the rows of data frames and series joined by their index or id column.

    Any other value, including None, is returned unchanged. The argument `ids` holds the items' ids.

    >>> import pandas as pd
    >>> image, labels = pd.DataFrame({"f": [0.5, 1.5]}, ["a", "b"]), pd.Series(["y", "x"], ["b", "a"])
    >>> align_rows(image=image, labels=labels)[1].tolist()
    ['x', 'y']
    """
    if not any(map(_is_pandas, tables.values())):
        return list(tables.values())
    item_ids = tables.get("ids")
    tables = {name: table if name == "ids" else _index_by_id(table) for name, table in tables.items()}
    row_ids = {name: _get_row_ids(table) for name, table in tables.items() if table is not None}
    permutations = match_rows(
        row_ids, _DATA_FRAME_HINT, None if item_ids is None else np.asarray(item_ids, object).ravel().tolist()
    )
    return [
        table.iloc[permutations[name]] if name in permutations else table for name, table in tables.items()
    ]


def get_headings(table: object) -> tuple[str, ...]:
    """Return the column headings of a data frame, without its id columns; () for any other value."""
    return tuple(map(str, getattr(_index_by_id(table), "columns", ()))) if _is_pandas(table) else ()


def align_columns(table: Any, expected_headings: Sequence[str], name: str) -> Any:
    """Return a data frame without its id columns and in the column order of the training data.

    A series that is indexed by those headings is one row of a frame. Any other value is returned unchanged.
    `expected_headings` is `get_headings` of the training data.
    """
    if not _is_pandas(table):
        return table
    if table.ndim == 1:
        headings = [each for each in table.index if each in expected_headings or not _is_id_heading(each)]
        if not (expected_headings and _is_permutation(headings, expected_headings)):
            return table
        table = table[headings].to_frame().T
    table = _index_by_id(table, expected_headings)
    permutation = match_columns(
        list(map(str, table.columns)), expected_headings, (name, "the training data"), _DATA_FRAME_HINT
    )
    return table if permutation is None else table.iloc[:, permutation]


def _are_keyed_by_item_ids(row_ids: Mapping[str, RowIds], item_ids: Sequence[object]) -> bool:
    """Whether the other tables' ids refer to `item_ids`, and not to an index or key column beside them."""
    other_ids = [ids for name, ids in row_ids.items() if name != "ids"]
    key_column = row_ids.get("ids")
    if key_column and any(_is_permutation(ids.values, key_column.values) for ids in other_ids):
        return False
    return any(
        (ids.is_explicit and not key_column) or _is_permutation(ids.values, item_ids) for ids in other_ids
    )


def _is_pandas(table: object) -> bool:
    return hasattr(table, "iloc")  # Duck typing, so that callers with arrays never import pandas.


def _is_id_heading(heading: object) -> bool:
    return isinstance(heading, str) and bool(ID_HEADING.fullmatch(heading.lower()))


def _is_id_column(heading: str, column: Any, is_first: bool) -> bool:
    """Whether a column with an id heading holds ids, and not a class or a word's counts, such as "key"."""
    if column.dtype.kind not in "biuf" or "_" in heading:
        return True
    if not (is_first or heading.lower() == "id"):
        return False
    return bool((column % 1 == 0).all()) and not has_predominant_value(column.tolist())


def _index_by_id(table: Any, feature_headings: Collection[str] = ()) -> Any:
    """Remove a data frame's id columns. Its index becomes `id`, else its named index, else the first one."""
    if not _is_pandas(table) or table.ndim != 2:
        return table
    headings = [
        heading
        for index, heading in enumerate(table.columns)
        if _is_id_heading(heading)
        and heading not in feature_headings
        and _is_id_column(heading, table.iloc[:, index], is_first=index == 0)
    ]
    headings.sort(key=lambda heading: heading.lower() != "id")
    headings = headings[: table.shape[1] - 1]  # In a frame of `id` and `name`, the names are the data.
    if headings and (headings[0].lower() == "id" or table.index.name is None):
        table = table.set_axis(table.iloc[:, table.columns.tolist().index(headings[0])])
    return table.drop(columns=headings) if headings else table


def _get_row_ids(table: Any) -> RowIds | None:
    if not _is_pandas(table):
        return None
    return RowIds(table.index.tolist(), table.index.name is not None or table.index.dtype.kind not in "iu")


def _normalize_keys(keys: Iterable[object]) -> list[str]:
    """7, 7.0 and "7" are one key, and so are the Unicode forms of a string."""
    return [
        str(int(key))
        if isinstance(key, Integral) or (isinstance(key, float) and key.is_integer())
        else unicodedata.normalize("NFC", str(key))
        for key in keys
    ]


def _is_permutation(first: Sequence[object], second: Sequence[object]) -> bool:
    if list(first) == list(second):
        return True
    return len(first) == len(second) and sorted(_normalize_keys(first)) == sorted(_normalize_keys(second))


def is_reordered(first: Sequence[object], second: Sequence[object]) -> bool:
    return list(first) != list(second) and _is_permutation(first, second)


def _find_permutation(
    keys: Sequence[object],
    expected_keys: Sequence[object],
    key_name: str,
    table_names: tuple[str, str],
    hint: str,
) -> np.ndarray | None:
    """Return `indices` such that `keys[indices] == expected_keys`, or None if they are equal already."""
    if list(keys) == list(expected_keys):
        return None
    actual, expected = _normalize_keys(keys), _normalize_keys(expected_keys)
    if actual == expected:
        return None
    index_by_key = dict(zip(actual, range(len(actual)), strict=True))
    indices = np.array([index_by_key.get(key, -1) for key in expected], np.intp)
    if np.array_equal(np.sort(indices), np.arange(len(actual))):
        return indices
    named_keys = list(zip(table_names, (actual, expected), strict=True))
    for (name, values), (other_name, other_values) in (named_keys, named_keys[::-1]):
        if unmatched := set(values).difference(other_values):
            raise InputError(
                f"{name} has {len(unmatched):,} {key_name}(s) that {other_name} does not have, such as "
                f"{min(unmatched)!r}; use the same {key_name}s in both, or {hint}"
            )
    counts = ((name, *Counter(values).most_common(1)[0]) for name, values in named_keys)
    name, key, count = next(entry for entry in counts if entry[2] > 1)
    raise InputError(
        f"{' and '.join(table_names)} cannot be joined, because the {key_name} {key!r} occurs "
        f"{count:,} times in {name}; make the {key_name}s unique, or {hint}"
    )

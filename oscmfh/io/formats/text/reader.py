"""The steps that every text reader takes. If two interpretations remain, the error gives a key for each."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from oscmfh.data.alignment import ID_HEADING, RowIds
from oscmfh.io.formats.delimited import (
    MAX_HEADER_ROW,
    NO_DELIMITER,
    WHITESPACE,
    TextTable,
    detect_delimiter,
    parse_range,
    parse_table,
    read_text,
)
from oscmfh.io.formats.lazy_array import LazyArray, wrap_array
from oscmfh.io.formats.text.cells import (
    INDEX_HEADINGS,
    LABEL_HEADING,
    MISSING_VALUES,
    are_numbers,
    is_default_header,
)
from oscmfh.utils.errors import InputError, add_error_context

_OPTION = re.compile(r"(?:^|:)(header=(?:yes|no)|split=(?:none|marks|spaces))(?=:|$)")
_R_DEFAULT_HEADERS = (["x"], ["v1"])


@dataclass(frozen=True)
class TextReader(ABC):
    """Reads one array from a text file in four steps, which subclasses specialise.

    1. `choose_delimiter`.
    2. `find_bodies`: the rows below the header, if there is one.
    3. The columns that the key selects, or else `choose_columns`.
    4. `parse_values`.

    Attributes:
        name: The key's text after the path: a column selector, `header=yes|no`, `split=none|marks|spaces`.
        content: What the array holds, for error messages.
        key_path: The path as a key must spell it.
        excluded_columns: The indices of the columns that other roles use.
        is_joined: False if the user asked to match the array by position.
    """

    path: Path
    name: str
    content: str
    key_path: str
    excluded_columns: frozenset[int] = frozenset()
    is_joined: bool = True

    # The number of lines that steps 2 and 3 look at; None means all.
    max_preview_lines: ClassVar[int | None] = None
    # Whether an interpretation is still returned if another one raised an error.
    allows_partial_failure: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    @property
    def selector(self) -> str:
        return _OPTION.sub("", self.name).lower()

    @property
    def options(self) -> dict[str, str]:
        return dict(option.split("=") for option in _OPTION.findall(self.name))

    @cached_property
    def interpretations(self) -> list[LazyArray]:
        """The candidate arrays with one sample per row. The expected row count selects one of them."""
        arrays, errors = [], []
        with add_error_context(self):
            text = read_text(self.path)
            delimiter = self.choose_delimiter(text)
            for table in self.find_bodies(parse_table(text, delimiter, self.max_preview_lines)):
                try:
                    columns = (
                        table.select_columns(self.selector) if self.selector else self.choose_columns(table)
                    )
                    arrays += self.parse_values(table, columns, text, delimiter)
                except InputError as error:
                    errors.append(error)
            if errors and not (arrays and self.allows_partial_failure):
                raise errors[0]
        return arrays

    def choose_delimiter(self, text: str) -> str:
        """Return the delimiter of a table of strings, by the first rule that applies.

        1. With `split=none` and no selector, each line is one cell.
        2. Whitespace, if `is_space_delimited` holds for the last line.
        3. The most frequent tab, comma, semicolon or bar.
        4. Whitespace if the selector needs a second column, and otherwise none.
        """
        lines = text.rstrip().split("\n")
        if self.options.get("split") == "none" and not self.selector:
            return NO_DELIMITER
        if self.is_space_delimited(lines[-1].strip()):
            return WHITESPACE
        delimiter = detect_delimiter(text)
        is_one_column = self.selector in ("", "1", *(line.strip('" ').lower() for line in lines[:50]))
        return delimiter if delimiter != NO_DELIMITER or is_one_column else WHITESPACE

    def is_space_delimited(self, line: str) -> bool:
        return bool(re.match(r'"[^"]*" +[^\s,;|]', line))  # The output of R's write.table.

    def find_bodies(self, table: TextTable) -> list[TextTable]:
        """Return the table below its header, by the first rule that applies; two tables if it is ambiguous.

        1. With `header=no`, there is no header.
        2. The header is the first row with a recognised heading, or with `header=yes` the first row.
        3. It is the text above the numbers (`skip_leading_text`).
        4. It is pandas' default header, and also data if `may_be_data`.
        5. There is none, but the first row is also a candidate if `may_be_custom_header`.
        """
        if self.options.get("header") == "no":
            return [table]
        if (body := table.find_header(self._is_heading)).header or "header" in self.options:
            return [body if body.header else table.with_header(0)]
        if (table := self.skip_leading_text(table)).header:
            return [table]
        first_row, other_rows = table.get_row(0), table.cells[1:]
        selected = parse_range(self.selector, table.column_count)
        if selected and len(selected) > 2 and not is_default_header(first_row):
            first_row, other_rows = first_row[selected.start : selected.stop], other_rows[:, selected]
        if not (values := {cell.strip() for cell in set(other_rows.flat)} - {""}):
            return [table]
        if is_default_header(first_row):
            return (
                [table, table.with_header(0)]
                if self.may_be_data(first_row, values)
                else [table.with_header(0)]
            )
        is_ambiguous = self.may_be_custom_header(first_row, values, len(table.cells))
        return [table, table.with_header(0)] if is_ambiguous else [table]

    def skip_leading_text(self, table: TextTable) -> TextTable:
        """Return the rows from the first that has a number. The row above it may be the header."""
        rows = (table.get_row(index) for index in range(min(MAX_HEADER_ROW, len(table.cells))))
        start = next((i for i, row in enumerate(rows) if any(is_numeric_cell(c) for c in row if c)), 0)
        if not start:
            return table
        body = table.with_header(start - 1)
        return body if len(body.header) == body.column_count else replace(body, header=())

    def may_be_data(self, default_header: list[str], values: set[str]) -> bool:
        """Whether a first row such as `0,1,2` could be a data row above cells with these `values`."""
        if len(default_header) == 1:
            return any(map(str.isdecimal, values))
        return all(map(str.isdecimal, values)) and max(map(float, values)) >= max(map(int, default_header))

    def may_be_custom_header(self, first_row: list[str], values: set[str], row_count: int) -> bool:
        return False

    @abstractmethod
    def choose_columns(self, table: TextTable) -> list[int]:
        """Return the indices of the columns to read if the key selects none."""

    @abstractmethod
    def parse_values(
        self, table: TextTable, columns: list[int], text: str, delimiter: str
    ) -> list[LazyArray]:
        """Return the candidate arrays in `columns` of `table`, which was parsed from `text`."""

    def list_data_columns(self, table: TextTable) -> list[int]:
        """Return all columns except the row numbers, and ids that come first or are headed `id`."""
        columns = list(range(count_index_columns(table), table.column_count))
        if len(id_columns := find_columns(table, ID_HEADING)) == 1:
            [index] = id_columns
            is_in_position = index == columns[0] or table.headings[index] == "id"
            if is_in_position and self.may_be_ids(table.cells[:, index].tolist()):
                columns.remove(index)
        if not columns:
            problem = f"the file has only ids. If they are the {self.content}, write"
            raise self.make_ambiguity_error(problem, table.column_count)
        return columns

    def may_be_ids(self, cells: list[str]) -> bool:
        return len(set(cells)) == len(cells)

    def check_matrix_columns(self, table: TextTable, columns: list[int]) -> list[int]:
        """Return `columns`, unless they are several and one may hold ids, labels or row numbers."""
        other_columns = find_columns(table, ID_HEADING) + find_columns(table, LABEL_HEADING)
        has_row_numbers = may_be_row_numbers(table.cells[:, columns[0]]) and "0" not in table.header
        is_ambiguous = has_row_numbers or not set(columns).isdisjoint(other_columns)
        return self.require_one_column(table, columns) if is_ambiguous else columns

    def require_one_column(self, table: TextTable, columns: list[int]) -> list[int]:
        if len(columns) == 1:
            return columns
        headings = ", ".join((table.header or table.get_row(0))[:8])
        raise self.make_ambiguity_error(
            f"the file has several columns ({headings}). Select those that hold the {self.content}, as in",
            *self.suggest_selectors(columns[0] + 1, columns[-1] + 1),
        )

    def suggest_selectors(self, first: int, last: int) -> list[object]:
        ranges = ((first, last), (first + 1, last), (first, last - 1))
        return [first, last, *(f"{start}-{end}" for start, end in ranges if start < end)]

    def make_ambiguity_error(self, problem: str, *suffixes: object) -> InputError:
        key = f"{self.key_path}:{self.name}" if self.name else self.key_path
        return InputError(f"{problem} " + " or ".join(f"{key}:{suffix}" for suffix in suffixes))

    def get_array_name(self, table: TextTable, columns: list[int]) -> str:
        """Return the shortest selector of `columns`, or "" if they need none."""
        headings = get_headings(table, columns)
        if len(headings) == 1 and (self.selector or len(table.header) > 1):
            return headings[0] if headings[0].isidentifier() else self.selector or str(columns[0] + 1)
        return self.selector

    def make_array(
        self,
        table: TextTable,
        columns: list[int],
        values: np.ndarray,
        id_cells: np.ndarray | None = None,
        **fields: Any,
    ) -> LazyArray:
        """Wrap the `values` of `columns`. `id_cells` is the id column, if `table` is only a preview."""
        read_row_ids = read_column_ids = None
        if (id_column := find_id_column(table, columns)) is not None:
            cells = table.cells[:, id_column] if id_cells is None else id_cells
            read_row_ids = cache(partial(_to_row_ids, cells, table.headings[id_column] not in INDEX_HEADINGS))
        if values.ndim == 2 and len(headings := get_headings(table, columns)) == values.shape[1] > 1:
            read_column_ids = partial(_to_row_ids, headings, False)
        return wrap_array(
            self.path,
            self.get_array_name(table, columns),
            values,
            has_header=bool(table.header),
            column_indices=tuple(columns),
            id_readers=(read_row_ids, read_column_ids),
            is_joined=self.is_joined,
            **fields,
        )

    def _is_heading(self, row: list[str], index: int) -> bool:
        if not re.fullmatch(r"[\d-]*", self.selector):
            return row[index] == self.selector
        if index == 0 and row[0] in INDEX_HEADINGS:
            # After an empty first cell, fractions and repeated numbers are data.
            numbers = [cell for cell in row if re.fullmatch(r"-?[\d.,]+(e[+-]?\d+)?", cell)]
            return len(set(numbers)) == len(numbers) and all(n.lstrip("-").isdecimal() for n in numbers)
        return bool(ID_HEADING.fullmatch(row[index]) or LABEL_HEADING.fullmatch(row[index])) or (
            row in _R_DEFAULT_HEADERS
        )


def is_numeric_cell(cell: str) -> bool:
    return cell in MISSING_VALUES or are_numbers([cell.replace(",", ".")])


def may_be_row_numbers(cells: np.ndarray) -> bool:
    distinct = set(cells)
    return len(distinct) == len(cells) > 2 and all(map(str.isdecimal, distinct))


def count_index_columns(table: TextTable) -> int:
    """Return 1 if the first column is the index that pandas or R wrote, and otherwise 0."""
    return int(len(table.header) > 1 and table.headings[0] in INDEX_HEADINGS)


def find_columns(table: TextTable, heading_pattern: re.Pattern[str]) -> list[int]:
    return [index for index, heading in enumerate(table.headings) if heading_pattern.fullmatch(heading)]


def find_id_column(table: TextTable, data_columns: list[int]) -> int | None:
    """Return the column that identifies the rows: `id`, another id heading, or else the index."""
    candidates = sorted(find_columns(table, ID_HEADING), key=lambda index: table.headings[index] != "id")
    candidates += range(count_index_columns(table))
    return next((index for index in candidates if index not in data_columns), None)


def get_headings(table: TextTable, columns: list[int]) -> list[str]:
    return [table.header[index] for index in columns if index < len(table.header)]


def _to_row_ids(cells: Sequence[str] | np.ndarray, is_explicit: bool) -> RowIds:
    values = list(map(str.strip, cells))
    if not is_explicit and all(map(str.isdecimal, values)):
        return RowIds(list(map(int, values)), is_explicit=False)
    return RowIds(values)

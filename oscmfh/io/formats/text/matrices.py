"""Numeric matrices in a text file: features, codes, relevance grades and row indices."""

import io
from contextlib import suppress
from typing import ClassVar

import numpy as np

from oscmfh.data.alignment import has_predominant_value
from oscmfh.io.formats.delimited import WHITESPACE, TextTable, mask_quoted_cells, parse_table
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.formats.text.cells import BIT_STRING, are_numbers, parse_matrix
from oscmfh.io.formats.text.reader import TextReader, find_id_column
from oscmfh.utils.errors import InputError


class MatrixReader(TextReader):
    """Reads a matrix of numbers, or a column of bit strings."""

    max_preview_lines = 200
    allows_bit_strings: ClassVar[bool] = True

    def choose_delimiter(self, text: str) -> str:
        """Return the first of tab, semicolon, bar and comma in the last lines, or else whitespace.

        The comma comes last because beside another delimiter it is a decimal separator.
        """
        text = text.rstrip()
        lines = (mask_quoted_cells(text) if text.endswith(']"') else text).rsplit("\n", 2)[-2:]
        return next((delimiter for delimiter in "\t;|," if delimiter in max(lines, key=len)), WHITESPACE)

    def may_be_data(self, default_header: list[str], values: set[str]) -> bool:
        if len(default_header) == 1 and self.allows_bit_strings:
            return all(map(str.isdecimal, values)) and not all(map(BIT_STRING.fullmatch, values))
        return super().may_be_data(default_header, values)

    def may_be_ids(self, cells: list[str]) -> bool:
        """Ids may repeat, as they do if an image has several texts."""
        is_real = any("." in cell for cell in cells) and are_numbers(cells)
        return super().may_be_ids(cells) or not (is_real or has_predominant_value(cells))

    def choose_columns(self, table: TextTable) -> list[int]:
        """Return all columns except the row numbers, the ids and those that other roles use."""
        columns = [index for index in self.list_data_columns(table) if index not in self.excluded_columns]
        if not columns:
            raise InputError(
                f"other roles use every column; select those of the {self.content}, as in FILE:2-"
            )
        return self.check_matrix_columns(table, columns)

    def parse_values(
        self, table: TextTable, columns: list[int], text: str, delimiter: str
    ) -> list[LazyArray]:
        table.check_field_count()
        id_column = find_id_column(table, columns)
        last_row = " ".join(table.cells[-1, columns]).strip()
        has_bit_strings = self.allows_bit_strings and BIT_STRING.fullmatch(last_row)
        parsed = None if has_bit_strings else _parse_with_pandas(text, delimiter, table, columns, id_column)
        if parsed is None:
            cells, line_numbers = _parse_body(text, delimiter, table)
            selected = cells[:, columns]
            values = selected.astype(str) if has_bit_strings else parse_matrix(selected, line_numbers)
            parsed = values, cells[:, id_column or 0].copy()
        return self.make_array(table, columns, *parsed).interpretations


class RowIndexReader(MatrixReader):
    """Reads row indices, in which 10 and 11 are numbers and not bit strings."""

    allows_bit_strings = False


def _parse_with_pandas(
    text: str, delimiter: str, preview: TextTable, columns: list[int], id_column: int | None
) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Return the values and the id cells by the fast path, or None if a cell is not a standard number."""
    import pandas as pd

    with suppress(ValueError, IndexError):
        frame = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=delimiter,
            header=None,
            skiprows=preview.line_numbers[0] - 1,
            skipinitialspace=True,
            low_memory=False,
            converters=None if id_column is None else {id_column: str},
        )
        values = frame.iloc[:, columns].to_numpy(np.float64)
        if frame.shape[1] == preview.column_count and not np.isnan(values).any():
            return values, None if id_column is None else frame.iloc[:, id_column].to_numpy(object)
    return None


def _parse_body(text: str, delimiter: str, preview: TextTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells and line numbers of all rows of the table that begins with `preview`."""
    table = parse_table(text, delimiter)
    is_body = table.line_numbers >= preview.line_numbers[0]
    is_too_long = is_body & (table.cells[:, preview.column_count :] != "").any(axis=1)
    if is_too_long.any():
        line = table.line_numbers[is_too_long][0]
        raise InputError(
            f"line {line} has more fields than the first lines; expected {preview.column_count:,}"
        )
    return table.cells[is_body], table.line_numbers[is_body]

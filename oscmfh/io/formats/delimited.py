"""Delimited text, tokenised by pandas into a table of unconverted cells."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import repeat
from pathlib import Path

import numpy as np

from oscmfh.io.formats.errors import translate_read_errors
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error
from oscmfh.utils.memory import check_available_memory

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".dat")
# The standard library's module for each compression suffix.
COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
WHITESPACE, NO_DELIMITER = r"\s+", "\x1f"
# The number of leading rows that are searched for a header below a title.
MAX_HEADER_ROW = 10
# Each cell becomes a Python string.
_BYTES_PER_CHARACTER = 16


@dataclass(frozen=True)
class TextTable:
    """`cells` has a row per non-blank line. `line_range` includes the blank lines; both count from 1."""

    cells: np.ndarray
    line_numbers: np.ndarray
    line_range: range
    header: tuple[str, ...] = ()

    @property
    def column_count(self) -> int:
        return int(self.cells.shape[1])

    @property
    def headings(self) -> list[str]:
        """The header in lower case."""
        return [heading.lower() for heading in self.header]

    def get_row(self, index: int) -> list[str]:
        return [cell.strip() for cell in _drop_empty_columns(self.cells[index : index + 1], 1)[0]]

    def with_header(self, index: int) -> TextTable:
        """Return the rows below row `index`, which becomes the header."""
        header, cells = self.get_row(index), self.cells[index + 1 :]
        if not len(cells):
            raise InputError("the file has a header and no rows; expected one line per row")
        cells = _drop_empty_columns(cells, len(header))
        has_extra_column = cells.shape[1] == len(header) + 1 and all(cells[:, -1])
        if has_extra_column and all(cell == str(row) for row, cell in enumerate(cells[:, 0], 1)):
            header.insert(0, "")  # R's write.table gives its row numbers no heading.
        line_range = range(self.line_numbers[index] + 1, self.line_range.stop)
        return TextTable(cells, self.line_numbers[index + 1 :], line_range, tuple(header))

    def find_header(self, is_heading: Callable[[list[str], int], bool]) -> TextTable:
        """Return the table below the first row that has a heading and only titles above it, or else `self`.

        `is_heading` takes a row in lower case and a column index. A heading does not recur in its column.
        """
        for index in range(min(MAX_HEADER_ROW, len(self.cells))):
            row = self.get_row(index)
            is_longest = all(len(self.get_row(previous)) < len(row) for previous in range(index))
            if is_longest or self.line_numbers[index] > self.line_numbers[index - 1] + 1:
                lower_row, body = [cell.lower() for cell in row], self.cells[index + 1 :]
                if any(is_heading(lower_row, i) and cell not in body[:, i] for i, cell in enumerate(row)):
                    return self.with_header(index)
        return self

    def check_field_count(self) -> None:
        if self.header and self.column_count > len(self.header):
            line = self.line_numbers[self.cells[:, -1] != ""][0]
            raise InputError(
                f"line {line} has more fields than the header; quote cells that have a delimiter"
            )

    def select_columns(self, selector: str) -> list[int]:
        """Return the indices for a heading, a column number from 1, or a range such as `2-11` or `2-`."""
        if indices := parse_range(selector, self.column_count):
            return list(indices)
        if selector.lower() not in self.headings:
            raise make_unknown_name_error("column", selector, self.header or self.get_row(0))
        if self.headings.count(selector.lower()) > 1:
            raise InputError(f"several columns have the heading {selector!r}; specify the column's number")
        return [self.headings.index(selector.lower())]


def read_columns(path: Path, headings: Sequence[str]) -> dict[str, list[str]]:
    """Return the unconverted cells of each column in `headings` that the table has.

    Args:
        path: A UTF-8 text file with a header, optionally below a title.
        headings: Lower-case names. The file may spell them in any case, with or without a final s.
    """
    names = {name.removesuffix("s") + suffix: name for name in headings for suffix in ("", "s")}
    with add_error_context(path):
        text = read_text(path)
        table = parse_table(text, detect_delimiter(text)).find_header(lambda row, index: row[index] in names)
        table.check_field_count()
        columns = [
            (names[heading], index) for index, heading in enumerate(table.headings) if heading in names
        ]
        if not columns or len(dict(columns)) < len(columns):
            raise InputError(f"expected columns with the headings {', '.join(headings)}, each at most once")
    return {name: table.cells[:, index].tolist() for name, index in columns}


def read_text(path: Path) -> str:
    """Return the contents of a UTF-8 file, decompressed if its suffix is in `COMPRESSION_MODULES`."""
    if not path.is_file():
        raise InputError("there is no such file; check the path")
    check_available_memory(_BYTES_PER_CHARACTER * path.stat().st_size, "the file")
    module = import_module(COMPRESSION_MODULES.get(path.suffix.lower(), "io"))
    blocks: list[str] = []
    with translate_read_errors("the file"), module.open(path, "rt", encoding="utf-8-sig") as file:
        try:
            while block := file.read(1 << 26):
                blocks.append(block)
                check_available_memory(_BYTES_PER_CHARACTER * sum(map(len, blocks)), "the file")
        except UnicodeError:
            raise InputError("the file is not UTF-8 text; save it as CSV UTF-8") from None
    return "".join(blocks).removeprefix("# ")  # numpy.savetxt writes this before a header.


def detect_delimiter(text: str) -> str:
    """Return the delimiter that occurs, outside quotes, in the largest number of the first lines."""
    lines = mask_quoted_cells(text[: 1 << 20]).split("\n")[:500]
    return max(NO_DELIMITER + "\t,;|", key=lambda delimiter: sum(delimiter in line for line in lines))


def parse_table(text: str, delimiter: str, max_lines: int | None = None) -> TextTable:
    import pandas as pd

    if "\0" in text or not text.strip('\n\t,;| "'):
        raise InputError("the file is blank, or is not text; save it as CSV UTF-8, with one line per row")
    lines = f"{text}\n{mask_quoted_cells(text)}".split("\n") if '"' in text else text.split("\n")
    if delimiter == WHITESPACE:
        field_count = max(map(len, map(str.split, lines)))
    else:
        field_count = max(map(str.count, lines, repeat(delimiter))) + 1
    check_available_memory(8 * field_count * len(lines), "the file")
    # Rows may differ in length, and pandas accepts none that is longer than its header.
    header = (" " if delimiter == WHITESPACE else delimiter).join(map(str, range(field_count)))
    options = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        stream = io.BytesIO(f"{header}\n{text}".encode())
        cells = pd.read_csv(stream, sep=delimiter, nrows=max_lines, **options).to_numpy()
    except ValueError as error:
        raise InputError(f"the file is not delimited text ({str(error).strip()}); save it as CSV") from None
    nonblank = np.flatnonzero((cells != "").any(axis=1))
    return TextTable(_drop_empty_columns(cells[nonblank], 1), nonblank + 1, range(1, len(cells) + 1))


def parse_range(text: str, count: int) -> range | None:
    """Return the zero-based indices for `3`, `2-11` or `2-` among `count`, or None for any other text."""
    if not (match := re.fullmatch(r"(\d{1,12}) *(- *(\d{0,12}))?", text)):
        return None
    first, last = int(match[1]), int(match[3] or count) if match[2] else int(match[1])
    if not 1 <= first <= last <= count:
        raise InputError(f"{text} is out of range; count from 1 to {count:,}")
    return range(first - 1, last)


def mask_quoted_cells(text: str) -> str:
    return re.sub(r'"(?<![^\n\t,;| ]")(?:[^"]++|"")*"', "-", text)


def _drop_empty_columns(cells: np.ndarray, min_count: int) -> np.ndarray:
    """Remove the trailing columns that are empty in every row."""
    counts = (count for count in range(cells.shape[1], min_count, -1) if any(cells[:, count - 1]))
    return cells[:, : next(counts, min_count)]

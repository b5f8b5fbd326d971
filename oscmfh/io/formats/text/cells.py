"""Classification of cells and headings, and conversion of cells to numbers."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from oscmfh.utils.errors import InputError

LABEL_HEADING = re.compile(r"(label|class|category|tag|concept|target)(e?s)?[ _]?(ids?|names?)?|categories|y")
# The headings that pandas and R write above row numbers.
INDEX_HEADINGS = ("", "unnamed: 0", "index")
MISSING_VALUES = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
BIT_STRING = re.compile(r"[01]{2,}")


def parse_number(cell: str) -> float:
    """Return the value of a number or boolean, or NaN for any other cell."""
    with suppress(ValueError):
        return float({"true": "1", "false": "0"}.get(cell.strip().lower(), cell))
    return np.nan


def are_numbers(cells: Iterable[str]) -> bool:
    return not any(np.isnan(parse_number(cell)) for cell in cells)


def are_indicators(cells: Iterable[str]) -> bool:
    return all(parse_number(cell) in (0, 1, -1) for cell in set(cells))


def is_default_header(row: list[str]) -> bool:
    """Whether `row` is pandas' header for unnamed columns: 0, 1, 2, …, reordered or concatenated."""

    def count_from_zero(count: int) -> list[str]:
        return list(map(str, range(count)))

    if row == count_from_zero(len(row)):
        return True
    if "2" not in row:  # A row of 0 and 1 is data.
        return False
    starts = [index for index, cell in enumerate(row) if cell == "0"]
    lengths = np.diff([*starts, len(row)])
    is_concatenated = len(starts) <= 4 and row == [cell for n in lengths for cell in count_from_zero(n)]
    return is_concatenated or (len(row) > 5 and sorted(row) == sorted(count_from_zero(len(row))))


def parse_matrix(cells: np.ndarray, line_numbers: np.ndarray) -> np.ndarray:
    """Return `cells` as float64, or raise an error that names the first cell that is not a number."""
    distinct = set(cells.flat)
    # A comma is a decimal separator if no cell has a point, unless every comma could separate thousands.
    has_decimal_comma = any("," in c and not re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", c) for c in distinct)
    comma = "." if has_decimal_comma and not any("." in cell for cell in distinct) else ","
    numbers = {cell: parse_number(cell.replace(",", comma)) for cell in distinct}
    values = np.fromiter(map(numbers.get, cells.flat), np.float64).reshape(cells.shape)
    if np.isnan(values).any():
        row, column = np.argwhere(np.isnan(values))[0]
        if re.match(r"\s*(\[|tensor\(|array\()", cell := cells[row, column]):
            raise InputError(
                f"line {line_numbers[row]} has a printed array in one cell, which may be rounded or "
                "abbreviated; save the arrays as .npy or Parquet, or with one column per value"
            )
        hint = "use only numbers, or select columns as in FILE:2-"
        raise InputError(f"line {line_numbers[row]} has {cell!r} where a number is expected; {hint}")
    return values

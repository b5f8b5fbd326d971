"""Ids in a text file."""

import re
from collections.abc import Iterable

import numpy as np

from oscmfh.data.alignment import ID_HEADING
from oscmfh.io.formats.delimited import TextTable
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.formats.text.cells import LABEL_HEADING
from oscmfh.io.formats.text.reader import TextReader, count_index_columns, find_columns
from oscmfh.utils.errors import InputError

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class IdReader(TextReader):
    """Reads one column of ids."""

    def skip_leading_text(self, table: TextTable) -> TextTable:
        return table  # A string above numbers is an id too.

    def choose_columns(self, table: TextTable) -> list[int]:
        """Return the column with an id heading, or else the only column. Beside labels, the index counts."""
        start = 0 if find_columns(table, LABEL_HEADING) else count_index_columns(table)
        columns = find_columns(table, ID_HEADING) or list(range(start, table.column_count))
        return self.require_one_column(table, columns)

    def suggest_selectors(self, first: int, last: int) -> list[object]:
        return [first, "split=none"]

    def parse_values(
        self, table: TextTable, columns: list[int], text: str, delimiter: str
    ) -> list[LazyArray]:
        table.check_field_count()
        ids = np.array(parse_ids(table.cells[:, columns[0]]), object)
        return [self.make_array(table, columns, ids, type_name="text")]


def parse_ids(cells: Iterable[str]) -> list[int | str]:
    """Return the ids in a column. 7 becomes an integer; 007, +4471 and 1.0 remain strings."""
    ids = [cell.strip() for cell in cells]
    if "" in ids:
        raise InputError(f"row {ids.index('') + 1} has no id; every row requires one")
    if all(re.fullmatch(r"-?\d\.\d{18}e\+(0\d|1[0-4])", id_) and float(id_).is_integer() for id_ in ids):
        return [int(float(id_)) for id_ in ids]  # The format in which numpy.savetxt writes integers.
    return [int(id_) if _INTEGER.fullmatch(id_) else id_ for id_ in ids]

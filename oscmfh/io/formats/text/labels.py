"""Labels in a text file: an indicator matrix, or a list of classes per row."""

import re
from collections.abc import Iterable
from copy import replace

import numpy as np

from oscmfh.data.alignment import ID_HEADING
from oscmfh.data.labels import Labels, as_labels
from oscmfh.io.formats.delimited import TextTable
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.formats.text.cells import (
    LABEL_HEADING,
    MISSING_VALUES,
    are_indicators,
    are_numbers,
    parse_matrix,
    parse_number,
)
from oscmfh.io.formats.text.reader import (
    TextReader,
    find_columns,
    find_id_column,
    get_headings,
    is_numeric_cell,
    may_be_row_numbers,
)
from oscmfh.utils.errors import InputError

_SPLIT_PATTERNS = {"none": "\0", "marks": "[,;|]", "spaces": r"[,;|\s]"}


class LabelReader(TextReader):
    """Reads labels."""

    # Labels are never read alone, so another array's row count verifies the remaining interpretation.
    allows_partial_failure = True

    def is_space_delimited(self, line: str) -> bool:
        return (" " in line and are_numbers(line.split())) or super().is_space_delimited(line)

    def skip_leading_text(self, table: TextTable) -> TextTable:
        """Skip the text only if the last column below it is numeric, since a class may be a string."""
        body = super().skip_leading_text(table)
        return body if body is table or all(map(is_numeric_cell, set(body.cells[:, -1]))) else table

    def may_be_data(self, default_header: list[str], values: set[str]) -> bool:
        return values.issuperset(default_header) or super().may_be_data(default_header, values)

    def may_be_custom_header(self, first_row: list[str], values: set[str], row_count: int) -> bool:
        """Whether the first row has distinct names that do not occur among the recurring classes below."""
        is_unique = 2 * len(values) < row_count and not values.issuperset(first_row)
        are_names = len(set(first_row)) == len(first_row) and (
            len(first_row) > 1 or not are_numbers(first_row)
        )
        return is_unique and are_names

    def choose_columns(self, table: TextTable) -> list[int]:
        """Return the label columns, by the first rule that applies.

        1. All data columns, if they form an indicator matrix.
        2. Under several headings, the column with a label heading, or else the one without an id heading.
        3. All data columns, if the rows are lists of classes or one heading covers them.
        4. The only data column.
        """
        columns = self.list_data_columns(table)
        if _is_label_matrix(table.cells[:, columns]):
            return self.check_matrix_columns(table, columns)
        if len(table.header) > 1:
            without_ids = [index for index in columns if index not in find_columns(table, ID_HEADING)]
            return self.require_one_column(
                table, find_columns(table, LABEL_HEADING) or without_ids or columns
            )
        # Lists of classes differ in length, and the classes of their first column recur in the others.
        first_column = table.cells[:, columns[0]]
        first_values, other_values = set(first_column), set(table.cells[:, 1:].flat)
        has_lists = (
            "" in other_values and len(first_values) < len(first_column) and first_values & other_values
        )
        if has_lists or (table.header and not may_be_row_numbers(first_column)):
            return columns
        return self.require_one_column(table, columns)

    def parse_values(
        self, table: TextTable, columns: list[int], text: str, delimiter: str
    ) -> list[LazyArray]:
        headings, cells = get_headings(table, columns), table.cells[:, columns]
        if len(table.header) > 1:
            table.check_field_count()
        elif headings and self.selector == headings[0].lower():
            cells = table.cells  # One heading covers all the classes of a line.
        if _is_label_matrix(cells):
            matrix = self.make_array(table, columns, parse_matrix(cells, table.line_numbers))
            has_class_names = headings != list(map(str, range(len(headings))))
            return (
                [replace(matrix, class_names=tuple(headings))] if has_class_names else matrix.interpretations
            )
        if "split" not in self.options:
            self._check_default_split(table, columns, cells, joiner=", " if ", " in text else ";")
        class_lists = _parse_class_lists(cells, self.options.get("split", "marks"), table.line_numbers)
        candidates = [class_lists]
        if find_id_column(table, columns) is None:
            # A blank line is either ignored or a row without labels, and so are those at the end.
            row_indices = table.line_numbers - table.line_range.start
            with_blanks = np.full(len(table.line_range), None)
            with_blanks[row_indices] = class_lists
            candidates += [with_blanks[: row_indices[-1] + 1], with_blanks]
        by_length = {len(rows): rows for rows in candidates}
        return [self.make_array(table, columns, rows, type_name="text") for rows in by_length.values()]

    def _check_default_split(
        self, table: TextTable, columns: list[int], cells: np.ndarray, joiner: str
    ) -> None:
        """Reject labels for which splitting at commas, semicolons and bars, but not spaces, may be wrong.

        `joiner` joins the cells of a row, which may be fragments of one name.
        """
        rows = {joiner.join(filter(None, row)) for row in _deduplicate_rows(cells)[0]}
        names = [name for row in rows for name in _split_cell(row, "marks")]
        classes = set(names)
        column = (
            f"{self.get_array_name(table, columns)}:" if len(table.header) > 1 and not self.selector else ""
        )
        marks, spaces, none = (f"{column}split={mode}" for mode in ("marks", "spaces", "none"))

        may_be_columns = all(" " in name and re.search(r"\d|\w\.\w", name) for name in classes)
        if may_be_columns and len(classes) > 1 and table.column_count == 1 and not table.header:
            problem = f"{min(classes)!r} may be one name or several columns. Write"
            raise self.make_ambiguity_error(problem, "split=none", "2-", "1-1")
        if len(set(map(len, classes))) == 1 and all(re.fullmatch(r"[01]{3,}", name) for name in classes):
            problem = f"{min(classes)!r} may be one indicator per class. If so, separate them with commas"
            raise self.make_ambiguity_error(f"{problem}; if it is one name, write", marks)
        template = "{!r} may be one class or several. Write, respectively,"
        if name := find_space_separated_list(classes):
            raise self.make_ambiguity_error(template.format(name), marks, spaces)
        phrases = [row for row in rows if ", " in row and not _is_collection(row)]
        if phrases and len(classes) == len(names):
            raise self.make_ambiguity_error(template.format(min(phrases)), none, marks)


def parse_labels(cells: Iterable[str]) -> Labels:
    """Return the labels in a column whose cells separate their classes with `;`, `,` or `|`."""
    column = np.array(list(cells), object)[:, None]
    return as_labels(_parse_class_lists(column, "marks", np.arange(len(column)) + 2))


def find_space_separated_list(classes: set[str]) -> str | None:
    """Return a class such as `sky sea`, if most names with spaces consist of other classes or of numbers."""
    with_spaces = [name for name in classes if " " in name]
    lists = [
        name for name in with_spaces if all(word in classes or are_numbers([word]) for word in name.split())
    ]
    return min(lists) if 2 * len(lists) > len(with_spaces) else None


def _is_label_matrix(cells: np.ndarray) -> bool:
    """Whether `cells` has several columns of 0, 1 and −1, or is a numeric vector on one line."""
    return cells.shape[1] > 1 and (are_indicators(cells.flat) or (len(cells) == 1 and are_numbers(cells[0])))


def _parse_class_lists(cells: np.ndarray, split: str, line_numbers: np.ndarray) -> np.ndarray:
    """Return the list of classes in each row's cells. 3, 3.0 and 3.0e+00 are one class."""
    classes_by_cell = {
        cell: [
            float(name) if re.fullmatch(r"-?\d{1,15}\.\d+(e[+-]\d+)?", name) else name
            for name in _split_cell(cell, split)
        ]
        for cell in set(cells.flat)
    }
    distinct_rows, inverse = _deduplicate_rows(cells)
    rows = [[name for cell in row for name in classes_by_cell[cell]] for row in distinct_rows]
    # Indicators repeat within a row and classes do not, so this is an indicator matrix with an invalid cell.
    if any(len(set(row)) < len(row) and are_indicators([str(max(row, key=row.count))]) for row in rows):
        invalid_lines = (
            line for line, row in zip(line_numbers, cells, strict=True) if not are_indicators(row)
        )
        line = next(invalid_lines, line_numbers[0])
        raise InputError(f"line {line} is neither a list of classes nor a complete row of a 0/1 matrix")
    if len(cells) > 1 and all(sorted(map(parse_number, map(str, row))) == [0, 1] for row in rows):
        raise InputError("every row lists both 0 and 1, which look like indicators; use one column for each")
    return np.take(np.fromiter(rows, object, len(rows)), inverse)


def _deduplicate_rows(cells: np.ndarray) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """Return the distinct rows, and the index of each row among them."""
    rows = list(zip(*cells.T.tolist(), strict=True))
    index_by_row = {row: index for index, row in enumerate(dict.fromkeys(rows))}
    return list(index_by_row), np.fromiter(map(index_by_row.get, rows), np.int64, len(rows))


def _is_collection(cell: str) -> bool:
    """Whether `cell` is the `repr` of a list, set or tuple."""
    return bool(re.fullmatch(r"""(?s)\[.*\]|\{.*\}|\(['"\d].*,.*\)|(set)?\(\)""", cell))


def _split_cell(cell: str, split: str) -> list[str]:
    """Return the class names in a cell such as `sky;sea` or `['sky', 'sea']`."""
    cell = cell.strip()
    names = re.split(_SPLIT_PATTERNS[split], cell)
    if split != "none" and _is_collection(cell):
        items = cell.removeprefix("set")[1:-1]
        unquoted = r"[^\s,]+" if are_numbers(items.split()) else r"[^\s,][^,]*"
        names = ["".join(name) for name in re.findall(rf"""'([^']*)'|"([^"]*)"|({unquoted})""", items)]
    return [" ".join(name.split()) for name in names if name.strip() not in MISSING_VALUES]

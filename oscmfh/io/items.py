"""Image files with their texts, before feature extraction, and the tables that list them."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oscmfh.data.labels import Labels, normalize_nfc
from oscmfh.io.distribution import DistributionFile
from oscmfh.io.formats.delimited import detect_delimiter, read_columns, read_text
from oscmfh.io.formats.text.ids import parse_ids
from oscmfh.io.formats.text.labels import find_space_separated_list, parse_labels
from oscmfh.utils.errors import InputError, add_error_context

# Separates the tags in one item's text.
TAG_SEPARATOR = ", "
# A cell such as `0 1 0`, `[0, 1]`, `[0. 1.]` or `010`.
_INDICATOR_VECTOR = re.compile(r"[\[(]?[01](\.0?)?([ ,;|]+[01](\.0?)?)+[\])]?|[01]{3,}")


@dataclass(frozen=True)
class RawItems:
    """An image file, a text, an id and optionally labels for each row.

    `tags` is the vocabulary, if each text is a list of tags separated by `TAG_SEPARATOR`.
    `columns` are those of image, text, id and labels that the table has, if the items come from one.
    """

    photos: Sequence[DistributionFile]
    texts: list[str]
    ids: list[int | str]
    labels: Labels | None = None
    tags: list[str] | None = None
    columns: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: list[int]) -> RawItems:
        """Return the items at the indices `rows`."""
        return replace(
            self,
            photos=[self.photos[row] for row in rows],
            texts=[self.texts[row] for row in rows],
            ids=[self.ids[row] for row in rows],
            labels=None if self.labels is None else Labels(self.labels.matrix[rows], self.labels.names),
        )


def read_item_table(path: Path, required: Sequence[str] = ("image", "text")) -> RawItems:
    """Read a table with the columns `image` and `text`, and optionally `id` and `labels`.

    Image paths are relative to the table's directory. Without an `id` column, the `image` cell is the id.

    Args:
        path: A UTF-8 text file with a header.
        required: The required columns, in addition to `image`. Without a `text` column, texts are empty.
    """
    columns = read_columns(path, ["image", "text", "id", "labels"])
    with add_error_context(path):
        for heading in ("image", *required):
            if heading not in columns:
                raise InputError(f"the table has no column with the heading `{heading}`; add or rename one")
        _check_quoting(path)
        image_names = [cell.strip() for cell in columns["image"]]
        if "" in image_names:
            raise InputError(
                f"row {image_names.index('') + 1} names no image; every row requires an image path"
            )
        if "id" in columns:
            ids = parse_ids(columns["id"])
            _check_unique(ids, "id", "ids must be unique")
        else:
            ids = list(image_names)
            _check_unique(ids, "image", "join its texts in one row, or add an `id` column to keep both")
        return RawItems(
            photos=[_resolve_image_path(path.parent, name) for name in image_names],
            texts=columns.get("text", [""] * len(image_names)),
            ids=ids,
            labels=_parse_label_column(columns["labels"]) if "labels" in columns else None,
            columns=frozenset(columns),
        )


def _parse_label_column(cells: list[str]) -> Labels | None:
    """Return the labels, or None if no row has any. Cells with two possible meanings are rejected."""
    hint = "list each row's classes by name or number, as in sky;sea, and join the words of a name with _"
    nonblank = [cell.strip() for cell in cells if cell.strip()]
    if nonblank and all(map(_INDICATOR_VECTOR.fullmatch, nonblank)):
        raise InputError(f"the labels {nonblank[0]!r} look like one indicator per class; {hint}")
    labels = parse_labels(cells)
    if name := find_space_separated_list(set(map(str, labels.names or []))):
        raise InputError(f"the label {name!r} may be one class or several; {hint}")
    return labels if labels.names else None


def _check_quoting(path: Path) -> None:
    """Reject an unbalanced quote or unquoted delimiter, which move cells but may leave a valid table."""
    text = read_text(path)
    reader = csv.reader(io.StringIO(text), delimiter=detect_delimiter(text), skipinitialspace=True)
    line, header_length = 1, 0
    first_line_by_length: dict[int, int] = {}
    try:
        for fields in reader:
            if any(_contains_another_row(field, path.parent) for field in fields):
                raise csv.Error
            if header_length and any(fields):
                first_line_by_length.setdefault(len(fields), line)
            elif {"image", "images"} & {field.strip().lower() for field in fields}:
                header_length = len(fields)
            line = reader.line_num + 1
    except csv.Error:  # The reader also raises it for a field of more than 128 kB.
        raise InputError(
            f"the quote that opens on line {line} is not closed before the next row; quote the whole cell, "
            'and write a quote inside it as ""'
        ) from None
    # `read_columns` ignores trailing empty fields, so it accepts `7,a.jpg,big, dog,` as a row.
    long_lines = [line for length, line in first_line_by_length.items() if length > header_length]
    if long_lines and len(first_line_by_length) > 1:
        raise InputError(
            f"line {min(long_lines)} has more fields than the header; quote cells that have a delimiter"
        )


def _contains_another_row(field: str, directory: Path) -> bool:
    """Whether a multi-line field has an existing file's path between its delimiters."""
    if "\n" not in field:
        return False
    tokens = (token.strip('" ') for token in re.split(r"[\n\t,;|]", field))
    return any(_resolve_image_path(directory, token).is_file() for token in tokens)


def _resolve_image_path(directory: Path, name: str) -> Path:
    path = directory / (Path(name).expanduser() if name.startswith("~/") else name)
    if "\\" in name and not path.is_file():  # The table was written on Windows.
        return directory / name.replace("\\", "/")
    return path


def _check_unique(ids: list[int | str], heading: str, hint: str) -> None:
    first_rows: dict[int | str, int] = {}
    for row, item_id in enumerate(ids, 1):
        if (first_row := first_rows.setdefault(normalize_nfc(item_id), row)) != row:
            raise InputError(f"rows {first_row} and {row} have the {heading} {item_id!r}; {hint}")

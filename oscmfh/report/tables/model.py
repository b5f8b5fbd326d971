"""The content of a table, independent of the output format."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

PUBLISHED_ROW_LABEL = "  published (Δ)"


@dataclass(frozen=True)
class TableCell:
    """A table cell with annotations.

    Attributes:
        std: The standard deviation, rendered after `text`.
        rank: 1 for the best value of the column, 2 for the second best, and otherwise 0.
        suffix: Text rendered after `std`, such as a significance mark.
        short_text: A replacement for `text` in LaTeX, where the width is limited.
        latex: LaTeX source that replaces both texts, unescaped.
    """

    text: str
    std: float | None = None
    rank: int = 0
    suffix: str = ""
    short_text: str | None = None
    latex: str | None = None


@dataclass(frozen=True)
class Table:
    """A table whose first column holds the row labels.

    Attributes:
        sections: Groups of rows, separated by rules.
        notes: Sentences on the provenance of the values.
        section_titles: One title for each section, or empty.
        section_header: The header of the column of `section_titles` in Markdown.
        spans: For each column, a heading above its header (such as the dataset), or empty.
        name: The file name stem and the label in LaTeX.
        caption: The caption in LaTeX. The default is `title`.
    """

    title: str
    headers: list[str]
    sections: Sequence[Sequence[Sequence[str | TableCell]]]
    notes: list[str]
    section_titles: list[str] = field(default_factory=list)
    section_header: str = "Task"
    spans: list[str] = field(default_factory=list)
    name: str = ""
    caption: str = ""

    @property
    def cells(self) -> list[list[list[TableCell]]]:
        """`sections`, with each string converted to a `TableCell`."""
        return [
            [[TableCell(cell) if isinstance(cell, str) else cell for cell in row] for row in section]
            for section in self.sections
        ]

    @property
    def headings(self) -> list[list[str]]:
        """The non-empty span and header of each column."""
        spans = self.spans or [""] * len(self.headers)
        return [list(filter(None, texts)) for texts in zip(spans, self.headers, strict=True)]

    def format_cells(self, format_cell: Callable[[TableCell], str]) -> list[list[list[str]]]:
        return [[list(map(format_cell, row)) for row in section] for section in self.cells]

    def format_legend(self, rank_descriptions: Mapping[int, str]) -> str:
        """Join the descriptions of the ranks that occur in the table, and that of Δ if it occurs."""
        cells = [cell for section in self.cells for row in section for cell in row]
        ranks = {cell.rank for cell in cells}
        sentences = [description for rank, description in rank_descriptions.items() if rank in ranks]
        if any(cell.text == PUBLISHED_ROW_LABEL for cell in cells):
            sentences.append("Δ is the score above minus the published one.")
        return " ".join(sentences)


def split_columns(widths: Sequence[float], spans: list[str], available_width: float) -> list[list[int]]:
    """Split the column indices into blocks that each start with column 0.

    The other columns of a block take at most `available_width`. Columns with the same span stay in one block
    if they fit, and are otherwise split evenly.
    """

    def fits_width(columns: Sequence[int]) -> bool:
        return sum(widths[column] for column in columns) <= available_width

    blocks: list[list[int]] = []
    for _, group in itertools.groupby(range(1, len(widths)), lambda column: spans[column] if spans else ""):
        columns = list(group)
        if blocks and fits_width(blocks[-1] + columns):
            blocks[-1] += columns
            continue
        for block_count in range(1, len(columns) + 1):
            batches = list(itertools.batched(columns, math.ceil(len(columns) / block_count), strict=False))
            if all(map(fits_width, batches)):
                break
        blocks += map(list, batches)
    return [[0, *block] for block in blocks or [[]]]

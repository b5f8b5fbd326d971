"""The terminal renderer."""

import itertools
import shutil
import textwrap

import wcwidth
from tabulate import SEPARATING_LINE, tabulate

from oscmfh.report.tables.model import Table, TableCell, split_columns
from oscmfh.utils.escaping import replace_control_characters

# In terminal columns.
_MAX_NOTE_WIDTH = 100
_PIPE_WIDTH = 120
_COLUMN_GAP = 2
_MIN_WRAP_WIDTH = 16

type _Sections = list[list[list[str]]]


def render_terminal_table(table: Table, width: int | None = None) -> str:
    """Render `table` within `width` characters (default: the terminal's), in several blocks if required."""
    width = width or _get_terminal_width()
    headers, sections = _format_cells(table, is_compact=False)
    if _sum_widths(_measure_columns(headers, sections)) > width:
        headers, sections = _format_cells(table, is_compact=True)
    widths = _limit_widths(_measure_columns(headers, sections), width)
    # A title can contain a file path, which must not be broken.
    title = replace_control_characters(table.title)
    paragraphs = [textwrap.fill(title, width, break_long_words=False, break_on_hyphens=False)]
    for block in split_columns([each + _COLUMN_GAP for each in widths], table.spans, width - widths[0]):
        # The headers are passed as a row, because tabulate pads real headers and so widens the table.
        rows: list[list[str] | str] = [[headers[column] for column in block]]
        for section in sections:
            rows.append(SEPARATING_LINE)
            rows += [[_wrap_text(row[column], widths[column]) for column in block] for row in section]
        lines = tabulate(rows, disable_numparse=True, preserve_whitespace=True).splitlines()
        paragraphs.append("\n".join(lines[1:-1]))
    if legend := table.format_legend({1: "* best."}):
        paragraphs[-1] += "\n" + _wrap_text(legend, width)
    return "\n\n".join(filter(None, [*paragraphs, render_terminal_notes(table.notes, width)]))


def render_terminal_notes(notes: list[str], width: int | None = None) -> str:
    width = min(width or _get_terminal_width(), _MAX_NOTE_WIDTH)
    return "\n".join(
        textwrap.fill(replace_control_characters(note), width, subsequent_indent="  ") for note in notes
    )


def _get_terminal_width() -> int:
    return shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns


def _format_cells(table: Table, is_compact: bool) -> tuple[list[str], _Sections]:
    """Return the headers and the sections as strings. With `is_compact`, wrap headers and omit spaces."""

    def format_heading(text: str) -> str:
        return _wrap_text(text, _MIN_WRAP_WIDTH) if is_compact else replace_control_characters(text)

    headers = ["\n".join(map(format_heading, texts)) for texts in table.headings]
    sections = table.format_cells(lambda cell: _format_cell(cell, is_compact))
    for title, section in zip(table.section_titles, sections, strict=False):
        if title:
            section.insert(0, [replace_control_characters(title), *[""] * (len(headers) - 1)])
    return headers, sections


def _format_cell(cell: TableCell, is_compact: bool) -> str:
    text = replace_control_characters(cell.text)
    if cell.std is not None:
        std = f"{cell.std:.4f}"
        text += f"±{std.removeprefix('0')}" if is_compact else f" ± {std}"
    if is_compact:
        text = text.replace(" (+0.", " (+.").replace(" (-0.", " (-.")
    return text + ("*" if cell.rank == 1 else "") + cell.suffix


def _measure_columns(headers: list[str], sections: _Sections) -> list[int]:
    columns = zip(headers, *itertools.chain(*sections), strict=True)
    return [max(wcwidth.width(line) for cell in column for line in cell.split("\n")) for column in columns]


def _sum_widths(widths: list[int]) -> int:
    return sum(widths) + _COLUMN_GAP * (len(widths) - 1)


def _limit_widths(widths: list[int], max_total: int) -> list[int]:
    """Return wrap widths at which all columns fit in `max_total`, or else at which any two columns do."""
    for limit in range(max(widths), _MIN_WRAP_WIDTH - 1, -1):
        if _sum_widths(limited := [min(width, limit) for width in widths]) <= max_total:
            return limited
    return [min(width, max(1, (max_total - _COLUMN_GAP) // 2)) for width in widths]


def _wrap_text(text: str, width: int) -> str:
    """Wrap `text` at `width` terminal columns. An East Asian wide character takes two columns."""
    line = replace_control_characters(text)
    if wcwidth.width(line) <= width:
        return line
    return "\n".join(wcwidth.wrap(line, width, break_on_hyphens=False))

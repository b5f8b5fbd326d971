"""The Markdown renderer."""

import itertools

from tabulate import tabulate

from oscmfh.report.tables.model import Table, TableCell
from oscmfh.utils.escaping import escape_markdown


def render_markdown_table(table: Table) -> str:
    """Render `table` with its title as a level-2 heading, followed by its notes."""
    heading = f"## {escape_markdown(table.title)}"
    paragraphs = [heading, render_markdown_grid(table), render_markdown_notes(table.notes)]
    return "\n\n".join(filter(None, paragraphs))


def render_markdown_grid(table: Table) -> str:
    """Render the rows and the legend of `table`, without its title and notes."""
    headers = [escape_markdown(", ".join(texts)) for texts in table.headings]
    sections = table.format_cells(_format_cell)
    if table.section_titles:
        headers.insert(0, table.section_header)
        for title, section in zip(table.section_titles, sections, strict=True):
            for row_index, row in enumerate(section):
                row.insert(0, escape_markdown(title) if row_index == 0 else "")
    grid = tabulate(list(itertools.chain(*sections)), headers, "github", disable_numparse=True)
    legend = table.format_legend({1: "The best is in bold.", 2: "The second is in italics."})
    return "\n\n".join(filter(None, [grid, legend]))


def render_markdown_notes(notes: list[str]) -> str:
    return "\n".join(f"- {escape_markdown(note)}" for note in notes)


def _format_cell(cell: TableCell) -> str:
    std = "" if cell.std is None else f" ± {cell.std:.4f}"
    text = escape_markdown(cell.text + std + cell.suffix)
    return {1: f"**{text}**", 2: f"_{text}_"}.get(cell.rank, text)

"""Rendering of several tables as one text, in a format that is chosen by name."""

from collections import Counter
from dataclasses import replace

from oscmfh.report.tables.latex import render_latex_notes, render_latex_table
from oscmfh.report.tables.markdown import render_markdown_notes, render_markdown_table
from oscmfh.report.tables.model import Table
from oscmfh.report.tables.terminal import render_terminal_notes, render_terminal_table
from oscmfh.utils.errors import make_unknown_name_error


def render_tables(tables: list[Table], format: str, notes: list[str], label_prefix: str) -> str:
    """Render `tables`. A note that several of them have is rendered once, at the end.

    Args:
        format: "terminal", "markdown" or "latex".
        notes: Notes that apply to all the tables.
        label_prefix: The part of each LaTeX label that identifies the report.
    """
    if format == "latex":
        floats = [render_latex_table(table, label_prefix) for table in tables]
        return "\n\n".join([*floats, render_latex_notes(tables, notes)])
    note_counts = Counter(note for table in tables for note in table.notes)
    shared = [*notes, *(note for note, count in note_counts.items() if count > 1)]
    tables = [replace(table, notes=[note for note in table.notes if note not in shared]) for table in tables]
    if format == "terminal":
        paragraphs = [*map(render_terminal_table, tables), render_terminal_notes(shared)]
    elif format == "markdown":
        paragraphs = list(map(render_markdown_table, tables))
        paragraphs += ["## Notes", render_markdown_notes(shared)] if shared else []
    else:
        raise make_unknown_name_error("format", format, ["terminal", "markdown", "latex", "csv"])
    return "\n\n".join(filter(None, paragraphs))

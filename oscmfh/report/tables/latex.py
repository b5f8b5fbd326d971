"""The LaTeX renderer: floats in 8-point type that fit one or both columns of the ACM and IEEE templates."""

import itertools
import math
from collections.abc import Iterator

from oscmfh.report.tables.model import Table, TableCell, split_columns
from oscmfh.utils.escaping import escape_latex

# In points. The widths are those of acmart's sigconf, which is slightly narrower than IEEEtran.
_COLUMN_WIDTH, _PAGE_WIDTH = 241, 506
_FONT_SIZE, _STD_FONT_SIZE = 8, 6
_MIN_PADDING, _MAX_PADDING = 1.8, 6
_MAX_CELL_WIDTH = 150
_LINES_PER_PAGE = 52

type _Section = tuple[str, list[list[TableCell]]]


def render_latex_table(table: Table, label_prefix: str) -> str:
    """Render `table` with the label tab:LABEL_PREFIX:NAME, as several floats if it exceeds one page."""
    label = f"tab:{label_prefix}:{table.name}"
    sections = list(zip(table.section_titles or itertools.repeat(""), table.cells, strict=False))
    widths = _estimate_column_widths(table)
    padded_widths = [width + 2 * _MIN_PADDING for width in widths]
    blocks = split_columns(padded_widths, table.spans, _PAGE_WIDTH - padded_widths[0])
    floats: list[str] = []
    for block, page in itertools.product(blocks, _split_pages(sections)):
        if floats:
            caption = rf"\caption{{Table~\ref{{{label}}}, continued.}}"
        else:
            caption = rf"\caption{{{escape_latex(table.caption or table.title)}}}\label{{{label}}}"
        floats.append(_render_float(table, caption, block, page, widths))
    return "\n\n".join(floats)


def render_latex_notes(tables: list[Table], notes: list[str]) -> str:
    """Render `notes` and the notes of `tables` as one paragraph, without duplicates."""
    distinct_notes = dict.fromkeys([*notes, *(note for table in tables for note in table.notes)])
    return "\n".join([r"\begin{sloppypar}", *map(escape_latex, distinct_notes), r"\end{sloppypar}"])


def _render_float(
    table: Table, caption: str, columns: list[int], sections: list[_Section], widths: list[float]
) -> str:
    content_width, gap_count = sum(widths[column] for column in columns), 2 * max(1, len(columns) - 1)
    fits_column = content_width + gap_count * _MIN_PADDING <= _COLUMN_WIDTH
    environment, available_width = ("table", _COLUMN_WIDTH) if fits_column else ("table*", _PAGE_WIDTH)
    padding = min(_MAX_PADDING, (available_width - content_width) / gap_count)
    # Left alignment keeps the digits of a column aligned, regardless of the std or suffix after them.
    alignments = "".join(
        f"p{{{_MAX_CELL_WIDTH}pt}}" if widths[column] >= _MAX_CELL_WIDTH else "l" for column in columns
    )
    lines = [
        rf"\begin{{{environment}}}[tp]",
        caption,
        rf"\centering\fontsize{{{_FONT_SIZE}}}{{9.5}}\selectfont\setlength{{\tabcolsep}}{{{padding:.1f}pt}}",
        # The widths are estimates, so the table is scaled down if the font is wider than expected.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}",
        r"\toprule",
        *_render_spans(table.spans, columns),
        _join_row([escape_latex(table.headers[column]) for column in columns]),
    ]
    for title, rows in sections:
        lines.append(r"\midrule")
        if title:
            heading = rf"\multicolumn{{{len(columns)}}}{{@{{}}l}}{{\emph{{{escape_latex(title)}}}}}"
            lines.append(_join_row([heading]))
        lines += [_join_row([_render_cell(row[column]) for column in columns]) for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", rf"\end{{{environment}}}"])


def _render_spans(spans: list[str], columns: list[int]) -> list[str]:
    if not any(spans):
        return []
    cells, rules, start = [], [], 1
    for span, group in itertools.groupby(spans[column] for column in columns):
        count = len(list(group))
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{escape_latex(span)}}}" if span else "&" * (count - 1))
        if span:
            rules.append(rf"\cmidrule(lr){{{start}-{start + count - 1}}}")
        start += count
    return [_join_row(cells), "".join(rules)]


def _join_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _render_cell(cell: TableCell) -> str:
    text = _get_cell_text(cell)
    # The braces keep a leading [ or a declaration such as \bfseries from affecting other cells.
    source = f"{{{cell.latex}}}" if cell.latex else escape_latex(text.lstrip())
    source = {1: rf"\textbf{{{source}}}", 2: rf"\underline{{{source}}}"}.get(cell.rank, source)
    if text.startswith(" "):
        source = rf"\quad {source}"
    if cell.std is not None:
        source += rf"{{\fontsize{{{_STD_FONT_SIZE}}}{{7}}\selectfont{escape_latex(_format_std(cell))}}}"
    return source + escape_latex(cell.suffix)


def _get_cell_text(cell: TableCell) -> str:
    return cell.text if cell.short_text is None else cell.short_text


def _format_std(cell: TableCell) -> str:
    return "" if cell.std is None else "±" + f"{cell.std:.3f}".removeprefix("0")


def _estimate_column_widths(table: Table) -> list[float]:
    rows = [list(map(TableCell, table.headers)), *itertools.chain(*table.cells)]
    widths = [
        min(_MAX_CELL_WIDTH, max(map(_estimate_cell_width, column))) for column in zip(*rows, strict=True)
    ]
    # A span that is wider than its columns widens the last of them.
    for span, group in itertools.groupby(range(len(table.spans)), table.spans.__getitem__):
        columns = list(group)
        overflow = _estimate_text_width(span) * _FONT_SIZE - sum(widths[column] for column in columns)
        widths[columns[-1]] = min(_MAX_CELL_WIDTH, widths[columns[-1]] + max(0, overflow))
    return widths


def _estimate_cell_width(cell: TableCell) -> float:
    text_width = _estimate_text_width(_get_cell_text(cell)) * _FONT_SIZE
    return text_width + _estimate_text_width(_format_std(cell) + cell.suffix) * _STD_FONT_SIZE


def _estimate_text_width(text: str) -> float:
    """Estimate the width of `text` in ems, from the character widths of Times."""
    narrow_count = sum(character in " .,:()iljtfrIʳˢ-" for character in text)
    wide_count = sum(character != "I" and (character.isupper() or character in "±→@m") for character in text)
    return 0.27 * narrow_count + 0.75 * wide_count + 0.5 * (len(text) - narrow_count - wide_count)


def _split_pages(sections: list[_Section]) -> Iterator[list[_Section]]:
    """Split `sections` into pages of at most `_LINES_PER_PAGE` lines, at section boundaries if possible."""
    page: list[_Section] = []
    line_count = 0
    for title, rows in sections:
        heights = [max(1, math.ceil(max(map(_estimate_cell_width, row)) / _MAX_CELL_WIDTH)) for row in rows]
        rows_per_page = max(1, _LINES_PER_PAGE // max(heights, default=1))
        for start in range(0, len(rows), rows_per_page):
            height = sum(heights[start : start + rows_per_page]) + 1
            if page and line_count + height > _LINES_PER_PAGE:
                yield page
                page, line_count = [], 0
            page.append((title, rows[start : start + rows_per_page]))
            line_count += height
    yield page

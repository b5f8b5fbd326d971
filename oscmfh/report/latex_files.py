"""The .tex files of a report, each usable with \\input."""

import logging

from oscmfh.report.figures.plot import COLUMN_WIDTH, Plot
from oscmfh.report.tables.latex import render_latex_notes, render_latex_table
from oscmfh.report.tables.model import Table
from oscmfh.utils.escaping import escape_latex

# Reports use the same file names, so the document's \graphicspath could resolve to another report's figure.
_BEGIN_LOCAL_GRAPHICS_PATH = r"\begingroup\ifdefined\CurrentFilePath\graphicspath{{\CurrentFilePath/}}\fi"


def render_latex_files(
    tables: list[Table], plots: list[Plot], notes: list[str], label_prefix: str
) -> dict[str, str]:
    """Return table-NAME.tex for each table, tables.tex, figures.tex and protocol.tex, by file name."""
    table_files = {f"table-{table.name}.tex": render_latex_table(table, label_prefix) for table in tables}
    figures = [_render_figure(plot, label_prefix) for plot in plots]
    files = table_files | {
        "tables.tex": "\n\n".join(table_files.values()),
        "figures.tex": "\n\n".join([_BEGIN_LOCAL_GRAPHICS_PATH, *figures, r"\endgroup"]),
        "protocol.tex": render_latex_notes(tables, notes),
    }
    if unsupported := sorted(filter(_is_unsupported_by_pdflatex, set("".join(files.values())))):
        logging.getLogger(__name__).warning(
            "The LaTeX files contain %s: compile them with XeLaTeX or LuaLaTeX and a font for that script.",
            " ".join(unsupported),
        )
    return {name: f"% Needs \\usepackage{{booktabs,graphicx}}.\n{text}\n" for name, text in files.items()}


def _render_figure(plot: Plot, label_prefix: str) -> str:
    environment = "figure" if plot.width == COLUMN_WIDTH else "figure*"
    caption = escape_latex(f"{plot.title}. {plot.caption}")
    lines = [
        rf"\begin{{{environment}}}[tp]",
        rf"\centering\includegraphics[width=\linewidth]{{{plot.name}.pdf}}",
        rf"\caption{{{caption}}}\label{{fig:{label_prefix}:{plot.name}}}",
        rf"\ifdefined\Description\Description{{{escape_latex(plot.title)}.}}\fi",  # Required by acmart.
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines)


def _is_unsupported_by_pdflatex(character: str) -> bool:
    """By default pdfLaTeX supports only Latin letters and general punctuation."""
    return not (character <= "\u017f" or "\u2010" <= character <= "\u2026")

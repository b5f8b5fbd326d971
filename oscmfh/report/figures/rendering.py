"""Rendering of a figure at print size with matplotlib: a grid of panels above a legend, with no title."""

import logging
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from PIL import Image, PngImagePlugin

from oscmfh.report.figures import ticks
from oscmfh.report.figures.panels import CurvePanel, HeatMapPanel, Panel, list_legend_entries
from oscmfh.report.figures.styles import LegendEntry, Style, assign_styles, select_fonts
from oscmfh.utils.escaping import replace_control_characters

# In inches. The layout is fixed, because matplotlib's layout engines draw a figure several times.
_ROW_HEIGHT = 1.5
_LEFT_MARGIN, _RIGHT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN = 0.4, 0.07, 0.18, 0.32
_TITLE_LINE_HEIGHT, _LEGEND_LINE_HEIGHT, _LEGEND_HANDLE_WIDTH = 0.11, 0.128, 0.36
_FONT_SIZE, _SMALL_FONT_SIZE = 7.5, 7  # In points.
_MARKERS_PER_CURVE = 7
_PNG_DPI = 200
_RC_PARAMS: Any = {
    "font.size": _FONT_SIZE,
    "axes.titlesize": _FONT_SIZE,
    "xtick.labelsize": _SMALL_FONT_SIZE,
    "ytick.labelsize": _SMALL_FONT_SIZE,
    "legend.fontsize": _SMALL_FONT_SIZE,
    "axes.linewidth": 0.5,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "grid.linewidth": 0.4,
    **{f"{axis}tick.major.{key}": value for axis in "xy" for key, value in (("size", 2), ("pad", 1.5))},
    **{f"{axis}tick.major.width": 0.5 for axis in "xy"},
    "text.parse_math": False,
    "text.usetex": False,
    "mathtext.fontset": "stix",
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "savefig.bbox": "standard",
}


class _Label(NamedTuple):
    """A legend's text, with its width in inches."""

    text: str
    width: float
    is_math: bool = False


def render_figure(
    panels: Sequence[Panel], width: float, column_count: int, content_hash: str
) -> tuple[bytes, bytes]:
    """Return the PNG and the PDF of `panels`, `width` inches wide, with `content_hash` in their metadata."""
    families, has_all_glyphs = select_fonts(_collect_non_ascii_characters(panels))
    png, pdf, png_metadata = BytesIO(), BytesIO(), PngImagePlugin.PngInfo()
    # Without the hash the figure is rendered again next time, when the font may be installed.
    content_hash = content_hash if has_all_glyphs else ""
    png_metadata.add_text("Keywords", content_hash)
    with rc_context(_RC_PARAMS | {"font.family": families}), warnings.catch_warnings():
        if not has_all_glyphs:  # select_fonts has warned once; matplotlib would warn for each glyph.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = _build_figure(panels, width, column_count)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()  # type: ignore[no-untyped-call]
        pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
        image = Image.fromarray(pixels).convert("RGB")
        # A palette image is a third of the size, and faster to write.
        image = image.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        image.save(png, "png", pnginfo=png_metadata)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None, "Keywords": content_hash})
    return png.getvalue(), pdf.getvalue()


def _collect_non_ascii_characters(panels: Sequence[Panel]) -> frozenset[str]:
    texts = [entry.title + (entry.latex_title or "") for entry in list_legend_entries(panels)]
    for panel in panels:
        values = panel.x + panel.y if isinstance(panel, HeatMapPanel) else panel.curves[0].x
        texts += [panel.title, panel.x_label, panel.y_label, *map(str, values)]
    return frozenset(each for each in replace_control_characters("".join(texts)) if not each.isascii())


def _build_figure(panels: Sequence[Panel], width: float, column_count: int) -> Figure:
    styles = assign_styles(list_legend_entries(panels))
    labels = [_make_legend_label(entry, width - 2 * _LEGEND_HANDLE_WIDTH) for entry in styles]
    legend_column_count, legend_height = _compute_legend_shape(labels, width)
    height = _ROW_HEIGHT * math.ceil(len(panels) / column_count) + legend_height
    figure, cell_width = Figure((width, height), _PNG_DPI), width / column_count
    right = _RIGHT_MARGIN if isinstance(panels[0], CurvePanel) else _LEFT_MARGIN
    axes_width = cell_width - _LEFT_MARGIN - right
    titles = [_break_title(panel.title, axes_width) for panel in panels]
    top = _TOP_MARGIN + _TITLE_LINE_HEIGHT * max(title.count("\n") for title in titles)
    axes_size = axes_width, _ROW_HEIGHT - top - _BOTTOM_MARGIN
    # Panels that differ only in their x axis share a y axis, so that a flat sweep looks flat.
    shared_y_axes: dict[tuple[str, str], Axes] = {}
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        origin = cell_width * column + _LEFT_MARGIN, height - _ROW_HEIGHT * (row + 1) + _BOTTOM_MARGIN
        rectangle = tuple(np.divide([*origin, *axes_size], [width, height] * 2))
        axes = figure.add_axes(rectangle, sharey=shared_y_axes.get((panel.title, panel.y_label)))
        _set_labels(axes, panel, titles[index], axes_size)
        if isinstance(panel, HeatMapPanel):
            _draw_heat_map(axes, panel, axes_size[0])
        else:
            _draw_curves(axes, panel, styles, axes_size[0])
            shared_y_axes[panel.title, panel.y_label] = axes
    if styles:
        _draw_legend(figure, list(styles.values()), labels, legend_column_count)
    return figure


def _set_labels(axes: Axes, panel: Panel, title: str, axes_size: tuple[float, float]) -> None:
    """Set the title and the axis labels at fixed positions, so that matplotlib need not measure the ticks."""
    size = _FONT_SIZE * axes_size[0] / max(axes_size[0], _measure_text(title, _FONT_SIZE))
    axes.set_title(title, y=1, pad=3, fontsize=size, linespacing=1)
    axes.set(
        xlabel=replace_control_characters(panel.x_label), ylabel=replace_control_characters(panel.y_label)
    )
    axes.xaxis.set_label_coords(0.5, -0.17 / axes_size[1])
    axes.yaxis.set_label_coords(-0.28 / axes_size[0], 0.5)


def _draw_curves(axes: Axes, panel: CurvePanel, styles: dict[LegendEntry, Style], width: float) -> None:
    values = list(dict.fromkeys(x for curve in panel.curves for x in curve.x))
    if all(isinstance(x, int | float) for x in values):
        values.sort()
    for index, curve in enumerate(panel.curves):
        positions = [values.index(x) for x in curve.x] if panel.x_scale == "categorical" else curve.x
        order = np.argsort(positions, kind="stable")
        x, mean, std = np.array(positions)[order], curve.mean[order], curve.std[order]
        style, step = styles[curve.entry], math.ceil(len(x) / _MARKERS_PER_CURVE)
        axes.plot(x, mean, markevery=(index % step, step), **style)
        if curve in panel.curves_with_bands:
            axes.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.15, linewidth=0)
    if panel.x_scale == "categorical":
        ticks.set_categorical_ticks(axes.xaxis, values, ticks.count_max_ticks(values, width))
    elif panel.x_scale == "log":
        ticks.set_log_scale(axes, "x")
    else:
        is_integer = all(isinstance(x, int) for x in values)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=is_integer))
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}")
    if panel.y_scale == "log":
        ticks.set_log_scale(axes, "y")
    else:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if abs(axes.get_ylim()[1]) >= 1000:
            axes.yaxis.set_major_formatter(lambda y, _: ticks.format_with_si_prefix(y))


def _draw_heat_map(axes: Axes, panel: HeatMapPanel, width: float) -> None:
    row_count, column_count = panel.values.shape
    mesh = axes.pcolormesh(
        np.arange(column_count + 1) - 0.5, np.arange(row_count + 1) - 0.5, panel.values, cmap="viridis"
    )
    axes.grid(False)
    ticks.set_categorical_ticks(axes.xaxis, panel.x, ticks.count_max_ticks(panel.x, width))
    ticks.set_categorical_ticks(axes.yaxis, panel.y, 8)
    axes.figure.colorbar(mesh, cax=axes.inset_axes((1.02, 0, 0.03, 1)), format="%.3g")
    midpoint = (np.nanmin(panel.values) + np.nanmax(panel.values)) / 2
    if row_count <= 8 and column_count <= 10:
        for (row, column), value in np.ndenumerate(panel.values):
            if not np.isnan(value):
                color = "black" if value > midpoint else "white"
                axes.text(column, row, f"{value:.3f}", ha="center", va="center", color=color, fontsize=6)


def _draw_legend(figure: Figure, styles: list[Style], labels: list[_Label], column_count: int) -> None:
    legend = figure.legend(
        [Line2D([], [], **style) for style in styles],
        ["."] * len(styles),
        loc="lower center",
        ncols=column_count,
        frameon=False,
        borderpad=0.2,
        borderaxespad=0,
        handlelength=2.4,
        handletextpad=0.4,
        columnspacing=0.9,
        labelspacing=0.25,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label.text, parse_math=label.is_math)  # legend() drops labels that start with "_".


def _make_legend_label(entry: LegendEntry, max_width: float) -> _Label:
    """Prefer the entry's LaTeX title if matplotlib can render it: it parses only what is between $ signs."""
    if entry.latex_title:
        with suppress(ValueError):
            if "\\" not in re.sub(r"\\\$|\$.*?\$", "", entry.latex_title):
                return _Label(
                    entry.latex_title, _measure_text(entry.latex_title, _SMALL_FONT_SIZE, True), True
                )
        logging.getLogger(__name__).warning(
            "matplotlib cannot render the latex_label %s, so a legend shows %s.",
            entry.latex_title,
            entry.title,
        )
    text = _wrap_label(entry.title, max_width)
    return _Label(text, _measure_text(text, _SMALL_FONT_SIZE))


def _compute_legend_shape(labels: list[_Label], width: float) -> tuple[int, float]:
    """Return the number of legend columns that fit in `width`, and the legend's height, in inches."""
    if not labels:
        return 0, 0
    widths = np.array([label.width + _LEGEND_HANDLE_WIDTH for label in labels])
    line_counts = np.array([label.text.count("\n") + (1.3 if label.is_math else 1) for label in labels])
    for column_count in range(min(len(labels), 10), 0, -1):
        if sum(map(max, np.array_split(widths, column_count))) <= width:
            break
    return column_count, 0.04 + max(map(sum, np.array_split(line_counts, column_count))) * _LEGEND_LINE_HEIGHT


def _measure_text(text: str, size: float, is_math: bool = False) -> float:
    """Return the width in inches of the longest line of `text`, at a font size of `size` points."""
    font, lines = FontProperties(size=size), text.split("\n")
    return max(text_to_path.get_text_width_height_descent(line, font, is_math)[0] for line in lines) / 72


def _break_title(text: str, max_width: float) -> str:
    """Break `text` into two balanced lines if it exceeds `max_width` inches, after a comma if possible."""
    line = replace_control_characters(text)
    if " " not in line or _measure_text(line, _FONT_SIZE) <= max_width:
        return line
    spaces = re.finditer("(?<=,) " if ", " in line else " ", line)
    candidates = [f"{line[: space.start()]}\n{line[space.end() :]}" for space in spaces]
    return min(candidates, key=lambda lines: _measure_text(lines, _FONT_SIZE))


def _wrap_label(text: str, max_width: float) -> str:
    wrapped, max_length = replace_control_characters(text), len(text)
    while _measure_text(wrapped, _SMALL_FONT_SIZE) > max_width:
        max_length = int(max_length * 0.8)
        wrapped = textwrap.fill(replace_control_characters(text), max_length)
    return wrapped

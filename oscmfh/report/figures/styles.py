"""The colour, marker and line style of each curve, and font selection."""

import itertools
import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

from oscmfh.methods.builtin import BUILT_IN

# Red is reserved for highlighted methods.
_COLORS = [
    *("#7f7f7f", "#8c613c", "#999933", "#17becf", "#2ca02c", "#1f77b4", "#332288"),
    *("#e69f00", "#000000", "#9467bd", "#44aa99", "#7aa6dc", "#115c33", "#a020c0"),
]
_HIGHLIGHT_COLORS = ["#e31a1c", "#e7298a", "#99000d", "#fb6a4a"]
# Each marker is used filled and unfilled, so markers alone distinguish 22 curves in greyscale.
_MARKERS = "os^vDPpX<>d"
_LINE_STYLES = ["-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2))]
# Bundled with matplotlib, and matches the Times of the journal templates.
_DEFAULT_FONT = "STIXGeneral"

# Keyword arguments of matplotlib's Line2D.
type Style = dict[str, Any]


@dataclass(frozen=True)
class LegendEntry:
    """The identity of a curve. `method` is its name in the registry, if it is a built-in method."""

    title: str
    method: str = ""
    is_highlighted: bool = False
    latex_title: str | None = None


def assign_styles(entries: list[LegendEntry]) -> dict[LegendEntry, Style]:
    """Return a distinct style for each entry. A built-in method has the same style in every figure."""
    builtin_indices = {name: index for index, name in enumerate(BUILT_IN)}
    baselines = [entry for entry in entries if not entry.is_highlighted]
    indices = {
        entry: builtin_indices.pop(entry.method) for entry in baselines if entry.method in builtin_indices
    }
    free_indices = (index for index in itertools.count() if index not in indices.values())
    highlight_indices = itertools.count()
    return {
        entry: _make_highlight_style(next(highlight_indices))
        if entry.is_highlighted
        else _make_baseline_style(indices[entry] if entry in indices else next(free_indices))
        for entry in entries
    }


def _make_baseline_style(index: int) -> Style:
    color = _COLORS[index % len(_COLORS)]
    return {
        "color": color,
        "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)],
        "linewidth": 0.75,
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 3.2,
        "markeredgewidth": 0.55,
        "markerfacecolor": color if index % 2 else "white",
    }


def _make_highlight_style(index: int) -> Style:
    return {
        "color": _HIGHLIGHT_COLORS[index % len(_HIGHLIGHT_COLORS)],
        "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)],
        "linewidth": 1.5,
        "marker": (5 + index % 3, 1, 0),  # A star with 5, 6 or 7 points.
        "markersize": 6.5,
        "markeredgewidth": 0.3,
        "zorder": 3,
    }


@cache
def select_fonts(characters: frozenset[str]) -> tuple[list[str], bool]:
    """Return the font families for the non-ASCII `characters`, and whether they have all the glyphs."""
    from matplotlib.font_manager import fontManager, get_font

    # The Last Resort font has only placeholder glyphs.
    fonts = [
        font for font in fontManager.ttflist if font.style == "normal" and "Last Resort" not in font.name
    ]
    fonts.sort(key=lambda font: (font.name != _DEFAULT_FONT, font.weight != 400, font.name))
    families, missing = [_DEFAULT_FONT], set(characters)
    for font in fonts:
        supported = {each for each in missing if get_font(font.fname).get_char_index(ord(each))}
        if supported:
            families.append(font.name)
            missing -= supported
    if missing:
        logging.getLogger(__name__).warning(
            "No installed font has %s, so the figures show placeholder glyphs. Install a font that does, "
            "such as Noto, and delete matplotlib's font cache; or change the label.",
            " ".join(sorted(missing)),
        )
    return list(dict.fromkeys(families)), not missing

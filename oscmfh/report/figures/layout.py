"""Grouping of a data frame of points into figures, panels and curves."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from oscmfh.experiment.result_set import ResultSet
from oscmfh.report import captions
from oscmfh.report.figures.panels import Curve, CurvePanel, HeatMapPanel, Panel, Scale
from oscmfh.report.figures.plot import Plot
from oscmfh.report.figures.styles import LegendEntry
from oscmfh.report.statistics import find_highlighted_series
from oscmfh.report.titles import (
    DIRECTION_TITLES,
    SHORT_DIRECTION_TITLES,
    format_latex_title,
    format_list,
    format_metric,
    join_nonempty,
    list_dataset_titles,
    list_scenario_titles,
    list_series_titles,
)
from oscmfh.utils.escaping import slugify

# The number of panels that fit on a page.
_MAX_CURVE_PANELS, _MAX_HEAT_MAP_PANELS = 16, 8
_FACETS = ["dataset", "scenario", "code_length", "detail"]


def build_curve_plots(
    results: ResultSet,
    name: str,
    title: str,
    points: pd.DataFrame,
    note: str = "",
    x_scale: Scale = "categorical",
    y_scale: Scale = "linear",
) -> Iterator[Plot]:
    """Plot `value` against `x`, with one curve per series and one panel per direction and facet.

    Args:
        points: Has the columns condition, series, bits (0 to merge code lengths), direction, x, x_label and
            value. Optional columns override the defaults: `y_label` (the metric), `curve_title` (the series),
            `scenario` (the condition's), and `detail` (an additional facet).
    """
    if points.empty:
        return
    defaults = {
        "dataset": points.condition.map(dict(enumerate(list_dataset_titles(results)))),
        "scenario": points.condition.map(dict(enumerate(list_scenario_titles(results)))),
        "code_length": points.bits.map(lambda bits: f"{bits} bits" if bits else ""),
        "detail": "",
        "curve_title": points.series.map(dict(enumerate(list_series_titles(results, is_short=True)))),
        "y_label": points.metric.map(format_metric) if "metric" in points else "",
    }
    points = points.assign(**{key: column for key, column in defaults.items() if key not in points})
    varying_facets = [facet for facet in _FACETS if points[facet].nunique() > 1]
    entries = _build_legend_entries(results, points)
    panels = []
    for (*facets, x_label, y_label), group in points.groupby(
        [*varying_facets, "x_label", "y_label"], sort=False
    ):
        direction_titles = SHORT_DIRECTION_TITLES if any(facets) else DIRECTION_TITLES
        for direction, rows in group.groupby("direction", sort=False):
            panel_title = join_nonempty(*facets, direction_titles.get(direction, ""))
            curves = _build_curves(rows, entries, results.config.report.spread)
            panels.append(CurvePanel(panel_title, x_label, y_label, curves, x_scale, y_scale))
    constant_facets = [points[facet].iloc[0] for facet in _FACETS[1:] if facet not in varying_facets]
    full_title = join_nonempty(f"{title} on {format_list(points.dataset)}", *constant_facets)
    caption = format_figure_caption(results, note, any(panel.curves_with_bands for panel in panels))
    yield from paginate_panels(name, full_title, caption, panels)


def format_figure_caption(results: ResultSet, note: str, has_bands: bool) -> str:
    seed_count, failure_count = len(results.config.seeds), len(results.failures)
    return join_nonempty(
        note,
        f"Means of {seed_count} seeds." if seed_count > 1 else "One seed.",
        "A band is ± one standard deviation." if has_bands else "",
        captions.describe_superscripts(results),
        f"{failure_count} failed runs are excluded." if failure_count else "",
        separator=" ",
    )


def paginate_panels(name: str, title: str, caption: str, panels: Sequence[Panel]) -> Iterator[Plot]:
    """Yield one plot for each page of `panels`."""
    page_size = _MAX_HEAT_MAP_PANELS if isinstance(panels[0], HeatMapPanel) else _MAX_CURVE_PANELS
    for page_number, page in enumerate(itertools.batched(panels, page_size, strict=False), 1):
        suffix = f", part {page_number}" if page_number > 1 else ""
        yield Plot(slugify(name + suffix), title + suffix, caption, page)


def _build_legend_entries(results: ResultSet, points: pd.DataFrame) -> dict[str, LegendEntry]:
    """Return the entry of each curve title. Without `report.ours`, user-defined methods are highlighted."""
    highlighted, entries = find_highlighted_series(results), {}
    for title, series in points.groupby("curve_title")["series"].first().items():
        spec = results.series[series]
        is_highlighted = series in highlighted if highlighted else spec.is_users
        latex = format_latex_title(spec, title, lambda text: text.replace("$", r"\$"))
        entries[title] = LegendEntry(title, "" if spec.is_users else spec.name, is_highlighted, latex)
    return entries


def _build_curves(points: pd.DataFrame, entries: dict[str, LegendEntry], include_std: bool) -> list[Curve]:
    summary = points.groupby(["curve_title", "x"], sort=False)["value"].agg(["mean", "std"]).fillna(0)
    titles, x = (summary.index.get_level_values(level) for level in (0, 1))
    means = summary["mean"].to_numpy()
    stds = summary["std"].to_numpy() if include_std else np.zeros_like(means)
    masks = {title: titles == title for title in titles.unique()}
    return [Curve(entries[title], x[mask].tolist(), means[mask], stds[mask]) for title, mask in masks.items()]

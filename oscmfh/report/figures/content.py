"""The figures of a report. Each is built only if the config varies the quantity on its x axis."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from oscmfh.data.scenarios import TRANSFORMS
from oscmfh.experiment.result_set import ResultSet
from oscmfh.experiment.specs import format_settings
from oscmfh.report import captions
from oscmfh.report.figures.layout import build_curve_plots, format_figure_caption, paginate_panels
from oscmfh.report.figures.panels import HeatMapPanel
from oscmfh.report.figures.plot import Plot
from oscmfh.report.statistics import CELL_KEYS, average_over_tasks, exclude_small_samples, get_last_task
from oscmfh.report.titles import (
    DIRECTION_TITLES,
    format_conditions,
    format_metric,
    format_parameter_name,
    format_parameter_value,
    join_nonempty,
    list_condition_titles,
    list_scenario_titles,
    list_series_titles,
    list_time_source_titles,
)

# The (parameter title, value) pairs of one series of a sweep.
type _Sweep = list[tuple[str, float | str]]


class _CurveFigure(NamedTuple):
    name: str
    title: str
    x_label: str
    note: str = ""


# A sweep has panels for each scored round if there are at most this many, and otherwise for the last only.
_MAX_SWEEP_ROUNDS = 4
_CURVE_FIGURES = {
    "pr": _CurveFigure(
        "precision-recall",
        "Precision–recall",
        "Recall",
        "Precision is at the first rank that reaches each recall.",
    ),
    "pr:interpolated": _CurveFigure(
        "precision-recall-interpolated",
        "Interpolated precision–recall",
        "Recall",
        "Precision is the highest at that recall or above.",
    ),
    "pr:radius": _CurveFigure(
        "precision-recall-radius",
        "Precision–recall by Hamming radius",
        "Recall",
        "Each point retrieves all the items within one radius; a query with none has a precision of 0.",
    ),
    "precision:curve": _CurveFigure(
        "precision-retrieved", "Precision against the number retrieved", "Items retrieved"
    ),
    "recall:curve": _CurveFigure(
        "recall-retrieved", "Recall against the number retrieved", "Items retrieved"
    ),
}


def build_plots(results: ResultSet) -> list[Plot]:
    builders = (
        _plot_code_lengths,
        _plot_rounds,
        _plot_sweeps,
        _plot_heat_maps,
        _plot_scenario_fractions,
        _plot_tasks,
        _plot_metric_curves,
        _plot_objective,
        _plot_times,
    )
    return [plot for build in builders for plot in build(results)] if len(results.scores) else []


def _plot_code_lengths(results: ResultSet) -> Iterator[Plot]:
    scores = _exclude_sweeps(results, _select_table_metrics(results, results.final_scores))
    if scores.bits.nunique() > 1:
        points = scores.assign(x=scores.bits, x_label="Code length (bits)", bits=0)
        yield from build_curve_plots(results, "bits", "Scores by code length", points)


def _plot_rounds(results: ResultSet) -> Iterator[Plot]:
    scores = _select_table_metrics(results, exclude_small_samples(results, results.scores))
    if scores["round"].nunique() <= _MAX_SWEEP_ROUNDS:
        scores = _exclude_sweeps(results, scores)
    scores = scores[scores.groupby("condition")["round"].transform("nunique") > 1]
    note = captions.SMALL_SAMPLES_NOTE if results.task_scores.queries.any() else ""
    for metric, rows in scores.groupby("metric", sort=False):
        points = rows.assign(x=rows["round"], x_label="Round")
        title = f"{format_metric(metric)} after each round"
        yield from build_curve_plots(results, f"rounds-{metric}", title, points, note, "linear")


def _plot_sweeps(results: ResultSet) -> Iterator[Plot]:
    """Plot scores against the first swept parameter, with one curve per value of the other parameters."""
    scores = _select_table_metrics(results, results.scores)
    if not 1 < scores.groupby("condition")["round"].nunique().max() <= _MAX_SWEEP_ROUNDS:
        scores = _select_table_metrics(results, results.final_scores).assign(round=0)
    sweeps = _find_sweeps(results, min_parameter_count=1)
    curve_titles = _format_family_titles(results, sweeps, axis_count=1)
    for (metric, bits), rows in scores[scores.series.isin(sweeps)].groupby(["metric", "bits"], sort=False):
        points = rows.assign(
            x=pd.Series([sweeps[series][0][1] for series in rows.series], rows.index, dtype=object),
            x_label=rows.series.map({series: sweep[0][0] for series, sweep in sweeps.items()}),
            detail=[f"round {round_}" if round_ else "" for round_ in rows["round"]],
            curve_title=rows.series.map(curve_titles),
        )
        title = f"{format_metric(metric)} against {', '.join(points.x_label.unique())}"
        yield from build_curve_plots(results, f"sweep-{metric}-{bits}", title, points)


def _plot_heat_maps(results: ResultSet) -> Iterator[Plot]:
    """Plot scores over the first two swept parameters, with one panel per value of the other parameters."""
    scores = _select_table_metrics(results, results.final_scores)
    sweeps = _find_sweeps(results, min_parameter_count=2)
    family_titles = _format_family_titles(results, sweeps, axis_count=2)
    condition_titles = list_condition_titles(results) if len(results.conditions) > 1 else [""]
    means = scores[scores.series.isin(sweeps)].groupby(CELL_KEYS, sort=False)["value"].mean().reset_index()
    for (metric, bits), rows in means.groupby(["metric", "bits"], sort=False):
        grids: dict[tuple[str, str, str], dict[float | str, dict[float | str, float]]] = {}
        for cell in rows.itertuples():
            (x_label, x), (y_label, y), *_ = sweeps[cell.series]
            title = join_nonempty(
                condition_titles[cell.condition], family_titles[cell.series], DIRECTION_TITLES[cell.direction]
            )
            grids.setdefault((title, x_label, y_label), {}).setdefault(x, {})[y] = cell.value
        panels = []
        for labels, grid in grids.items():
            frame = pd.DataFrame(grid)
            panels.append(HeatMapPanel(*labels, list(grid), frame.index.tolist(), frame.to_numpy(float)))
        title = f"{format_metric(metric)} over two parameters on {format_conditions(results)}, at {bits} bits"
        caption = format_figure_caption(results, "Lighter is higher.", has_bands=False)
        yield from paginate_panels(f"heat-{metric}-{bits}", title, caption, panels)


def _plot_scenario_fractions(results: ResultSet) -> Iterator[Plot]:
    scores = _select_table_metrics(results, results.final_scores)
    for key, axis_title in ((cls.key, cls.axis_title) for cls in TRANSFORMS if cls.axis_title):
        fractions = [getattr(source.scenario, key) for source, *_ in results.conditions]
        if len(set(fractions)) > 1:
            points = scores.assign(
                x=scores.condition.map(dict(enumerate(fractions))),
                x_label=axis_title.capitalize(),
                scenario=scores.condition.map(dict(enumerate(list_scenario_titles(results, key)))),
            )
            title = f"Scores against the fraction of {axis_title}"
            yield from build_curve_plots(results, key, title, points, x_scale="linear")


def _plot_tasks(results: ResultSet) -> Iterator[Plot]:
    scores = exclude_small_samples(results, results.task_scores)
    if scores.empty:
        return
    means, note = average_over_tasks(scores), captions.SMALL_SAMPLES_NOTE if scores.queries.any() else ""
    points = means.assign(x=means.after, x_label="After task")
    yield from build_curve_plots(results, "tasks", "Mean score over the tasks so far", points, note)
    # One metric and one code length keep the number of panels readable. The tables have the others.
    scores = scores[(scores.metric == scores.metric.iloc[0]) & (scores.bits == scores.bits.max())]
    scores = scores[scores.task < get_last_task(scores)].sort_values(["condition", "task"])
    points = scores.assign(x=scores.after, x_label="After task", detail=scores.task.map("task {}".format))
    yield from build_curve_plots(
        results, "each-task", "Each task's score as later tasks arrive", points, note
    )


def _plot_metric_curves(results: ResultSet) -> Iterator[Plot]:
    for curve, figure in _CURVE_FIGURES.items():
        x_by_metric = {metric.name: metric.x for metric in results.metrics if metric.curve == curve}
        if not x_by_metric:
            continue
        scores = results.final_scores[results.final_scores.metric.isin(x_by_metric)]
        points = scores.assign(
            x=scores.metric.map(x_by_metric).astype(float),
            x_label=figure.x_label,
            y_label="Recall" if curve == "recall:curve" else "Precision",
        )
        if curve == "pr:radius":
            points = _pair_precision_with_recall(points)
        elif curve.endswith(":curve"):
            database_sizes = [source.data.database or source.data.train for source, *_ in results.conditions]
            points = points[points.x <= points.condition.map(dict(enumerate(database_sizes)))]
        yield from build_curve_plots(results, figure.name, figure.title, points, figure.note, "linear")


def _pair_precision_with_recall(points: pd.DataFrame) -> pd.DataFrame:
    """Replace the radius in `x` with its mean recall, dropping the radii that do not increase recall."""
    is_recall, keys = points.metric.str.startswith("recall"), ["condition", "series", "bits", "direction"]
    recalls = points[is_recall].groupby([*keys, "x"])["value"].mean().rename("recall").reset_index()
    recalls = recalls.drop_duplicates([*keys, "recall"])
    paired = points[~is_recall & (points.x <= points.bits)].merge(recalls, on=[*keys, "x"])
    return paired.assign(x=paired.recall)[paired.recall > 0]


def _plot_objective(results: ResultSet) -> Iterator[Plot]:
    if any(source.config.objective for source in results.sources):
        values = results.objectives[np.isfinite(results.objectives["value"].astype(float))]
        points = values.assign(direction="", x=values.iteration, x_label="Iteration", y_label="Objective")
        title, note = "The objective by iteration in the first round", ""
        if values.series.nunique() > 1:  # Objectives differ in units and offsets, and may be negative.
            runs = values.groupby(["condition", "series", "bits", "seed"])["value"]
            excess = values["value"] - runs.transform("min")
            scaled = (excess / (runs.transform("max") - runs.transform("min"))).fillna(0)
            points = points.assign(value=scaled, y_label="Normalised objective")
            note = "Each run's objective is scaled so that its maximum is 1 and its minimum is 0."
        yield from build_curve_plots(results, "objective", title, points, note, "linear")


def _plot_times(results: ResultSet) -> Iterator[Plot]:
    times = results.times[results.times.seconds > 0]
    times = times.assign(detail=times.source.map(list_time_source_titles(results)))
    note = " ".join(captions.list_timing_notes(results, times))
    if times["round"].nunique() > 1:
        points = times.assign(
            direction="", x=times["round"], x_label="Round", value=times.seconds, y_label="Seconds"
        )
        title = "Training time in each round"
        yield from build_curve_plots(results, "times", title, points, note, "linear", "log")
    if times.series.nunique() > 1:
        keys = ["condition", "series", "bits"]
        totals = times.groupby([*keys, "detail", "seed"]).seconds.sum()
        totals = totals.groupby([*keys, "detail"]).mean().rename("x").reset_index()
        points = _select_table_metrics(results, results.final_scores).merge(totals, on=keys)
        points = points.assign(bits=0, x_label="Training seconds")
        title, note = "Scores against training time", f"A curve has a point for each code length. {note}"
        yield from build_curve_plots(results, "accuracy-time", title, points, note, "log")


def _select_table_metrics(results: ResultSet, scores: pd.DataFrame) -> pd.DataFrame:
    return scores[scores.metric.isin([metric.name for metric in results.table_metrics])]


def _exclude_sweeps(results: ResultSet, scores: pd.DataFrame) -> pd.DataFrame:
    return scores[~scores.series.isin(_find_sweeps(results, min_parameter_count=1))]


def _find_sweeps(results: ResultSet, min_parameter_count: int) -> dict[int, _Sweep]:
    """Return the swept values of each series that sweeps at least `min_parameter_count` parameters."""
    return {
        series: [(format_parameter_name(name), _to_axis_value(value)) for name, value in spec.swept.items()]
        for series, spec in enumerate(results.series)
        if len(spec.swept) >= min_parameter_count
    }


def _to_axis_value(value: object) -> float | str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return format_parameter_value(value)


def _format_family_titles(results: ResultSet, sweeps: dict[int, _Sweep], axis_count: int) -> dict[int, str]:
    """Return the title of each series in `sweeps`, without its first `axis_count` swept parameters."""
    families = list_series_titles(results, is_short=True, is_family=True)
    return {
        series: f"{families[series]} {format_settings(dict(sweep[axis_count:]))}".strip()
        for series, sweep in sweeps.items()
    }

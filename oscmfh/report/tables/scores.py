"""Score tables: one section per direction, methods as rows, datasets and code lengths as columns."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from oscmfh.experiment.result_set import ResultSet
from oscmfh.report import captions
from oscmfh.report.significance import SIGNIFICANCE_LEVEL
from oscmfh.report.statistics import DECIMALS, find_highlighted_series
from oscmfh.report.tables.model import PUBLISHED_ROW_LABEL, Table, TableCell
from oscmfh.report.titles import (
    DIRECTION_TITLES,
    format_conditions,
    format_latex_title,
    format_metric,
    join_nonempty,
    list_dataset_titles,
    list_scenario_titles,
    list_series_titles,
    substitute_greek_letters,
)
from oscmfh.retrieval.metrics import Metric
from oscmfh.utils.escaping import escape_latex, slugify

NOT_RUN = "–"

# Rows by section title.
type _Sections = dict[str, list[list[TableCell]]]


@dataclass(frozen=True)
class Statistic:
    """The output of `summarize_scores` for scores, or for a quantity derived from them.

    Attributes:
        name: The prefix of the table's name.
        title_template: The title, with {} in place of the metric.
    """

    name: str
    title_template: str
    cells: pd.DataFrame
    notes: Sequence[str] = ()


def build_score_table(results: ResultSet, cells: pd.DataFrame, metric: Metric) -> Table:
    """Build the table of final scores, with the published scores and the baselines."""
    cells = cells[cells.metric == metric.name]
    if not results.config.report.published:
        cells = cells.assign(published=float("nan"))
    sections = _build_sections(results, cells, partial(_format_score, results), _format_published_score)
    notes = list(cells.citation[cells.published.notna()].unique())
    caption = "Published rows are quoted, not run." if notes else ""
    baselines = results.baselines[results.baselines.metric == metric.name]
    if len(baselines):
        if any(baselines.direction):  # With incomplete rows, each direction has its own.
            for direction, title in DIRECTION_TITLES.items():
                selected = baselines[baselines.direction.isin(["", direction])]
                sections[f"{title}, floors"] = _build_baseline_rows(results, selected)
        else:
            sections["both directions"] = _build_baseline_rows(results, baselines)
        notes.append(captions.BASELINES_NOTE)
    return _build_ranked_table(results, Statistic("", "{}", cells, notes), metric, sections, caption)


def build_statistic_table(results: ResultSet, statistic: Statistic, metric: Metric) -> Table:
    cells = statistic.cells[statistic.cells.metric == metric.name]
    sections = _build_sections(results, cells, partial(_format_score, results))
    return _build_ranked_table(results, replace(statistic, cells=cells), metric, sections)


def build_comparison_table(results: ResultSet, comparisons: pd.DataFrame, metric: Metric) -> Table:
    """Build the table of differences between the `report.ours` series and each other series."""
    tests = comparisons[comparisons.metric == metric.name]
    method = list_series_titles(results)[find_highlighted_series(results)[0]]
    sections = _build_sections(results, tests, _format_comparison, series_indices=sorted(set(tests.series)))
    title = f"Lead of {method} in {format_metric(metric.name)} on {format_conditions(results)}"
    description = (
        f"A ‡ marks a difference that is significant at p < {SIGNIFICANCE_LEVEL}, by a two-sided t-test "
        "paired over queries and seeds, with Holm's correction for"
    )
    note = f"{description} all the tests in its table."
    caption = f"{description} the table's {tests.p_value.notna().sum()} tests."
    return _build_table(results, title, f"lead-{metric.name}", sections, [note], caption)


def build_selection_table(results: ResultSet) -> Table:
    """Build the table of the settings that `select` chose for each method, condition and code length."""
    chosen = results.choices[results.choices.chosen.astype(bool)]
    settings = chosen.set_index(["condition", "method", "bits"])["setting"].to_dict()
    rows = []
    for series, (spec, label) in enumerate(zip(results.series, build_row_labels(results), strict=True)):
        if spec.tuned and spec.mode == results.config.modes[0]:
            texts = [
                substitute_greek_letters(settings.get((condition, spec.label, bits), "none"), spec.tuned)
                if (condition, series, bits) in results.source_by_cell
                else NOT_RUN
                for condition, bits in results.columns
            ]
            rows.append([label, *map(TableCell, texts)])
    title = f"Settings chosen on the validation rows of {format_conditions(results)}"
    return replace(_build_table(results, title, "chosen", {"": rows}, []), section_titles=[])


def build_row_labels(results: ResultSet) -> list[TableCell]:
    """Return the first cell of the row of each series."""
    titles = list_series_titles(results), list_series_titles(results, is_short=True)
    return [
        TableCell(title, short_text=short_title, latex=format_latex_title(spec, short_title, escape_latex))
        for spec, title, short_title in zip(results.series, *titles, strict=True)
    ]


def _build_ranked_table(
    results: ResultSet, statistic: Statistic, metric: Metric, sections: _Sections, extra_caption: str = ""
) -> Table:
    cells, notes = statistic.cells, [captions.describe_metric(metric), *statistic.notes]
    sentences = [captions.describe_seeds(results)]
    if cells.best.any():
        sentences.append(
            "The best is in bold" + (" and the second underlined." if cells.second.any() else ".")
        )
    if (cells.p_value < SIGNIFICANCE_LEVEL).any():
        sentences.append(f"A † marks a significant lead over the second (p < {SIGNIFICANCE_LEVEL}).")
    if cells.p_value.notna().any():
        notes.append(
            "The best of a column has a † only if its lead over the second is significant "
            f"(Welch's t-test over seeds, two-sided, p < {SIGNIFICANCE_LEVEL})."
        )
    title = f"{statistic.title_template.format(format_metric(metric.name))} on {format_conditions(results)}"
    caption = join_nonempty(*sentences, extra_caption, separator=" ")
    return _build_table(results, title, f"{statistic.name}-{metric.name}", sections, notes, caption)


def _build_table(
    results: ResultSet, title: str, name: str, sections: _Sections, notes: list[str], caption: str = ""
) -> Table:
    spans, headers = _build_column_headings(results)
    if len({bits for _, bits in results.columns}) == 1 and not headers[0].endswith("bits"):
        title += f", at {results.columns[0][1]} bits"
    return Table(
        title,
        ["Method", *headers],
        list(sections.values()),
        notes,
        list(sections),
        spans=["", *spans] if any(spans) else [],
        name=slugify(name),
        caption=join_nonempty(f"{title}.", caption, captions.describe_superscripts(results), separator=" "),
    )


def _build_column_headings(results: ResultSet) -> tuple[list[str], list[str]]:
    """Return the span and the header of each column, omitting a dataset or scenario that all columns have."""
    conditions, code_lengths = zip(*results.columns, strict=True)
    scenario_titles = [title or "clean" for title in list_scenario_titles(results)]
    datasets, scenarios = (
        [titles[condition] if len(set(titles)) > 1 else "" for condition in conditions]
        for titles in (list_dataset_titles(results), scenario_titles)
    )
    if any(scenarios) and len(set(code_lengths)) == 1:
        return datasets, scenarios
    spans = list(map(join_nonempty, datasets, scenarios, strict=True))
    return spans, [f"{bits} bits" for bits in code_lengths]


def _build_sections(
    results: ResultSet,
    cells: pd.DataFrame,
    format_cell: Callable[[Any], TableCell],
    format_published: Callable[[Any], TableCell] | None = None,
    series_indices: list[int] | None = None,
) -> _Sections:
    """Build one section per direction and database mode.

    Args:
        format_cell: Formats a named tuple that is one row of `cells`.
        format_published: Formats the same, or None, for a second row below each method.
        series_indices: The series that get a row. The default is all, including those without scores.
    """
    cells_by_key = {(c.condition, c.series, c.bits, c.direction): c for c in cells.itertuples()}
    failed = set(results.failures[["condition", "series", "bits"]].itertuples(index=False, name=None))
    labels, columns = build_row_labels(results), results.columns
    groups_by_database: dict[str, dict[str, list[int]]] = {}
    for series in range(len(results.series)) if series_indices is None else series_indices:
        spec = results.series[series]
        groups_by_database.setdefault(spec.database, {"": []}).setdefault(spec.group, []).append(series)

    def build_rows(series: int, direction: str) -> list[list[TableCell]]:
        keys = [(condition, series, bits) for condition, bits in columns]
        values = [cells_by_key.get((*key, direction)) for key in keys]
        row = [
            format_cell(value) if value else TableCell("failed" if key in failed else NOT_RUN)
            for key, value in zip(keys, values, strict=True)
        ]
        rows = [[labels[series], *row]]
        published = list(map(format_published, values)) if format_published else []
        if any(cell.text for cell in published):
            rows.append([TableCell(PUBLISHED_ROW_LABEL, short_text="  published"), *published])
        return rows

    sections: _Sections = {}
    for (direction, title), database in itertools.product(DIRECTION_TITLES.items(), groups_by_database):
        if database == "same-modality":
            title = "→".join([title.partition("→")[0]] * 2)
        elif database == "encoded" and "learned" in groups_by_database:
            title += ", encoded database"
        section = sections[title] = []
        for group, members in groups_by_database[database].items():
            if group:
                section.append([TableCell(f"{group}:"), *[TableCell("")] * len(columns)])
            section += [row for series in members for row in build_rows(series, direction)]
    return sections


def _build_baseline_rows(results: ResultSet, baselines: pd.DataFrame) -> list[list[TableCell]]:
    rows = []
    for name, scores in baselines.groupby("baseline", sort=False):
        texts = {score.condition: f"{score.value:.{DECIMALS}f}" for score in scores.itertuples()}
        label = TableCell(f"floor: {name}", short_text=f"{name.capitalize()} order")
        rows.append([label, *(TableCell(texts.get(condition, NOT_RUN)) for condition, _ in results.columns)])
    return rows


def _format_score(results: ResultSet, cell: Any) -> TableCell:
    seed_count = len(results.config.seeds)
    suffix = "†" if cell.p_value < SIGNIFICANCE_LEVEL else ""
    if cell.seeds < seed_count:
        failures = results.failures[["condition", "series", "bits"]]
        failure_count = failures.eq([cell.condition, cell.series, cell.bits]).all(axis=1).sum()
        # A seed may also have too few queries, or no row with the modality.
        has_only_failures = cell.seeds + failure_count == seed_count
        suffix += (
            f" ({failure_count} of {seed_count} failed)"
            if has_only_failures
            else f" ({cell.seeds} of {seed_count} seeds)"
        )
    std = cell.std if results.config.report.spread and not pd.isna(cell.std) else None
    return TableCell(f"{cell.mean:.{DECIMALS}f}", std, 1 if cell.best else 2 if cell.second else 0, suffix)


def _format_published_score(cell: Any) -> TableCell:
    if cell is None or pd.isna(cell.published):
        return TableCell("")
    difference = "not reproduced" if pd.isna(cell.difference) else f"{cell.difference:+z.3f}"
    return TableCell(f"{cell.published:.4f} ({difference})", short_text=f"{cell.published:.4f}")


def _format_comparison(cell: Any) -> TableCell:
    difference = f"{cell.difference:+z.4f}".replace("-", "−")
    p_value = cell.p_holm
    p_text = "untested" if pd.isna(p_value) else "p<.001" if p_value < 0.001 else f"p={p_value:.3f}"
    suffix = "‡" if p_value < SIGNIFICANCE_LEVEL else ""
    return TableCell(f"{difference} ({p_text})", suffix=suffix, short_text=difference)

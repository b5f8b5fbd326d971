"""Report: a `ResultSet` rendered as text, as data frames, and as the files of an output directory."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd

from oscmfh.experiment.result_set import ResultSet
from oscmfh.experiment.specs import Cell
from oscmfh.report import captions, statistics
from oscmfh.report.figures.content import build_plots
from oscmfh.report.figures.plot import Plot
from oscmfh.report.latex_files import render_latex_files
from oscmfh.report.published import TIME_TABLE_NUMBER, PublishedReference
from oscmfh.report.tables.formats import render_tables
from oscmfh.report.tables.markdown import render_markdown_notes
from oscmfh.report.tables.model import Table
from oscmfh.report.tables.scores import (
    Statistic,
    build_comparison_table,
    build_score_table,
    build_selection_table,
    build_statistic_table,
)
from oscmfh.report.tables.streams import build_dataset_table, build_task_tables, build_time_tables
from oscmfh.report.titles import format_conditions, list_series_titles
from oscmfh.retrieval.metrics import Metric
from oscmfh.utils.escaping import escape_csv, escape_markdown, replace_control_characters, slugify

# The files that every report has.
REPORT_FILE_NAMES = ("README.md", "runs.csv", "times.csv", "summary.csv", "tables.tex")

# The columns of each CSV file after `dataset` and `method`. Users index them, so new columns go last.
_CSV_COLUMNS = {
    "runs.csv": "bits seed round direction metric value scenario method_title",
    "times.csv": "bits seed round mode seconds scenario method_title wall_seconds query_seconds",
    "summary.csv": "bits direction metric mean std seeds database published difference best p_value scenario "
    "second method_title",
    "tasks.csv": "bits seed after task direction metric value scenario method_title queries",
    "lead.csv": "bits direction metric difference p_value p_holm scenario method_title",
    "choices.csv": "bits setting value collapsed chosen scenario method_title",
}


@dataclass(frozen=True)
class ReportOptions:
    """The settings of a page of `oscmfh tables`.

    Attributes:
        reference: The published values to quote.
        comparisons: Stored output of `compute_pairwise_comparisons`, for results without per-query scores.
        introduction: Markdown that replaces the README's links to the CSV, LaTeX and PDF files.
        are_figures_first: Whether the README has the figures before the tables.
    """

    reference: PublishedReference = field(default_factory=PublishedReference)
    comparisons: pd.DataFrame | None = None
    introduction: str = ""
    are_figures_first: bool = False


class Report:
    """The tables, figures and data frames of an experiment, as `run_experiment` returns them.

    `print` it for the tables. `scores`, `times` and `summary` are data frames with the columns of runs.csv,
    times.csv and summary.csv. `failures` has one message for each failed run.

    Args:
        results: The `ResultSet` to render.
        folder: The output directory, which contains the report's files.
        options: The settings of a page of `oscmfh tables`.
    """

    def __init__(self, results: ResultSet, folder: Path, options: ReportOptions | None = None) -> None:
        self.results, self.folder = results, folder
        self._options = options or ReportOptions()
        self.failures = _format_failures(results)

    def __str__(self) -> str:
        return self.text()

    @property
    def scores(self) -> pd.DataFrame:
        return self._to_csv_frame("runs.csv", self.results.scores)

    @property
    def times(self) -> pd.DataFrame:
        return self._to_csv_frame("times.csv", self.results.times)

    @property
    def summary(self) -> pd.DataFrame:
        return self._to_csv_frame("summary.csv", self._cells)

    @cached_property
    def plots(self) -> list[Plot]:
        return build_plots(self.results)

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        stored = self._options.comparisons
        return statistics.compute_pairwise_comparisons(self.results) if stored is None else stored

    def build_tables(self, metrics: list[Metric] | None = None) -> list[Table]:
        """Build the tables of `metrics`. The default is all metrics, and the training times."""
        results, selected = self.results, metrics or self.results.table_metrics
        tables = [build_score_table(results, self._cells, metric) for metric in selected]
        for metric in [metric for metric in selected if metric.curve is None]:
            if len(self.comparisons):
                tables.append(build_comparison_table(results, self.comparisons, metric))
            tables += [build_statistic_table(results, each, metric) for each in self._derived_statistics]
            tables += build_task_tables(results, metric)
        if any(spec.tuned for spec in results.series):
            tables.append(build_selection_table(results))
        reference = self._options.reference
        time_tables = [] if metrics else build_time_tables(results, reference)
        return time_tables + tables if reference.table == TIME_TABLE_NUMBER else tables + time_tables

    def text(self, format: str = "terminal", metrics: list[Metric] | None = None) -> str:
        """Render the tables as a string.

        Args:
            format: "terminal", "markdown", "latex" or "csv".
            metrics: The metrics whose tables to render. The default is all.
        """
        if format == "csv":
            names = [metric.name for metric in metrics or self.results.metrics]
            return _render_csv(self.summary[self._cells.metric.isin(names)]).removesuffix("\n")
        return render_tables(self.build_tables(metrics), format, self._notes, self._label_prefix)

    def render_files(self) -> dict[str, bytes]:
        """Return the content of each file of the report, by file name."""
        tables = [*self.build_tables(), build_dataset_table(self.results.sources)]
        texts = {name: _render_csv(frame) for name, frame in self._build_csv_frames().items()}
        texts |= render_latex_files(tables, self.plots, self._notes, self._label_prefix)
        texts["README.md"] = self._render_readme(tables, sorted(texts))
        files = {name: text.encode() for name, text in texts.items()}
        for plot in self.plots:
            files |= plot.render_files(self.folder)
        return files

    @cached_property
    def _cells(self) -> pd.DataFrame:
        cells = statistics.summarize_scores(self.results, self.results.final_scores)
        return statistics.add_published_scores(self.results, cells, self._options.reference)

    @cached_property
    def _derived_statistics(self) -> list[Statistic]:
        results, derived = self.results, []
        if any(len(source.rounds) > 1 for source in results.sources):
            scores = statistics.exclude_small_samples(results, results.scores)
            cells = statistics.summarize_scores(results, statistics.average_over_rounds(scores))
            derived.append(Statistic("rounds", "Mean {} over the scored rounds", cells))
        if len(task_scores := statistics.exclude_small_samples(results, results.task_scores)):
            means = statistics.average_over_tasks(task_scores)
            cells = statistics.summarize_scores(
                results, means[means.after == statistics.get_last_task(means)]
            )
            derived.append(Statistic("tasks", "Final mean {} over the tasks", cells))
            forgetting = statistics.compute_forgetting(task_scores)
            cells = statistics.summarize_scores(results, forgetting, is_higher_better=False)
            derived.append(Statistic("forgetting", "Forgetting in {}", cells, [captions.FORGETTING_NOTE]))
        return [statistic for statistic in derived if len(statistic.cells)]

    @cached_property
    def _notes(self) -> list[str]:
        return captions.list_protocol_notes(self.results)

    @property
    def _label_prefix(self) -> str:
        """The part of the LaTeX labels that distinguishes this report from the config's other reports."""
        source = self.results.sources[0]
        name = slugify(source.manifest.name)
        if source.manifest.is_one_of_many and source.directory == self.folder:
            return f"{name}:{slugify(source.data.name) or source.data.hash[:6]}"
        return name

    def _build_csv_frames(self) -> dict[str, pd.DataFrame]:
        results = self.results
        # Selection does not depend on the mode, so a choice is named after its method's first series.
        first_series = {spec.label: index for index, spec in reversed(list(enumerate(results.series)))}
        optional_frames = {
            "tasks.csv": results.task_scores,
            "lead.csv": self.comparisons,
            "choices.csv": results.choices.assign(series=results.choices.method.map(first_series)),
        }
        return {"runs.csv": self.scores, "times.csv": self.times, "summary.csv": self.summary} | {
            name: self._to_csv_frame(name, frame) for name, frame in optional_frames.items() if len(frame)
        }

    def _to_csv_frame(self, file_name: str, frame: pd.DataFrame) -> pd.DataFrame:
        """Replace the condition and series indices of `frame` with names, and select the file's columns."""
        columns = _CSV_COLUMNS[file_name].split()
        sources = dict(enumerate(source for source, *_ in self.results.conditions))
        has_mode_suffix = file_name not in ("times.csv", "choices.csv")
        labels = [
            spec.label + (" (offline)" if has_mode_suffix and spec.mode == "offline" else "")
            for spec in self.results.series
        ]
        named = frame.assign(
            dataset=frame.condition.map({index: source.data.name for index, source in sources.items()}),
            scenario=frame.condition.map({index: str(source.scenario) for index, source in sources.items()}),
            method=frame.series.map(dict(enumerate(labels))),
            method_title=frame.series.map(dict(enumerate(list_series_titles(self.results)))),
        )
        return named[["dataset", "method", *columns]]

    def _render_readme(self, tables: list[Table], file_names: list[str]) -> str:
        sources, options = self.results.sources, self._options
        titles = {source.config.title or source.manifest.name for source in sources}
        heading = f"{titles.pop()}: results" if len(titles) == 1 else "Results"
        links = ", ".join(f"[{name}]({name})" for name in file_names if not name.startswith("table-"))
        version = escape_markdown(sources[0].manifest.versions["oscmfh"])
        figures = [_render_markdown_figure(plot, not options.introduction) for plot in self.plots]
        rendered_tables = render_tables(tables, "markdown", self._notes, self._label_prefix)
        paragraphs = [
            "# " + escape_markdown(f"{heading} on {format_conditions(self.results)}"),
            f"Written by oscmfh {version}. The [notes](#notes) give the data and the protocol. "
            + (options.introduction or f"Files: {links}."),
            *([*figures, rendered_tables] if options.are_figures_first else [rendered_tables, *figures]),
        ]
        if self.failures:
            paragraphs += ["## Failed runs", render_markdown_notes(self.failures)]
        return "\n\n".join(paragraphs) + "\n"


def _format_failures(results: ResultSet) -> list[str]:
    messages = []
    for failure in results.failures.itertuples():
        source = results.sources[failure.source]
        run = Cell(failure.method, failure.mode, failure.bits, failure.seed, "", source.scenario)
        prefix = f"{source.data.name}: " if results.sources[1:] else ""
        messages.append(replace_control_characters(f"{prefix}{run}: {failure.reason}"))
    return messages


def _render_markdown_figure(plot: Plot, include_pdf_link: bool) -> str:
    title, caption = escape_markdown(plot.title), escape_markdown(plot.caption)
    link = f" [PDF]({plot.name}.pdf)" if include_pdf_link else ""
    return f"## {title}\n\n![{title}]({plot.name}.png)\n\n{caption}{link}"


def _render_csv(frame: pd.DataFrame) -> str:
    escaped = {
        column: frame[column].map({text: escape_csv(text) for text in set(frame[column])})
        for column in ("dataset", "method", "method_title", "setting")
        if column in frame
    }
    return str(frame.assign(**escaped).to_csv(index=False, float_format="%.8g", lineterminator="\n"))

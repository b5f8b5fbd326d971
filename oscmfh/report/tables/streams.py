"""Tables of a stream: dataset sizes, training time per round, and scores per task."""

from collections.abc import Iterable

import pandas as pd

from oscmfh.experiment.result_set import ResultSet, ResultSource
from oscmfh.report import captions
from oscmfh.report.published import PublishedReference, find_published_times
from oscmfh.report.statistics import exclude_small_samples
from oscmfh.report.tables.model import Table, TableCell
from oscmfh.report.tables.scores import NOT_RUN, build_row_labels
from oscmfh.report.titles import (
    DIRECTION_TITLES,
    format_dataset,
    format_metric,
    join_nonempty,
    list_condition_titles,
    list_time_source_titles,
)
from oscmfh.retrieval.metrics import Metric
from oscmfh.utils.escaping import slugify

_TIME_COLUMNS_NOTE = (
    "CPU time covers all threads and subprocesses. Wall-clock is the elapsed total, which depends on the "
    "machine's load. Queries is the CPU time to encode all image and text queries after the last round."
)
_MAX_NAME_LENGTH = 100


def build_dataset_table(sources: Iterable[ResultSource]) -> Table:
    """Build the table of dataset sizes, from the first source of each dataset."""
    rows: dict[str, list[str]] = {}
    for source in sources:
        data = source.data
        counts = data.train, data.queries, source.chunk_count, data.chunk_size
        dimensions = data.image_width, data.text_width, data.classes
        rows.setdefault(data.name, [format_dataset(data), *(f"{n:,}" for n in (*counts, *dimensions))])
    headers = ["Dataset", "Train", "Queries", "Chunks", "Chunk size", "Image", "Text", "Classes"]
    caption = "The datasets: their rows, their chunks, and the number of features of each modality."
    return Table("Dataset sizes", headers, [list(rows.values())], [], name="data", caption=caption)


def build_time_tables(results: ResultSet, reference: PublishedReference) -> list[Table]:
    """Build a table of training seconds by method and round per source, since each is one invocation."""
    groups = results.times.groupby(["condition", "source"])
    return [
        _build_time_table(results, condition, source, times, reference)
        for (condition, source), times in groups
    ]


def build_task_tables(results: ResultSet, metric: Metric) -> list[Table]:
    """Build one table per condition and code length, of each task's score after each task."""
    groups = results.task_scores[results.task_scores.metric == metric.name].groupby(["condition", "bits"])
    return [_build_task_table(results, condition, bits, metric, rows) for (condition, bits), rows in groups]


def _build_time_table(
    results: ResultSet, condition: int, source_index: int, times: pd.DataFrame, reference: PublishedReference
) -> Table:
    rounds, labels, config = sorted(times["round"].unique()), build_row_labels(results), results.config.report
    published = find_published_times(results.sources[source_index], reference)
    notes = dict.fromkeys(captions.list_timing_notes(results, times))
    extra_headers = ["Wall-clock", "Queries (ms)"] if times.wall_seconds.notna().any() else []
    if extra_headers:
        notes[_TIME_COLUMNS_NOTE] = None
    sections: dict[str, list[list[TableCell]]] = {}
    for (bits, series), group in times.groupby(["bits", "series"]):
        means, totals = group.groupby("round").seconds.mean(), group.groupby("seed").seconds.sum()
        total = TableCell(f"{totals.mean():.4f}", totals.std() if config.spread and len(totals) > 1 else None)
        cells = [TableCell(f"{means[round_]:.4f}" if round_ in means else NOT_RUN) for round_ in rounds]
        rows = sections.setdefault(f"{bits} bits", [])
        wall_seconds = group.groupby("seed").wall_seconds.sum(min_count=1).mean()
        query_seconds = group.query_seconds[group["round"] == rounds[-1]].mean()
        extras = (
            [f"{wall_seconds:.4f}", f"{1000 * query_seconds:.2f}"]
            if pd.notna(wall_seconds)
            else [NOT_RUN] * len(extra_headers)
        )
        rows.append([labels[series], *cells, total, *map(TableCell, extras)])
        spec = results.series[series]
        seconds = [published.values.get((spec.label, spec.mode, bits, round_)) for round_ in rounds]
        if config.published and any(seconds):
            texts = [f"{value:.2f}" if value else "" for value in seconds]
            rows.append(list(map(TableCell, ["  published", *texts, *[""] * (1 + len(extras))])))
            notes[published.citation] = None
    source_title = list_time_source_titles(results)[source_index]
    subject = join_nonempty(list_condition_titles(results)[condition], source_title)
    title = f"Training seconds in each round on {subject}"
    sentences = [
        f"{title}.",
        captions.describe_seeds(results),
        *notes,
        captions.describe_superscripts(results),
    ]
    return Table(
        title,
        ["Method", *map(str, rounds), "Total", *extra_headers],
        list(sections.values()),
        list(notes),
        list(sections),
        section_header="Length",
        name=_make_table_name(results, f"time {source_title}", condition),
        caption=join_nonempty(*sentences, separator=" "),
    )


def _build_task_table(
    results: ResultSet, condition: int, bits: int, metric: Metric, scores: pd.DataFrame
) -> Table:
    labels, seed_count = build_row_labels(results), len(results.config.seeds)
    columns = sorted(set(zip(scores.task, scores.after, strict=True)))

    def build_row(
        label: str | TableCell, texts: pd.Series | dict[tuple[int, int], str]
    ) -> list[str | TableCell]:
        return [label, *(texts.get(column, NOT_RUN) for column in columns)]

    def format_query_counts(counts: pd.Series) -> str:
        low = counts.min() if len(counts) == seed_count else 0  # A seed without queries has no row.
        return "–".join(dict.fromkeys(f"{count:,.0f}" for count in (low, counts.max())))

    sections = []
    for direction in DIRECTION_TITLES:
        rows = scores[scores.direction == direction]
        counted = exclude_small_samples(results, rows)
        seed_counts = counted.groupby(["task", "after"]).seed.nunique()
        texts: dict[int, dict[tuple[int, int], str]] = {series: {} for series in sorted(set(scores.series))}
        for (series, task, after), values in counted.groupby(["series", "task", "after"]).value:
            suffix = f" (n={len(values)})" if len(values) < seed_counts[task, after] else ""
            texts[series][task, after] = f"{values.mean():.3f}{suffix}"
        section = [build_row(labels[series], row_texts) for series, row_texts in texts.items()]
        if rows.queries.notna().any():  # The scores that oscmfh 0.2.0 saved for the suite have no counts.
            query_counts = rows.drop_duplicates(["task", "after", "seed"]).groupby(["task", "after"]).queries
            section.append(build_row("queries per seed", query_counts.apply(format_query_counts)))
        sections.append([*section, build_row("seeds in the mean", seed_counts.map(str))])
    subject = list_condition_titles(results)[condition]
    title = f"{format_metric(metric.name)} of each task's queries on {subject}, at {bits} bits"
    note = "Under each task, a column is the task that had just ended. Cells are means over seeds."
    return Table(
        title,
        ["Method", *(f"after {after}" for _, after in columns)],
        sections,
        [note],
        list(DIRECTION_TITLES.values()),
        section_header="Direction",
        spans=["", *(f"Task {task}" for task, _ in columns)],
        name=_make_table_name(results, f"each-task-{metric.name}-{bits}", condition),
        caption=join_nonempty(f"{title}.", note, captions.describe_superscripts(results), separator=" "),
    )


def _make_table_name(results: ResultSet, prefix: str, condition: int) -> str:
    """Return a file name stem that starts with `prefix` and is unique among the conditions."""
    if len(results.conditions) == 1:
        return slugify(prefix)
    names = [
        slugify(f"{prefix} {source.data.name} {source.scenario}"[:_MAX_NAME_LENGTH])
        for source, *_ in results.conditions
    ]
    # Dataset names in a non-Latin script, or that differ only in punctuation, have the same slug.
    return names[condition] if names.count(names[condition]) == 1 else f"{names[condition]}-{condition + 1}"

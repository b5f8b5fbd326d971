"""Captions and notes that state the data, the protocol and the implementation behind a result."""

from collections.abc import Callable

import pandas as pd

from oscmfh.experiment.result_set import ResultSet, ResultSource
from oscmfh.experiment.specs import format_settings
from oscmfh.experiment.storage.manifest import DatasetMetadata
from oscmfh.methods.base import Basis
from oscmfh.report.statistics import MIN_QUERY_COUNT, find_highlighted_series, find_tested_series
from oscmfh.report.titles import (
    BASIS_MARKERS,
    format_dataset,
    format_list,
    format_metric,
    list_series_titles,
    substitute_greek_letters,
)
from oscmfh.retrieval.metrics import Metric

TIE_RULE_DESCRIPTIONS = {
    "order": "equal distances keep database order",
    "expected": "averaged over every order of equal distances",
}
BASELINES_NOTE = (
    "Floors are baselines that ignore the query. Random is the mean over all orders; query-blind is one "
    "fixed order, by the number of database items that share a label with each item."
)
FORGETTING_NOTE = (
    "Forgetting is a task's best score minus its last, averaged over every task but the last; lower is "
    "better. A growing database lowers scores too, so compare it with an offline fit."
)
SMALL_SAMPLES_NOTE = (
    f"Under tasks, a mean excludes a seed's task or round with fewer than {MIN_QUERY_COUNT} queries, or "
    "fewer than half of an equal share of the queries if that is lower."
)
_DATABASE_DESCRIPTIONS = {
    "learned": "the training pairs, with the codes that the method learned",
    "encoded": "encoded by the hash function of the other modality, from features alone",
    "same-modality": "encoded by the query's own hash function: image→image and text→text, not cross-modal",
}
_ORDER_DESCRIPTIONS = {
    "shuffled": "shuffled by the seed",
    "file": "in file order",
    "by-class": "sorted by class",
}
_INCOMPLETE_ROWS_NOTE = (
    "A direction scores only the queries and database rows that have its modalities. A method that does not "
    "accept incomplete rows trained on the complete pairs, and its hash functions encoded the other rows."
)


def list_protocol_notes(results: ResultSet) -> list[str]:
    """Return the notes that apply to every table and figure of a report."""
    first = results.sources[0]
    last_round = "the last round" if first.rounds[-1] == first.chunk_count else f"round {first.rounds[-1]}"
    notes = [
        *map(_describe_stream, results.sources),
        *_collect_notes(results, lambda source: [_describe_scaling(source)]),
        *(transform.note for source in results.sources for transform in source.scenario.transforms),
        *(
            _INCOMPLETE_ROWS_NOTE
            for source in results.sources
            if source.data.has_incomplete_rows or source.scenario.missing_modalities
        ),
        *([SMALL_SAMPLES_NOTE] if results.task_scores.queries.notna().any() else []),
        _describe_database(results),
        *list_refresh_notes(results),
        f"Final scores are after {last_round}; {TIE_RULE_DESCRIPTIONS[results.config.ties]}.",
        describe_seeds(results),
        *_collect_notes(results, _list_method_notes),
        *_list_qualifier_notes(results),
        *_collect_notes(results, lambda source: _list_collapse_notes(results, source)),
    ]
    if find_highlighted_series(results) and find_tested_series(results) is None:
        notes.append("To test `ours` against the others, name one of its rows, or let `select` choose one.")
    if not results.table_metrics:
        notes.append("Curves have no table: see the figures, and summary.csv for their points.")
    return list(dict.fromkeys(notes))


def describe_dataset(data: DatasetMetadata) -> str:
    title, description = format_dataset(data), data.description
    if data.is_papers:  # The sentence is pasted into other papers, where "the paper" would be ambiguous.
        description = description.replace("the paper's", "the OSCMFH paper's")
    if description.startswith(f"{title}, the "):
        return f"{title} has {description.removeprefix(f'{title}, ')}."
    return f"{'The data' if description.startswith(f'{title},') else title} is {description}."


def describe_metric(metric: Metric) -> str:
    title = format_metric(metric.name)
    if metric.description.startswith(f"{title} "):
        return f"{title} is taken{metric.description.removeprefix(title)}."
    return f"{title} stands for {metric.description}."


def describe_seeds(results: ResultSet) -> str:
    seeds = results.config.seeds
    if len(seeds) == 1:
        return f"There is one seed ({seeds[0]}), so there is no standard deviation."
    values = f"0–{len(seeds) - 1}" if seeds == list(range(len(seeds))) else ", ".join(map(str, seeds))
    statistic = "mean ± standard deviation" if results.config.report.spread else "mean"
    return f"Cells are the {statistic} of {len(seeds)} seeds ({values})."


def describe_superscripts(results: ResultSet) -> str:
    """Explain the superscript letters that follow method names in LaTeX tables and in figures."""
    bases = {spec.basis for spec in results.series}
    clauses = [
        f"{letter} marks a {word}" for basis, (word, letter) in BASIS_MARKERS.items() if basis in bases
    ]
    return f"{format_list(clauses)}, not the original." if clauses else ""


def list_refresh_notes(results: ResultSet) -> list[str]:
    """State which rows recompute the database codes of earlier rounds, and which have frozen codes."""
    titles = list_series_titles(results, is_short=True, is_family=True)
    refreshing = [
        title
        for title, spec in zip(titles, results.series, strict=True)
        if spec.refreshes_codes and spec.database == "learned" and not spec.frozen_codes
    ]
    notes = []
    if refreshing and any(source.rounds[-1] > 1 for source in results.sources):
        notes.append(f"Later rounds rewrite the database codes of earlier rows in {format_list(refreshing)}.")
    if any(spec.frozen_codes for spec in results.series):
        notes.append(
            "For a method marked frozen, a database row keeps the code from the round in which it arrived, "
            "and queries use the latest hash functions."
        )
    return notes


def list_timing_notes(results: ResultSet, times: pd.DataFrame) -> list[str]:
    """State how `times`, which are rows of `results.times`, were measured."""
    notes = []
    for source_index, rows in times.groupby("source"):
        manifest, labels = results.sources[source_index].manifest, rows["method"]
        specs = [spec for spec in manifest.rows if spec.label in set(labels)]
        hardware = manifest.hardware
        threads = f"{manifest.threads} thread{'s' if manifest.threads > 1 else ''}"
        # Manifests of format 1 lack this key. BLAS threads could be limited everywhere except on macOS.
        if not hardware.get("threads_held", hardware["system"] != "Darwin"):
            threads = "with as many threads as the BLAS library chose"
        has_cpu_times = rows.wall_seconds.notna().any()  # Up to oscmfh 0.2.0, `seconds` was wall-clock time.
        if not all(spec.codes for spec in specs):
            notes.append(
                f"Times are {'CPU' if has_cpu_times else 'wall-clock'} seconds to learn a chunk and compute "
                f"the hash functions: one run at a time, {threads}, compiled beforehand, nothing shared "
                f"between runs, on {hardware['machine']} ({hardware['processor']})."
            )
        totals = rows.groupby("method")[["seconds", "wall_seconds"]].sum()
        waiting_labels = totals.index[totals.wall_seconds > 2 * totals.seconds]
        if waiting := [spec.title for spec in specs if spec.is_users and spec.label in waiting_labels]:
            notes.append(
                f"CPU seconds are less than half of the wall-clock time of {format_list(waiting)}. They "
                "omit waiting, whether for a GPU, for a file or for a busy machine."
            )
        notes += [
            f"The seconds of {spec.title} are as its own program reported them, not measured here."
            for spec in specs
            if spec.codes
        ]
    return list(dict.fromkeys(notes))


def _collect_notes(results: ResultSet, list_notes: Callable[[ResultSource], list[str]]) -> list[str]:
    """Merge the notes of all sources. Append the dataset titles to a note that applies only to some."""
    datasets_by_note: dict[str, list[str]] = {}
    for source in results.sources:
        for note in list_notes(source):
            datasets_by_note.setdefault(note, []).append(format_dataset(source.data))
    all_datasets = {format_dataset(source.data) for source in results.sources}
    return [
        note if set(datasets) == all_datasets else f"{note.removesuffix('.')} (on {format_list(datasets)})."
        for note, datasets in datasets_by_note.items()
    ]


def _describe_stream(source: ResultSource) -> str:
    data, count = source.data, source.chunk_count
    chunks = f"{count} chunks of at most {data.chunk_size:,}" if count > 1 else "one chunk"
    note = (
        f"{describe_dataset(data)} It has {data.queries:,} queries and {data.train:,} training pairs, which "
        f"arrive in {chunks}, {_ORDER_DESCRIPTIONS[source.config.order]}."
    )
    if data.database:
        note += f" Its database has {data.database:,} rows."
    if data.has_incomplete_rows:
        note += " Some of its rows lack a modality."
    if data.has_seen_labels:
        note += " Training saw the file's other labels; relevance is judged by the true ones."
    return note


def _describe_scaling(source: ResultSource) -> str:
    note = (
        f"Feature scaling: {source.data.scaling}." if source.data.scaling else "The features are not scaled."
    )
    if exceptions := [
        f"{spec.family} ({spec.input_scale:g})" for spec in source.manifest.rows if spec.input_scale
    ]:
        note += (
            f" For {format_list(exceptions)}, out-of-range features are instead scaled to the RMS radius in "
            "parentheses, which their defaults assume."
        )
    return note


def _describe_database(results: ResultSet) -> str:
    modes = dict.fromkeys(spec.database for spec in results.series)
    descriptions = (f"{mode} ({_DATABASE_DESCRIPTIONS[mode]})" for mode in modes)
    note = f"The database is {format_list(descriptions, 'or')}."
    return note + (" These modes are never ranked against each other." if len(modes) > 1 else "")


def _list_method_notes(source: ResultSource) -> list[str]:
    manifest, config = source.manifest, source.config
    notes = [f"Methods ran in oscmfh {manifest.versions['oscmfh']}, with default parameters unless stated."]
    for spec in manifest.rows:
        fixed = {key: value for key, value in spec.changed.items() if key not in [*spec.swept, *spec.tuned]}
        if spec.codes:
            notes.append(f"The codes of {spec.title} were made by another program, and only scored here.")
        elif fixed:
            note = f"{spec.family} is {spec.name} with {format_settings(fixed)}."
            notes.append(substitute_greek_letters(note, fixed))
    if config.select and (tuned := [spec.title for spec in manifest.rows if spec.tuned]):
        notes.append(
            f"The settings of {format_list(tuned)} were chosen for each length by the mean "
            f"{format_metric(config.select)} on {config.validation:,} held-out training rows, then trained "
            "on all the training rows. The test queries were not used in the choice."
        )
    return notes


def _list_qualifier_notes(results: ResultSet) -> list[str]:
    bases = {spec.basis for spec in results.series}
    notes = [
        f"A method marked {word} is {Basis[basis].value}."
        for basis, (word, _) in BASIS_MARKERS.items()
        if basis in bases
    ]
    if any(spec.mode == "offline" for spec in results.series):
        notes.append("A method marked offline is a new model, fitted to all the chunks so far as one batch.")
    return notes


def _list_collapse_notes(results: ResultSet, source: ResultSource) -> list[str]:
    """Return, for each method with collapsed codes, the number of affected runs and one example."""
    config = source.config
    run_count = len(config.bits) * len(config.seeds) * len(config.modes)
    scenario = "" if source.scenario.is_default else f" with {source.scenario}"
    collapses = results.collapses[results.collapses.source == results.sources.index(source)]
    notes = []
    for _, rows in collapses.groupby("method", sort=False):
        count, first = len(rows.drop_duplicates(["mode", "bits", "seed"])), rows.iloc[0]
        notes.append(
            f"Collapsed codes: {results.series[first.series].title}, in {count} of {run_count} runs"
            f"{scenario} (at {first.bits} bits, seed {first.seed}, {first.note})."
        )
    return notes

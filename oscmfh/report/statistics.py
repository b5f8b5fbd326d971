"""Aggregation of per-seed scores into table cells: means, ranks, forgetting and pairwise comparisons."""

import numpy as np
import pandas as pd

from oscmfh.experiment.result_set import ResultSet, ResultSource
from oscmfh.methods.base import Basis
from oscmfh.report.published import PublishedReference, find_published_scores
from oscmfh.report.significance import apply_holm_correction, compute_paired_p_value, compute_welch_p_value
from oscmfh.utils.errors import make_unknown_name_error

CELL_KEYS = ["condition", "series", "bits", "direction", "metric"]
DECIMALS = 4
# With a standard deviation of 0.3 per query, the mean of fewer has a standard error above 0.06.
MIN_QUERY_COUNT = 20


def find_highlighted_series(results: ResultSet) -> list[int]:
    """Return the indices of the series that `report.ours` names by label, title or family."""
    name = next(filter(None, (source.config.report.ours for source in results.sources)), None)
    if name is None:
        return []
    indices = [
        index
        for index, spec in enumerate(results.series)
        if name.lower() in {spec.label.lower(), spec.title.lower(), spec.family.lower()}
    ]
    if not indices:
        raise make_unknown_name_error("method for `ours`", name, [spec.label for spec in results.series])
    return indices


def find_tested_series(results: ResultSet) -> int | None:
    """Return the series to test against the others, or None if `report.ours` is unset or names a sweep."""
    indices = find_highlighted_series(results)
    return indices[0] if len({results.series[index].label for index in indices}) == 1 else None


def summarize_scores(results: ResultSet, scores: pd.DataFrame, is_higher_better: bool = True) -> pd.DataFrame:
    """Return the `mean`, `std`, `seeds`, `database`, `best`, `second` and `p_value` of each cell.

    The cells of a column are ranked together if they have the same database mode, regardless of `group`.
    Means that are equal at `DECIMALS` digits have the same rank. `p_value` is set for the best cell, from
    Welch's test against the second.
    """
    cells = scores.groupby(CELL_KEYS, sort=False)["value"].agg(mean="mean", std="std", seeds="count")
    cells = cells.reset_index()
    cells["database"] = [results.series[series].database for series in cells.series]
    means, stds, seed_counts = (cells[column].to_numpy(float) for column in ("mean", "std", "seeds"))
    sort_keys = -means if is_higher_better else means
    rounded = np.array([round(mean, DECIMALS) for mean in means.tolist()])
    is_best, is_second = np.zeros((2, len(cells)), bool)
    p_values = np.full(len(cells), np.nan)
    for rows in cells.groupby(["condition", "bits", "direction", "metric", "database"]).indices.values():
        if len(rows) > 1:
            top_two = rows[np.argsort(sort_keys[rows], kind="stable")[:2]]
            is_best[rows] = rounded[rows] == rounded[top_two[0]]
            if len(rows) > 2:  # Of two rows, the second is also the worst.
                is_second[rows] = (rounded[rows] == rounded[top_two[1]]) & ~is_best[rows]
            p_values[top_two[0]] = compute_welch_p_value(means[top_two], stds[top_two], seed_counts[top_two])
    return cells.assign(best=is_best, p_value=p_values, second=is_second)


def add_published_scores(
    results: ResultSet, cells: pd.DataFrame, reference: PublishedReference
) -> pd.DataFrame:
    """Add each cell's `published` score, its `citation`, and `difference` = mean − published."""
    tables = {
        (source, metric.name): find_published_scores(source, metric.name, reference)
        for source in results.sources
        for metric in results.metrics
    }
    values, citations, is_stand_in = [], [], []
    for cell in cells.itertuples():
        spec = results.series[cell.series]
        table = tables[results.source_by_cell[cell.condition, cell.series, cell.bits], cell.metric]
        values.append(table.values.get((spec.label, spec.mode, cell.bits, cell.direction), np.nan))
        citations.append(table.citation)
        is_stand_in.append(spec.basis == Basis.STAND_IN.name)
    # A stand-in is a different method from the published one, so its difference is meaningless.
    differences = (cells["mean"] - np.array(values)).mask(np.array(is_stand_in, bool))
    return cells.assign(published=values, difference=differences, citation=citations)


def exclude_small_samples(results: ResultSet, scores: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows of `scores` or `task_scores` whose tasks have too few queries to enter a mean."""
    min_counts = {
        condition: min(MIN_QUERY_COUNT, source.data.queries / (2 * source.scenario.task_count))
        for condition, (source, *_) in enumerate(results.conditions)
        if source.scenario.task_count
    }
    return scores[~(scores.queries < scores.condition.map(min_counts))]


def average_over_rounds(scores: pd.DataFrame) -> pd.DataFrame:
    """Return each run's mean over rounds, for the runs that have every round that their seed scores."""
    round_counts = scores.groupby(["condition", "seed", "direction"])["round"].transform("nunique")
    keys = [*CELL_KEYS, "seed"]
    is_complete = scores.groupby(keys)["round"].transform("count") == round_counts
    return scores[is_complete & (round_counts > 1)].groupby(keys, sort=False)["value"].mean().reset_index()


def average_over_tasks(task_scores: pd.DataFrame) -> pd.DataFrame:
    """Return each run's mean over the tasks seen so far, for each value of `after`."""
    return task_scores.groupby([*CELL_KEYS, "seed", "after"], sort=False)["value"].mean().reset_index()


def get_last_task(task_scores: pd.DataFrame) -> pd.Series:
    """Return, for each row of `task_scores`, the number of the last task of its condition."""
    return task_scores.groupby("condition")["after"].transform("max")


def compute_forgetting(task_scores: pd.DataFrame) -> pd.DataFrame:
    """Return each run's mean of (maximum − final score) over the tasks with a final and an earlier score.

    That excludes the last task, external codes of the last round only, and a seed that has not finished the
    last task by the last scored round. Each would otherwise count as zero forgetting.
    """
    keys = [*CELL_KEYS, "seed", "task"]
    after = task_scores.groupby(keys)["after"]
    is_measured = (after.transform("count") > 1) & (after.transform("max") == get_last_task(task_scores))
    by_task = task_scores[is_measured].sort_values("after", kind="stable").groupby(keys, sort=False)["value"]
    return (by_task.max() - by_task.last()).groupby([*CELL_KEYS, "seed"], sort=False).mean().reset_index()


def compute_pairwise_comparisons(results: ResultSet) -> pd.DataFrame:
    """Test the `report.ours` series against each other series with the same database mode.

    Return `CELL_KEYS`, the mean `difference`, `p_value`, and `p_holm`, which is adjusted over all the tests
    of one metric. Seeds that failed for either series are excluded.
    """
    tested, rows = find_tested_series(results), []
    if tested is not None:
        scores, database = results.query_scores, results.series[tested].database
        others = [i for i, spec in enumerate(results.series) if i != tested and spec.database == database]
        keys = ["condition", "bits", "direction", "metric", "seed"]
        tested_scores = scores[scores.series == tested][[*keys, "value"]]
        pairs = scores[scores.series.isin(others)].merge(tested_scores, on=keys, suffixes=("", "_tested"))
        for cell, group in pairs.groupby(CELL_KEYS, sort=False):
            differences = list(map(np.subtract, group["value_tested"], group["value"], strict=True))
            seed_means = np.array([difference.mean() for difference in differences])
            is_paired_by_query = len(differences) == 1 or (
                _are_queries_shared(results.conditions[cell[0]][0]) and len(set(map(len, differences))) == 1
            )
            samples = np.array(differences) if is_paired_by_query else seed_means[:, None]
            rows.append((*cell, seed_means.mean(), compute_paired_p_value(samples)))
    tests = pd.DataFrame(rows, columns=[*CELL_KEYS, "difference", "p_value"])
    p_values = tests.groupby("metric")["p_value"]
    return tests.assign(p_holm=p_values.transform(lambda p: apply_holm_correction(p.to_numpy(float))))


def _are_queries_shared(source: ResultSource) -> bool:
    """Return whether every seed scores the same queries in the last scored round."""
    # Before the stream ends, only the queries of the started tasks are scored, and those depend on the seed.
    has_pending_tasks = bool(source.scenario.tasks) and source.rounds[-1] < source.chunk_count
    return source.scenario.split != "random" and not has_pending_tasks

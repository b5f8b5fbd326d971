"""`score_runs`: computing the scores of runs from their stored codes."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.run_result import RetrievalInputs, RunResult, RunScores, ScoreKey
from oscmfh.experiment.specs import Cell, ScoreRequests
from oscmfh.experiment.storage.manifest import Manifest
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.retrieval.baselines import compute_mean_baseline_scores
from oscmfh.retrieval.codes import unpack_bits
from oscmfh.retrieval.collapse import describe_collapse
from oscmfh.retrieval.evaluation import DIRECTIONS, TieRule, score_queries
from oscmfh.retrieval.ground_truth import LabelGroundTruth
from oscmfh.retrieval.metrics import Metric, parse_metrics


def score_runs(
    manifest: Manifest, store: RunStore, *, save: bool = True, include_query_scores: bool = False
) -> dict[Cell, RunScores]:
    """Return the scores that `manifest.config` requests, for each cell whose codes are in `store`.

    Args:
        manifest: The cells and their config.
        store: The runs. Scores that it already has are not computed again.
        save: Whether to add newly computed scores to `store`.
        include_query_scores: Whether to return `query_scores`, which only the paired tests need.
    """
    config, data = manifest.config, manifest.data
    external_labels = {spec.label for spec in manifest.rows if spec.codes}
    same_modality_labels = {spec.label for spec in manifest.rows if spec.database == "same-modality"}
    scores_by_cell = {}
    for scenario in config.scenario.scenarios:
        chunk_count = scenario.count_chunks(data.train, data.chunk_size)
        requests, rounds = build_score_requests(config, chunk_count), config.list_scored_rounds(chunk_count)
        # The scored rows differ by seed if the scenario selects them, or if the stream has not ended.
        do_labels_vary = rounds[-1] < chunk_count or any(each.selects_rows for each in scenario.transforms)
        baseline_seeds: set[int] = set()
        # The first run of a seed supplies its baselines, which should have the cross-modal masks.
        cells = [cell for cell in manifest.cells if cell.scenario == scenario]
        for cell in sorted(cells, key=lambda cell: cell.label in same_modality_labels):
            result = store.load_result(cell.key)
            if result is None or not result.rounds.issuperset(
                rounds[-1:] if cell.label in external_labels else rounds
            ):
                continue
            stored = store.load_scores(cell.key)
            scores = compute_scores(result, requests, cell.bits, stored)
            if save and _has_new_entries(scores, stored):
                with suppress(OSError):  # Saving only makes the next call faster.
                    store.save_scores(cell.key, _merge_scores(stored, scores))
            if config.floors and (seed := cell.seed if do_labels_vary else 0) not in baseline_seeds:
                baseline_seeds.add(seed)
                metrics = _exclude_curves(requests[config.ties, rounds[-1]])
                scores = replace(scores, baselines=_compute_baselines(result, rounds[-1], metrics, config))
            scores_by_cell[cell] = scores if include_query_scores else replace(scores, query_scores={})
    return scores_by_cell


def build_score_requests(config: Config, chunk_count: int) -> ScoreRequests:
    """Return the metrics of each scored round. With `rounds: all`, only the last has the slow curves."""
    metrics = parse_metrics(config.metrics)
    *early_rounds, last_round = config.list_scored_rounds(chunk_count)
    early_metrics = _exclude_curves(metrics) if config.rounds == "all" else metrics
    return {(config.ties, round_): early_metrics for round_ in early_rounds} | {
        (config.ties, last_round): metrics
    }


def compute_scores(
    result: RunResult, requests: ScoreRequests, bits: int, known: RunScores | None = None
) -> RunScores:
    """Return exactly the scores of `requests` and of the tasks so far, reusing those in `known`."""
    known, scores = known or RunScores(), RunScores()
    last_round = max(round_ for (_, round_), metrics in requests.items() if metrics)
    for (ties, round_, task), metrics in _list_evaluations(result, requests, last_round).items():
        per_query_metrics = _exclude_curves(metrics) if (round_, task) == (last_round, None) else []
        for direction in DIRECTIONS:
            keys: dict[Metric, ScoreKey] = {
                metric: (ties, round_, task, direction, metric.name) for metric in metrics
            }
            missing = [
                metric
                for metric, key in keys.items()
                if key not in (known.query_scores if metric in per_query_metrics else known.means)
            ]
            values = _score_direction(result, round_, task, direction, missing, ties) if missing else {}
            if missing and not values:  # There is no query, or no database row.
                continue
            for metric, key in keys.items():
                is_new = metric.name in values
                scores.means[key] = float(values[metric.name].mean()) if is_new else known.means[key]
                if metric in per_query_metrics:
                    scores.query_scores[key] = values[metric.name] if is_new else known.query_scores[key]
    is_known = last_round in known.collapses
    scores.collapses[last_round] = (
        known.collapses[last_round] if is_known else _list_collapses(result, last_round, bits)
    )
    return scores


def _list_evaluations(
    result: RunResult, requests: ScoreRequests, last_round: int
) -> dict[tuple[TieRule, int, int | None], list[Metric]]:
    """Return the metrics by (tie rule, round, task): `requests`, and each task so far at each task's end."""
    rounds = result.rounds
    evaluations: dict[tuple[TieRule, int, int | None], list[Metric]] = {}
    for (ties, round_), metrics in requests.items():
        if round_ in rounds:
            evaluations[ties, round_, None] = metrics
        if round_ == last_round:
            for finished_task, end in enumerate(result.task_ends):
                if end in rounds and end <= last_round:
                    evaluations |= {
                        (ties, end, task): _exclude_curves(metrics) for task in range(finished_task + 1)
                    }
    return evaluations


def _score_direction(
    result: RunResult, round_: int, task: int | None, direction: str, metrics: list[Metric], ties: TieRule
) -> dict[str, np.ndarray]:
    """Return the per-query scores by metric name, or an empty dict without queries or database rows."""
    inputs = result.get_retrieval_inputs(round_, direction, task)
    if inputs.is_empty:
        return {}
    ground_truth = _get_ground_truth(inputs, result.class_count)
    return score_queries(inputs.query_codes, inputs.database_codes, ground_truth, metrics, ties)


def _list_collapses(result: RunResult, round_: int, bits: int) -> list[str]:
    notes = []
    for direction, (modality, _) in DIRECTIONS.items():
        inputs = result.get_retrieval_inputs(round_, direction)
        for split, codes, labels in (
            (f"{modality} queries", inputs.query_codes, inputs.query_labels),
            ("database", inputs.database_codes, inputs.database_labels),
        ):
            collapses = describe_collapse(codes, bits, unpack_bits(labels, result.class_count))
            notes += [f"{split}: {note}" for note in collapses]
    return list(dict.fromkeys(notes))


def _compute_baselines(
    result: RunResult, round_: int, metrics: list[Metric], config: Config
) -> dict[tuple[str, str, str], float]:
    """Return `RunScores.baselines`. The direction is "" if both directions score the same rows."""
    has_masks = result.has_incomplete_rows
    baselines: dict[tuple[str, str, str], float] = {}
    for direction in DIRECTIONS if has_masks else ["i2t"]:
        inputs = result.get_retrieval_inputs(round_, direction)
        if inputs.is_empty:
            continue
        if config.ties == "expected" and (result.task_ends or config.order == "by-class"):
            # The query-blind ranking breaks ties by database order, which the runner has sorted.
            labels = np.random.default_rng(0).permutation(inputs.database_labels)
            inputs = inputs._replace(database_labels=labels)
        scores = compute_mean_baseline_scores(_get_ground_truth(inputs, result.class_count), metrics)
        for name, means in scores.items():
            baselines |= {(name, direction if has_masks else "", metric): means[metric] for metric in means}
    return baselines


def _get_ground_truth(inputs: RetrievalInputs, class_count: int) -> LabelGroundTruth:
    return _build_ground_truth(inputs.query_labels.tobytes(), inputs.database_labels.tobytes(), class_count)


@lru_cache(maxsize=len(DIRECTIONS))
def _build_ground_truth(query_labels: bytes, database_labels: bytes, class_count: int) -> LabelGroundTruth:
    """Consecutive runs usually have the same labels, so they share this object and its precomputation."""
    queries, database = (
        unpack_bits(np.frombuffer(labels, np.uint8).reshape(-1, -(-class_count // 8)), class_count)
        for labels in (query_labels, database_labels)
    )
    return LabelGroundTruth(queries, database)


def _exclude_curves(metrics: Iterable[Metric]) -> list[Metric]:
    return [metric for metric in metrics if metric.curve is None]


def _has_new_entries(scores: RunScores, stored: RunScores) -> bool:
    return not (
        scores.means.keys() <= stored.means.keys()
        and scores.query_scores.keys() <= stored.query_scores.keys()
    )


def _merge_scores(first: RunScores, second: RunScores) -> RunScores:
    return RunScores(
        first.means | second.means,
        first.query_scores | second.query_scores,
        first.collapses | second.collapses,
    )

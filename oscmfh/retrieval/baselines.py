"""Chance baselines: the scores of rankings that do not depend on the query."""

import numpy as np

from oscmfh.retrieval.evaluation import average_scores, score_queries, score_queries_by_tie_rule
from oscmfh.retrieval.ground_truth import GroundTruth, LabelGroundTruth
from oscmfh.retrieval.metrics import Metric
from oscmfh.retrieval.ranking import FullyTiedRankings


def compute_mean_baseline_scores(
    ground_truth: GroundTruth, metrics: list[Metric]
) -> dict[str, dict[str, float]]:
    """Return `compute_baseline_scores`, averaged over the queries."""
    return {
        name: average_scores(scores)
        for name, scores in compute_baseline_scores(ground_truth, metrics).items()
    }


def compute_baseline_scores(
    ground_truth: GroundTruth, metrics: list[Metric], self_match_indices: np.ndarray | None = None
) -> dict[str, dict[str, np.ndarray]]:
    """Return the per-query scores of each baseline, as `{baseline: {metric: scores}}`.

    "random" is the expected score over all permutations of the database. "query-blind" ranks items by
    popularity, and is omitted for a relevance matrix. Metrics that need Hamming distances are skipped.
    `self_match_indices[q]` is the database index to exclude for query q, or -1.
    """
    metrics = [metric for metric in metrics if not metric.needs_distances]
    if not metrics:
        return {}
    group_ids = ground_truth.query_group_ids, ground_truth.item_group_ids
    queries, items = (np.zeros((len(ids), 1), np.uint8) for ids in group_ids)  # Equal codes tie all items.
    tied_scores = score_queries_by_tie_rule(
        queries, items, ground_truth, metrics, ["expected"], self_match_indices, FullyTiedRankings
    )
    scores = {"random": tied_scores["expected"]}
    if isinstance(ground_truth, LabelGroundTruth):
        order = np.argsort(-ground_truth.compute_popularity(), kind="stable")
        if self_match_indices is not None:
            self_match_indices = np.where(self_match_indices >= 0, np.argsort(order)[self_match_indices], -1)
        permuted = ground_truth.permute_items(order)
        scores["query-blind"] = score_queries(queries, items, permuted, metrics, "order", self_match_indices)
    return scores

"""Scoring of query codes against database codes, in blocks of queries."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from oscmfh.data.alignment import align_columns, align_rows, get_headings
from oscmfh.data.features import Modality, iter_row_blocks
from oscmfh.data.labels import align_labels, as_labels, is_sorted_by_class
from oscmfh.retrieval.codes import group_rows, reject_unpacked_codes, to_uint64_words, validate_packed_codes
from oscmfh.retrieval.ground_truth import GroundTruth, LabelGroundTruth
from oscmfh.retrieval.metrics import Metric, parse_metrics
from oscmfh.retrieval.ranking import Database, FullyTiedRankings, Rankings
from oscmfh.utils.errors import InputError, make_unknown_name_error

type TieRule = Literal["order", "expected"]

TIE_RULES: tuple[TieRule, ...] = get_args(TieRule.__value__)
# The query modality and the database modality of each retrieval direction.
DIRECTIONS: dict[str, tuple[Modality, Modality]] = {"i2t": ("image", "text"), "t2i": ("text", "image")}
DEFAULT_METRICS = ("map@100", "map", "ndcg@100")
# The approximate size of the largest array of one query block. No queries × database matrix is allocated.
_BLOCK_ELEMENTS = 1 << 19


def evaluate(
    query_codes: ArrayLike,
    database_codes: ArrayLike,
    query_labels: ArrayLike | Iterable[object],
    database_labels: ArrayLike | Iterable[object],
    metrics: str | Iterable[str] = DEFAULT_METRICS,
    ties: TieRule = "order",
    *,
    packed: bool = False,
) -> dict[str, float]:
    """Rank the database by Hamming distance for each query, and return each metric's mean by name.

    An item is relevant if it shares a label with the query. Data frames of codes and labels are joined by id.

    Args:
        query_codes: Packed uint8 rows, such as the result of `np.packbits(values > 0, axis=1)`.
        database_codes: Packed uint8 rows of the same length.
        query_labels: One class id or name per row, one set of them per row, or a 0/1 matrix.
        database_labels: The database's labels, in the same form.
        metrics: One or more metric names, such as "map@100". docs/metrics.md lists them.
        ties: "order" breaks ties by database order; "expected" averages over all orders of tied items.
            Use "expected" if the database is sorted by class.
        packed: Whether to accept codes whose bytes take only two values. By default they are rejected,
            because they appear to be unpacked.

    >>> codes = np.zeros((4, 1), dtype=np.uint8)
    >>> evaluate(codes[:1], codes, ["cat"], ["cat", "cat", "dog", "dog"], "map")
    {'map': 1.0}
    >>> round(evaluate(codes[:1], codes, ["cat"], ["cat", "cat", "dog", "dog"], "map", "expected")["map"], 4)
    0.6806
    """
    if ties not in TIE_RULES:
        raise make_unknown_name_error("tie rule", ties, TIE_RULES)
    query_codes, query_labels = align_rows(query_codes=query_codes, query_labels=query_labels)
    database_codes, database_labels = align_rows(
        database_codes=database_codes, database_labels=database_labels
    )
    query_codes = align_columns(query_codes, get_headings(database_codes), "query_codes")
    codes = validate_packed_codes(query_codes, database_codes)
    labels = align_labels(as_labels(query_labels), as_labels(database_labels))
    for split, split_codes, split_labels in zip(("query", "database"), codes, labels, strict=True):
        if len(split_codes) != len(split_labels) or not split_labels.size:
            raise InputError(
                f"got {len(split_codes):,} {split} codes and {len(split_labels):,} rows of {split} labels "
                f"with {split_labels.shape[1]:,} classes; the counts must be equal and positive"
            )
    if not packed:
        reject_unpacked_codes(*codes)
    check_labels_in_common(*labels)
    parsed_metrics = parse_metrics(metrics, 8 * codes[0].shape[1])
    return average_scores(score_queries(*codes, LabelGroundTruth(*labels), parsed_metrics, ties))


def choose_tie_rule(database_labels: np.ndarray) -> TieRule:
    """Return the default rule: "order", the field's convention, unless it would favour the first classes."""
    return "expected" if is_sorted_by_class(database_labels) else "order"


def check_labels_in_common(query_labels: np.ndarray, database_labels: np.ndarray) -> None:
    """Raise an InputError if no query has a relevant item under these 0/1 label matrices."""
    if not (query_labels.any(axis=0) & database_labels.any(axis=0)).any():
        raise InputError("no query shares a label with the database; use the same class names or ids in both")


def average_scores(scores: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: float(values.mean()) for name, values in scores.items()}


def score_queries(
    query_codes: np.ndarray,
    database_codes: np.ndarray,
    ground_truth: GroundTruth,
    metrics: list[Metric],
    ties: TieRule,
    self_match_indices: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Return each metric's per-query scores. Query q excludes item `self_match_indices[q]` unless -1."""
    return score_queries_by_tie_rule(
        query_codes, database_codes, ground_truth, metrics, [ties], self_match_indices
    )[ties]


def score_queries_by_tie_rule(
    query_codes: np.ndarray,
    database_codes: np.ndarray,
    ground_truth: GroundTruth,
    metrics: list[Metric],
    tie_rules: Sequence[TieRule],
    self_match_indices: np.ndarray | None = None,
    rankings_class: type[Rankings] = Rankings,
) -> dict[TieRule, dict[str, np.ndarray]]:
    """Return `score_queries` for each of `tie_rules`, from one `rankings_class` instance per query block."""
    query_words, database_words = to_uint64_words(query_codes), to_uint64_words(database_codes)
    self_matches = np.full(len(query_words), -1, np.int64)
    if self_match_indices is not None:
        self_matches[:] = self_match_indices
    if len(database_words) == 1 and self_matches.max() >= 0:
        raise InputError("the database has 1 item, which is an excluded self-match; at least 2 are required")
    relevant_counts = ground_truth.count_relevant(self_matches)
    # Queries with the same code, ground truth and self-match are scored once.
    unique_queries, inverse = group_rows(
        np.column_stack([query_words, ground_truth.query_group_ids, self_matches.view(np.uint64)])
    )
    depth = max(metric.depth for metric in metrics)
    database = Database(database_words, ground_truth, depth, len(unique_queries))
    # Queries of one group have equal relevant counts, so adjacent ones need no padding.
    order = np.argsort(ground_truth.query_group_ids[unique_queries], kind="stable")
    scores = {rule: {metric.name: np.empty(len(unique_queries)) for metric in metrics} for rule in tie_rules}
    # Metrics that read only the top of a ranking use much larger blocks than those that read all of it.
    tasks_by_block_size = defaultdict(list)
    # Curves come first, so that other metrics reuse the `hit_ranks` that they cache.
    for rule, metric in product(tie_rules, sorted(metrics, key=lambda metric: metric.curve is None)):
        tasks_by_block_size[_choose_block_size(rankings_class, database, metric, rule)].append((rule, metric))
    for (block_size, tasks), has_self_match in product(tasks_by_block_size.items(), (False, True)):
        selected = order[(self_matches[unique_queries[order]] >= 0) == has_self_match]
        for block in iter_row_blocks(len(selected), block_size):
            queries = unique_queries[selected[block]]
            excluded = self_matches[queries] if has_self_match else None
            rankings = rankings_class(
                query_words[queries], queries, relevant_counts[queries], database, excluded
            )
            for rule, metric in tasks:
                score = metric.compute_ordered_scores if rule == "order" else metric.score_expected
                scores[rule][metric.name][selected[block]] = score(rankings)
    return {rule: {name: values[inverse] for name, values in scores[rule].items()} for rule in scores}


def _choose_block_size(
    rankings_class: type[Rankings], database: Database, metric: Metric, rule: TieRule
) -> int:
    """Return the number of queries per block, from the largest array that one query needs."""
    if rankings_class is FullyTiedRankings or (rule == "order" and metric.depth):
        element_count = min(database.depth, database.item_count)
    else:  # The distances take a byte per item, and the gains a float per group of the ground truth.
        element_count = max(database.item_count // 4, len(database.ground_truth.item_group_sizes))
    return max(1, _BLOCK_ELEMENTS // max(element_count, database.max_distance))

"""Scores of codes from an external program, with notes and warnings on their interpretation."""

from dataclasses import dataclass, field

import numpy as np

from oscmfh.data.features import MODALITIES
from oscmfh.io.code_files import DIRECTIONS, ExternalCodes
from oscmfh.io.layout.names import Role
from oscmfh.retrieval.baselines import compute_baseline_scores
from oscmfh.retrieval.codes import group_rows, pack_bits, to_uint64_words
from oscmfh.retrieval.collapse import describe_collapse
from oscmfh.retrieval.evaluation import (
    TieRule,
    average_scores,
    choose_tie_rule,
    score_queries,
    score_queries_by_tie_rule,
)
from oscmfh.retrieval.ground_truth import GroundTruth, LabelGroundTruth, MatrixGroundTruth
from oscmfh.retrieval.metrics import Metric
from oscmfh.utils.errors import InputError, add_error_context

# {direction or baseline: {metric: mean over queries}}
type MeanScores = dict[str, dict[str, float]]

# The tie-aware score is reported too if it differs from the score by more than this.
MIN_TIE_EFFECT = 0.002
# Self-matches that change a score by more than this must be kept or excluded explicitly.
_MAX_SELF_MATCH_EFFECT = 0.002


@dataclass(frozen=True)
class ExternalScores:
    """`tie_aware_scores` has only the values that differ from `scores` by more than `MIN_TIE_EFFECT`."""

    ties: TieRule
    scores: MeanScores = field(default_factory=dict)
    tie_aware_scores: MeanScores = field(default_factory=dict)
    baselines: MeanScores = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def score_external_codes(
    external: ExternalCodes,
    metrics: list[Metric],
    ties: TieRule | None,
    exclude_self_matches: bool | None = None,
    exclude_empty_queries: bool = False,
    include_baselines: bool = True,
) -> ExternalScores:
    """Score each direction of `external`.

    Args:
        ties: The tie rule, or None for `choose_tie_rule`'s.
        exclude_self_matches: Whether to exclude each query's own database row from its ranking. If it is
            None, self-matches that change a score raise an InputError.
        exclude_empty_queries: Whether to exclude the queries that have no relevant item from the means.
        include_baselines: Whether to score the query-independent baselines too.
    """
    ground_truth: GroundTruth
    if external.relevance is None:
        item_labels = external.labels["database"]
        ground_truth = LabelGroundTruth(external.labels["query"], item_labels)
    else:
        item_labels = external.relevance.T > 0  # A query's relevant items act as a class.
        ground_truth = MatrixGroundTruth(external.relevance)
    result = ExternalScores(
        ties or choose_tie_rule(item_labels), warnings=[*external.notes, *_list_collapse_warnings(external)]
    )
    if ties is None and result.ties == "expected":
        result.notes.append(
            "The database is sorted by class, so ties are averaged; --ties order keeps its order"
        )
    if ground_truth.count_relevant().min() == len(ground_truth.item_group_ids):
        result.warnings.append(
            "every item is relevant to every query, so any codes have a precision and mAP of 1"
        )
    self_matches = _resolve_self_matches(external, exclude_self_matches, ground_truth, metrics, result)
    query_mask = _select_queries(ground_truth.count_relevant(self_matches), exclude_empty_queries, result)

    def compute_means(query_scores: dict[str, np.ndarray]) -> dict[str, float]:
        return {metric: float(values[query_mask].mean()) for metric, values in query_scores.items()}

    rules: list[TieRule] = ["order", "expected"] if result.ties == "order" else ["expected"]
    for direction in external.directions:
        queries, database = (external.codes[role] for role in DIRECTIONS[direction])
        by_rule = score_queries_by_tie_rule(queries, database, ground_truth, metrics, rules, self_matches)
        scores = result.scores[direction] = compute_means(by_rule[result.ties])
        result.tie_aware_scores[direction] = {
            metric: value
            for metric, value in compute_means(by_rule["expected"]).items()
            if abs(value - scores[metric]) > MIN_TIE_EFFECT
        }
    if include_baselines:
        for name, query_scores in compute_baseline_scores(ground_truth, metrics, self_matches).items():
            result.baselines[name] = compute_means(query_scores)
    return result


def _select_queries(relevant_counts: np.ndarray, exclude_empty: bool, result: ExternalScores) -> np.ndarray:
    """Return the mask of the queries to average over. Report the empty queries in `result`."""
    has_relevant = relevant_counts > 0
    if not has_relevant.any():
        raise InputError("no query has a relevant item other than itself; check the labels")
    if has_relevant.all():
        return has_relevant
    message = f"{np.count_nonzero(~has_relevant):,} of {len(has_relevant):,} queries have no relevant item"
    if exclude_empty:
        result.notes.append(f"{message}, and are excluded")
        return has_relevant
    result.warnings.append(f"{message}, and score 0; --leave-out-empty excludes them")
    return np.ones_like(has_relevant)


def _resolve_self_matches(
    external: ExternalCodes,
    exclude: bool | None,
    ground_truth: GroundTruth,
    metrics: list[Metric],
    result: ExternalScores,
) -> np.ndarray | None:
    """Return the database index to exclude for each query, or None. Report the matches in `result`."""
    explicit_indices = external.self_match_indices
    indices = _detect_self_matches(external) if explicit_indices is None else explicit_indices
    match_count = np.count_nonzero(indices >= 0)
    message = f"{match_count:,} of {len(indices):,} queries are also in the database"
    if exclude is False and explicit_indices is not None:
        raise InputError("--own-rows excludes the rows that --keep-self keeps; pass only one of them")
    if not exclude and explicit_indices is None:
        if match_count:
            message += ", according to their codes and labels"
            if exclude is None:
                with add_error_context(message):
                    _check_self_match_effect(external, indices, ground_truth, metrics, result.ties)
            result.notes.append(f"{message}, and each is ranked with its own row")
        return None
    if not match_count:
        raise InputError(
            "--leave-out-self: the codes do not identify the database rows of the queries; "
            "specify them with --own-rows ARRAY, or with a range such as --own-rows 'first 2000'"
        )
    result.notes.append(f"{message}, and each is ranked without its own row")
    return indices


def _check_self_match_effect(
    external: ExternalCodes,
    indices: np.ndarray,
    ground_truth: GroundTruth,
    metrics: list[Metric],
    ties: TieRule,
) -> None:
    """Raise an InputError if excluding the database rows `indices` changes a score."""
    for direction in external.directions:
        queries, database = (external.codes[role] for role in DIRECTIONS[direction])
        included, excluded = (
            average_scores(score_queries(queries, database, ground_truth, metrics, ties, rows))
            for rows in (None, indices)
        )
        for metric, score in included.items():
            if abs(score - excluded[metric]) > _MAX_SELF_MATCH_EFFECT:
                raise InputError(
                    f"{direction} {metric} is {score:.4f} with each query's own row, and "
                    f"{excluded[metric]:.4f} without it; pass --keep-self or --leave-out-self"
                )


def _detect_self_matches(external: ExternalCodes) -> np.ndarray:
    """Return each query's database index, or -1. Matches that could be coincidental are ignored."""
    query_count = len(external.codes[DIRECTIONS[external.directions[0]][0]])
    no_matches = np.full(query_count, -1)
    role_pairs = [(Role("query", modality), Role("database", modality)) for modality in MODALITIES]
    columns = [
        np.vstack([external.codes[role] for role in roles])
        for roles in role_pairs
        if all(role in external.codes for role in roles)
    ]
    if not columns:
        return no_matches
    if external.labels:
        columns.append(np.vstack([pack_bits(external.labels[split]) for split in ("query", "database")]))
    group_ids = group_rows(to_uint64_words(np.hstack(columns)))[1]
    query_groups, item_groups = group_ids[:query_count], group_ids[query_count:]
    groups, first_indices = np.unique(item_groups, return_index=True)
    index_by_group = np.full(group_ids.max() + 1, -1)
    index_by_group[groups] = first_indices
    indices: np.ndarray = index_by_group[query_groups]
    if query_count > 1 and indices.min() >= 0:
        starts = _find_subarray(query_groups, item_groups)
        if len(starts) == 1:
            return np.arange(starts[0], starts[0] + query_count)
    duplicate_fraction = np.mean(np.bincount(item_groups)[item_groups] > 1)
    return indices if np.mean(indices >= 0) > 4 * duplicate_fraction else no_matches


def _find_subarray(subarray: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the start index of each occurrence of `subarray` in `values`."""
    starts = np.arange(len(values) - len(subarray) + 1)
    for offset, value in enumerate(subarray):
        starts = starts[values[starts + offset] == value]
    return starts


def _list_collapse_warnings(external: ExternalCodes) -> list[str]:
    warnings = []
    for role, codes in external.codes.items():
        labels = external.labels.get(role.split, np.ones((len(codes), 1), np.uint8))
        notes = describe_collapse(codes, external.bits, labels)
        warnings += [f"the {role.split} {role.content} codes have collapsed: {note}" for note in notes]
    return warnings

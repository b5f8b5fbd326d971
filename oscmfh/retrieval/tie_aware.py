"""Exact expectations over all orders of tied items (He, Cakir, Bargal and Sclaroff, CVPR 2018).

All orders within a tie group are equally likely, so the positions of its relevant items (hits) follow
hypergeometric distributions. Every result has one row per query.
"""

import numpy as np

from oscmfh.retrieval.ranking import Rankings
from oscmfh.utils.jit import compiled


def divide_by_count(numerator: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """Return numerator / count, where a count of 0 is treated as 1."""
    quotient: np.ndarray = numerator / np.maximum(count, 1)
    return quotient


def compute_hit_probability(rankings: Rankings, k: int) -> np.ndarray:
    """Return the probability that the top `k` contain at least one hit."""
    groups, log_factorials = rankings.tie_groups, rankings.database.log_factorials
    draw_counts = groups.count_in_top(k)
    log_p_no_hit = _compute_log_binomial(
        log_factorials, groups.item_counts - groups.hit_counts, draw_counts
    ) - _compute_log_binomial(log_factorials, groups.item_counts, draw_counts)
    probability: np.ndarray = 1 - np.exp(log_p_no_hit.sum(axis=1))
    return probability


def compute_mean_precision_in_top(rankings: Rankings, k: int) -> np.ndarray:
    """Return the expected mean precision at the hits in the top `k`.

    The divisor is random too, so this sums over the number of hits drawn from the tie group at rank `k`.
    """
    groups, log_factorials = rankings.tie_groups, rankings.database.log_factorials
    k = min(k, rankings.length)
    boundary = np.argmax(groups.items_before + groups.item_counts >= k, axis=1)[:, None]
    item_count, hit_count, items_before, hits_before = (
        np.take_along_axis(counts, boundary, axis=1)
        for counts in (groups.item_counts, groups.hit_counts, groups.items_before, groups.hits_before)
    )
    is_before = np.arange(groups.item_counts.shape[1]) < boundary
    sums_before = sum_precisions_by_group(rankings, np.where(is_before, groups.item_counts, 0)).sum(axis=1)
    draw_count = k - items_before
    drawn_hits = np.arange(np.minimum(draw_count, hit_count).max() + 1)
    probabilities = np.exp(
        _compute_log_binomial(log_factorials, hit_count, drawn_hits)
        + _compute_log_binomial(log_factorials, item_count - hit_count, draw_count - drawn_hits)
        - _compute_log_binomial(log_factorials, item_count, draw_count)
    )
    sums_within = _sum_prefix_precisions(
        rankings, items_before, hits_before, draw_count, drawn_hits, draw_count
    )
    means = divide_by_count(sums_before[:, None] + sums_within, hits_before + drawn_hits)
    expectation: np.ndarray = (probabilities * means).sum(axis=1)
    return expectation


def sum_precisions_at_first_hits(rankings: Rankings, hit_count: int) -> np.ndarray:
    """Return the expected sum of the precisions at the first `hit_count` hits, at any rank."""
    groups = rankings.tie_groups
    is_complete = groups.hits_before + groups.hit_counts <= hit_count
    group_sums = sum_precisions_by_group(rankings, np.where(is_complete, groups.item_counts, 0))
    first_hits = np.where(is_complete, groups.hit_counts, 0).sum(axis=1) + 1
    sums = sum_precisions_at_hits(rankings, first_hits, np.minimum(rankings.relevant_counts, hit_count))
    sums += group_sums.sum(axis=1)
    return sums


def sum_precisions_at_hits(rankings: Rankings, first_hits: np.ndarray, last_hits: np.ndarray) -> np.ndarray:
    """Return the expected sum of the precisions at hits `first_hits[q]` to `last_hits[q]`, counted from 1."""
    groups, sums = rankings.tie_groups, np.zeros(len(first_hits))
    counts = np.ascontiguousarray(groups.item_counts), np.ascontiguousarray(groups.hit_counts)
    _add_precisions(*counts, first_hits, last_hits, sums)
    return sums


@compiled
def _add_precisions(
    item_counts: np.ndarray,
    hit_counts: np.ndarray,
    first_hits: np.ndarray,
    last_hits: np.ndarray,
    sums: np.ndarray,
) -> None:
    for q in range(len(sums)):
        items_before = hits_before = 0
        for distance in range(item_counts.shape[1]):
            item_count, hit_count = item_counts[q, distance], hit_counts[q, distance]
            last_hit = min(last_hits[q], hits_before + hit_count)
            for hit in range(max(first_hits[q], hits_before + 1), last_hit + 1):
                earlier, later = hit - hits_before - 1, hits_before + hit_count - hit
                min_rank = items_before + earlier + 1
                sums[q] += hit * _compute_reciprocal_rank(min_rank, item_count - hit_count, earlier, later)
            items_before += item_count
            hits_before += hit_count


@compiled
def _compute_reciprocal_rank(min_rank: int, miss_count: int, earlier: int, later: int) -> float:
    """Return E[1 / rank] of a hit whose tie group has `earlier` and `later` hits and `miss_count` misses.

    The probability that m misses precede it is proportional to C(earlier + m, m) · C(later + miss_count − m,
    later). The sum runs outwards from the mean, by ratios of adjacent terms, until the terms are negligible.
    """
    mean = miss_count * (earlier + 1) // (earlier + later + 2)
    weight_sum, total = 1.0, 1 / (min_rank + mean)
    for step in (1, -1):
        m, weight = mean, 1.0
        while 0 <= m + step <= miss_count and weight > 1e-16:
            upper = max(m, m + step)
            numerator = (earlier + upper) * (miss_count - upper + 1)
            denominator = upper * (later + miss_count - upper + 1)
            weight *= numerator / denominator if step > 0 else denominator / numerator
            m += step
            weight_sum += weight
            total += weight / (min_rank + m)
    return total / weight_sum


def sum_precisions_by_group(rankings: Rankings, prefix_lengths: np.ndarray) -> np.ndarray:
    """Return, per tie group, the expected sum of the precisions at the hits in its first `prefix_lengths`."""
    groups = rankings.tie_groups
    counts = groups.items_before, groups.hits_before, groups.item_counts, groups.hit_counts
    return _sum_prefix_precisions(rankings, *counts, prefix_lengths)


def _sum_prefix_precisions(
    rankings: Rankings,
    items_before: np.ndarray,
    hits_before: np.ndarray,
    item_counts: np.ndarray,
    hit_counts: np.ndarray,
    prefix_lengths: np.ndarray,
) -> np.ndarray:
    """Return Σ P(hit) · (hits_before + 1 + (t − 1) · slope) / (items_before + t) over t ≤ prefix length."""
    harmonic_numbers = rankings.database.harmonic_numbers
    slope = divide_by_count(hit_counts - 1, item_counts - 1)
    reciprocal_sums = harmonic_numbers[items_before + prefix_lengths] - harmonic_numbers[items_before]
    sums: np.ndarray = divide_by_count(hit_counts, item_counts) * (
        slope * prefix_lengths + (hits_before + 1 - slope * (items_before + 1)) * reciprocal_sums
    )
    return sums


def _compute_log_binomial(log_factorials: np.ndarray, n: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Return log C(n, k), which is −∞ unless 0 ≤ k ≤ n."""
    clipped = np.clip(k, 0, n)
    return np.where(
        clipped == k, log_factorials[n] - log_factorials[clipped] - log_factorials[n - clipped], -np.inf
    )

"""Portable kernels that derive histograms and ranks from distances by counting, without a comparison sort.

`distances` is queries × items, and `relevance` has one bitmap of uint64 words per query. A packed counter is
hits << 32 | items, so one addition updates both counts.
"""

import numpy as np

from oscmfh.utils.jit import compiled, popcount

_HIT_SHIFT, _ONE = np.uint64(32), np.uint64(1)
_ITEM_MASK = np.uint64(0xFFFFFFFF)
# The counters of this many items stay in the L1 cache until their ranks are stored.
_BUFFER_SIZE = 1024


def count_by_distance(distances: np.ndarray, relevance: np.ndarray, bin_count: int) -> list[np.ndarray]:
    """Return the item counts and the hit counts, each as queries × `bin_count` distances."""
    counters = np.zeros((len(distances), bin_count), np.uint64)
    _count_items(distances, _unpack_relevance(relevance), counters)
    return [(counters & _ITEM_MASK).astype(np.int64), (counters >> _HIT_SHIFT).astype(np.int64)]


def rank_hits(
    distances: np.ndarray,
    relevance: np.ndarray,
    items_before: np.ndarray,
    hits_before: np.ndarray,
    max_hits: int,
) -> np.ndarray:
    """Return an array whose entry [q, n] is the 1-based rank of the n-th relevant item of query q.

    `items_before` and `hits_before` are the exclusive prefix sums of the histograms. An item that is not
    relevant may have the distance that follows their last column.
    """
    counters = np.pad(hits_before << 32 | items_before, [(0, 0), (0, 1)]).astype(np.uint64)
    ranks = np.empty((len(distances), 1 + max_hits), np.int32)
    _fill_ranks(distances, _unpack_relevance(relevance), counters, np.empty(_BUFFER_SIZE, np.uint64), ranks)
    return ranks


def _unpack_relevance(relevance: np.ndarray) -> np.ndarray:
    return np.unpackbits(relevance.view(np.uint8), axis=1, bitorder="little")


@compiled
def _count_items(distances: np.ndarray, is_hit: np.ndarray, counters: np.ndarray) -> None:
    for q in range(len(distances)):
        for item in range(distances.shape[1]):
            counters[q, distances[q, item]] += np.uint64(is_hit[q, item]) << _HIT_SHIFT | _ONE


@compiled
def _fill_ranks(
    distances: np.ndarray, is_hit: np.ndarray, counters: np.ndarray, buffer: np.ndarray, ranks: np.ndarray
) -> None:
    """Scan the items in database order without a branch: each counter is buffered, and retained at hits."""
    for q in range(len(distances)):
        query_counters, query_ranks = counters[q], ranks[q]
        for start in range(0, distances.shape[1], len(buffer)):
            block_distances, block_hits = distances[q, start : start + len(buffer)], is_hit[q, start:]
            size = np.uint64(0)
            for item in range(len(block_distances)):
                distance, hit = block_distances[item], np.uint64(block_hits[item])
                counter = query_counters[distance] + (hit << _HIT_SHIFT | _ONE)
                query_counters[distance] = buffer[size] = counter
                size += hit
            for counter in buffer[:size]:
                query_ranks[counter >> _HIT_SHIFT] = counter & _ITEM_MASK


@compiled
def add_gains(
    distances: np.ndarray,
    limits: np.ndarray,
    group_gains: np.ndarray,
    group_ids: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Add each item's gain to `gains[q, distance]` if its distance from query q is below `limits[q]`."""
    for q in range(len(distances)):
        limit = limits[q]
        for item in range(len(group_ids)):
            if distances[q, item] < limit:
                gains[q, distances[q, item]] += group_gains[q, group_ids[item]]


@compiled
def count_groups_by_distance(
    queries: np.ndarray,
    group_gains: np.ndarray,
    word_major_codes: np.ndarray,
    gain_columns: np.ndarray,
    sizes: np.ndarray,
    item_counts: np.ndarray,
    hit_counts: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Add groups of duplicate items to the last three arguments, which are queries × distances."""
    for q in range(len(queries)):
        for group in range(len(sizes)):
            distance, gain = 0, group_gains[q, gain_columns[group]]
            for word in range(len(word_major_codes)):
                distance += popcount(queries[q, word] ^ word_major_codes[word, group])
            item_counts[q, distance] += sizes[group]
            hit_counts[q, distance] += sizes[group] * (gain > 0)
            gains[q, distance] += sizes[group] * gain


@compiled(fastmath={"reassoc"})
def sum_precisions(ranks: np.ndarray, hit_count: int) -> float:
    """Return Σ n / ranks[n], over n from 1 to `hit_count`."""
    # Division is the bottleneck, so the fractions n / a and (n + half) / b share one.
    half = hit_count // 2
    total = hit_count / ranks[hit_count] if hit_count % 2 else 0.0
    first_ranks, second_ranks = ranks[1:], ranks[1 + half :]
    for index in range(half):
        # AVX2 has a vector conversion to float64 from int32, but none from int64.
        n, a, b = np.float64(np.int32(index + 1)), float(first_ranks[index]), float(second_ranks[index])
        total += (n * b + (n + half) * a) / (a * b)
    return total

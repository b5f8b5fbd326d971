"""Lazily computed statistics of the Hamming rankings of a block of queries, for the metrics to read."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oscmfh.retrieval import bit_extraction, counting
from oscmfh.retrieval.codes import group_rows, to_word_major
from oscmfh.retrieval.distances import SlicedCodes, compute_distance_planes, slice_codes, unpack_distances
from oscmfh.retrieval.ground_truth import GroundTruth
from oscmfh.retrieval.search import Searcher

# Adding a group of duplicate items to a histogram costs about as much as adding this many single items.
_GROUP_COST_IN_ITEMS = 4
# For longer codes, `counting.rank_hits` is faster than `bit_extraction.rank_hits`.
_MAX_BITS_FOR_EXTRACTION = 512


class DuplicateGroups(NamedTuple):
    """The groups of items that have the same code and the same group in the ground truth."""

    word_major_codes: np.ndarray
    gain_columns: np.ndarray
    sizes: np.ndarray


class Database:
    """Database codes as rows of uint64 words, their ground truth, and data that all query blocks share.

    `depth` is the largest `Metric.depth`, and `query_count` is the expected total number of queries.
    """

    def __init__(self, codes: np.ndarray, ground_truth: GroundTruth, depth: int, query_count: int) -> None:
        self.codes, self.ground_truth = codes, ground_truth
        self.item_count, self.depth = len(codes), depth
        self.max_distance: int = 64 * codes.shape[1]
        self.can_extract_bits = (
            bit_extraction.is_supported() and self.max_distance <= _MAX_BITS_FOR_EXTRACTION
        )
        self._query_count = query_count

    @cached_property
    def searcher(self) -> Searcher:
        """A searcher for `depth` + 1 results, since one of them may be an excluded self-match."""
        return Searcher(self.codes, self.depth + 1, self._query_count)

    @cached_property
    def sliced_codes(self) -> SlicedCodes:
        return slice_codes(self.codes.T)

    @cached_property
    def duplicate_groups(self) -> DuplicateGroups | None:
        """The groups of duplicate items, or None if there are too many for grouping to save time."""
        gain_columns = self.ground_truth.item_group_ids
        first_indices, group_ids = group_rows(np.column_stack([self.codes, gain_columns]))
        if len(first_indices) * _GROUP_COST_IN_ITEMS > self.item_count:
            return None
        codes = to_word_major(self.codes[first_indices])
        return DuplicateGroups(codes, gain_columns[first_indices], np.bincount(group_ids))

    @cached_property
    def harmonic_numbers(self) -> np.ndarray:
        """1 + 1/2 + … + 1/n, for n from 0 to `item_count`."""
        return np.concatenate([[0], np.cumsum(1 / np.arange(1, self.item_count + 1))])

    @cached_property
    def log_factorials(self) -> np.ndarray:
        """log n!, for n from 0 to `item_count`."""
        from scipy.special import gammaln

        return np.asarray(gammaln(np.arange(self.item_count + 1) + 1))


@dataclass(frozen=True)
class TieGroups:
    """The number of items, and of relevant items (hits), at each distance, as queries × distances."""

    item_counts: np.ndarray
    hit_counts: np.ndarray

    @cached_property
    def items_before(self) -> np.ndarray:
        """The number of items at a smaller distance."""
        return np.cumulative_sum(self.item_counts, axis=1, include_initial=True)[:, :-1]

    @cached_property
    def hits_before(self) -> np.ndarray:
        """The number of hits at a smaller distance."""
        return np.cumulative_sum(self.hit_counts, axis=1, include_initial=True)[:, :-1]

    def count_in_top(self, k: int) -> np.ndarray:
        """Return the number of each tie group's items that are in the top `k`."""
        counts: np.ndarray = np.clip(k - self.items_before, 0, self.item_counts)
        return counts


class Rankings:
    """The rankings of the database by Hamming distance for a block of queries, with ties in database order.

    Args:
        codes: The queries' codes, as rows of uint64 words.
        query_indices: The queries' indices in the ground truth.
        relevant_counts: Each query's number of relevant items, without its self-match.
        database: The items to rank.
        self_match_indices: For each query, one database index to exclude from its ranking.
    """

    def __init__(
        self,
        codes: np.ndarray,
        query_indices: np.ndarray,
        relevant_counts: np.ndarray,
        database: Database,
        self_match_indices: np.ndarray | None = None,
    ) -> None:
        self.database, self.relevant_counts = database, relevant_counts
        self.length = database.item_count if self_match_indices is None else database.item_count - 1
        self._codes, self._query_indices, self._self_matches = codes, query_indices, self_match_indices
        self._ground_truth, self._sentinel_distance = database.ground_truth, database.max_distance + 1

    @cached_property
    def top_gains(self) -> np.ndarray:
        """The gains of the top `database.depth` items, as queries × ranks. Relevant items have gain > 0."""
        searcher, depth = self.database.searcher, self.database.depth
        if self._self_matches is None:
            _, indices = searcher.search(self._codes, depth)
        else:
            _, indices = searcher.search(self._codes, depth + 1)
            self_match_last = np.argsort(indices == self._self_matches[:, None], axis=1, kind="stable")
            indices = np.take_along_axis(indices, self_match_last[:, :-1], axis=1)
        return self._ground_truth.compute_item_gains(self._query_indices, indices)

    @cached_property
    def tie_groups(self) -> TieGroups:
        if self.database.duplicate_groups:
            return self._grouped_histograms[0]
        counts = counting.count_by_distance(self._distances, self._relevance, self._sentinel_distance + 1)
        return TieGroups(*(histogram[:, :-1] for histogram in counts))

    @cached_property
    def tie_group_gains(self) -> np.ndarray:
        """The total gain at each distance, as queries × distances. Valid for the top `database.depth`."""
        if self.database.duplicate_groups:
            return self._grouped_histograms[1]
        group_gains = self._ground_truth.compute_group_gains(self._query_indices)
        limits = np.count_nonzero(self.tie_groups.items_before < self.database.depth, axis=1)
        gains = np.zeros(self.tie_groups.item_counts.shape)
        counting.add_gains(self._distances, limits, group_gains, self._ground_truth.item_group_ids, gains)
        return gains

    @cached_property
    def hit_ranks(self) -> np.ndarray:
        """Entry [q, n] is the rank of query q's n-th hit. It is defined for 1 ≤ n ≤ `relevant_counts[q]`."""
        if self.database.can_extract_bits:
            return self._extract_hits(self.relevant_counts, len(self._codes))[0]
        offsets = self.tie_groups.items_before, self.tie_groups.hits_before
        return counting.rank_hits(self._distances, self._relevance, *offsets, int(self.relevant_counts.max()))

    @cached_property
    def interpolated_precisions(self) -> np.ndarray:
        """Entry [q, n] is the maximum precision at query q's n-th hit or any later one."""
        hit_numbers = np.arange(self.hit_ranks.shape[1])
        is_defined = hit_numbers <= self.relevant_counts[:, None]
        precisions = np.where(is_defined, hit_numbers / np.maximum(self.hit_ranks, 1), 0)
        return np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]

    def sum_precisions(self, hit_counts: np.ndarray) -> np.ndarray:
        """Return the sum of the precisions at the first `hit_counts[q]` hits of each query q."""
        if self.database.can_extract_bits and "hit_ranks" not in vars(self):
            return self._extract_hits(hit_counts, 1)[1]
        return np.array(list(map(counting.sum_precisions, self.hit_ranks, hit_counts, strict=True)))

    def compute_ideal_dcg(self, discounts: np.ndarray) -> np.ndarray:
        """Return the DCG of each query's best possible ranking."""
        return self._ground_truth.compute_ideal_dcg(self._query_indices, discounts, self._self_matches)

    def _extract_hits(self, hit_counts: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        max_hits = int(self.relevant_counts.max())
        return bit_extraction.rank_hits(
            self._distance_planes, self._relevance, hit_counts, max_hits, row_count
        )

    @cached_property
    def _distance_planes(self) -> np.ndarray:
        """Queries × planes × words. The padding and the self-matches have their sign bit set."""
        planes = compute_distance_planes(self._codes, self.database.sliced_codes)
        signs, (word, bit) = planes[:, -1], divmod(self.database.item_count, 64)
        signs[:, word:] = ~np.uint64(0)
        signs[:, word : word + 1] <<= bit
        if self._self_matches is not None:
            words, bits = np.divmod(self._self_matches.astype(np.uint64), 64)
            signs[np.arange(len(signs)), words] |= np.uint64(1) << bits
        return planes

    @cached_property
    def _distances(self) -> np.ndarray:
        """Queries × items. The padding and the self-matches have `_sentinel_distance`, so they rank last."""
        distances = unpack_distances(self._distance_planes, self.database.max_distance)
        distances[:, self.database.item_count :] = self._sentinel_distance
        if self._self_matches is not None:
            distances[np.arange(len(distances)), self._self_matches] = self._sentinel_distance
        return distances

    @cached_property
    def _relevance(self) -> np.ndarray:
        """The relevance bitmaps, in which the padding and the self-matches are 0."""
        bitmaps = self._ground_truth.compute_relevance(self._query_indices)
        if self._self_matches is not None:
            words, bits = np.divmod(self._self_matches.astype(np.uint64), 64)
            bitmaps[np.arange(len(bitmaps)), words] &= ~(np.uint64(1) << bits)
        return bitmaps

    @cached_property
    def _grouped_histograms(self) -> tuple[TieGroups, np.ndarray]:
        """`tie_groups` and `tie_group_gains`, computed with one comparison per group of duplicates."""
        groups = self.database.duplicate_groups
        assert groups is not None
        group_gains = self._ground_truth.compute_group_gains(self._query_indices)
        shape = len(self._codes), self.database.max_distance + 1
        item_counts, hit_counts, gains = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.zeros(shape)
        counting.count_groups_by_distance(
            self._codes,
            group_gains,
            groups.word_major_codes,
            groups.gain_columns,
            groups.sizes,
            item_counts,
            hit_counts,
            gains,
        )
        if self._self_matches is not None:
            queries = np.arange(len(self._codes))
            distances = np.bitwise_count(self._codes ^ self.database.codes[self._self_matches]).sum(axis=1)
            self_gains = group_gains[queries, self._ground_truth.item_group_ids[self._self_matches]]
            item_counts[queries, distances] -= 1
            hit_counts[queries, distances] -= self_gains > 0
            gains[queries, distances] -= self_gains
        return TieGroups(item_counts, hit_counts), gains


class FullyTiedRankings(Rankings):
    """Rankings in which all items are at the same distance, so that no code is compared."""

    @cached_property
    def tie_groups(self) -> TieGroups:
        return TieGroups(np.full((len(self.relevant_counts), 1), self.length), self.relevant_counts[:, None])

    @cached_property
    def tie_group_gains(self) -> np.ndarray:
        ground_truth = self._ground_truth
        totals: np.ndarray = ground_truth.total_gains[ground_truth.query_group_ids[self._query_indices], None]
        if self._self_matches is not None:
            totals -= ground_truth.compute_item_gains(self._query_indices, self._self_matches[:, None])
        return totals

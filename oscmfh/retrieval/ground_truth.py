"""Relevance judgements: the gain of each database item for each query."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from oscmfh.data.features import iter_row_blocks
from oscmfh.retrieval.class_bitmaps import ClassBitmaps
from oscmfh.retrieval.codes import group_rows, pack_bits, to_uint64_words, to_word_major
from oscmfh.retrieval.distances import BLOCK_WORDS
from oscmfh.utils.jit import compiled, popcount

# The approximate size of one block of gains, as queries × item groups.
_BLOCK_ELEMENTS = 1 << 16


class GroundTruth(ABC):
    """The gain of each item for each query. An item is relevant if its gain is positive.

    Results that depend only on the gains are cached, so all rankings of one table should share an instance.

    Attributes:
        query_group_ids: Equal for queries that have the same gain for every item.
        item_group_ids: Equal for items that have the same gain for every query.
    """

    def __init__(self, query_group_ids: np.ndarray, item_group_ids: np.ndarray) -> None:
        self.query_group_ids, self.item_group_ids = query_group_ids, item_group_ids
        self._first_queries = np.unique(query_group_ids, return_index=True)[1]
        self._ideal_dcg_by_depth: dict[int, np.ndarray] = {}

    @abstractmethod
    def compute_group_gains(self, query_indices: np.ndarray) -> np.ndarray:
        """Return the gains, as queries × item groups."""

    @abstractmethod
    def compute_item_gains(self, query_indices: np.ndarray, item_indices: np.ndarray) -> np.ndarray:
        """Return the gains of `item_indices`, which has one row per entry of `query_indices`."""

    @abstractmethod
    def compute_relevance(self, query_indices: np.ndarray) -> np.ndarray:
        """Return a new bitmap of each query's relevant items, padded to a multiple of `BLOCK_WORDS` words."""

    @cached_property
    @abstractmethod
    def _relevant_counts(self) -> np.ndarray: ...

    @cached_property
    def item_group_sizes(self) -> np.ndarray:
        return np.bincount(self.item_group_ids)

    @cached_property
    def total_gains(self) -> np.ndarray:
        """The sum of all items' gains, for each query group."""
        sizes = self.item_group_sizes.astype(np.float64)
        return np.concatenate([gains @ sizes for _, gains in self._iter_gain_blocks(self._first_queries)])

    def count_relevant(self, self_match_indices: np.ndarray | None = None) -> np.ndarray:
        """Return each query's number of relevant items, excluding item `self_match_indices[q]` unless -1."""
        counts = self._relevant_counts
        if self_match_indices is not None:
            gains = self.compute_item_gains(np.arange(len(counts)), self_match_indices[:, None])[:, 0]
            counts = counts - ((gains > 0) & (self_match_indices >= 0))
        return counts

    def compute_ideal_dcg(
        self, query_indices: np.ndarray, discounts: np.ndarray, self_match_indices: np.ndarray | None
    ) -> np.ndarray:
        """Return the dot product of `discounts` with each query's highest gains, in descending order.

        Results are cached by `len(discounts)`, so the length must determine the discounts.
        """
        if self_match_indices is not None:
            excluded_groups = self.item_group_ids[self_match_indices].astype(np.int64)
            return self._sum_top_gains(query_indices, discounts, excluded_groups)
        if (depth := len(discounts)) not in self._ideal_dcg_by_depth:
            no_groups = np.full(len(self._first_queries), -1)
            self._ideal_dcg_by_depth[depth] = self._sum_top_gains(self._first_queries, discounts, no_groups)
        ideal_dcg: np.ndarray = self._ideal_dcg_by_depth[depth][self.query_group_ids[query_indices]]
        return ideal_dcg

    def _sum_top_gains(
        self, query_indices: np.ndarray, discounts: np.ndarray, excluded_groups: np.ndarray
    ) -> np.ndarray:
        sums = np.empty(len(query_indices))
        for block, gains in self._iter_gain_blocks(query_indices):
            top_gains = np.zeros((len(gains), len(discounts)))
            _select_top_gains(gains, self.item_group_sizes, excluded_groups[block], top_gains)
            sums[block] = np.sort(top_gains, axis=1) @ discounts[::-1].copy()
        return sums

    def _iter_gain_blocks(self, query_indices: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        block_size = max(1, _BLOCK_ELEMENTS // len(self.item_group_sizes))
        for block in iter_row_blocks(len(query_indices), block_size):
            yield block, self.compute_group_gains(query_indices[block])


class LabelGroundTruth(GroundTruth):
    """An item's gain is the Jaccard index of its label set and the query's. Labels are 0/1 matrices."""

    def __init__(self, query_labels: np.ndarray, database_labels: np.ndarray) -> None:
        self._class_count = database_labels.shape[1]
        self._query_sets = to_uint64_words(pack_bits(query_labels))
        item_sets = to_uint64_words(pack_bits(database_labels))
        first_items, item_group_ids = group_rows(item_sets)
        self._group_sets = item_sets[first_items]
        super().__init__(group_rows(self._query_sets)[1], item_group_ids)

    def compute_group_gains(self, query_indices: np.ndarray) -> np.ndarray:
        sets, set_sizes = self._word_major_sets
        gains = np.empty((len(query_indices), len(set_sizes)))
        _fill_jaccard_matrix(
            self._query_sets[query_indices], sets, set_sizes, np.empty_like(set_sizes), gains
        )
        return gains

    def compute_item_gains(self, query_indices: np.ndarray, item_indices: np.ndarray) -> np.ndarray:
        gains, set_indices = np.empty(item_indices.shape), self.item_group_ids[item_indices]
        _fill_jaccard_pairs(self._query_sets[query_indices], self._group_sets, set_indices, gains)
        return gains

    def compute_relevance(self, query_indices: np.ndarray) -> np.ndarray:
        first_indices, set_indices = group_rows(label_sets := self._query_sets[query_indices])
        return self._bitmaps.compute_unions(label_sets[first_indices]).take(set_indices, axis=0)

    def compute_popularity(self) -> np.ndarray:
        """Return, for each item, the number of items that share a label with it."""
        return self._bitmaps.count_unions(self._group_sets).take(self.item_group_ids)

    def permute_items(self, order: np.ndarray) -> Self:
        """Return the ground truth of the database whose item i is this database's item `order[i]`."""
        permuted = copy.copy(self)
        permuted.item_group_ids = self.item_group_ids[order]
        vars(permuted).pop("_bitmaps", None)  # The other cached values are independent of the item order.
        return permuted

    @cached_property
    def _relevant_counts(self) -> np.ndarray:
        return self._bitmaps.count_unions(self._query_sets[self._first_queries]).take(self.query_group_ids)

    @cached_property
    def _word_major_sets(self) -> tuple[np.ndarray, np.ndarray]:
        """The items' distinct label sets as words × sets, and the size of each set."""
        return to_word_major(self._group_sets), np.bitwise_count(self._group_sets).sum(axis=1, dtype=np.int32)

    @cached_property
    def _bitmaps(self) -> ClassBitmaps:
        return ClassBitmaps(self._group_sets, self.item_group_ids, self._class_count)


class MatrixGroundTruth(GroundTruth):
    """Explicit gains, as queries × items: binary relevance or non-negative grades."""

    def __init__(self, matrix: np.ndarray) -> None:
        self._matrix = matrix
        super().__init__(*(np.arange(count, dtype=np.uint32) for count in matrix.shape))

    def compute_group_gains(self, query_indices: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._matrix[query_indices], np.float64)

    def compute_item_gains(self, query_indices: np.ndarray, item_indices: np.ndarray) -> np.ndarray:
        return np.asarray(self._matrix[query_indices[:, None], item_indices], np.float64)

    def compute_relevance(self, query_indices: np.ndarray) -> np.ndarray:
        bitmaps = np.packbits(self._matrix[query_indices] > 0, axis=1, bitorder="little")
        return to_uint64_words(np.pad(bitmaps, [(0, 0), (0, -bitmaps.shape[1] % (8 * BLOCK_WORDS))]))

    @cached_property
    def _relevant_counts(self) -> np.ndarray:
        return np.asarray(np.count_nonzero(self._matrix, axis=1))


@compiled
def _fill_jaccard_matrix(
    query_sets: np.ndarray,
    sets: np.ndarray,
    set_sizes: np.ndarray,
    intersections: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Write the Jaccard index of each query set with each of the word-major `sets` to `gains`."""
    for q in range(len(query_sets)):
        for s in range(len(intersections)):
            intersections[s] = 0
        query_size = 0
        for word in range(len(sets)):
            query_word = query_sets[q, word]
            if query_word:
                query_size += popcount(query_word)
                for s in range(len(intersections)):
                    intersections[s] += popcount(query_word & sets[word, s])
        query_size = max(query_size, 1)  # Avoids 0 / 0 for an unlabelled query.
        for s in range(len(intersections)):
            gains[q, s] = intersections[s] / (query_size + set_sizes[s] - intersections[s])


@compiled
def _fill_jaccard_pairs(
    query_sets: np.ndarray, sets: np.ndarray, set_indices: np.ndarray, gains: np.ndarray
) -> None:
    """Write the Jaccard index of query set q with `sets[set_indices[q, i]]` to `gains[q, i]`."""
    for q in range(len(query_sets)):
        for i in range(set_indices.shape[1]):
            intersection = union = 0
            for word in range(sets.shape[1]):
                query_word, item_word = query_sets[q, word], sets[set_indices[q, i], word]
                intersection += popcount(query_word & item_word)
                union += popcount(query_word | item_word)
            gains[q, i] = intersection / max(1, union)


@compiled
def _select_top_gains(
    gains: np.ndarray, group_sizes: np.ndarray, excluded_groups: np.ndarray, top_gains: np.ndarray
) -> None:
    """Fill each row of `top_gains` as a min-heap. One item of group `excluded_groups[q]` is skipped."""
    for q in range(len(gains)):
        heap = top_gains[q]
        min_gain = heap[0]
        for group in range(len(group_sizes)):
            gain = gains[q, group]
            if gain <= min_gain:
                continue
            copy_count = group_sizes[group] - (group == excluded_groups[q])
            while copy_count and gain > min_gain:
                parent, child = 0, 1
                while child < len(heap):
                    child += child + 1 < len(heap) and heap[child + 1] < heap[child]
                    if gain <= heap[child]:
                        break
                    heap[parent], parent, child = heap[child], child, 2 * child + 1
                heap[parent] = gain
                copy_count, min_gain = copy_count - 1, heap[0]

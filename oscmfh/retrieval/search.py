"""Exact top-k search by Hamming distance. Ties are broken by database order."""

from numbers import Integral
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import ArrayLike

from oscmfh.data.features import iter_row_blocks
from oscmfh.retrieval.codes import group_rows, to_uint64_words, to_word_major, validate_packed_codes
from oscmfh.retrieval.distances import (
    BLOCK_WORDS,
    SlicedCodes,
    add_planes,
    get_tile_size,
    list_set_bits,
    slice_codes,
)
from oscmfh.utils.errors import InputError
from oscmfh.utils.jit import (
    compiled,
    emit_broadcast,
    emit_vector_call,
    emit_vector_pointer,
    intrinsic,
    popcount,
)

# The number of queries that scan a tile of the database together.
_BATCH_SIZE = 64
# Bit-slicing the database costs about as much as it saves in this many queries.
_MIN_QUERIES_FOR_SLICING = 64
# Removing duplicate codes costs about as much as this many queries.
MIN_QUERIES_FOR_PRUNING = 128
# A candidate is stored as distance << _INDEX_BITS | database index.
_INDEX_BITS = 40


def hamming_top_k(queries: ArrayLike, database: ArrayLike, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `(distances, indices)` of each query's `k` nearest database rows, nearest first.

    Ties are broken by database order. If the database has fewer than `k` rows, all of them are returned.

    Args:
        queries: Packed uint8 rows, in the layout of faiss's binary indexes, or one such row.
        database: Packed uint8 rows of the same length.
        k: The number of results per query, a positive integer.

    >>> database = np.array([[0b1111], [0b0001], [0b0011], [0b0001]], dtype=np.uint8)
    >>> distances, indices = hamming_top_k(np.array([[0]], dtype=np.uint8), database, k=3)
    >>> distances.tolist(), indices.tolist()
    ([[1, 1, 2]], [[1, 3, 2]])
    """
    queries, database = validate_packed_codes(queries, database)
    searcher = Searcher(to_uint64_words(database), validate_k(k), len(queries))
    return searcher.search(to_uint64_words(queries), k)


def validate_k(k: object) -> int:
    """Return `k` as an int, or raise an InputError unless it is a positive integer."""
    if not isinstance(k, Integral) or int(k) < 1:
        raise InputError(f"`k` must be an integer of at least 1, but got {k!r}")
    return int(k)


class Searcher:
    """A database of uint64 rows, laid out for about `query_count` searches with k ≤ `max_k`."""

    def __init__(self, database: np.ndarray, max_k: int, query_count: int) -> None:
        self._retained_indices = None
        if query_count >= MIN_QUERIES_FOR_PRUNING:
            # Learned codes repeat, and only the first `max_k` copies of a code can be returned.
            first_indices, group_ids = group_rows(database)
            if len(first_indices) < len(database) // 2:
                is_retained = np.empty(len(database), np.bool_)
                counts = np.zeros(len(first_indices), np.int64)
                _mark_first_copies(group_ids, counts, min(max_k, len(database)), is_retained)
                self._retained_indices = np.flatnonzero(is_retained)
                database = database[self._retained_indices]
        self._words = to_word_major(database)
        self._sliced = slice_codes(self._words) if query_count >= _MIN_QUERIES_FOR_SLICING else None

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `(distances, indices)` for rows of uint64 words, as `hamming_top_k` does."""
        if len(queries) == 1:
            return self._search_unique(queries, k)
        first_indices, group_ids = group_rows(queries)
        distances, indices = self._search_unique(queries[first_indices], k)
        if len(first_indices) == len(queries):
            return distances, indices
        return distances[group_ids], indices[group_ids]

    def _search_unique(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        word_count, item_count = self._words.shape
        k = min(int(k), item_count)
        distances, indices = np.empty((len(queries), k), np.int32), np.empty((len(queries), k), np.int64)
        masks = np.empty(get_tile_size(word_count) * BLOCK_WORDS, np.uint64)
        for rows in iter_row_blocks(len(queries), _BATCH_SIZE):
            batch = np.ascontiguousarray(queries[rows])
            _select_top_k(
                batch,
                self._words,
                self._sliced,
                self._sliced and list_set_bits(batch, self._sliced),
                masks,
                np.empty((len(batch), 4 * k + 128 * len(masks)), np.int64),
                np.zeros((len(batch), 64 * word_count + 2), np.int64),
                np.empty((len(batch), 3), np.int64),
                distances[rows],
                indices[rows],
            )
        return distances, indices if self._retained_indices is None else self._retained_indices[indices]


@compiled
def _mark_first_copies(
    group_ids: np.ndarray, counts: np.ndarray, max_copies: int, is_retained: np.ndarray
) -> None:
    for row in range(len(group_ids)):
        counts[group_ids[row]] += 1
        is_retained[row] = counts[group_ids[row]] <= max_copies


@compiled
def _select_top_k(
    queries: np.ndarray,
    words: np.ndarray,
    sliced: SlicedCodes | None,
    set_bits: np.ndarray | None,
    masks: np.ndarray,
    candidates: np.ndarray,
    histograms: np.ndarray,
    states: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Write each query's results to `distances` and `indices`. The four arrays before them are workspace.

    Each query has its candidates in database order and a histogram of their distances. Its state is `limit`,
    the k-th smallest distance so far; the number of candidates below it; and the candidate count.
    """
    item_count, k, one = words.shape[1], distances.shape[1], np.uint64(1)
    for q in range(len(queries)):
        states[q, 0], states[q, 1], states[q, 2] = histograms.shape[1] - 1, 0, 0
    start, max_tile_size = 0, 64 * len(masks)
    while start < item_count:
        # The limit is updated after each tile, so the tiles are small while it falls quickly.
        tile_size = min(max(start, 64 * BLOCK_WORDS), max_tile_size, item_count - start)
        full_words, tail_mask = tile_size // 64, (one << np.uint64(tile_size % 64)) - one
        for q in range(len(queries)):
            query, histogram, buffer = queries[q], histograms[q], candidates[q]
            limit, below_limit_count, size = states[q, 0], states[q, 1], states[q, 2]
            if sliced is not None and set_bits is not None:
                first_block, query_bits = start // (64 * BLOCK_WORDS), set_bits[q]
                for block in range(-(-full_words // BLOCK_WORDS)):
                    add_planes(
                        sliced.blocks,
                        sliced.bit_indices,
                        first_block + block,
                        query_bits,
                        limit,
                        masks,
                        block,
                    )
            else:
                for word in range(full_words):
                    masks[word] = _compare_words(words, query, start + 64 * word, limit)
            if tail_mask:
                masks[full_words] = tail_mask
            if size + tile_size > len(buffer):
                size = _prune_candidates(buffer, size, limit)
            first_new = size
            for word in range(-(-tile_size // 64)):
                mask = masks[word]
                while mask:
                    buffer[np.uint64(size)] = start + 64 * word + popcount(~mask & (mask - one))
                    mask, size = mask & (mask - one), size + 1
            for slot in range(first_new, size):
                item, distance = np.uint64(buffer[np.uint64(slot)]), 0
                for word in range(len(query)):
                    distance += popcount(words[word, item] ^ query[word])
                buffer[np.uint64(slot)] |= distance << _INDEX_BITS
                histogram[np.uint64(distance)] += 1
                below_limit_count += distance < limit
            while below_limit_count >= k:
                limit -= 1
                below_limit_count -= histogram[limit]
            states[q, 0], states[q, 1], states[q, 2] = limit, below_limit_count, size
        start += tile_size
    for q in range(len(queries)):
        size = _prune_candidates(candidates[q], states[q, 2], states[q, 0])
        _sort_candidates(candidates[q, :size], histograms[q], distances[q], indices[q])


@intrinsic
def _compare_words(_typing: Any, words: Any, query: Any, _start: Any, _limit: Any) -> Any:
    """Return a mask of the 64 items from `start` of the word-major `words` with distance below `limit`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        items, code = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 1))
        (word_count, item_count), int64 = cgutils.unpack_tuple(builder, items.shape), ir.IntType(64)

        def emit_distances(word: Any) -> Any:
            index = builder.add(builder.mul(word, item_count), args[2])
            block = builder.load(emit_vector_pointer(builder, items, index, 64), align=8)
            query_word = emit_broadcast(builder, builder.load(builder.gep(code.data, [word])), 64)
            return emit_vector_call(builder, "llvm.ctpop", builder.xor(block, query_word))

        total = cgutils.alloca_once_value(builder, emit_distances(int64(0)))
        with cgutils.for_range(builder, word_count, start=int64(1)) as loop:
            builder.store(builder.add(builder.load(total), emit_distances(loop.index)), total)
        is_below = builder.icmp_signed("<", builder.load(total), emit_broadcast(builder, args[3], 64))
        return builder.bitcast(is_below, int64)

    return types.uint64(words, query, types.int64, types.int64), generate


@compiled(inline="always")
def _prune_candidates(candidates: np.ndarray, size: int, limit: int) -> int:
    """Drop the candidates beyond `limit` and return the new size, which is less than 2k plus a tile."""
    new_size = 0
    for candidate in candidates[:size]:
        candidates[np.uint64(new_size)] = candidate
        new_size += (candidate >> _INDEX_BITS) <= limit
    return new_size


@compiled(inline="always")
def _sort_candidates(
    candidates: np.ndarray, histogram: np.ndarray, distances: np.ndarray, indices: np.ndarray
) -> None:
    """Write the nearest `len(indices)` candidates by a counting sort, which overwrites `histogram`."""
    rank = 0
    for distance in range(len(histogram)):
        rank, histogram[distance] = rank + histogram[distance], rank
    for candidate in candidates:
        distance = candidate >> _INDEX_BITS
        rank = histogram[distance]
        if rank < len(indices):
            distances[rank], indices[rank] = distance, candidate & ((1 << _INDEX_BITS) - 1)
            histogram[distance] += 1

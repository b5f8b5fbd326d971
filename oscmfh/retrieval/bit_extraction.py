"""The ranks of relevant items, 64 items at a time, with x86's PEXT (BMI2) instruction.

A radix sort of the distances' planes moves only bits. For each range of eight distances, one scan extracts
the three low bits and the relevance of its items. One scan of that shorter list per distance then extracts
the relevance in ranked order. The cost grows with the code length, so `counting.rank_hits` suits long codes.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from oscmfh.retrieval.counting import sum_precisions
from oscmfh.utils.jit import compiled, emit_broadcast, emit_vector_pointer, intrinsic, popcount

# AMD processors before Zen 3 implement PEXT in microcode, which is slower than the portable kernel.
_SLOW_PEXT_CPUS = ("bdver4", "znver1", "znver2")
_ALL_BITS = ~np.uint64(0)
# Row b starts with the 1-based positions of the set bits of the byte b.
_BYTE_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SET_BIT_POSITIONS = 1 + np.argsort(1 - _BYTE_BITS, axis=1, kind="stable").astype(np.int32)


@cache
def is_supported() -> bool:
    """Return whether numba's target CPU has a fast PEXT instruction."""
    _, cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    return "+bmi2" in features.split(",") and cpu_name not in _SLOW_PEXT_CPUS


def rank_hits(
    planes: np.ndarray, relevance: np.ndarray, hit_counts: np.ndarray, max_hits: int, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ranks of each query's first `hit_counts[q]` hits, and the sum of the precisions at them.

    Args:
        planes: The distances, as queries × planes × words. Negative distances are not ranked.
        relevance: One bitmap of uint64 words per query, at least as long as a plane.
        hit_counts: The number of hits after which the sort may stop.
        max_hits: The largest number of relevant items of any query.
        row_count: Entry [q % row_count, n] of the ranks is the 1-based rank of query q's n-th hit. One row
            suffices for the sums, and stays in the CPU cache.
    """
    ranks = np.empty((row_count, 1 + max_hits + 8), np.int32)  # Ranks are stored eight at a time.
    buffers, sums = np.empty((9, planes.shape[2] + 1), np.uint64), np.empty(len(planes))
    _fill_ranks(planes, relevance, hit_counts, _SET_BIT_POSITIONS, buffers, ranks, sums)
    return ranks, sums


@compiled
def _fill_ranks(
    planes: np.ndarray,
    relevance: np.ndarray,
    hit_counts: np.ndarray,
    positions: np.ndarray,
    buffers: np.ndarray,
    ranks: np.ndarray,
    sums: np.ndarray,
) -> None:
    word_count = planes.shape[2]
    high_mask, range_mask, range_items, extracted = (
        buffers[0],
        buffers[1, :word_count],
        buffers[2],
        buffers[3],
    )
    range_planes, range_relevance = buffers[4:8], buffers[7]
    for q in range(len(planes)):
        query_planes, query_ranks, rank, column = planes[q], ranks[q % len(ranks)], 0, 1
        for start in range(0, 1 << (len(query_planes) - 1), 8):
            if column > hit_counts[q]:
                break
            if start % 64 == 0:
                for word in range(word_count):
                    high_mask[word] = _ALL_BITS
                for bit in range(6, len(query_planes)):
                    flip = _get_flip(start, bit)
                    for word in range(word_count):
                        high_mask[word] &= query_planes[bit, word] ^ flip
            has_hits, has_misses = _fill_mask(high_mask, query_planes, 3, start, relevance[q], range_mask)
            if not (has_hits and has_misses):
                rank, column = _rank_run(range_mask, has_hits, has_misses, rank, query_ranks, column)
                continue
            size = _extract_planes(query_planes, relevance[q], range_mask, range_planes)
            for word in range(size // 64):
                range_items[word] = _ALL_BITS
            range_items[size // 64] = ~(_ALL_BITS << np.uint64(size % 64))
            mask = buffers[8, : size // 64 + 1]
            for distance in range(start, start + 8):
                has_hits, has_misses = _fill_mask(
                    range_items, range_planes, 0, distance, range_relevance, mask
                )
                if not (has_hits and has_misses):
                    rank, column = _rank_run(mask, has_hits, has_misses, rank, query_ranks, column)
                    continue
                item_count, extracted_bytes = (
                    _extract_bits(range_relevance, mask, extracted),
                    extracted.view(np.uint8),
                )
                for index in range((item_count + 7) // 8):
                    byte = extracted_bytes[index]
                    _store_ranks(positions, byte, rank + 8 * index, query_ranks, column)
                    column += popcount(byte)
                rank += item_count
        sums[q] = sum_precisions(query_ranks, hit_counts[q])


@compiled(inline="always")
def _get_flip(distance: int, bit: int) -> np.uint64:
    """Return the word whose XOR with the plane `bit` selects the items that agree with `distance` there."""
    return np.uint64((distance >> bit & 1) - 1)


@compiled
def _fill_mask(
    items: np.ndarray, planes: np.ndarray, bit: int, distance: int, relevance: np.ndarray, mask: np.ndarray
) -> tuple[bool, bool]:
    """Select the `items` that agree with `distance` in three planes from `bit`. Return any hit, any miss."""
    hits = misses = np.uint64(0)
    for word in range(len(mask)):
        selected = items[word]
        for plane in (bit, bit + 1, bit + 2):
            selected &= planes[np.uint64(plane), word] ^ _get_flip(distance, plane)
        mask[word] = selected
        hits |= selected & relevance[word]
        misses |= selected & ~relevance[word]
    return bool(hits), bool(misses)


@compiled
def _rank_run(
    mask: np.ndarray, has_hits: bool, has_misses: bool, rank: int, ranks: np.ndarray, column: int
) -> tuple[int, int]:
    """Rank items that are all hits or all misses, whose order is irrelevant. Return (rank, column)."""
    item_count, output = 0, ranks[column:]
    for word in range(len(mask) if has_hits or has_misses else 0):
        item_count += popcount(mask[word])
    for index in range(item_count * has_hits):
        output[index] = rank + 1 + index
    return rank + item_count, column + item_count * has_hits


@compiled
def _extract_planes(planes: np.ndarray, relevance: np.ndarray, mask: np.ndarray, output: np.ndarray) -> int:
    """`_extract_bits` of the first three `planes` and of `relevance`, in one scan."""
    full_words, bit_count = 0, 0
    a = b = c = d = np.uint64(0)
    for word in range(len(mask)):
        selector, shift = mask[word], np.uint64(bit_count)
        a |= _pext(planes[0, word], selector) << shift
        b |= _pext(planes[1, word], selector) << shift
        c |= _pext(planes[2, word], selector) << shift
        d |= _pext(relevance[word], selector) << shift
        bit_count += popcount(selector)
        if bit_count >= 64:
            output[0, full_words], a = a, _get_overflow(_pext(planes[0, word], selector), shift)
            output[1, full_words], b = b, _get_overflow(_pext(planes[1, word], selector), shift)
            output[2, full_words], c = c, _get_overflow(_pext(planes[2, word], selector), shift)
            output[3, full_words], d = d, _get_overflow(_pext(relevance[word], selector), shift)
            full_words, bit_count = full_words + 1, bit_count - 64
    output[0, full_words], output[1, full_words], output[2, full_words], output[3, full_words] = a, b, c, d
    return 64 * full_words + bit_count


@compiled
def _extract_bits(bitmap: np.ndarray, mask: np.ndarray, output: np.ndarray) -> int:
    """Pack the bits of `bitmap` that `mask` selects into `output`. Return their count."""
    full_words, bit_count, pending = 0, 0, np.uint64(0)
    for word in range(len(mask)):
        bits, shift = _pext(bitmap[word], mask[word]), np.uint64(bit_count)
        pending |= bits << shift
        bit_count += popcount(mask[word])
        if bit_count >= 64:
            output[full_words], pending = pending, _get_overflow(bits, shift)
            full_words, bit_count = full_words + 1, bit_count - 64
    output[full_words] = pending
    return 64 * full_words + bit_count


@compiled(inline="always")
def _get_overflow(bits: np.uint64, shift: np.uint64) -> np.uint64:
    """Return the bits that `bits << shift` loses. It takes two shifts, because a shift by 64 is undefined."""
    return (bits >> np.uint64(1)) >> (np.uint64(63) - shift)


@intrinsic
def _pext(_typing: Any, _value: Any, _mask: Any) -> Any:
    """Return the bits of `value` that `mask` selects, packed into the low bits."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(args[0].type, [args[0].type] * 2)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.bmi.pext.64"), args
        )

    return types.uint64(types.uint64, types.uint64), generate


@intrinsic
def _store_ranks(_typing: Any, positions: Any, _byte: Any, _base: Any, ranks: Any, _offset: Any) -> Any:
    """Assign `ranks[offset : offset + 8] = base + positions[byte]` as one vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        table, out = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 3))
        row = builder.load(
            emit_vector_pointer(builder, table, builder.mul(args[1], args[1].type(8)), 8), align=4
        )
        base = emit_broadcast(builder, builder.trunc(args[2], row.type.element), 8)
        builder.store(builder.add(row, base), emit_vector_pointer(builder, out, args[4], 8), align=4)

    return types.void(positions, types.uint64, types.int64, ranks, types.int64), generate

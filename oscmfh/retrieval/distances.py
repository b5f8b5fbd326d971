"""Hamming distances from bit-sliced codes, 256 items at a time.

A plane is a bitmap that has one bit of every item's code or distance. Bitwise adders sum the planes for
d(q, x) = |x| − |q| + 2 · |q ∧ ¬x|, which reads only the planes of the query's set bits and needs no
population count. A block of a plane is one LLVM vector, which compiles to the target CPU's instructions.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from oscmfh.retrieval.codes import allocate_aligned_words
from oscmfh.utils.jit import compiled, emit_broadcast, emit_vector_pointer, intrinsic, popcount

BLOCK_WORDS = 4
_TILE_BYTES = 1 << 14


class SlicedCodes(NamedTuple):
    """Bit-sliced database codes.

    Attributes:
        blocks: Blocks × planes × `BLOCK_WORDS`: the planes of ¬x, then those of |x|. The last is zero.
        bit_indices: The bit positions of a signed distance. Kernels are compiled for this tuple's length.
    """

    blocks: np.ndarray
    bit_indices: tuple[int, ...]


def slice_codes(word_major_codes: np.ndarray) -> SlicedCodes:
    """Transpose codes, given as words × items, to planes. It costs about as much as 20 scans of the words."""
    word_count, item_count = word_major_codes.shape
    bit_indices = tuple(range((64 * word_count).bit_length() + 1))
    block_count = -(-item_count // (64 * BLOCK_WORDS))
    words = np.zeros((word_count + 1, block_count, BLOCK_WORDS, 64), np.uint64)
    rows = words.reshape(word_count + 1, -1)[:, :item_count]
    rows[:-1], rows[-1] = ~word_major_codes, np.bitwise_count(word_major_codes).sum(axis=0)
    _transpose_bits(words.reshape(-1, 64))
    blocks = allocate_aligned_words(block_count, 64 * word_count + len(bit_indices), BLOCK_WORDS)
    for word, planes in enumerate(words.swapaxes(2, 3)):
        output = blocks[:, 64 * word : 64 * (word + 1)]
        output[:] = planes[:, : output.shape[1]]
    return SlicedCodes(blocks, bit_indices)


def list_set_bits(queries: np.ndarray, codes: SlicedCodes) -> np.ndarray:
    """Return, per query, |q| and its set bits' plane offsets in a block, padded with the zero plane's."""
    zero_plane = codes.blocks.shape[1] - 1
    set_bits = np.full((len(queries), 1 + 64 * queries.shape[1]), BLOCK_WORDS * zero_plane, np.uint32)
    _fill_set_bits(queries, set_bits)
    return set_bits


def compute_distance_planes(queries: np.ndarray, codes: SlicedCodes) -> np.ndarray:
    """Return the distances of rows of uint64 words, as queries × planes × words. Padding is undefined."""
    planes = np.empty((len(queries), len(codes.bit_indices), BLOCK_WORDS * len(codes.blocks)), np.uint64)
    _fill_distance_planes(*codes, list_set_bits(queries, codes), get_tile_size(queries.shape[1]), planes)
    return planes


def unpack_distances(planes: np.ndarray, max_distance: int) -> np.ndarray:
    """Return `planes` as queries × items, in the narrowest type that holds `max_distance` + 1."""
    distances = np.empty((len(planes), 64 * planes.shape[2]), np.min_scalar_type(max_distance + 1))
    _fill_distances(planes, distances)
    return distances


def get_tile_size(word_count: int) -> int:
    """Return the number of blocks in a tile, which stays in the CPU cache while several queries scan it."""
    return max(1, _TILE_BYTES // (64 * word_count * 8 * BLOCK_WORDS))


@compiled
def _transpose_bits(matrices: np.ndarray) -> None:
    """Transpose each row of 64 words as a 64 × 64 bit matrix, by swapping ever smaller quadrants."""
    for words in matrices:
        mask = np.uint64(0xFFFFFFFF)
        for size in (32, 16, 8, 4, 2, 1):
            shift = np.uint64(size)
            for pair in range(32):
                first = np.uint64(pair + (pair & -size))
                difference = (words[first] >> shift ^ words[first + shift]) & mask
                words[first] ^= difference << shift
                words[first + shift] ^= difference
            mask ^= mask << np.uint64(size // 2)


@compiled
def _fill_set_bits(queries: np.ndarray, set_bits: np.ndarray) -> None:
    one = np.uint64(1)
    for q in range(len(queries)):
        count = 0
        for word in range(queries.shape[1]):
            bits = queries[q, word]
            while bits:
                count += 1
                set_bits[q, count] = BLOCK_WORDS * (64 * word + popcount(~bits & (bits - one)))
                bits &= bits - one
        set_bits[q, 0] = count


@compiled
def _fill_distance_planes(
    blocks: np.ndarray, bit_indices: tuple[int, ...], set_bits: np.ndarray, tile_size: int, planes: np.ndarray
) -> None:
    for start in range(0, len(blocks), tile_size):
        for q in range(len(planes)):
            query_bits, output = set_bits[q], planes[q]
            for block in range(start, min(start + tile_size, len(blocks))):
                add_planes(blocks, bit_indices, block, query_bits, 0, output, block)


@compiled
def _fill_distances(planes: np.ndarray, distances: np.ndarray) -> None:
    for q in range(len(planes)):
        query_planes, output = planes[q], distances[q]
        for word in range(planes.shape[2]):
            _unpack_word(query_planes, word, output)


@intrinsic
def add_planes(
    _typing: Any,
    blocks: Any,
    bit_indices: Any,
    _block: Any,
    set_bits: Any,
    _limit: Any,
    output: Any,
    _column: Any,
) -> Any:
    """Write a block's distances minus `limit`, in two's complement, to the block `column` of `output`.

    `output` is planes × words. If it is one-dimensional, it receives only the sign.
    """
    int64 = ir.IntType(64)
    vector = ir.VectorType(int64, BLOCK_WORDS)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes, offsets, out = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 3, 5)
        )
        block_size = builder.mul(builder.extract_value(codes.shape, 1), int64(BLOCK_WORDS))
        block = builder.gep(codes.data, [builder.mul(args[2], block_size)])

        def emit_offset(index: Any) -> Any:
            offset = builder.load(builder.gep(offsets.data, [index]))
            # The output never aliases `set_bits`, so LLVM may hoist this load out of a loop over blocks.
            offset.set_metadata("invariant.load", builder.module.add_metadata([]))
            return builder.zext(offset, int64)

        def emit_plane(offset: Any) -> Any:
            return builder.load(builder.bitcast(builder.gep(block, [offset]), vector.as_pointer()), align=8)

        def emit_full_adder(total: Any, first: Any, second: Any) -> Any:
            """Add two vectors to the variable `total`, and return the carry."""
            old, partial = builder.load(total), builder.xor(first, second)
            builder.store(builder.xor(old, partial), total)
            return builder.or_(builder.and_(first, second), builder.and_(old, partial))

        totals = [
            cgutils.alloca_once_value(builder, emit_plane(builder.add(block_size, int64(bit * BLOCK_WORDS))))
            for bit in range(-len(bit_indices), 0)
        ]
        bit_count, zero = emit_offset(int64(0)), vector(None)
        with cgutils.for_range_slice(builder, int64(0), bit_count, int64(8)) as (start, _):
            carries = [emit_plane(emit_offset(builder.add(start, int64(1 + i)))) for i in range(8)]
            for total in totals[1:]:  # A carry-save tree: each bit halves the number of addends.
                pairs = zip(carries[::2], [*carries[1::2], zero], strict=False)
                carries = [emit_full_adder(total, *pair) for pair in pairs]
        addend, carry = builder.neg(builder.add(bit_count, args[4])), zero
        for bit, total in enumerate(totals):
            addend_bit = builder.ashr(builder.shl(addend, int64(63 - bit)), int64(63))
            carry = emit_full_adder(total, emit_broadcast(builder, addend_bit, BLOCK_WORDS), carry)
        for row, total in enumerate(totals if output.ndim == 2 else totals[-1:]):
            start = builder.mul(int64(row), builder.extract_value(out.shape, output.ndim - 1))
            word = builder.add(start, builder.mul(args[6], int64(BLOCK_WORDS)))
            builder.store(builder.load(total), emit_vector_pointer(builder, out, word, BLOCK_WORDS), align=8)

    return types.void(blocks, bit_indices, types.int64, set_bits, types.int64, output, types.int64), generate


@intrinsic
def _unpack_word(_typing: Any, planes: Any, _word: Any, output: Any) -> Any:
    """Write the 64 non-negative numbers whose bits are `planes[:, word]` to `output[64 * word :]`."""
    int64, vector = ir.IntType(64), ir.VectorType(ir.IntType(output.dtype.bitwidth), 64)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, out = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2))
        plane_count, word_count = cgutils.unpack_tuple(builder, rows.shape)
        total = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, plane_count, start=int64(1)) as loop:  # Skips the sign.
            plane = builder.sub(builder.sub(plane_count, int64(1)), loop.index)
            word = builder.load(
                builder.gep(rows.data, [builder.add(builder.mul(plane, word_count), args[1])])
            )
            bits = builder.zext(builder.bitcast(word, ir.VectorType(ir.IntType(1), 64)), vector)
            builder.store(builder.add(builder.add(*[builder.load(total)] * 2), bits), total)
        pointer = emit_vector_pointer(builder, out, builder.mul(args[1], int64(64)), 64)
        builder.store(builder.load(total), pointer, align=1)

    return types.void(planes, types.int64, output), generate

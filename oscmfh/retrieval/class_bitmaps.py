"""An inverted index from classes to items, stored as bitmaps. The items of a label set are their union."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from oscmfh.retrieval.codes import allocate_aligned_words
from oscmfh.utils.jit import compiled, emit_vector_call, emit_vector_pointer, intrinsic, popcount

# The bitmaps are stored in tiles of this many words, so that a union stays in registers.
_TILE_WORDS = 32


class ClassBitmaps:
    """One bitmap per class, in which bit i is set if item i has the class.

    Item i has the label set `label_sets[set_indices[i]]`. Label sets are packed into rows of uint64 words.
    """

    def __init__(self, label_sets: np.ndarray, set_indices: np.ndarray, class_count: int) -> None:
        tile_count = -(-len(set_indices) // (64 * _TILE_WORDS))
        self._tiles = allocate_aligned_words(tile_count, class_count, _TILE_WORDS)
        _fill_bitmaps(*_to_csr_indices(label_sets), set_indices, self._tiles)

    def compute_unions(self, label_sets: np.ndarray) -> np.ndarray:
        """Return, for each label set, a bitmap of the items that have at least one of its classes."""
        unions = np.zeros((len(label_sets), len(self._tiles), _TILE_WORDS), np.uint64)
        _fill_unions(self._tiles, *_to_csr_indices(label_sets), unions)
        return unions.reshape(len(label_sets), -1)

    def count_unions(self, label_sets: np.ndarray) -> np.ndarray:
        """Return, for each label set, the number of items that have at least one of its classes."""
        # Sorting by set size makes the length of the loop over classes predictable for the CPU.
        order = np.argsort(np.bitwise_count(label_sets).sum(axis=1, dtype=np.uint16), kind="stable")
        sorted_counts, counts = np.zeros(len(order), np.int64), np.empty(len(order), np.int64)
        _add_union_sizes(self._tiles, *_to_csr_indices(label_sets[order]), sorted_counts)
        counts[order] = sorted_counts
        return counts


def _to_csr_indices(label_sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(indptr, classes)`, such that set s has the classes `classes[indptr[s] : indptr[s + 1]]`."""
    indptr = np.zeros(len(label_sets) + 1, np.int64)
    classes = np.empty(int(np.bitwise_count(label_sets).sum()), np.int64)
    _fill_csr_indices(label_sets, indptr, classes)
    return indptr, classes


@compiled
def _fill_csr_indices(label_sets: np.ndarray, indptr: np.ndarray, classes: np.ndarray) -> None:
    one, entry = np.uint64(1), 0
    for s in range(len(label_sets)):
        for word in range(label_sets.shape[1]):
            bits = label_sets[s, word]
            while bits:
                # `pack_bits` stores a byte's first class in its highest bit, which `^ 7` reverses.
                classes[entry] = (64 * word + popcount(~bits & (bits - one))) ^ 7
                bits &= bits - one
                entry += 1
        indptr[s + 1] = entry


@compiled
def _fill_bitmaps(
    indptr: np.ndarray, classes: np.ndarray, set_indices: np.ndarray, tiles: np.ndarray
) -> None:
    for item, s in enumerate(set_indices):
        tile, word = divmod(item // 64, _TILE_WORDS)
        for entry in range(indptr[s], indptr[s + 1]):
            tiles[tile, classes[entry], word] |= np.uint64(1) << np.uint64(item % 64)


@compiled
def _fill_unions(tiles: np.ndarray, indptr: np.ndarray, classes: np.ndarray, unions: np.ndarray) -> None:
    for s in range(len(unions)):
        for tile in range(len(tiles)):
            for entry in range(indptr[s], indptr[s + 1]):
                for word in range(_TILE_WORDS):
                    unions[s, tile, word] |= tiles[tile, classes[entry], word]


@compiled
def _add_union_sizes(tiles: np.ndarray, indptr: np.ndarray, classes: np.ndarray, counts: np.ndarray) -> None:
    for tile in tiles:
        for s in range(len(counts)):
            counts[s] += _count_union_bits(tile, classes, indptr[s], indptr[s + 1])


@intrinsic
def _count_union_bits(_typing: Any, tile: Any, classes: Any, _start: Any, _stop: Any) -> Any:
    """Return the number of bits that are set in any of the tile's rows `classes[start:stop]`.

    A row is one LLVM vector, which compiles to the widest instructions of the target CPU.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, indices = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 1))
        word = ir.IntType(64)
        vector = ir.VectorType(word, _TILE_WORDS)
        union = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, args[3], start=args[2]) as loop:
            offset = builder.mul(builder.load(builder.gep(indices.data, [loop.index])), word(_TILE_WORDS))
            row = builder.load(emit_vector_pointer(builder, rows, offset, _TILE_WORDS), align=8)
            builder.store(builder.or_(builder.load(union), row), union)
        reduce_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(word, [vector]), f"llvm.vector.reduce.add.v{_TILE_WORDS}i64"
        )
        return builder.call(reduce_add, [emit_vector_call(builder, "llvm.ctpop", builder.load(union))])

    return types.int64(tile, classes, types.int64, types.int64), generate

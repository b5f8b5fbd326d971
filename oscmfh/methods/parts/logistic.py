"""Discrete coordinate descent on a pairwise logistic loss against anchors, for DOCH and OCH-MM.

Anchors are rows with fixed codes a_j and weights w_j. S_ij is 1 if row i and anchor j share a label and
0 otherwise, and Θ_ij = scale · b_i a_jᵀ. The loss is Σ_ij w_j [log(1 + exp Θ_ij) − S_ij Θ_ij].
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import expit

from oscmfh.data.features import iter_row_blocks
from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.parts.classes import LabelSets
from oscmfh.retrieval.codes import group_labels, pack_bits, to_uint64_words, to_word_major, unpack_bits
from oscmfh.utils.jit import compiled, popcount

# Row counts of a sweep's blocks and of a gradient estimate's tiles, chosen to fit in the CPU cache.
_BLOCK_SIZE, _TILE_SIZE = 1024, 256
# The anchors are padded to a multiple of this, so that SIMD loops over them have no remainder.
_SIMD_WIDTH = 64
# Quantised gradient weights fit in int16, and their sums in int32.
_MAX_QUANTIZED_WEIGHT, _MAX_QUANTIZED_SUM = 32_000, 1 << 29
_MAX_SIGMOID_ERROR = 1e-4


@dataclass(frozen=True)
class CodedAnchors:
    """The ±1 codes, 0/1 labels and weights of anchors, with one row per anchor."""

    codes: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_codes(cls, codes: np.ndarray, labels: np.ndarray, weight: float = 1.0) -> Self:
        """Return anchors that all have the same `weight`."""
        return cls(codes, labels, np.full(len(codes), weight))

    @classmethod
    def from_history(
        cls, codes: np.ndarray, label_sets: LabelSets, row_indices: np.ndarray, bits: int, class_count: int
    ) -> Self:
        """Return the rows at `row_indices` with weight 1, from the stream's packed `codes`."""
        labels = label_sets.matrix[label_sets.set_ids[row_indices]]
        labels = pad_with_zeros(labels, len(labels), class_count)
        return cls.from_codes(unpack_bits(codes[row_indices], bits) * 2.0 - 1, labels)

    def concatenate(self, other: CodedAnchors) -> CodedAnchors:
        return CodedAnchors(
            np.vstack([self.codes, other.codes]),
            np.vstack([self.labels, other.labels]),
            np.concatenate([self.weights, other.weights]),
        )

    def compute_linear_term(self, labels: np.ndarray, scale: float) -> np.ndarray:
        """Return scale · Σ_j w_j S_ij a_j for each row i of `labels`: the loss's linear term in B."""
        first_indices, set_ids = group_labels(self.labels)
        membership = sparse.csr_array((scale * self.weights, (set_ids, np.arange(len(set_ids)))))
        similarities = np.minimum(labels @ self.labels[first_indices].T, 1)
        linear_term: np.ndarray = similarities @ (membership @ self.codes)
        return linear_term


def sweep_logistic(
    b: np.ndarray,
    linear_terms: np.ndarray,
    anchors: CodedAnchors,
    scale: float,
    factor: np.ndarray | None = None,
) -> None:
    """Decrease the logistic loss + ‖B · factor‖² / 2 by one sweep of coordinate descent on `b`, in place.

    For each bit k of each row in order, with K = factor · factorᵀ and using the updated bits,

        b_k ← sgn(f_k − scale · Σ_j w_j σ(Θ_j) a_jk + (scale² / 4) Σ_j w_j · b_k − Σ_{i≠k} K_ki b_i).

    The third term is the loss's curvature bound, so no step increases the loss. A tie gives +1. Quantised
    sums decide the bits whose margin exceeds their error bound, and float64 decides the rest.

    Args:
        b: Rows × bits of ±1, as C-contiguous float64.
        linear_terms: f, of the same shape: the sum of all terms that are linear in B. It is overwritten.
        anchors: The anchors, whose codes stay fixed.
        scale: The factor of Θ.
        factor: A matrix with a row for each bit, for an objective that has the quadratic term.
    """
    bits, loss = b.shape[1], _build_loss_tables(anchors, scale)
    coupling = np.zeros((bits, bits)) if factor is None else factor @ factor.T
    curvature = scale**2 / 4 * anchors.weights.sum() + coupling.diagonal()
    for block in iter_row_blocks(len(b), _BLOCK_SIZE):
        if factor is not None:
            linear_terms[block] -= np.linalg.multi_dot([b[block], factor, factor.T])
        codes = to_uint64_words(pack_bits(b[block]))
        estimates = _estimate_gradients(codes, loss)
        _sweep_rows(b[block], codes, linear_terms[block], estimates, coupling, curvature, loss)


class _LossTables(NamedTuple):
    """The distinct anchors, laid out for the kernels. An anchor's gradient weight is scale · w_j · σ(Θ_j)."""

    anchor_bits: np.ndarray  # Bits × anchors of ±1, as int8.
    anchor_words: np.ndarray  # The same, packed.
    change_starts: np.ndarray  # For each anchor, its start offset in `changed_bits`.
    changed_bits: np.ndarray  # The bits in which each anchor differs from the next.
    scale: np.float32
    weights: np.ndarray  # scale · w
    sigmoid: np.ndarray  # σ(Θ) for each inner product of two codes, from −bits to bits.
    quantum: float  # The quantisation step of gradient weights.
    quantized_weights: np.ndarray
    rounding_error: float  # A bound on the error of a quantised sum for the term in σ(Θ).
    flip_error: float  # A bound on the change in that term from one flip.


def _build_loss_tables(anchors: CodedAnchors, scale: float) -> _LossTables:
    """Merge anchors with equal codes, and sort them so that those with equal labels are adjacent.

    At least one padding anchor follows, with weight 0 and a code of zeros.
    """
    first_indices, group_ids = group_labels(anchors.codes)
    order = np.lexsort(to_uint64_words(pack_bits(anchors.labels[first_indices])).T)
    bits, anchor_count = anchors.codes.shape[1], (len(first_indices) // _SIMD_WIDTH + 1) * _SIMD_WIDTH
    codes = pad_with_zeros(anchors.codes[first_indices[order]].astype(np.int8), anchor_count, bits)
    weights = pad_with_zeros(scale * np.bincount(group_ids, anchors.weights)[order], anchor_count)
    changes = np.flatnonzero(codes[:-1] != codes[1:])
    quantum = max(weights.max() / _MAX_QUANTIZED_WEIGHT, weights.sum() / _MAX_QUANTIZED_SUM)
    return _LossTables(
        anchor_bits=np.ascontiguousarray(codes.T),
        anchor_words=to_word_major(to_uint64_words(pack_bits(codes))),
        change_starts=np.searchsorted(changes, bits * np.arange(len(first_indices) + 1)),
        changed_bits=changes % bits,
        scale=np.float32(scale),
        weights=weights,
        sigmoid=expit(scale * np.arange(-bits, bits + 1)),
        quantum=quantum,
        quantized_weights=(weights / quantum).astype(np.float32),
        rounding_error=_MAX_SIGMOID_ERROR * weights.sum() + len(first_indices) * quantum,
        # A flip changes every Θ by 2 · scale, and σ has a slope of at most 1/4.
        flip_error=scale / 2 * weights.sum(),
    )


@compiled(fastmath=True, inline="always")
def _approximate_sigmoid(theta: np.float32) -> np.float32:
    """Return σ(θ) to within `_MAX_SIGMOID_ERROR`, as (1 + tanh(θ/2)) / 2 by Lambert's continued fraction.

    Unlike exp or a table, this compiles to SIMD instructions.
    """
    float32 = np.float32
    x = min(max(theta, float32(-9.9)), float32(9.9))
    square = x * x
    numerator = ((square + float32(1512)) * square + float32(277_200)) * square + float32(8_648_640)
    denominator = ((float32(112) * square + float32(50_400)) * square + float32(3_991_680)) * square
    return float32(float32(0.5) + x * numerator / (denominator + float32(34_594_560)))


@compiled(inline="always")
def _compute_inner_products(
    codes: np.ndarray, index: int, others: np.ndarray, bits: int, products: np.ndarray
) -> None:
    """Write the inner products of code `index` with `others` to `products`. Codes are packed, word-major."""
    products[:] = bits
    for word in range(len(codes)):
        code_word = codes[word, index]
        for other in range(len(products)):
            products[other] -= 2 * popcount(code_word ^ others[word, other])


@compiled(fastmath=True)
def _estimate_gradients(codes: np.ndarray, loss: _LossTables) -> np.ndarray:
    """Return the quantised Σ_j g_j a_jk for the gradient weights g, as rows × bits.

    Summation by parts gives Σ_j (a_jk − a_j+1,k) Σ_{i≤j} g_i, and adjacent anchors differ in few bits.
    """
    anchor_bits, anchor_words, starts, changed_bits, scale, _, _, _, weights, _, _ = loss
    bits = len(anchor_bits)
    estimates = np.empty((len(codes), bits), np.int32)
    for start in range(0, len(codes), _TILE_SIZE):
        tile = np.ascontiguousarray(codes[start : start + _TILE_SIZE].T)
        row_count = tile.shape[1]
        products, prefix_sums = np.empty(row_count, np.int32), np.zeros(row_count, np.int32)
        sums = np.zeros((bits, row_count), np.int32)
        for j in range(len(starts) - 1):
            _compute_inner_products(anchor_words, j, tile, bits, products)
            weight = weights[j]
            for row in range(row_count):
                prefix_sums[row] += np.int32(weight * _approximate_sigmoid(scale * np.float32(products[row])))
            for change in range(starts[j], starts[j + 1]):
                bit = np.uint64(changed_bits[change])
                delta = np.int32(anchor_bits[bit, j] - anchor_bits[bit, j + 1])
                for row in range(row_count):
                    sums[bit, row] += delta * prefix_sums[row]
        estimates[start : start + row_count] = sums.T
    return estimates


@compiled(fastmath=True)
def _sweep_rows(
    b: np.ndarray,
    codes: np.ndarray,
    linear_terms: np.ndarray,
    estimates: np.ndarray,
    coupling: np.ndarray,
    curvature: np.ndarray,
    loss: _LossTables,
) -> None:
    """`codes` is the packed B, `estimates` the term in σ(Θ) before the sweep, and `linear_terms` is f − BK.

    An estimate's error is at most `rounding_error`, plus `flip_error` for each flip in its row since then.
    Only a margin within that bound is recomputed: first quantised, and then in float64 if necessary.
    """
    anchor_bits, anchor_words, _, _, scale, weights, sigmoid, quantum, quantized_weights, _, _ = loss
    rounding_error, flip_error = loss.rounding_error, loss.flip_error
    bits, anchor_count = anchor_bits.shape
    products, gradient_weights = np.empty(anchor_count, np.int16), np.empty(anchor_count, np.int16)
    for row in range(len(b)):
        error_bound, has_products, has_weights = rounding_error, False, False
        for bit in range(bits):
            linear_term = linear_terms[row, bit] + curvature[bit] * b[row, bit]
            margin = linear_term - quantum * estimates[row, bit]
            if abs(margin) > error_bound and (margin >= 0) == (b[row, bit] > 0):
                continue
            if not has_products:
                _compute_inner_products(codes.T, row, anchor_words, bits, products)
                has_products = True
            if abs(margin) <= error_bound:
                if not has_weights:
                    for j in range(anchor_count):
                        gradient_weights[j] = quantized_weights[j] * _approximate_sigmoid(
                            scale * np.float32(products[j])
                        )
                    has_weights = True
                total = np.int32(0)  # Without the casts, numba would add in 64 bits.
                for j in range(anchor_count):
                    total = np.int32(total + np.int32(np.int32(gradient_weights[j]) * anchor_bits[bit, j]))
                margin = linear_term - quantum * total
            if abs(margin) <= rounding_error:
                margin = linear_term
                for j in range(anchor_count):
                    margin -= weights[j] * sigmoid[bits + products[j]] * anchor_bits[bit, j]
            if (margin >= 0) != (b[row, bit] > 0):
                b[row, bit] = -b[row, bit]
                delta = np.int16(2 * b[row, bit])
                for j in range(anchor_count):
                    products[j] += delta * anchor_bits[bit, j]
                for other in range(bits):
                    linear_terms[row, other] -= delta * coupling[bit, other]
                error_bound, has_weights = error_bound + flip_error, False

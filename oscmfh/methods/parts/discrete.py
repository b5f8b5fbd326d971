"""Codes as rows of ±1, and discrete cyclic coordinate descent on them."""

from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from oscmfh.utils.jit import compiled

type Sign = Literal[-1, 1]


def compute_signs(values: np.ndarray, zero: Sign = -1, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return the sign of each value as ±1. `zero` is the sign of 0, which differs between papers."""
    signs: np.ndarray = (values > 0 if zero < 0 else values >= 0).astype(dtype)
    signs *= 2
    signs -= 1
    return signs


def draw_random_signs(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Return independent, uniformly distributed ±1 values as float64."""
    return compute_signs(rng.integers(2, size=shape, dtype=np.int8))


def draw_random_rotation(rng: np.random.Generator, bits: int) -> np.ndarray:
    """Return a random orthogonal bits × bits matrix: the left singular vectors of a Gaussian matrix."""
    return np.linalg.svd(rng.standard_normal((bits, bits)))[0]


def sweep_bits(
    codes: np.ndarray, targets: np.ndarray, coupling: np.ndarray, sweep_count: int = 1, zero: Sign = -1
) -> int:
    """Decrease tr(BABᵀ) − 2 tr(BHᵀ) by coordinate descent on B in place, and return the number of flips.

    Each sweep sets b_j = sgn(h_j − Σ_{i≠j} A_ji b_i) for every bit j in order, using the updated bits.
    B is `codes` (rows × bits, C-contiguous float64), H is `targets`, and A is the symmetric `coupling`.
    Rows are independent, so `codes` may be any block of rows.
    """
    off_diagonal = np.array(coupling, np.float64, order="C")
    np.fill_diagonal(off_diagonal, 0)
    margins = codes @ off_diagonal
    np.subtract(targets, margins, out=margins)
    return int(_sweep_rows(codes, margins, off_diagonal, sweep_count, float(zero)))


@compiled
def _sweep_rows(
    codes: np.ndarray, margins: np.ndarray, coupling: np.ndarray, sweep_count: int, zero: float
) -> int:
    """`margins` holds the argument of sgn for each bit, and is updated when another bit of the row flips."""
    row_count, bit_count = codes.shape
    flip_count = 0
    for row in range(row_count):
        for _ in range(sweep_count):
            previous_flip_count = flip_count
            for bit in range(bit_count):
                margin = margins[row, bit]
                if (margin if margin != 0 else zero) * codes[row, bit] < 0:
                    delta = 2 * codes[row, bit]
                    codes[row, bit] = -codes[row, bit]
                    flip_count += 1
                    for other_bit in range(bit_count):
                        margins[row, other_bit] += delta * coupling[bit, other_bit]
            if flip_count == previous_flip_count:
                break
    return flip_count

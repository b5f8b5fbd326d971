"""The feature map φ. It depends only on the seed and the input feature count, and stores no training data."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, iter_row_blocks, to_compact, to_dense
from oscmfh.methods.state import Schema, State
from oscmfh.utils.jit import compiled

# Fitting takes cubic time in the feature count, so additional features are folded onto this many columns.
MAX_LINEAR_FEATURES = 4096
# Inputs with at least this many features, such as tags, are separable enough without Fourier features.
_MIN_LINEAR_ONLY_FEATURES = 1000
# Each random direction gives a cosine and a sine feature. Low-dimensional inputs need fewer directions.
_MAX_DIRECTIONS, _DIRECTIONS_PER_FEATURE = 512, 24
# The kernel's σ. It is reduced below the given feature count, where a narrower kernel is approximated well.
_BANDWIDTH, _FULL_BANDWIDTH_FEATURES = 0.6, 100
# A row's largest magnitude is clipped to this multiple of the norm of its other values.
_LINEAR_CLIP_RATIO, _ROOT_CLIP_RATIO = 3.0, 1.5
# Features are quantised, so that sums of their products are exact and can be subtracted exactly. Fourier
# features are integers, small enough for float32 to sum the products of `BLOCK_ROWS` rows exactly.
_QUANTIZATION_SCALE = 2.0**20
_FOURIER_AMPLITUDE = 63
BLOCK_ROWS = 2048
# The total variance of the scaled linear features, relative to that of the Fourier features.
_LINEAR_VARIANCE_RATIO = 0.5
# The maximum variance of a scaled linear feature, relative to that of the median feature.
_MAX_RELATIVE_VARIANCE = 10
_MIN_VARIANCE = 1e-14
# `np.partition` copies its input, and this many rows fit in the CPU cache.
_PARTITION_BLOCK_ROWS = 64


class MappedRows(NamedTuple):
    """φ of some rows, in two column blocks: `linear` is float64, dense or sparse; `fourier` is float32."""

    linear: Features
    fourier: np.ndarray

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        split = self.linear.shape[1]
        product: np.ndarray = self.linear @ weights[:split]
        if self.fourier.size:
            product += self.fourier @ weights[split:]
        return product


class FeatureMap(State, ABC):
    """A map to `output_count` features, of which the first `linear_count` form the linear block."""

    output_count: int
    linear_count: int

    @abstractmethod
    def __call__(self, rows: Features, include_fourier: bool = True) -> MappedRows: ...

    @abstractmethod
    def compute_scales(self, variances: np.ndarray) -> np.ndarray:
        """Return scale factors for the first `len(variances)` features, so one ridge penalty suits all."""

    @abstractmethod
    def is_equal(self, other: FeatureMap) -> bool:
        """Return whether `other`, a map for the same input feature count, computes the same function."""


class RandomFeatures(FeatureMap):
    """φ(x) = [u, cos(rW), sin(rW)], where u is x and r is its signed square root, both normalised.

    The last two blocks are random Fourier features of a Gaussian kernel (Rahimi and Recht, 2007), with
    orthogonal directions W (Yu et al., 2016). Each row is first shifted so that its first decile is zero, and
    its largest value is clipped. This makes φ robust to scale, to an offset and to one dominant feature.
    """

    saved_as = Schema(
        "mesh_random_features",
        {"seed": "seed", "width": "output_count", "linear_width": "linear_count", "directions": "directions"},
    )

    def __init__(self, input_count: int, seed: int, kernel: bool = True) -> None:
        self.seed = seed
        self.linear_count, self.output_count = count_output_features(input_count, kernel)
        self.directions = np.zeros((0, 0))
        if direction_count := (self.output_count - self.linear_count) // 2:
            rng = np.random.default_rng([seed, 3])
            self.directions = _sample_orthogonal_directions(self.linear_count, direction_count, rng)

    def __call__(self, rows: Features, include_fourier: bool = True) -> MappedRows:
        rows = to_dense(rows) if self.directions.size else _choose_storage(rows)
        deciles = _compute_first_deciles(rows)
        linear = fold_columns(_normalize_rows(rows, deciles, apply_sqrt=False), self.linear_count)
        if not (include_fourier and self.directions.size):
            return MappedRows(linear, np.zeros((rows.shape[0], 0), np.float32))
        phases = (_normalize_rows(rows, deciles, apply_sqrt=True) @ self.directions).astype(np.float32)
        fourier = np.empty((len(phases), 2 * phases.shape[1]), np.float32)
        cosines, sines = np.hsplit(fourier, 2)
        np.cos(phases, out=cosines)
        np.sin(phases, out=sines)
        fourier *= _FOURIER_AMPLITUDE
        return MappedRows(linear, np.rint(fourier, out=fourier))

    def compute_scales(self, variances: np.ndarray) -> np.ndarray:
        """Partially standardise the linear features, then give each block a fixed total variance."""
        linear, fourier = np.split(variances, [self.linear_count])
        scales, is_variable = np.zeros(len(linear)), linear > _MIN_VARIANCE
        if is_variable.any():
            linear, median = linear[is_variable], np.median(linear[is_variable])
            divisors = np.maximum(np.sqrt((linear + 0.1 * median) * median), linear / _MAX_RELATIVE_VARIANCE)
            scales[is_variable] = np.sqrt(_LINEAR_VARIANCE_RATIO / (divisors * np.sum(linear / divisors)))
        # A variance below 1 per Fourier feature is mostly quantisation error, and must not be amplified.
        return np.concatenate([scales, np.full(len(fourier), max(fourier.sum(), len(fourier), 1) ** -0.5)])

    def is_equal(self, other: FeatureMap) -> bool:
        return (
            isinstance(other, RandomFeatures)
            and self.seed == other.seed
            and self.output_count == other.output_count
        )


def count_output_features(input_count: int, kernel: bool = True) -> tuple[int, int]:
    """Return the linear and the total feature count of φ, for rows of `input_count` features."""
    linear_count = min(input_count + 1, MAX_LINEAR_FEATURES)
    if not kernel or input_count >= _MIN_LINEAR_ONLY_FEATURES:
        return linear_count, linear_count
    return linear_count, linear_count + 2 * min(_DIRECTIONS_PER_FEATURE * linear_count, _MAX_DIRECTIONS)


def fold_columns(rows: Features, column_count: int) -> Features:
    """Return `rows` with column j added to column j mod `column_count` (feature hashing)."""
    if rows.shape[1] == column_count:
        return rows
    if isinstance(rows, np.ndarray) and rows.shape[1] > column_count:
        result = rows[:, :column_count].copy()
        for start in range(column_count, rows.shape[1], column_count):
            block = rows[:, start : start + column_count]
            result[:, : block.shape[1]] += block
        return result
    columns = np.arange(rows.shape[1])
    return rows @ sparse.csr_array((np.ones(len(columns)), (columns, columns % column_count)))


def _sample_orthogonal_directions(dimension: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return W, of shape dimension × count, whose columns are orthogonal within blocks of `dimension`."""
    bases = [
        np.linalg.qr(rng.standard_normal((dimension, min(dimension, count)))).Q
        for _ in range(-(-count // dimension))
    ]
    sigma = _BANDWIDTH * min(dimension / _FULL_BANDWIDTH_FEATURES, 1) ** 0.3
    directions: np.ndarray = np.hstack(bases)[:, :count] * (dimension**0.5 / sigma)
    # Rounding makes W equal on machines whose LAPACK results differ in the last digits.
    return np.asarray(np.rint(directions * 1024) / 1024)


def _choose_storage(rows: Features) -> Features:
    """Return `rows` as a sparse matrix if their density is low and every first decile is 0, else as dense."""
    rows = to_compact(rows)
    return to_dense(rows) if sparse.issparse(rows) and _has_nonzero_decile(rows) else rows


def _compute_first_deciles(rows: Features) -> np.ndarray:
    if not isinstance(rows, np.ndarray):
        return np.zeros(rows.shape[0])
    decile_index = (rows.shape[1] - 1) // 10
    deciles = np.zeros(len(rows))
    for block in iter_row_blocks(len(rows), _PARTITION_BLOCK_ROWS):
        # Rectified features have a decile of 0, and their many ties make `np.partition` slow.
        if _has_nonzero_decile(rows[block]):
            deciles[block] = np.partition(rows[block], decile_index, axis=1)[:, decile_index]
    return deciles


def _has_nonzero_decile(rows: Features) -> bool:
    """Return whether the first decile of any row differs from 0."""
    decile_index = (rows.shape[1] - 1) // 10
    if ((rows > 0).sum(axis=1, dtype=np.int32) >= rows.shape[1] - decile_index).any():
        return True
    return bool(((rows < 0).sum(axis=1, dtype=np.int32) > decile_index).any())


def _normalize_rows(rows: Features, shifts: np.ndarray, apply_sqrt: bool) -> Features:
    """Return `rows - shifts`, clipped and normalised, with an additional column for the relative shift."""
    shape = rows.shape[0], rows.shape[1] + 1
    clip_ratio = _ROOT_CLIP_RATIO if apply_sqrt else _LINEAR_CLIP_RATIO
    if isinstance(rows, np.ndarray):
        result = np.empty(shape)
        _normalize_dense_rows(np.ascontiguousarray(rows), shifts, apply_sqrt, clip_ratio, result)
        return result
    values = rows.data.astype(np.float64)
    _normalize_sparse_rows(values, rows.indptr, apply_sqrt, clip_ratio)
    return sparse.csr_array((values, rows.indices, rows.indptr), shape=shape)


@compiled
def _normalize_dense_rows(
    rows: np.ndarray, shifts: np.ndarray, apply_sqrt: bool, clip_ratio: float, result: np.ndarray
) -> None:
    for row in range(len(rows)):
        values, shift = result[row, :-1], shifts[row]
        for column in range(len(values)):
            values[column] = rows[row, column] - shift
        norm = _normalize_vector(values, apply_sqrt, clip_ratio)
        if apply_sqrt:
            norm *= norm
        relative_shift = shift / (abs(shift) + norm) if shift else 0.0
        result[row, -1] = np.rint(relative_shift * _QUANTIZATION_SCALE) / _QUANTIZATION_SCALE


@compiled
def _normalize_sparse_rows(
    values: np.ndarray, indptr: np.ndarray, apply_sqrt: bool, clip_ratio: float
) -> None:
    for row in range(len(indptr) - 1):
        _normalize_vector(values[indptr[row] : indptr[row + 1]], apply_sqrt, clip_ratio)


@compiled
def _normalize_vector(values: np.ndarray, apply_sqrt: bool, clip_ratio: float) -> float:
    """Clip the largest magnitude, normalise and quantise `values` in place. Return the clipped norm."""
    if apply_sqrt:
        for index in range(len(values)):
            values[index] = np.copysign(np.sqrt(abs(values[index])), values[index])
    max_square = other_squares = 0.0
    for value in values:
        other_squares += min(value * value, max_square)
        max_square = max(value * value, max_square)
    if other_squares:
        max_square = min(max_square, clip_ratio * clip_ratio * other_squares)
    norm, limit = np.sqrt(max_square + other_squares), np.sqrt(max_square)
    factor = _QUANTIZATION_SCALE / norm if norm else 0.0
    for index in range(len(values)):
        values[index] = np.rint(min(max(values[index], -limit), limit) * factor) / _QUANTIZATION_SCALE
    return float(norm)

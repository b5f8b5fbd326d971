"""The `features` setting: scaling features to the range that the methods' default parameters assume."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import numpy as np
from scipy import sparse

from oscmfh.data.dataset import Pairs
from oscmfh.data.features import MODALITIES, Features, iter_row_blocks, to_compact, to_dense
from oscmfh.data.lazy_features import LazyFeatures

type ScalingMode = Literal["auto", "as-is", "unit", "standard"]
SCALING_MODES: tuple[ScalingMode, ...] = ("auto", "as-is", "unit", "standard")

# The typical range: from histograms that sum to 1, to raw counts of visual words.
MIN_RMS_RADIUS = 0.05
MAX_FEATURE_STD = 5.0
# The RMS radii that "auto" gives out-of-range images and texts: those of Wiki, to which the defaults apply.
DEFAULT_RMS_RADII = (0.15, 0.35)

_BLOCK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class FeatureScaler:
    """The transformation of a whole stream and its queries: (x − centre) · factor, or rows of unit norm.

    It is fitted once, on the first chunk, because a change of units would invalidate the methods' sufficient
    statistics. `factors` and `centres` have one entry per modality. Index files store the three fields.
    """

    mode: ScalingMode = "as-is"
    factors: tuple[float | np.ndarray, ...] = (1.0, 1.0)
    centres: tuple[np.ndarray | None, ...] = (None, None)

    @classmethod
    def fit(
        cls, mode: ScalingMode, image: Features, text: Features, input_scale: float | None = None
    ) -> Self:
        """Return the scaler for a stream that starts with the rows `image` and `text`.

        "auto" is the identity if both modalities are in the typical range. Otherwise it scales them to the
        RMS radius `input_scale`, or to `DEFAULT_RMS_RADII` if that is None, so their units have no effect.
        "standard" gives each column unit variance, and zero mean unless the features are mostly zeros.
        """
        modalities = (image, text)
        if mode == "auto" and not all(is_in_typical_range(rows, input_scale) for rows in modalities):
            targets = (input_scale, input_scale) if input_scale else DEFAULT_RMS_RADII
            radii = zip(targets, map(compute_rms_radius, modalities), strict=True)
            return cls(mode, tuple(target / radius if radius else 1.0 for target, radius in radii))
        if mode == "standard":
            factors, centres = zip(*map(_fit_standardization, modalities), strict=True)
            return cls(mode, factors, centres)
        return cls(mode)

    @property
    def is_identity(self) -> bool:
        """Whether `apply` returns its input unchanged."""
        return self.mode in ("auto", "as-is") and self.factors == (1, 1)

    def apply(self, rows: Features, modality: int) -> Features:
        """Return the scaled `rows` of `modality`, 0 for images or 1 for texts. `rows` is not modified."""
        if self.is_identity:
            return rows
        if isinstance(rows, LazyFeatures):
            return rows.map_rows(partial(self.apply, modality=modality))
        if self.mode == "unit":
            squares = np.square(rows, dtype=np.float64) if isinstance(rows, np.ndarray) else rows.power(2)
            norms = np.sqrt(squares.sum(axis=1, dtype=np.float64))
            return _multiply(rows, 1 / np.where(norms > 0, norms, 1)[:, None])
        if (centre := self.centres[modality]) is not None:
            rows = to_dense(rows) - centre
        return _multiply(rows, self.factors[modality])

    def apply_to_pairs(self, pairs: Pairs) -> Pairs:
        """Return `pairs` with both modalities scaled."""
        if self.is_identity:
            return pairs
        return replace(pairs, image=self.apply(pairs.image, 0), text=self.apply(pairs.text, 1))

    def describe(self) -> str:
        """Return a phrase for captions. `stream_check` hashes it, so rewording it invalidates exports."""
        if self.is_identity:
            return "as they are"
        if self.mode == "unit":
            return "each row at unit length"
        if self.mode == "standard":
            return "each column standardised by the first chunk"
        return " and ".join(
            f"{modality} × {factor:.3g}" for modality, factor in zip(MODALITIES, self.factors, strict=True)
        )


def compute_rms_radius(rows: Features) -> float:
    """Return the root mean squared distance of `rows` from their mean.

    If all rows are equal, estimate it from the median absolute deviation of that row's values, which is
    robust to an offset or one large column. If that is zero too, return the row's norm.
    """
    mean, variance = _compute_column_moments(rows)
    robust_estimate = float(np.median(np.abs(mean - np.median(mean)))) * math.sqrt(len(mean))
    return math.sqrt(variance.sum()) or robust_estimate or float(np.linalg.norm(mean))


def is_in_typical_range(rows: Features, input_scale: float | None = None) -> bool:
    """Return whether the scale of `rows` suits a method's default parameters. All-zero rows always do.

    For a method that declares an `input_scale`, the range starts at half of that RMS radius.
    """
    radius, min_radius = compute_rms_radius(rows), input_scale / 2 if input_scale else MIN_RMS_RADIUS
    return not radius or min_radius <= radius <= MAX_FEATURE_STD * math.sqrt(rows.shape[1])


def _fit_standardization(rows: Features) -> tuple[np.ndarray, np.ndarray | None]:
    mean, variance = _compute_column_moments(rows)
    factors = 1 / np.sqrt(np.where(variance > 0, variance, 1))
    return factors, None if sparse.issparse(to_compact(rows)) else mean


def _compute_column_moments(rows: Features) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and sample variance. A constant column's variance is exactly 0."""
    row_count, feature_count = rows.shape
    mean = rows.sum(axis=0, dtype=np.float64) / row_count
    if isinstance(rows, np.ndarray):
        blocks = iter_row_blocks(row_count, _BLOCK_ROWS)
        squared_deviations = sum(np.square(rows[block] - mean).sum(axis=0) for block in blocks)
    else:
        stored_part = np.bincount(rows.indices, np.square(rows.data - mean[rows.indices]), feature_count)
        zero_counts = row_count - np.bincount(rows.indices, minlength=feature_count)
        squared_deviations = stored_part + zero_counts * mean**2
    variance = squared_deviations / max(1, row_count - 1)
    return mean, np.where(variance > (1e-12 * mean) ** 2, variance, 0)


def _multiply(rows: Features, factor: float | np.ndarray) -> Features:
    if isinstance(rows, np.ndarray):
        return np.multiply(rows, factor, out=np.empty_like(rows))
    return sparse.csr_array(rows.multiply(factor))

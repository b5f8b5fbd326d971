"""Binary sketches of one modality's features, for instance-level similarity search."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, iter_row_blocks, to_dense
from oscmfh.index import kernels
from oscmfh.index.kernels import LANES, OutputSlots
from oscmfh.methods.arrays import compute_squared_norms
from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.state import Schema, State

_MAX_BITS = 1024
# Low-dimensional features get two bits per dimension, up to this total.
_MAX_OVERSAMPLED_BITS = 512
# Sample sizes: stored sketches for the mean, and new rows for a centre.
_MEAN_SAMPLE_SIZE, _CENTRE_SAMPLE_SIZE = 4096, 1024
# A Gaussian vector's cosine with its sign vector is √(2/π); the reciprocal makes reconstructions unbiased.
_SIGN_CORRECTION = math.sqrt(math.pi / 2)
# Vectors that are closer than this differ only by rounding.
_TOLERANCE = 1e-6


def compute_sketch_bits(feature_count: int) -> int:
    """Return the sketch length for `feature_count` features, a multiple of 64.

    >>> [compute_sketch_bits(count) for count in (10, 128, 384, 768, 4096)]
    [64, 256, 512, 768, 1024]
    """
    min_bits = max(feature_count, min(2 * feature_count, _MAX_OVERSAMPLED_BITS))
    return min(64 * math.ceil(min_bits / 64), _MAX_BITS)


def sample_indices(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices in `range(count)`."""
    return np.arange(count) if count <= max_count else np.linspace(0, count - 1, max_count).astype(np.int64)


def sample_labelled_rows(labels: sparse.csr_array, sample_size: int, rows_per_class: int) -> np.ndarray:
    """Return `sample_size` evenly spaced rows of `labels`, and `rows_per_class` rows of every class."""
    by_class = labels.tocsc()
    class_rows = np.split(by_class.indices, by_class.indptr[1:-1])
    class_samples = [rows[sample_indices(len(rows), rows_per_class)] for rows in class_rows]
    return np.union1d(sample_indices(labels.shape[0], sample_size), np.concatenate(class_samples))


def _quantize_mean(mean: np.ndarray, sample: np.ndarray, count: int) -> np.ndarray:
    """Round the `mean` of `count` vectors so that the rounding error equals its standard error.

    An exact mean would disclose a removed vector, as the difference from the sum of the remaining ones.
    """
    step = math.sqrt(12 * np.square(sample - mean).mean() / count)
    return np.rint(mean / step) * step if step else mean


class EncodedQueries(NamedTuple):
    """The query arguments of `kernels.scan_sketches`: a direction and an offset per query and segment."""

    directions: np.ndarray
    offsets: np.ndarray
    curvature: float


class SketchStore(State):
    """One sketch per row, in insertion order.

    A row is normalised and randomly rotated. Its sketch is the signs and the norm of its residual from a
    centre. A *segment* is a range of rows with one centre. A new segment starts at the current mean whenever
    the row count has doubled, so the centre tracks the data and stored sketches never change.
    """

    saved_as = Schema(
        "sketches",
        {
            "width": "feature_count",
            "rotation_signs": "_rotation_signs",
            "signs": "_blocks",
            "lengths": "_norms",
            "centres": "_centres",
            "run_starts": "_segment_starts",
            "rows_at_last_centre": "_row_count_at_last_centre",
        },
    )

    _centres: np.ndarray
    _row_count_at_last_centre: int

    def __init__(self, feature_count: int, seed: int) -> None:
        from scipy.fft import next_fast_len

        self.feature_count = feature_count
        size = next_fast_len(max(feature_count, self.bits), real=True)
        self._rotation_signs = np.random.default_rng([seed, 3]).choice(np.array([-1, 1], np.int8), (2, size))
        self._clear_rows()

    def __len__(self) -> int:
        return len(self._norms.array)

    @property
    def bits(self) -> int:
        return compute_sketch_bits(self.feature_count)

    @cached_property
    def mean(self) -> np.ndarray:
        """The estimated mean of the rotated vectors."""
        sample = self.reconstruct_vectors(sample_indices(len(self), _MEAN_SAMPLE_SIZE))
        return np.asarray(sample.mean(axis=0, dtype=np.float64), np.float32)

    @cached_property
    def rms_radius(self) -> float:
        """The root-mean-square distance from the mean, or 1 if all vectors are equal."""
        rows = sample_indices(len(self), _MEAN_SAMPLE_SIZE)
        centres = self._get_centres(rows)
        residuals, shifts = self.reconstruct_vectors(rows) - centres, centres - self.mean
        squares = self._norms.array[rows] ** 2 + ((2 * residuals + shifts) * shifts).sum(axis=1)
        radius = math.sqrt(max(squares.mean(), 0))
        return radius if radius > _TOLERANCE else 1.0

    def rotate_features(self, features: Features) -> np.ndarray:
        """Normalise the rows, and rotate them by two rounds of random signs and a DCT."""
        from scipy.fft import dct

        norms = np.sqrt(compute_squared_norms(features))
        norms[norms == 0] = 1
        size = self._rotation_signs.shape[1]
        vectors = np.zeros((features.shape[0], size), np.float32)
        vectors[:, : self.feature_count] = to_dense(features) * (math.sqrt(size / self.bits) / norms[:, None])
        for signs in self._rotation_signs:
            vectors *= signs
            vectors = dct(vectors, norm="ortho", overwrite_x=True)
        return vectors[:, : self.bits]

    def reconstruct_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Return unbiased estimates of the rotated vectors of `rows`."""
        scales = self._norms.array[rows] * np.float32(_SIGN_CORRECTION / math.sqrt(self.bits))
        vectors: np.ndarray = self._get_signs(rows) * scales[:, None]
        vectors += self._get_centres(rows)
        return vectors

    def update_centre(self, features: Features) -> None:
        """Start a new segment if appending `features` doubles the row count or adds a second distinct row."""
        batch_size = features.shape[0]
        is_constant = self._is_constant()
        if is_constant or len(self) + batch_size >= 2 * self._row_count_at_last_centre:
            sample = self.rotate_features(features[sample_indices(batch_size, _CENTRE_SAMPLE_SIZE)])
            if not is_constant or np.abs(sample - self._centres[0]).max() > _TOLERANCE:
                self._start_segment(sample, batch_size)

    def append_vectors(self, vectors: np.ndarray) -> None:
        residuals = vectors - self._centres[-1]
        words = np.packbits(residuals > 0, axis=1, bitorder="little").view("<u8")
        self._append_sketches(words, np.sqrt(compute_squared_norms(residuals)))

    def match_features(self, rows: np.ndarray, features: Features) -> np.ndarray:
        """Return a mask of the `rows` whose sketch is that of the corresponding row of `features`."""
        residuals = self.rotate_features(features) - self._get_centres(rows)
        norm_errors = np.abs(np.sqrt(compute_squared_norms(residuals)) - self._norms.array[rows])
        errors: np.ndarray = np.maximum(norm_errors, (-residuals * self._get_signs(rows)).max(axis=1))
        return errors < 2 * _TOLERANCE

    def retain_rows(self, row_mask: np.ndarray) -> None:
        """Delete the rows outside `row_mask`, and the centres that become unused."""
        rows = np.flatnonzero(row_mask)
        if len(rows) == len(self):
            return
        segments, segment_starts = np.unique(self._find_segments(rows), return_index=True)
        words, norms, centres = self._get_words(rows), self._norms.array[rows], self._centres[segments]
        row_count_at_last_centre = min(self._row_count_at_last_centre, len(rows))
        self._clear_rows()
        self._centres, self._segment_starts = centres, segment_starts
        self._row_count_at_last_centre = row_count_at_last_centre
        self._append_sketches(words, norms)

    def encode_vectors(self, queries: np.ndarray) -> EncodedQueries:
        """Encode rotated vectors of this modality, for the distance ‖query − vector‖² / (2 · rms_radius²)."""
        curvature = 0.5 / self.rms_radius**2
        directions = queries[:, None] - self._centres
        offsets = 1 - curvature * np.einsum("qsb,qsb->qs", directions, directions)
        return EncodedQueries(2 * curvature * directions, offsets, curvature)

    def encode_directions(self, directions: np.ndarray) -> EncodedQueries:
        """Encode unit directions, for the similarity direction · (vector − mean) / rms_radius."""
        scaled = directions.astype(np.float32) / self.rms_radius
        offsets = np.einsum("qb,sb->qs", scaled, self._centres - self.mean)
        return EncodedQueries(np.repeat(scaled[:, None], len(self._centres), axis=1), offsets, 0.0)

    def compute_distances(
        self, queries: EncodedQueries, query_index: int, slots: OutputSlots, distances: np.ndarray
    ) -> None:
        """Write each row's distance from one query to its slot in `distances`."""
        sketches = self._blocks.array, self._norms.array, self._segment_starts
        query = queries.directions[query_index], queries.offsets[query_index], np.float32(queries.curvature)
        kernels.scan_sketches(*sketches, *query, *slots, distances)

    def _clear_rows(self) -> None:
        self._blocks = RowBuffer(np.zeros((0, self.bits // 64, LANES), "<u8"))
        self._norms = RowBuffer(np.zeros(0, np.float32))
        self._centres = np.zeros((0, self.bits), np.float32)
        self._segment_starts = np.zeros(0, np.int64)
        self._row_count_at_last_centre = 0
        self._invalidate_statistics()

    def _invalidate_statistics(self) -> None:
        for name in ("mean", "rms_radius"):
            vars(self).pop(name, None)

    def _is_constant(self) -> bool:
        """Return whether every stored vector equals the centre, as a single first row does."""
        return len(self._centres) == 1 and bool(self._norms.array.max() < _TOLERANCE)

    def _start_segment(self, sample: np.ndarray, batch_size: int) -> None:
        """Add a centre at the mean of the stored rows and of a new batch, which `sample` represents."""
        row_count, centre = len(self), sample.mean(axis=0, dtype=np.float64)
        if row_count:
            centre += (self.mean - centre) * row_count / (row_count + batch_size)
        centre = _quantize_mean(centre, sample, row_count + batch_size)
        # A centre that equals a stored vector would disclose it, so those rows move to the new segment.
        moved_count = row_count if self._is_constant() else 0
        old_centre = self._centres[:1]
        if moved_count:
            self._clear_rows()
        self._centres = np.vstack([self._centres, centre.astype(np.float32)])
        self._segment_starts = np.append(self._segment_starts, len(self))
        self._row_count_at_last_centre = row_count + batch_size
        for block in iter_row_blocks(moved_count, _CENTRE_SAMPLE_SIZE):
            self.append_vectors(old_centre.repeat(block.stop - block.start, axis=0))

    def _append_sketches(self, words: np.ndarray, norms: np.ndarray) -> None:
        rows = np.arange(len(self), len(self) + len(words))
        new_block_count = math.ceil((len(self) + len(words)) / LANES) - len(self._blocks.array)
        self._blocks.append(np.zeros((new_block_count, self.bits // 64, LANES), "<u8"))
        self._blocks.array[rows // LANES, :, rows % LANES] = words
        self._norms.append(norms)
        self._invalidate_statistics()

    def _get_words(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._blocks.array[rows // LANES, :, rows % LANES])

    def _get_signs(self, rows: np.ndarray) -> np.ndarray:
        bits = np.unpackbits(self._get_words(rows).view(np.uint8), axis=1, bitorder="little")
        return 2 * bits.view(np.int8) - 1

    def _get_centres(self, rows: np.ndarray) -> np.ndarray:
        return self._centres.take(self._find_segments(rows), axis=0)

    def _find_segments(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._segment_starts, rows, side="right") - 1

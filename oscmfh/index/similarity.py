"""Instance-level similarity: the sketches of both modalities, and the encoding of queries against them."""

from collections.abc import Iterator

import numpy as np

from oscmfh.data.features import Features, iter_row_blocks, to_dense
from oscmfh.index.cca import RegularizedCCA
from oscmfh.index.sketches import EncodedQueries, SketchStore
from oscmfh.methods.arrays import compute_squared_norms, normalize_rows
from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.state import Schema, State
from oscmfh.utils.threads import blas_threads

_BLOCK_ROWS = 1024
# In a shared space, the CCA direction is added to the query with a weight that tends to this maximum, and
# that is half of it at this number of pairs.
_MAX_CCA_WEIGHT, _HALF_WEIGHT_PAIR_COUNT = 0.6, 4000
# The weight of the prior mean, in rows. Without it, the mean of a few rows could cancel the query.
_PRIOR_ROW_COUNT = 16


class SketchSimilarity(State):
    """The sketches, and the CCA that relates the modalities. Dictionaries are keyed by modality index.

    Attributes:
        sketches: One row per item that has the modality, in item order.
        vectors: The float32 features of the same rows, or None if the index does not store them.
        prior_means: The encoder's mean rotated vector, where it is known in advance.
    """

    saved_as = Schema(
        "likeness",
        {
            "shared_space": "shared_space",
            "seed": "_seed",
            "sketches": "sketches",
            "usual_points": "prior_means",
            "pairing": "_cca",
            "vectors": "vectors",
        },
        version=2,
    )

    def __init__(self, shared_space: bool, seed: int, store_vectors: bool) -> None:
        self.shared_space, self._seed = shared_space, seed
        self.sketches: dict[int, SketchStore] = {}
        self.vectors: dict[int, RowBuffer] | None = {} if store_vectors else None
        self.prior_means: dict[int, np.ndarray] = {}
        self._cca: RegularizedCCA | None = None

    @property
    def is_cross_modal(self) -> bool:
        """Whether a text can be compared with an image."""
        return self.shared_space or self._fitted_cca is not None

    def create_stores(self, feature_counts: dict[int, int]) -> None:
        """Create an empty sketch store for each modality in `feature_counts` that has none."""
        for modality in sorted(feature_counts.keys() - self.sketches.keys()):
            self.sketches[modality] = SketchStore(feature_counts[modality], self._seed)
            if self.vectors is not None:
                self.vectors[modality] = RowBuffer(np.zeros((0, feature_counts[modality]), np.float32))

    def append_rows(self, features: dict[int, Features]) -> None:
        """Sketch `features`, and update the CCA if they have both modalities."""
        for modality, rows in features.items():
            self.sketches[modality].update_centre(rows)
            if self.vectors is not None:
                self.vectors[modality].append(to_dense(rows))
        for vectors in self._rotate_blocks(features):
            for modality, block in zip(features, vectors, strict=True):
                self.sketches[modality].append_vectors(block)
            if len(vectors) == 2:
                self._update_cca(vectors, 1)

    def retain_rows(self, row_masks: list[np.ndarray]) -> None:
        """Delete each modality's rows outside its mask."""
        for modality, sketches in self.sketches.items():
            sketches.retain_rows(row_masks[modality])
            if self.vectors is not None and not row_masks[modality].all():
                self.vectors[modality] = RowBuffer(self.vectors[modality].array[row_masks[modality]])

    def unlearn_pairs(self, features: dict[int, Features]) -> None:
        """Subtract the pairs in `features` from the CCA's statistics."""
        for vectors in self._rotate_blocks(features):
            self._update_cca(vectors, -1)

    def reset_cca(self) -> None:
        self._cca = None

    @blas_threads(1)
    def solve_cca(self) -> None:
        if cca := self._fitted_cca:
            cca.solve_map()

    def encode_queries(self, features: Features, modality: int, target: int) -> EncodedQueries:
        """Encode queries of `modality` for a scan of the sketches of the modality `target`."""
        vectors = self.sketches[modality].rotate_features(features)
        if target == modality:
            return self.sketches[target].encode_vectors(vectors)
        if self.shared_space and self.vectors is not None:  # The sketches select candidates for the cosine.
            return self.sketches[target].encode_directions(vectors)
        directions = np.zeros((len(vectors), self.sketches[target].bits))
        if cca := self._fitted_cca:
            directions = cca.predict_directions(vectors, modality)
        if self.shared_space:
            pair_count = self._cca.pair_count if self._cca else 0
            weight = _MAX_CCA_WEIGHT * pair_count / (pair_count + _HALF_WEIGHT_PAIR_COUNT)
            directions = normalize_rows(
                normalize_rows(self._subtract_mean(vectors, modality)) + weight * directions
            )
        return self.sketches[target].encode_directions(directions)

    def compute_exact_distances(
        self, query: Features, modality: int, target: int, rows: np.ndarray
    ) -> np.ndarray:
        """Return exact distances from one `query` row to the stored vectors of `rows`, on a scan's scale."""
        assert self.vectors is not None
        sketches, candidates = self.sketches[target], self.vectors[target].array[rows]
        candidates /= np.sqrt(compute_squared_norms(candidates)).clip(1e-30).astype(np.float32)[:, None]
        unit_query = normalize_rows(to_dense(query))[0].astype(np.float32)
        if target == modality:
            candidates -= unit_query  # 1 − cosine would cancel for features with a large common offset.
            return np.asarray(compute_squared_norms(candidates) / (2 * sketches.rms_radius**2), np.float32)
        direction = self.encode_queries(query, modality, target).directions[0, 0]
        if self.shared_space:
            products = candidates @ unit_query / sketches.rms_radius
        else:
            products = sketches.rotate_features(candidates) @ direction
        similarities = products - direction @ sketches.mean
        return np.asarray(np.sqrt(1 + similarities**2) - similarities, np.float32)

    @property
    def _fitted_cca(self) -> RegularizedCCA | None:
        return self._cca if self._cca and self._cca.pair_count >= 2 else None

    def _subtract_mean(self, vectors: np.ndarray, modality: int) -> np.ndarray:
        """Subtract each vector's projection on the modality's mean, with a coefficient within [0, 1]."""
        sketches = self.sketches[modality]
        mean = self.prior_means.get(modality, np.zeros(sketches.bits))
        if len(sketches):
            mean = mean + (sketches.mean - mean) * (len(sketches) / (len(sketches) + _PRIOR_ROW_COUNT))
        coefficients = np.einsum("qb,b->q", vectors, mean) / max(mean @ mean, 1e-30)
        residuals: np.ndarray = vectors - np.outer(coefficients.clip(0, 1), mean)
        return residuals

    def _rotate_blocks(self, features: dict[int, Features]) -> Iterator[list[np.ndarray]]:
        """Yield the rotated vectors of each modality, one block of rows at a time."""
        for block in iter_row_blocks(next(iter(features.values())).shape[0], _BLOCK_ROWS):
            yield [
                self.sketches[modality].rotate_features(rows[block]) for modality, rows in features.items()
            ]

    @blas_threads(1)
    def _update_cca(self, vectors: list[np.ndarray], sign: int) -> None:
        self._cca = self._cca or RegularizedCCA(self.sketches[0].bits, self.sketches[1].bits)
        self._cca.update_statistics(vectors, sign)

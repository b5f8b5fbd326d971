"""Kernel features whose map is fitted to the first chunk, and ridge regression on them for a varying ridge.

The sums over the stream and the eigendecomposition are float64. Products with Φ and W only determine signs,
so they are float32; the ridge bounds the growth of their rounding error.
"""

from dataclasses import dataclass

import numpy as np

from oscmfh.data.chunk import View
from oscmfh.methods.parts.float32 import Float32Matrix
from oscmfh.methods.parts.kernel import Anchors, GaussianFeatures
from oscmfh.methods.sharing import IdentityKey, memoize_for_view


@dataclass(frozen=True)
class KernelFeatures:
    """One modality of a chunk as centred kernel features Φ, with K = ΣΦᵀΦ over all chunks so far."""

    centre: np.ndarray
    phi: Float32Matrix
    gram: np.ndarray
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray

    def solve_ridge(self, right: np.ndarray, ridge: float) -> np.ndarray:
        """Return (K + ridge · I)⁻¹ · right. One eigendecomposition of K serves every `ridge`."""
        rotated = self.eigenvectors.T @ right.astype(np.float32)
        rotated /= self.eigenvalues[:, None] + ridge
        solution: np.ndarray = self.eigenvectors @ rotated
        return solution


def get_first_chunk_kernel(first_view: View, anchor_indices: np.ndarray) -> GaussianFeatures:
    """Return the memoised map whose anchors are the rows at `anchor_indices`, with σ their mean distance."""

    def fit_kernel() -> GaussianFeatures:
        anchors = Anchors(first_view.rows[anchor_indices])
        return GaussianFeatures(anchors, anchors.mean_distance(first_view.rows))

    return memoize_for_view(first_view, ("first chunk kernel", anchor_indices.tobytes()), fit_kernel)


def get_kernel_features(
    view: View, kernel: GaussianFeatures, centre: np.ndarray | None, previous_gram: np.ndarray
) -> KernelFeatures:
    """Return the memoised features `kernel(view.rows) − centre`. A `centre` of None is their mean."""

    def compute_features() -> KernelFeatures:
        phi = kernel(view.rows)
        mean = phi.mean(axis=0) if centre is None else centre
        phi -= mean
        gram = previous_gram + phi.T @ phi
        values, vectors = np.linalg.eigh(gram)
        return KernelFeatures(mean, Float32Matrix(phi), gram, values.clip(0), vectors.astype(np.float32))

    return memoize_for_view(view, (kernel, IdentityKey(previous_gram)), compute_features)

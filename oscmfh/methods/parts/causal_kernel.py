"""Kernel features that depend only on the rows seen so far, and sums of their products over the stream.

Each modality has m anchors, sampled from a pool of rows, and the features φ_j(x) = exp(−‖x − a_j‖² / 2w),
where w is the mean of ‖x − a_j‖² over the pool. The pool holds every row until it first has m rows. Until
then the map is provisional: all rows are anchors, and each round refits the map and recomputes its sums.

All objects here are immutable, so runs in lockstep can hold the same instances.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.data.features import Features, stack_rows
from oscmfh.methods.arrays import multiply_skinny, pad_with_zeros
from oscmfh.methods.linalg import get_ridge_solver
from oscmfh.methods.parts.float32 import Float32Matrix
from oscmfh.methods.parts.kernel import Anchors, GaussianFeatures, draw_anchors, fit_gaussian_features
from oscmfh.methods.parts.spectral import compute_principal_components
from oscmfh.methods.sharing import IdentityKey, shared
from oscmfh.methods.state import Schema, State

_PREDICTION_BLOCK_SIZE = 40  # BLAS multiplies blocks this small without packing them first.


class KernelSpace(State):
    """One modality's kernel map φ(x) − mean, and D = ΣΦᵀΦ over all rows so far.

    `pool` holds those rows while the map is provisional, and is None afterwards.
    """

    saved_as = Schema(
        "kernel_space", {"features": "feature_map", "mean": "mean", "gram": "gram", "pool": "pool"}
    )

    def __init__(
        self, feature_map: GaussianFeatures, mean: np.ndarray, gram: np.ndarray, pool: Features | None
    ) -> None:
        self.feature_map, self.mean, self.gram, self.pool = feature_map, mean, gram, pool

    def solve_ridge(self, right: np.ndarray, ridge: float) -> np.ndarray:
        """Return (D + ridge · I)⁻¹ · right, with a memoised factorisation."""
        return get_ridge_solver(self.gram, ridge).solve(right)


@dataclass(frozen=True)
class KernelView:
    """One modality of a chunk as kernel features Φ, with ΦᵀΦ and the space that includes the chunk.

    `previous_phi` holds the features of all previous rows if the map was fitted in this round, else None.
    """

    space: KernelSpace
    phi: np.ndarray
    gram: np.ndarray
    previous_phi: np.ndarray | None

    @cached_property
    def float32_phi(self) -> Float32Matrix:
        return Float32Matrix(self.phi, _PREDICTION_BLOCK_SIZE)

    def correlate(self, targets: np.ndarray) -> np.ndarray:
        """Return Φᵀ · targets."""
        return multiply_skinny(self.phi.T, targets)

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        """Return Φ · weights."""
        return multiply_skinny(self.phi, weights)

    def get_principal_components(self, component_count: int) -> np.ndarray:
        """Return the memoised Φ · P, where P holds the leading eigenvectors of the covariance of Φ."""
        compute = partial(compute_principal_components, self.phi, self.gram, component_count)
        return shared(("principal components", IdentityKey(self.phi), component_count), compute)


@dataclass(frozen=True)
class KernelChunk:
    """A chunk with each modality as kernel features."""

    chunk: Chunk
    views: list[KernelView]

    @property
    def is_provisional(self) -> bool:
        """Whether the next round will refit the map."""
        return self.views[0].space.pool is not None

    def predict_targets(
        self, previous_sums: list[np.ndarray], targets: np.ndarray, ridge: float
    ) -> np.ndarray:
        """Return Σ_v Φ_v (D_v + ridge · I)⁻¹(previous_sums_v + Φ_vᵀ · targets).

        The two products with Φ dominate ROHLSE's training time, so they are computed in float32.
        """
        predictions = np.zeros(targets.shape)
        for view, sums in zip(self.views, previous_sums, strict=True):
            phi = view.float32_phi
            predictions += phi @ view.space.solve_ridge(sums + phi.correlate(targets), ridge)
        return predictions


class KernelSums(State):
    """ΣΦᵀY for each modality, where Y has one row of targets for each row of the stream.

    `targets` holds Y while the map is provisional, and is None afterwards.
    """

    saved_as = Schema("kernel_sums", {"totals": "totals", "targets": "targets"})

    def __init__(self, totals: list[np.ndarray], targets: np.ndarray | None) -> None:
        self.totals, self.targets = totals, targets

    @classmethod
    def create_empty(cls) -> KernelSums:
        return cls([], np.zeros((0, 0)))

    def compute_previous_sums(self, kernel_chunk: KernelChunk, column_count: int) -> list[np.ndarray]:
        """Return the sums over the previous rows under this round's map, zero-padded to `column_count`."""
        totals = self.totals
        if self.targets is not None:
            totals = [
                view.previous_phi.T @ self.targets
                for view in kernel_chunk.views
                if view.previous_phi is not None
            ]
        return [pad_with_zeros(total, len(total), column_count) for total in totals]

    def add_chunk(self, kernel_chunk: KernelChunk, targets: np.ndarray) -> KernelSums:
        """Return new sums that include `kernel_chunk`, whose rows of Y are `targets`."""
        column_count = targets.shape[1]
        previous_sums = self.compute_previous_sums(kernel_chunk, column_count)
        totals = [
            total + view.correlate(targets)
            for total, view in zip(previous_sums, kernel_chunk.views, strict=True)
        ]
        if self.targets is None or not kernel_chunk.is_provisional:
            return KernelSums(totals, None)
        previous_targets = pad_with_zeros(self.targets, len(self.targets), column_count)
        return KernelSums(totals, np.vstack([previous_targets, targets]))


def get_kernel_chunk(
    chunk: Chunk, spaces: list[KernelSpace], anchor_count: int, seed: int, centred: bool
) -> KernelChunk:
    """Return the memoised kernel features of `chunk`.

    Args:
        chunk: The next chunk of the stream.
        spaces: Each modality's space after the previous round, or an empty list in round 1.
        anchor_count: The number m of anchors.
        seed: The run's seed, from which the anchors are sampled.
        centred: Whether to subtract the features' mean over the pool.
    """

    def compute_views() -> list[KernelView]:
        # A separate generator gives every code length the same anchors.
        fit_view = partial(_fit_view, chunk.count, anchor_count, centred, np.random.default_rng([seed, 2]))
        if not spaces:
            return [fit_view(view.rows) for view in chunk.views]
        return [
            _transform_view(space, view.rows)
            if space.pool is None
            else fit_view(stack_rows([space.pool, view.rows]))
            for space, view in zip(spaces, chunk.views, strict=True)
        ]

    return KernelChunk(chunk, shared(("causal kernel", anchor_count, seed, centred), compute_views))


def _fit_view(
    new_row_count: int, anchor_count: int, centred: bool, rng: np.random.Generator, pool: Features
) -> KernelView:
    """Fit the map to `pool`, whose last `new_row_count` rows are this round's."""
    row_count = pool.shape[0]
    anchor_rows = pool[draw_anchors(rng, row_count, anchor_count)] if row_count > anchor_count else pool
    feature_map, values = fit_gaussian_features(Anchors(anchor_rows), pool, use_rms=True)
    mean = values.mean(axis=0) if centred else np.zeros(values.shape[1])
    values -= mean
    previous_phi, phi = values[:-new_row_count], values[-new_row_count:]
    gram = phi.T @ phi
    total = gram + previous_phi.T @ previous_phi if len(previous_phi) else gram
    space = KernelSpace(feature_map, mean, total, pool.copy() if row_count < anchor_count else None)
    return KernelView(space, phi, gram, previous_phi)


def _transform_view(space: KernelSpace, rows: Features) -> KernelView:
    """Apply the fixed map of `space` to `rows`."""
    phi = space.feature_map(rows)
    if space.mean.any():
        phi -= space.mean
    gram = phi.T @ phi
    return KernelView(KernelSpace(space.feature_map, space.mean, space.gram + gram, None), phi, gram, None)

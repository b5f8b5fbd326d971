"""Latent vectors V = Σ_m X_m A_m that are linear in a chunk's features, and their products VᵀV and X_mᵀV."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.data.features import to_dense
from oscmfh.methods.arrays import multiply_skinny
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import compute_positive_eigenpairs
from oscmfh.methods.sharing import shared


@dataclass(frozen=True)
class LatentVectors:
    """VᵀV, and X_mᵀV for each modality m. V itself is computed only when `rows` is read."""

    gram: np.ndarray
    cross_products: list[np.ndarray]
    compute_rows: Callable[[], np.ndarray]

    @cached_property
    def rows(self) -> np.ndarray:
        return self.compute_rows()


class FeatureOperator(Protocol):
    """One modality's X as a linear operator: `x @ weights` is XW, and `x.correlate(targets)` is XᵀT."""

    def __matmul__(self, weights: np.ndarray) -> np.ndarray: ...

    def correlate(self, targets: np.ndarray) -> np.ndarray: ...


class JointFeatures:
    """A chunk's two modalities as one matrix X = [X_1 X_2].

    For V = XA, XᵀV equals (XᵀX)A, which is cheaper for a chunk with many rows. That form is used if
    `column_count`, the total number of columns of A over all calls of `project`, amortises computing X_2ᵀX_1.
    """

    def __init__(self, xs: Sequence[FeatureOperator], column_count: int = 0) -> None:
        self._xs, self._gram = xs, None
        match xs:
            case [Centred() as image, Centred() as text] if _is_gram_cheaper(image, text, column_count):
                key = "joint gram", image.key, text.key
                self._gram = shared(key, lambda: _compute_joint_gram(image, text))

    def compute_products(self, v: np.ndarray) -> LatentVectors:
        """Return the products of an arbitrary V."""
        return LatentVectors(v.T @ v, [x.correlate(v) for x in self._xs], lambda: v)

    def project(self, weights: list[np.ndarray]) -> LatentVectors:
        """Return V = Σ_m X_m A_m, where `weights` holds the A_m."""
        if self._gram is None:
            return self.compute_products(_sum_products(self._xs, weights))
        stacked = np.vstack(weights)
        cross_product = multiply_skinny(self._gram, stacked)
        compute_rows = partial(_sum_products, self._xs, weights)
        return LatentVectors(
            stacked.T @ cross_product, np.split(cross_product, [len(weights[0])]), compute_rows
        )


class RotatedFeatures:
    """A chunk with each X_m rotated to its principal axes Q_m, so that X_mᵀX_m is diagonal.

    Matrices with one row per feature are in the rotated coordinates unless stated otherwise. Projections and
    ridge regressions then read no row of the chunk, and factorise no matrix.
    """

    def __init__(self, xs: Sequence[Centred]) -> None:
        self._xs = xs
        self._eigenvalues, self._axes = zip(*map(_compute_principal_axes, xs), strict=True)
        self._cross_gram = self._axes[1].T @ xs[1].correlate(xs[0].toarray()) @ self._axes[0]  # X_2ᵀX_1

    def rotate(self, matrices: list[np.ndarray]) -> list[np.ndarray]:
        """Return Q_mᵀM_m: each modality's matrix, converted from the original coordinates."""
        return [axes.T @ matrix for axes, matrix in zip(self._axes, matrices, strict=True)]

    def unrotate(self, matrices: list[np.ndarray]) -> list[np.ndarray]:
        """Return Q_m M_m: each modality's matrix, converted to the original coordinates."""
        return [axes @ matrix for axes, matrix in zip(self._axes, matrices, strict=True)]

    def compute_products(self, v: np.ndarray) -> LatentVectors:
        """Return the products of an arbitrary V."""
        return LatentVectors(v.T @ v, self.rotate([x.correlate(v) for x in self._xs]), lambda: v)

    def project(self, weights: list[np.ndarray]) -> LatentVectors:
        """Return V = Σ_m X_m A_m, where `weights` holds the A_m."""
        products = [
            multiply_skinny(self._cross_gram.T, weights[1]),
            multiply_skinny(self._cross_gram, weights[0]),
        ]
        for product, eigenvalues, a in zip(products, self._eigenvalues, weights, strict=True):
            product += eigenvalues[:, None] * a
        gram = weights[0].T @ products[0] + weights[1].T @ products[1]
        return LatentVectors(gram, products, lambda: _sum_products(self._xs, self.unrotate(weights)))

    def solve_ridge(self, v: LatentVectors, ridge: float) -> list[np.ndarray]:
        """Return (X_mᵀX_m + ridge · I)⁻¹ X_mᵀV for each modality."""
        return [
            product / (eigenvalues[:, None] + ridge)
            for product, eigenvalues in zip(v.cross_products, self._eigenvalues, strict=True)
        ]


def get_rotated_features(xs: Sequence[Centred]) -> RotatedFeatures:
    """Return the memoised `RotatedFeatures` of the current chunk's centred modalities `xs`."""
    return shared(("rotated features", *(x.key for x in xs)), lambda: RotatedFeatures(xs))


def get_cross_gram(chunk: Chunk) -> np.ndarray:
    """Return the memoised X_1ᵀX_2 of the current chunk's uncentred rows, computed in float64."""

    def compute_cross_gram() -> np.ndarray:
        image, text = (view.rows.astype(np.float64, copy=False) for view in chunk.views)
        return to_dense(image.T @ text)

    return shared("cross gram", compute_cross_gram)


def _sum_products(xs: Sequence[FeatureOperator], weights: list[np.ndarray]) -> np.ndarray:
    """Return Σ_m X_m A_m."""
    total: np.ndarray = xs[0] @ weights[0] + xs[1] @ weights[1]
    return total


def _is_gram_cheaper(image: Centred, text: Centred, column_count: int) -> bool:
    """Compare multiplication counts. The `size` of a sparse matrix is its number of non-zeros."""
    row_cost = 2 * (image.view.rows.size + text.view.rows.size)
    gram_cost = (image.view.feature_count + text.view.feature_count) ** 2
    return bool(column_count * (row_cost - gram_cost) > text.view.rows.size * image.view.feature_count)


def _compute_joint_gram(image: Centred, text: Centred) -> np.ndarray:
    cross_gram = text.correlate(image.toarray())
    return np.block([[image.gram(), cross_gram.T], [cross_gram, text.gram()]])


def _compute_principal_axes(x: Centred) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-zero eigenvalues of XᵀX and their eigenvectors. XXᵀ has the same eigenvalues."""
    if not x.is_wide:
        return compute_positive_eigenpairs(x.gram())
    rows = x.toarray()
    values, vectors = compute_positive_eigenpairs(rows @ rows.T)
    return values, rows.T @ (vectors / np.sqrt(values))

"""Projection onto whitened matrices: the continuous relaxation of codes in LEMON and its successors."""

import numpy as np
from scipy.linalg import lapack

# The entry in `About.departures` of each method that uses this module.
WHITENING_DEPARTURE = (
    "V is computed by a singular value decomposition, and the random columns that complete it satisfy its "
    "constraints; the released code uses the eigenvalues of ZᵀZ, whose rounding error violates them."
)

_LAPACK_BLOCK_SIZE = 16


def project_to_whitened(
    z: np.ndarray,
    rng: np.random.Generator,
    group_ids: np.ndarray | None = None,
    absolute_cutoff: float = 1e-3,
    relative_cutoff: float = 1e-12,
) -> np.ndarray:
    """Return the V with VᵀV = nI and 1ᵀV = 0 that is nearest to Z: √n · UQᵀ, where the centred Z is UΣQᵀ.

    If Z has no more rows than columns, V has rank n − 1.

    Args:
        z: The rows of Z or, with `group_ids`, its distinct rows.
        rng: Generates the columns of U that replace those of negligible singular values.
        group_ids: For each row of Z, its index in `z`. The result then has one row per row of `z`, unless
            random columns make identical rows differ, in which case it has all n rows.
        absolute_cutoff: A singular value is negligible if it is at most this.
        relative_cutoff: It is also negligible if it is at most this fraction of the largest.
    """
    sqrt_counts = np.ones((len(z), 1)) if group_ids is None else np.sqrt(np.bincount(group_ids))[:, None]
    row_count = len(z) if group_ids is None else len(group_ids)
    # Including the column of ones in the decomposition centres Z, and makes U orthogonal to that column.
    qr = _HouseholderQR(sqrt_counts, z if group_ids is None else sqrt_counts * z)
    left, values, right = np.linalg.svd(qr.r[1:, 1:])
    rank = int(np.count_nonzero(values > max(absolute_cutoff, relative_cutoff * values.max(initial=0))))
    target_rank = min(row_count - 1, z.shape[1])
    right = row_count**0.5 * right[:target_rank]

    def compute_group_rows(coordinates: np.ndarray) -> np.ndarray:
        columns = qr.multiply_q(coordinates)
        return columns if group_ids is None else columns / sqrt_counts

    if rank == target_rank:
        return compute_group_rows(left[:, :rank] @ right)
    u = compute_group_rows(left[:, :rank])
    completed_qr = _HouseholderQR(
        np.ones((row_count, 1)),
        u if group_ids is None else u[group_ids],
        rng.standard_normal((row_count, target_rank - rank)),
    )
    # The QR decomposition may have negated columns of U.
    right[:rank] *= np.sign(completed_qr.r.diagonal()[1 : rank + 1, None])
    return completed_qr.multiply_q(right)


class _HouseholderQR:
    """The QR decomposition of the concatenated column `blocks`, with Q stored as Householder reflectors.

    For tall matrices this takes less than half the time of `scipy.linalg.qr`.
    """

    def __init__(self, *blocks: np.ndarray) -> None:
        matrix = np.empty((len(blocks[0]), sum(block.shape[1] for block in blocks)), order="F")
        np.concatenate(blocks, axis=1, out=matrix)
        size = min(matrix.shape)
        factors, self._reflector_scales, _ = lapack.dgeqrt(
            min(size, _LAPACK_BLOCK_SIZE), matrix, overwrite_a=True
        )
        self._reflectors, self.r = factors[:, :size], np.triu(factors[:size])

    def multiply_q(self, coordinates: np.ndarray) -> np.ndarray:
        """Return Q · coordinates, where Q excludes its first column."""
        product = np.zeros((len(self._reflectors), coordinates.shape[1]), order="F")
        if product.size:
            product[1 : len(coordinates) + 1] = coordinates
            product = lapack.dgemqrt(self._reflectors, self._reflector_scales, product, overwrite_c=True)[0]
        return product

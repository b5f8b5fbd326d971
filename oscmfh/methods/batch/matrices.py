"""Constructors and products for the training matrices of batch methods.

The matrices are `Centred` with a block size, so that no product makes a float64 copy of all rows.
"""

import numpy as np

from oscmfh.data.chunk import View
from oscmfh.data.features import Features
from oscmfh.methods.centring import Centred, compute_rms_radius
from oscmfh.methods.hash_functions import Linear

BLOCK_SIZE = 2048


def make_view(rows: Features) -> View:
    """Return an unlabelled view of a matrix that the method computed."""
    return View("derived", rows, np.zeros((rows.shape[0], 0)), {})


def wrap_matrix(rows: Features) -> Centred:
    """Return X = `rows`, without centring or scaling."""
    return Centred(make_view(rows), block_size=BLOCK_SIZE)


def centre_view(view: View) -> Centred:
    """Return X = the rows minus their mean."""
    return Centred(view, view.mean, block_size=BLOCK_SIZE)


def standardize_view(view: View) -> Centred:
    """Return X = the rows minus their mean, scaled so that ‖X‖² equals the row count."""
    return Centred(view, view.mean, compute_rms_radius(view), BLOCK_SIZE)


def make_linear_hash(x: Centred, weights: np.ndarray) -> Linear:
    """Return the hash function that applies the centring and scaling of `x`, then `weights`."""
    return Linear(weights / x.scale, x.centre)


def compute_cross_gram(image: Centred, text: Centred) -> np.ndarray:
    """Return X_1ᵀX_2 for an unscaled X_2. X_1's columns sum to zero, so a sparse X_2 needs no centring."""
    # Every block yields a features × features matrix, so larger blocks are faster.
    return Centred(image.view, image.centre, image.scale, 4 * BLOCK_SIZE).correlate(text.shift_rows)


def compute_factorization_error(x: Centred, u: np.ndarray, xv: np.ndarray, vv: np.ndarray) -> float:
    """Return ‖X − V U‖², from `xv` = XᵀV and `vv` = VᵀV."""
    return x.squared_norm + float(np.vdot(u, vv @ u - 2 * xv.T))

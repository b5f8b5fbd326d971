"""The linear hash function, against its formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from oscmfh.methods.hash_functions import Linear


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row_count", [0, 1, 256, 600])
def test_linear_has_float64_precision_across_blocks(row_count, dtype):
    rng = np.random.default_rng(0)
    rows = rng.normal(1000, 1, (row_count, 7)).astype(dtype)
    weights, centre = rng.normal(size=(7, 5)), np.full(7, 1000.0)
    assert_allclose(Linear(weights, centre, 0.5)(rows), (rows - centre) @ weights - 0.5, atol=1e-10)

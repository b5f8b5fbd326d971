import numpy as np
import pytest
from numpy.testing import assert_allclose

from oscmfh.data.chunk import Chunk
from oscmfh.data.features import to_dense
from oscmfh.methods.centring import Centred
from oscmfh.methods.parts.latent import JointFeatures
from tests.support import make_small_dataset


@pytest.mark.parametrize("column_count", [0, 10**6], ids=["through the rows", "through the Gram matrix"])
@pytest.mark.parametrize("tags", [3, None], ids=["sparse", "dense"])
def test_projection_matches_dense_products(tags, column_count):
    rng, views = np.random.default_rng(0), Chunk(make_small_dataset(rows=900, tags=tags).train).views
    xs = [Centred(view, rng.normal(size=view.feature_count), 3.0) for view in views]
    dense_xs = [(to_dense(x.view.rows) - x.centre) / 3 for x in xs]
    weights = [rng.normal(size=(view.feature_count, 4)) for view in views]
    expected = np.hstack(dense_xs) @ np.vstack(weights)

    latent = JointFeatures(xs, column_count).project(weights)
    assert_allclose(latent.rows, expected, atol=1e-9)
    assert_allclose(latent.gram, expected.T @ expected)
    assert_allclose(np.vstack(latent.cross_products), np.hstack(dense_xs).T @ expected)

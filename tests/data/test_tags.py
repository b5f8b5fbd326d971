import numpy as np
import pytest
from sklearn.decomposition import PCA

from oscmfh import InputError
from oscmfh.data.dataset import Dataset, Pairs
from oscmfh.data.features import to_compact
from oscmfh.data.tags import reduce_tags


def make_tag_dataset(tags):
    """Return a dataset whose only image feature is the row index."""
    pairs = Pairs(np.arange(len(tags), dtype=float)[:, None], to_compact(tags), np.ones((len(tags), 1), "u1"))
    return Dataset("mine", "my tags", pairs.take(slice(20, None)), pairs.take(slice(20)))


@pytest.mark.parametrize("density", [0.06, 0.3])
def test_reduce_tags_matches_scikit_learn_pca(density):
    tags = (np.random.default_rng(0).random((300, 30)) < density).astype(float)
    data = reduce_tags(make_tag_dataset(tags), min_tags=2, components=7, queries=25)
    train, queries = (split.image[:, 0].astype(int) for split in data.parts)
    assert len(queries) == 25
    assert sorted([*train, *queries]) == list(np.flatnonzero(tags.sum(axis=1) >= 2))
    reference = PCA(7, svd_solver="full").fit(tags[train])
    np.testing.assert_allclose(data.train.text, reference.transform(tags[train]), atol=1e-5)
    np.testing.assert_allclose(data.queries.text, reference.transform(tags[queries]), atol=1e-5)


def test_reduce_tags_rejects_embeddings_and_excess_components():
    with pytest.raises(InputError, match="indicators or counts of tags"):
        reduce_tags(make_tag_dataset(np.full((50, 4), 0.5)))
    with pytest.raises(InputError, match="between 1 and 4"):
        reduce_tags(make_tag_dataset(np.ones((50, 4))), queries=5)


def test_reduce_tags_keeps_expected_rows_of_edges(edges):
    data = reduce_tags(edges)
    assert (len(data.train) + len(data.queries), len(data.queries)) == (12_909, 836)
    assert (data.train.text.shape[1], data.is_papers) == (500, False)

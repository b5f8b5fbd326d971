import numpy as np
import pytest

from oscmfh import InputError, Pairs
from oscmfh.data.chunk import Chunk
from oscmfh.data.stream import DataStream, MomentCache
from tests.support import make_small_dataset


def test_stream_order_is_seeded_permutation():
    stream = DataStream(make_small_dataset(), 100, seed=3)
    assert stream.chunk_ends == [100, 200, 240]
    assert np.array_equal(stream.get_indices_until(3), np.random.default_rng(3).permutation(240))


def test_moment_cache_respects_capacity():
    stream, cache = DataStream(make_small_dataset(), 60, seed=0), MomentCache(4000)

    def compute_gram(round_):
        pairs = stream.get_training_pairs(stream.get_chunk_indices(round_))
        return Chunk(pairs, cache.get_memo(round_)).views[0].gram

    first, second = ([compute_gram(round_) for round_ in range(1, 5)] for _ in range(2))
    # A chunk's image moments take 8 × 12 × (12 + 5 + 1) = 1,728 bytes.
    assert list(map(np.shares_memory, first, second, strict=True)) == [True, True, False, False]


@pytest.mark.parametrize("mask", [np.ones(3, bool), np.ones(2, int), [True]])
def test_pairs_reject_invalid_mask(mask):
    with pytest.raises(InputError, match=r"has_text must be a boolean array of shape \(2,\)"):
        Pairs(np.eye(2), np.eye(2), np.eye(2), has_text=mask)

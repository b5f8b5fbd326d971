import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oscmfh.retrieval import bit_extraction, ranking
from oscmfh.retrieval.codes import pack_bits, to_uint64_words
from oscmfh.retrieval.ground_truth import LabelGroundTruth, MatrixGroundTruth
from oscmfh.retrieval.ranking import Database, Rankings
from tests.retrieval.test_search import compute_reference_distances

# The test ids name the kernels that run. A skip would count as a failure, so an omission is a warning.
KERNELS = ["counting"]
if bit_extraction.is_supported():
    KERNELS.append("bit_extraction")
else:
    warnings.warn("the bit_extraction kernel was not tested: this CPU has no fast PEXT", stacklevel=1)


@pytest.mark.parametrize("kernel", KERNELS)
@given(
    bits=st.sampled_from([1, 24, 63, 64, 128, 192, 255, 256, 600]),
    row_count=st.sampled_from([2, 63, 64, 65, 256, 4096, 4500]),
    max_density=st.sampled_from([0, 0.05, 1]),
    hit_fraction=st.sampled_from([0, 0.3, 1]),
    has_self_matches=st.booleans(),
    groups_duplicates=st.booleans(),
    seed=st.integers(0, 99),
)
def test_ranks_and_tie_groups_match_stable_sort(
    kernel, bits, row_count, max_density, hit_fraction, has_self_matches, groups_duplicates, seed
):
    rng = np.random.default_rng(seed)
    set_bit_counts = rng.integers(int(max_density * bits) + 1, size=(row_count, 1))
    set_bit_counts[-1] = int(max_density * bits)
    queries = pack_bits(np.vstack([np.zeros(bits), np.ones(bits), rng.standard_normal((3, bits))]))
    items = pack_bits(np.arange(bits) < set_bit_counts)
    all_gains = rng.random((5, row_count)) * (rng.random((5, row_count)) < hit_fraction)
    self_matches = rng.integers(row_count, size=5) if has_self_matches else None
    truth = MatrixGroundTruth(all_gains)
    relevant_counts = truth.count_relevant(self_matches)
    hit_counts = rng.integers(relevant_counts + 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_GROUP_COST_IN_ITEMS", 0 if groups_duplicates else np.inf)
        database = Database(to_uint64_words(items), truth, 10, 5)
        database.can_extract_bits = kernel == "bit_extraction"
        rankings = Rankings(to_uint64_words(queries), np.arange(5), relevant_counts, database, self_matches)
        sums, ranks, groups = rankings.sum_precisions(hit_counts), rankings.hit_ranks, rankings.tie_groups
    assert np.allclose(rankings.sum_precisions(hit_counts), sums, rtol=1e-12)  # From the cached ranks.
    for q, all_distances in enumerate(compute_reference_distances(queries, items)):
        is_retained = np.arange(row_count) != (self_matches[q] if has_self_matches else -1)
        distances, gains = all_distances[is_retained], all_gains[q, is_retained]
        expected, bin_count = (
            1 + np.flatnonzero(gains[np.argsort(distances, kind="stable")]),
            1 + bits + -bits % 64,
        )
        assert np.array_equal(ranks[q, 1 : 1 + len(expected)], expected)
        assert sums[q] == pytest.approx(sum((n + 1) / expected[n] for n in range(hit_counts[q])), rel=1e-12)
        assert np.array_equal(groups.item_counts[q], np.bincount(distances, minlength=bin_count))
        assert np.array_equal(groups.hit_counts[q], np.bincount(distances, gains > 0, bin_count))
        is_top = groups.items_before[q] < 10
        assert np.allclose(
            rankings.tie_group_gains[q, is_top], np.bincount(distances, gains, bin_count)[is_top]
        )


def test_relevance_and_popularity_are_correct_across_tiles_and_after_permutation():
    rng = np.random.default_rng(0)
    queries, items, order = rng.random((9, 70)) < 0.03, rng.random((4200, 70)) < 0.03, rng.permutation(4200)
    original = LabelGroundTruth(queries, items)
    assert np.array_equal(original.compute_popularity()[:200], (items[:200] @ items.T).sum(axis=1))
    for truth, labels in ((original, items), (original.permute_items(order), items[order])):
        is_relevant = np.unpackbits(
            truth.compute_relevance(np.arange(9)).view(np.uint8), axis=1, bitorder="little"
        )
        assert np.array_equal(is_relevant[:, :4200], queries @ labels.T)
        assert not is_relevant[:, 4200:].any()

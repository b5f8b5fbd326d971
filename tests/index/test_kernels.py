import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from oscmfh.index import kernels
from oscmfh.index.sketches import SketchStore

SEEDS, COUNTS = st.integers(0, 999), st.integers(1, 700)


def build_store(features, split_indices):
    sketches = SketchStore(features.shape[1], seed=0)
    for batch in filter(len, np.split(features, split_indices)):
        sketches.update_centre(batch)
        sketches.append_vectors(sketches.rotate_features(batch))
    return sketches


@given(
    seed=SEEDS,
    count=COUNTS,
    feature_count=st.sampled_from([40, 300]),
    fraction=st.sampled_from([0.02, 0.7, 1]),
)
def test_scan_matches_products_with_reconstructed_vectors(seed, count, feature_count, fraction):
    rng = np.random.default_rng(seed)
    sketches = build_store(rng.normal(1, 1, (count, feature_count)), np.sort(rng.integers(count, size=4)))
    direction = rng.normal(size=sketches.bits)
    direction /= np.linalg.norm(direction)
    is_included = rng.random(count) < fraction
    slots = np.where(is_included, np.cumsum(is_included), -1).astype(np.int32)
    distances = np.full(is_included.sum() + 2, -7, np.float32)
    sketches.compute_distances(
        sketches.encode_directions(direction[None]), 0, kernels.make_output_slots(slots), distances
    )

    s = (
        (sketches.reconstruct_vectors(np.flatnonzero(is_included)) - sketches.mean)
        @ direction
        / sketches.rms_radius
    )
    assert_allclose(distances[1:-1], np.sqrt(1 + s**2) - s, atol=1.2 / np.sqrt(sketches.bits))
    assert distances[0] == -7
    if len(s) > 50:
        assert np.corrcoef(distances[1:-1], s)[0, 1] < -0.97


def test_sketch_distance_approximates_cosine_distance():
    rng = np.random.default_rng(0)
    first = rng.normal(size=768)
    features = 3 + first + rng.normal(size=(500, 768)) * np.linspace(0, 2, 500)[:, None]
    sketches, distances = build_store(features, [100, 230]), np.empty(501, np.float32)
    sketches.compute_distances(
        sketches.encode_vectors(sketches.rotate_features(features[[250]])),
        0,
        kernels.make_output_slots(np.arange(500, dtype="i4")),
        distances,
    )
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    assert_allclose(distances[:-1] * sketches.rms_radius**2, 1 - unit @ unit[250], atol=0.02)
    assert distances[250] < 1e-5


def test_stream_starting_with_duplicate_rows():
    features = np.random.default_rng(0).normal(size=(60, 50))
    features[:40] = features[0]
    sketches = build_store(features, [1, 5, 40, 41])
    assert sketches.match_features(np.arange(60), features).all()
    assert not sketches.match_features(np.arange(40, 60), features[39:59]).any()


@given(seed=SEEDS, count=COUNTS, k=COUNTS)
def test_select_nearest_equals_stable_sort(seed, count, k):
    distances = np.random.default_rng(seed).integers(30, size=count).astype(np.float32)
    values, indices = np.empty(min(k, count)), np.empty(min(k, count), np.int64)
    kernels.select_nearest(distances, values, indices)
    assert_array_equal(indices, np.argsort(distances, kind="stable")[:k])
    assert_array_equal(values, distances[indices])


@given(seed=SEEDS, count=COUNTS, k=st.integers(1, 40), power=st.floats(3, 40), weight=st.floats(0.01, 3))
def test_select_top_scores_matches_formula(seed, count, k, power, weight):
    rng = np.random.default_rng(seed)
    distances, gains = rng.uniform(0.4, 1.5, count).astype(np.float32), rng.random(5)
    set_indices = rng.integers(5, size=count).astype(np.uint32)
    scores, indices = np.empty(min(k, count)), np.empty(min(k, count), np.int64)
    members = (
        np.searchsorted(np.sort(set_indices), np.arange(6)).astype("i4"),
        np.argsort(set_indices).astype("i4"),
    )
    kernels.select_top_scores(distances, set_indices, *members, gains, (weight, 0.5, power), scores, indices)
    expected = gains[set_indices] + weight * (0.5 / distances.astype(float)) ** power
    assert_allclose(scores, np.sort(expected)[::-1][:k])
    assert_allclose(scores, expected[indices])

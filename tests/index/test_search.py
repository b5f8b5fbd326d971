import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from oscmfh import Index, InputError, load_method, save_method
from oscmfh.index.class_evidence import estimate_class_evidence
from oscmfh.index.sketches import SketchStore
from tests.index.support import (
    CLASS_IDS,
    IMAGE,
    LABELS,
    TEXT,
    add_rows,
    compute_hit_rate,
    make_correlated_pairs,
    parametrize_methods,
)
from tests.support import get_data_file

ROWS = np.arange(600)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """Rows below 60 are labelled images, and the others are labelled pairs."""
    image, text, class_ids = make_correlated_pairs()
    with Index.create(tmp_path_factory.mktemp("index") / "make_correlated_pairs.h5") as index:
        index.add(ROWS[:60], image[:60], labels=class_ids[:60])
        index.add(ROWS[60:], image[60:], text[60:], class_ids[60:])
    return index


def test_text_query_ranks_paired_image_then_same_class(index):
    _, text, class_ids = make_correlated_pairs()
    assert compute_hit_rate(index, text[:60], "text", ROWS[:60]) > 0.85
    assert compute_hit_rate(index, text[:60], "text", ROWS[:60], likeness=0) <= 0.1
    assert (class_ids[index.search(text[:60], "text", 80)[1]] == class_ids[:60, None]).mean() > 0.99


@pytest.mark.parametrize("likeness", [None, 0.1, 1])
def test_results_are_independent_of_batch_k_and_saving(index, likeness):
    text = make_correlated_pairs()[1][:20]
    distances, ids = index.search(text, "text", 700, likeness=likeness)
    assert ids.shape == (20, 600) and (np.diff(distances) >= 0).all() and (distances >= 0).all()
    reference = Index.open(index.path).search(sparse.csr_array(text[[7]]), "text", 5, likeness=likeness)
    assert_array_equal(reference[1][0], ids[7, :5])
    assert_allclose(reference[0][0], distances[7, :5], rtol=1e-4)


@pytest.mark.parametrize("likeness", [0, None, 1])
def test_label_filter(index, likeness):
    _, text, class_ids = make_correlated_pairs()
    ids = index.search(text[:3], "text", 600, likeness=likeness, labels=["2", 4])[1]
    assert_array_equal(np.sort(ids), np.tile(ROWS[np.isin(class_ids, [2, 4])], (3, 1)))
    assert (class_ids[index.search(text[0], "text", likeness=likeness, labels=5)[1]] == 5).all()
    assert index.search(text[0], "text", likeness=likeness, labels=[])[1].shape == (1, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likeness": 1.5}, "from 0"),
        ({"likeness": np.nan}, "from 0"),
        ({"ids": [1.5]}, "cannot be an id"),
        ({"against": "txt"}, "did you mean 'text'"),
    ],
)
def test_invalid_search_options(index, options, message):
    with pytest.raises(InputError, match=message):
        index.search(make_correlated_pairs()[1][0], "text", **options)


def test_near_duplicates_rank_first_regardless_of_labels(tmp_path):
    image, text, class_ids = make_correlated_pairs()
    index = Index.create(tmp_path / "items.h5", "oscmfh")
    index.add(ROWS, image, text, class_ids)
    copies = image[:30] + np.random.default_rng(0).normal(0, 0.1, (30, 96))
    index.add(600 + ROWS[:30], copies, labels=(class_ids[:30] + 1) % 6)
    assert_array_equal(index.search(image[:30], "image", 2)[1], np.column_stack([ROWS, 600 + ROWS])[:30])


def test_against_selects_modality_of_pairs(tmp_path):
    index = Index.create(tmp_path / "items.h5", "oscmfh")
    add_rows(index, range(300))  # Within a class, these texts are independent of their images.
    add_rows(index, range(300, 330), "image")
    assert compute_hit_rate(index, TEXT[:30], "text", ROWS[:30], against="text") == 1
    assert compute_hit_rate(index, TEXT[:30], "text", ROWS[:30]) < 0.3
    assert compute_hit_rate(index, TEXT[300:330], "text", ROWS[300:330]) == 1


def test_pairs_among_text_only_items_are_compared_by_image(tmp_path):
    index = Index.create(tmp_path / "items.h5")
    for row in range(41):
        add_rows(index, [row], "labels", *([] if row % 2 else ["image"]))
    distances, ids = index.search(TEXT[:41], "text", 41)
    self_distances = distances[ids == ROWS[:41, None]]
    assert self_distances[::2].max() < 1e-4 and self_distances[1::2].min() > 0.1


def test_shared_space_requires_no_training(tmp_path):
    image, text, _ = make_correlated_pairs(shared_space=True)
    index = Index.create(tmp_path / "items.h5", shared_space=True)
    for row in range(40):
        with index:
            index.add(row, image[row])
        if row in (0, 1, 4):
            assert index.search(text[row], "text")[1].shape == (1, row + 1)
    assert compute_hit_rate(Index.open(index.path), image[:40], "image", ROWS[:40]) == 1
    assert compute_hit_rate(Index.open(index.path), text[:40], "text", ROWS[:40], k=5) > 0.7
    with pytest.raises(InputError, match="has 96"):
        index.add("other", text=np.ones(5))
    with pytest.raises(InputError, match="do not share a space"):
        Index.create(tmp_path / "other.h5", shared_space=True).add(1, IMAGE[0], TEXT[0])


def test_unlabelled_pairs_train_cca(tmp_path):
    image, text, _ = make_correlated_pairs()
    index = Index.create(tmp_path / "items.h5")
    index.add(ROWS[:60], image[:60])
    with pytest.raises(InputError, match="add some pairs"):
        index.search(text[0], "text")
    index.add(ROWS[60:], image[60:], text[60:])
    assert compute_hit_rate(index, text[:60], "text", ROWS[:60]) > 0.85


@pytest.mark.parametrize("change", ["offset", "year", "sorted"])
def test_sketches_tolerate_shifted_and_sorted_streams(tmp_path, change):
    image, text, class_ids = make_correlated_pairs()
    changed = {"offset": image + 1000, "year": np.column_stack([image, 2000 + ROWS % 23]), "sorted": image}
    order = np.argsort(class_ids, kind="stable") if change == "sorted" else ROWS
    index, image = Index.create(tmp_path / "items.h5"), changed[change]
    for rows in np.split(order, [1, 2, 3, 4, 9, 30, 100, 300]):
        index.add(rows, image[rows], text[rows])
    assert compute_hit_rate(index, text, "text", ROWS) > 0.85
    assert compute_hit_rate(index, image[order[:30]], "image", order[:30]) == 1


@parametrize_methods
@pytest.mark.parametrize("likeness", [0, None])
def test_pseudo_labels_include_later_classes(tmp_path, method, likeness):
    late = np.flatnonzero(CLASS_IDS >= 3)
    with Index.create(tmp_path / "items.h5", method) as index:
        add_rows(index, np.flatnonzero(CLASS_IDS < 3)[:90])
        add_rows(index, late[:60], "labels", "text")
        index.codes()
        add_rows(index, late[60:120])
    # Each late class has 20 pairs and 20 unlabelled images.
    hits = Index.open(index.path).search(TEXT[late[200:230]], "text", 40, likeness=likeness)[1]
    assert (CLASS_IDS[hits] == CLASS_IDS[late[200:230], None]).mean() > 0.95


def test_search_without_sketches_uses_hash_codes(tmp_path):
    with Index.create(tmp_path / "items.h5", "oscmfh", sketches=False) as index:
        with pytest.raises(InputError, match="need a trained model"):
            add_rows(index, [0], "labels")
        add_rows(index, range(60))
        add_rows(index, range(60, 90), "labels")
    with Index.open(index.path) as index:
        index.remove(np.flatnonzero(CLASS_IDS[:62] == 0))
    distances, ids = Index.open(index.path).search(TEXT[101], "text", 15)
    assert distances.dtype.kind == "i" and sorted(ids[0]) == list(range(5, 90, 6))
    with pytest.raises(InputError, match="has no sketches"):
        index.search(TEXT[0], "text", likeness=0.5)


@parametrize_methods
@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_results_are_invariant_to_feature_scale(tmp_path, method, factor):
    with Index.create(tmp_path / "items.h5", method) as index:
        index.add(ROWS[:300], IMAGE[:300] * factor, TEXT[:300], LABELS[:300])
    index, queries = Index.open(index.path), IMAGE[300:] * factor
    distances, ids = index.search(queries, "image", likeness=0)
    assert (CLASS_IDS[ids] == CLASS_IDS[300:, None]).mean() > 0.98
    differing = np.bitwise_count(index.method.encode(queries, "image") ^ index.codes()[0][ids[:, 0]])
    assert_array_equal(differing.sum(axis=1), distances[:, 0])
    assert ("image ×" in index.info()["scaling"]) == (method == "oscmfh")  # MESH needs no scaling.
    assert_array_equal(
        copy.deepcopy(index.method).encode(queries, "image"), index.method.encode(queries, "image")
    )


def test_unscaled_mesh_saves_separately_and_unlearns_float32(tmp_path):
    image, text = IMAGE[:90] * 1234, TEXT[:90] * 1234
    index = Index.create(tmp_path / "items.h5")
    index.add(ROWS[:90], image, text, LABELS[:90])
    index.remove(ROWS[:9], image[:9].astype(np.float32), text[:9].astype(np.float32))
    save_method(index.method, tmp_path / "model.h5")
    assert_array_equal(load_method(tmp_path / "model.h5").database_codes(), index.codes()[0])


def test_empty_index_and_nested_filter_raise(tmp_path):
    index = Index.create(tmp_path / "items.h5", shared_space=True)
    with pytest.raises(InputError, match="has no items"):
        index.search(IMAGE[0], "text")
    add_rows(index, range(12), "text")
    with pytest.raises(InputError, match="flat list"):
        index.search(IMAGE[:2], "image", labels=[["kind 0"], ["kind 1"]])


def test_small_first_batch_does_not_reduce_precision(tmp_path, edges):
    def compute_precision(first):
        index, pairs = Index.create(tmp_path / f"{first}.h5", "oscmfh", sketches=False), edges.train
        for rows in np.split(np.arange(4000), [first]):
            index.add(rows, pairs.image[rows], pairs.text[rows], pairs.labels[rows])
        hits = index.search(edges.queries.text, "text", 100)[1]
        return (pairs.labels[hits] & edges.queries.labels[:, None]).any(axis=2).mean()

    baseline = compute_precision(2000)
    assert baseline > 0.75
    assert all(compute_precision(first) > baseline - 0.03 for first in (1, 2, 5, 30))


def test_recall_on_real_data_is_close_to_exact_search(tmp_path):
    import h5py

    with h5py.File(get_data_file("mirflickr/mirflickr-siglip.h5")) as file:
        image, text = (file[name][:3000].astype(np.float32) for name in ("image_feat", "text_feat"))
    index, rows = Index.create(tmp_path / "items.h5", shared_space=True), np.arange(3000)
    index.add(rows[:500], image[:500])
    index.add(rows[500:], image[500:], text[500:])
    cosines = text[:500] @ (image / np.linalg.norm(image, axis=1, keepdims=True)).T
    exact = np.mean((cosines > cosines.diagonal()[:, None]).sum(axis=1) < 10)
    assert compute_hit_rate(index, text[:500], "text", rows[:500], k=10) > exact - 0.04


@pytest.mark.parametrize("likeness", [0, None, 1])
def test_id_filter(index, likeness):
    _, text, class_ids = make_correlated_pairs()
    allowed_ids = [*range(0, 600, 7), "14", "unknown"]
    hits = index.search(text[:3], "text", 600, likeness, ids=allowed_ids)[1]
    assert_array_equal(np.sort(hits), np.tile(ROWS[::7], (3, 1)))
    if likeness is not None:  # The combined score depends on the tenth nearest of the searched items.
        unfiltered = index.search(text[0], "text", 600, likeness)[1][0]
        assert_array_equal(hits[0], unfiltered[unfiltered % 7 == 0])
    hits = index.search(text[0], "text", 600, likeness, ids=set(allowed_ids), labels=2)[1][0]
    assert sorted(hits) == [row for row in range(0, 600, 7) if class_ids[row] == 2]
    assert index.search(text[:2], "text", likeness=likeness, ids=[])[1].shape == (2, 0)


def test_filter_on_removed_label_has_no_results(tmp_path):
    index = Index.create(tmp_path / "items.h5")
    index.add(["a", "b"], IMAGE[:2], labels=["cat", "dog"])
    for id_ in ("a", "b"):
        index.remove(id_)
        assert index.search(IMAGE[0], "image", labels="cat")[1].shape == (1, 0)


@pytest.mark.parametrize("with_topics", [False, True])
def test_unpredictable_labels_do_not_bias_results(tmp_path, with_topics):
    image, text, class_ids = make_correlated_pairs(1500)
    is_minority = np.random.default_rng(0).random(1500) < 0.2
    labels = [
        {"b" if flag else "a", *[f"topic {topic}"] * with_topics}
        for flag, topic in zip(is_minority, class_ids, strict=True)
    ]
    index = Index.create(tmp_path / "items.h5", kernel=False)
    index.add(range(1200), image[:1200], text[:1200], labels[:1200])
    hits = index.search(text[1200:], "text", 100)[1]
    assert is_minority[hits].mean() == pytest.approx(0.2, abs=0.04)


def test_weakly_predictable_majority_label_does_not_exclude_minority(tmp_path):
    image, text, class_ids = make_correlated_pairs(3300)
    is_minority = np.random.default_rng(0).random(3300) < np.where(class_ids % 2, 0.3, 0.1)
    with Index.create(tmp_path / "items.h5", kernel=False) as index:
        index.add(range(3000), image[:3000], text[:3000], np.where(is_minority[:3000], "b", "a"))
    hits, sketch_hits = (index.search(text[3000:], "text", 100, weight)[1] for weight in (0.5, 1))
    assert (hits != sketch_hits).any() and is_minority[hits].mean() > 0.15


def test_class_evidence_statistic_matches_hat_matrix():
    rng = np.random.default_rng(0)
    features, sketches = rng.normal(size=(300, 40)), SketchStore(40, seed=0)
    sketches.update_centre(features)
    sketches.append_vectors(sketches.rotate_features(features))
    labels = features[:, :1] + rng.normal(size=(300, 60)) * np.linspace(0, 4, 60) > 0.5
    evidence = estimate_class_evidence(sketches, np.arange(300), sparse.csr_array(labels, dtype=np.uint8))

    x = sketches.reconstruct_vectors(np.arange(300)).astype(float)
    x -= x.mean(axis=0)
    scatter, y = x.T @ x, (labels - labels.mean(axis=0)) / labels.std(axis=0)
    hat = x @ np.linalg.solve(scatter + (0.5 + 128 / 300) * scatter.diagonal().mean() * np.eye(128), x.T)
    np.fill_diagonal(hat, 0)
    statistics = np.einsum("ic,ij,jc->c", y, hat, y)
    assert_allclose(
        evidence.weights, (statistics / np.sqrt(2 * (hat**2).sum()) / 3 - 1).clip(0, 1), atol=1e-3
    )
    assert_allclose(evidence.prior_fractions, (1.5 - statistics / 30).clip(0, 1), atol=1e-3)
    assert {0, 1} < set(evidence.weights) and {0, 1} < set(evidence.prior_fractions)


@pytest.fixture(scope="module")
def siglip():
    import h5py

    with h5py.File(get_data_file("mirflickr/mirflickr-siglip.h5")) as file:
        rows = np.random.default_rng(1).permutation(len(file["labels"]))[:5000]
        return [file[name][()][rows].astype(np.float32) for name in ("image_feat", "text_feat")]


@pytest.mark.parametrize("store_vectors", [False, True])
@pytest.mark.parametrize("majority", [0, 1])
def test_minority_modality_does_not_dominate_results(tmp_path, siglip, majority, store_vectors):
    index = Index.create(tmp_path / "items.h5", shared_space=True, store_vectors=store_vectors)
    for modality, rows in ((majority, np.arange(4000)), (1 - majority, np.arange(4000, 4200))):
        index.add(rows, **{("image", "text")[modality]: siglip[modality][rows]})
    for modality, features in zip(("image", "text"), siglip, strict=True):
        fraction = (index.search(features[4600:], modality)[1] >= 4000).mean()
        assert 0.25 < fraction / (200 / 4200) < 2.5


def test_close_match_in_small_modality_group_ranks_first(tmp_path):
    image, text, _ = make_correlated_pairs(shared_space=True)
    index = Index.create(tmp_path / "items.h5", shared_space=True)
    index.add(ROWS[5:], image[5:])
    index.add(ROWS[:5], text=text[:5])
    queries = text[:5] + np.random.default_rng(0).normal(0, 0.5, (5, 96))
    assert compute_hit_rate(index, queries, "text", ROWS[:5]) == 1


@pytest.mark.parametrize("store_vectors", [False, True])
def test_filter_preserves_order_of_mixed_modalities(tmp_path, store_vectors):
    image, text, _ = make_correlated_pairs(shared_space=True)
    index = Index.create(tmp_path / "items.h5", shared_space=True, store_vectors=store_vectors)
    index.add(range(300), image[:300])
    index.add(range(300, 400), text=text[300:400])
    for row in range(300, 310):
        allowed_ids = [*range(20), row]
        ranking = index.search(image[row], "image", 400)[1][0]
        assert_array_equal(
            index.search(image[row], "image", 21, ids=allowed_ids)[1][0],
            ranking[np.isin(ranking, allowed_ids)],
        )


def test_stored_vectors_give_exact_cosine_ranking_on_real_data(tmp_path, siglip):
    with Index.create(tmp_path / "items.h5", shared_space=True, store_vectors=True) as index:
        index.add(range(4800), siglip[0][:4800])
    unit_images = siglip[0][:4800] / np.linalg.norm(siglip[0][:4800], axis=1, keepdims=True)
    for modality, features in zip(("image", "text"), siglip, strict=True):
        expected = np.argsort(-features[4800:] @ unit_images.T, axis=1)[:, :10]
        hits = Index.open(index.path).search(features[4800:], modality)[1]
        assert (hits[:, :, None] == expected[:, None]).any(axis=2).mean() > 0.97
        assert (hits[:, 0] == expected[:, 0]).mean() > 0.97


def test_stored_vectors_rerank_without_shared_space_and_are_erased(tmp_path):
    image, text, class_ids = make_correlated_pairs()
    with Index.create(tmp_path / "items.h5", store_vectors=True) as index:
        index.add(ROWS[:60], sparse.csr_array(image[:60]))
        index.add(ROWS[60:], image[60:], text[60:], class_ids[60:])
    assert compute_hit_rate(index, text[:60], "text", ROWS[:60]) > 0.95
    vectors = [row.astype(np.float32)[:8].tobytes() for row in (image[3], image[70], text[70])]
    assert all(vector in index.path.read_bytes() for vector in vectors)
    with index:
        index.remove([3, 70])
    assert not any(vector in index.path.read_bytes() for vector in vectors)
    with pytest.raises(InputError, match="requires sketches"):
        Index.create(tmp_path / "other.h5", sketches=False, store_vectors=True)

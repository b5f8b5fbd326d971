import itertools
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import nhypergeom
from sklearn.metrics import average_precision_score, ndcg_score

from oscmfh import InputError, evaluate
from oscmfh.retrieval.baselines import compute_baseline_scores, compute_mean_baseline_scores
from oscmfh.retrieval.evaluation import DEFAULT_METRICS, score_queries, score_queries_by_tie_rule
from oscmfh.retrieval.ground_truth import LabelGroundTruth, MatrixGroundTruth
from oscmfh.retrieval.metrics import parse_metrics
from tests.retrieval.test_search import compute_reference_distances

ZERO = np.zeros((1, 16), np.uint8)


def make_codes_at_distances(distances):
    return np.packbits(np.arange(128) < np.array(distances)[:, None], axis=1)


def compute_reference_scores(gains, distances, k):
    """Return every metric of one ranked list, computed from its definition."""
    ranks = [rank for rank, gain in enumerate(gains, 1) if gain > 0]
    precisions = [number / rank for number, rank in enumerate(ranks, 1)]
    top = [precision for precision, rank in zip(precisions, ranks, strict=True) if rank <= k]
    in_radius = [gain > 0 for gain, distance in zip(gains, distances, strict=True) if distance <= 2]
    recall_index = math.ceil(Fraction(55, 100) * len(ranks)) - 1
    dcg, ideal = (
        sum(g / math.log2(r + 2) for r, g in enumerate(ranking[:k]))
        for ranking in (gains, sorted(gains)[::-1])
    )
    fractions = {
        "map": (sum(precisions), len(ranks)),
        f"map@{k}": (sum(top), len(top)),
        f"map@{k}:walk": (sum(precisions[:k]), len(precisions[:k])),
        f"map@{k}:min": (sum(top), min(k, len(ranks))),
        f"map@{k}:trec": (sum(top), len(ranks)),
        f"precision@{k}": (len(top), len(gains[:k])),
        f"recall@{k}": (len(top), len(ranks)),
        "precision@r2": (sum(in_radius), len(in_radius)),
        "recall@r2": (sum(in_radius), len(ranks)),
        "map@r2": (sum(precisions[: sum(in_radius)]), sum(in_radius)),
        "pr@0.55:interpolated": (max(precisions[recall_index:]), 1) if ranks else (0, 0),
        "pr@0.55": (precisions[recall_index], 1) if ranks else (0, 0),
        f"ndcg@{k}": (dcg, ideal),
        f"hit@{k}": (bool(top), 1),
        "mrr": (1, ranks[0]) if ranks else (0, 0),
    }
    return {name: numerator / divisor if divisor else 0 for name, (numerator, divisor) in fractions.items()}


def compute_jaccard(queries, database):
    return (queries[:, None] & database).sum(axis=2) / np.maximum(
        (queries[:, None] | database).sum(axis=2), 1
    )


def average_scores(scores):
    return {name: np.mean([row[name] for row in scores]) for name in scores[0]}


@pytest.mark.parametrize(
    ("metric", "value"),
    [
        ("map@4", 5 / 6),
        ("map@4:walk", 0.684524),
        ("map@4:min", 5 / 12),
        ("map@4:trec", 1 / 3),
        ("map", 0.672619),
    ],
)
@pytest.mark.parametrize("ties", ["order", "expected"])
def test_map_conventions_match_worked_values(metric, value, ties):
    score = evaluate(ZERO, make_codes_at_distances(range(8)), [1], [1, 0, 1, 0, 0, 1, 1, 1], metric, ties)
    assert score == {metric: pytest.approx(value, abs=1e-6)}


@pytest.mark.parametrize(
    ("labels", "ties", "value"),
    [([1, 1, 0, 0], "order", 1), ([0, 0, 1, 1], "order", 5 / 12), ([0, 0, 1, 1], "expected", 49 / 72)],
)
def test_tie_rules_match_worked_values(labels, ties, value):
    assert evaluate(ZERO, make_codes_at_distances([0] * 4), [1], labels, "map", ties)["map"] == pytest.approx(
        value
    )


@given(
    bits=st.sampled_from([3, 8, 70]),
    classes=st.sampled_from([2, 5, 130]),
    rows=st.sampled_from([1, 9, 300]),
    queries=st.sampled_from([1, 140]),
    k=st.sampled_from([1, 20, 1000]),
    seed=st.integers(0, 99),
)
def test_ordered_scores_match_brute_force(bits, classes, rows, queries, k, seed):
    rng = np.random.default_rng(seed)
    codes = [np.packbits(rng.random((count, bits)) < 0.5, axis=1) for count in (queries, rows)]
    labels = [rng.random((count, classes)) < 1.5 / classes for count in (queries, rows)]
    labels[0][0, 0] = labels[1][0, 0] = True
    ranked = []
    for distances, gains in zip(compute_reference_distances(*codes), compute_jaccard(*labels), strict=True):
        order = np.argsort(distances, kind="stable")
        ranked.append(compute_reference_scores(gains[order].tolist(), distances[order], k))
    expected = average_scores(ranked)
    assert evaluate(*codes, *labels, expected) == pytest.approx(expected)
    for name in (f"map@{k}", f"ndcg@{k}"):  # These use only the top-k search.
        assert evaluate(*codes, *labels, name)[name] == pytest.approx(expected[name])


@given(
    group_sizes=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    k=st.integers(1, 9),
    seed=st.integers(0, 999),
)
@pytest.mark.parametrize("density", [0.2, 0.5])
def test_expected_scores_match_mean_over_permutations(density, group_sizes, k, seed):
    distances = np.repeat(np.arange(len(group_sizes)) * 2, group_sizes)[:9]
    labels = np.random.default_rng(seed).random((len(distances), 3)) < density
    query = np.array([[True, True, False]])
    labels[0, 0] = True
    gains = compute_jaccard(query, labels)[0]
    group_orders = (itertools.permutations(gains[distances == distance]) for distance in np.unique(distances))
    orders = itertools.product(*group_orders)
    expected = average_scores(
        [compute_reference_scores(list(itertools.chain(*order)), distances, k) for order in orders]
    )
    del expected["pr@0.55:interpolated"]  # It retrieves each tie group as a unit.
    assert evaluate(
        ZERO, make_codes_at_distances(distances), query, labels, expected, "expected"
    ) == pytest.approx(expected)


def test_map_and_ndcg_match_scikit_learn():
    rng = np.random.default_rng(0)
    query, labels = np.array([[1, 1, 0, 0]], bool), rng.random((100, 4)) < 0.3
    gains, distinct, tied = compute_jaccard(query, labels), rng.permutation(100), rng.integers(6, size=100)
    assert evaluate(
        ZERO, make_codes_at_distances(distinct), query, labels, ["map", "ndcg@20"]
    ) == pytest.approx(
        {
            "map": average_precision_score(gains[0] > 0, -distinct),
            "ndcg@20": ndcg_score(gains, [-distinct], k=20),
        }
    )
    # scikit-learn's NDCG averages over ties too.
    score = evaluate(ZERO, make_codes_at_distances(tied), query, labels, "ndcg@20", "expected")["ndcg@20"]
    assert score == pytest.approx(ndcg_score(gains, [-tied], k=20))


def test_mirflickr_baselines_match_reference_values(edges):
    actual = compute_mean_baseline_scores(
        LabelGroundTruth(edges.queries.labels, edges.train.labels), parse_metrics(DEFAULT_METRICS)
    )
    assert list(actual["query-blind"].values()) == pytest.approx([0.941, 0.734, 0.262], abs=0.003)
    assert list(actual["random"].values()) == pytest.approx([0.565, 0.556, 0.179], abs=0.01)


def test_metric_names_are_normalized():
    names = [metric.name for metric in parse_metrics(["mAP@100", "map @ 100:found", "MAP@all", "P@5", "pr"])]
    assert names[:4] == ["map@100", "map", "precision@5", "pr@0.05"]
    assert len(names) == 23
    for name, hint in [("ndgc@100", "ndcg@100"), ("map@0", "map@100"), ("pr@0", "pr@0.5")]:
        with pytest.raises(InputError, match=hint):
            parse_metrics(name)


def test_evaluate_rejects_mismatched_row_counts():
    with pytest.raises(InputError, match="2 database codes and 3 rows"):
        evaluate(ZERO, make_codes_at_distances([1, 2]), [1], [1, 2, 3])


def test_expected_scores_of_large_tie_group_match_scipy():
    labels, hits = np.arange(20_000) < 700, np.arange(1, 101)
    codes = np.zeros((20_000, 16), np.uint8)
    misses = np.arange(19_301)
    precisions = [hit * (nhypergeom(20_000, 19_300, hit).pmf(misses) / (hit + misses)).sum() for hit in hits]
    assert evaluate(ZERO, codes, [True], labels, ["map@100:walk", "pr@0.1"], "expected") == pytest.approx(
        {"map@100:walk": np.mean(precisions), "pr@0.1": precisions[69]}
    )


def make_random_case(seed, rows, queries=12, classes=70):
    rng = np.random.default_rng(seed)
    codes = [np.packbits(rng.random((count, 5)) < 0.5, axis=1) for count in (queries, rows)]
    labels = [rng.random((count, classes)) < 6 / classes for count in (queries, rows)]
    return codes, labels, rng.integers(-1, rows, queries)


@given(seed=st.integers(0, 99), rows=st.sampled_from([2, 9, 1100]), k=st.sampled_from([1, 8, 2000]))
@pytest.mark.parametrize("ties", ["order", "expected"])
def test_excluding_self_match_equals_deleting_row(ties, seed, rows, k):
    (queries, database), labels, self_matches = make_random_case(seed, rows, queries=4)
    metrics = parse_metrics(compute_reference_scores([], [], k))
    truth = LabelGroundTruth(*labels)
    actual, baselines = (
        score_queries(queries, database, truth, metrics, ties, self_matches),
        compute_baseline_scores(truth, metrics, self_matches),
    )
    for q, row in enumerate(self_matches):
        is_retained = np.arange(rows) != row
        expected = LabelGroundTruth(labels[0][[q]], labels[1][is_retained])
        for name, values in score_queries(
            queries[[q]], database[is_retained], expected, metrics, ties
        ).items():
            assert actual[name][q] == pytest.approx(values[0])
        for name, values in compute_baseline_scores(expected, metrics)["random"].items():
            assert baselines["random"][name][q] == pytest.approx(values[0])


@pytest.mark.parametrize("ties", ["order", "expected"])
def test_matrix_ground_truth_matches_label_ground_truth(ties):
    codes, labels, self_matches = make_random_case(0, 200)
    metrics = parse_metrics(compute_reference_scores([], [], 20))
    label_scores = score_queries(*codes, LabelGroundTruth(*labels), metrics, ties, self_matches)
    matrix_scores = score_queries(
        *codes, MatrixGroundTruth(compute_jaccard(*labels)), metrics, ties, self_matches
    )
    for name, values in label_scores.items():
        assert matrix_scores[name] == pytest.approx(values)


def test_joint_tie_rules_match_separate_calls():
    codes, labels, self_matches = make_random_case(0, 200)
    truth, metrics = (
        LabelGroundTruth(*labels),
        parse_metrics([*compute_reference_scores([], [], 20), "ndcg@3"]),
    )
    for ties, scores in score_queries_by_tie_rule(
        *codes, truth, metrics, ["order", "expected"], self_matches
    ).items():
        for metric in metrics:
            expected = score_queries(*codes, truth, [metric], ties, self_matches)
            assert scores[metric.name] == pytest.approx(expected[metric.name])


@pytest.mark.parametrize(("rows", "classes"), [(300, 70), (20_000, 7)])
def test_baselines_match_definitions(rows, classes):
    _, (queries, database), _ = make_random_case(1, rows, classes=classes)
    database[::3, : classes - 2] = False
    sets, set_indices, sizes = np.unique(database, axis=0, return_inverse=True, return_counts=True)
    order = np.argsort(-((compute_jaccard(sets, sets) > 0) @ sizes)[set_indices], kind="stable")
    tied_codes = np.zeros((len(queries), 1), np.uint8), np.zeros((rows, 1), np.uint8)
    actual = compute_mean_baseline_scores(LabelGroundTruth(queries, database), parse_metrics(DEFAULT_METRICS))
    assert actual["query-blind"] == pytest.approx(evaluate(*tied_codes, queries, database[order]))
    assert actual["random"] == pytest.approx(evaluate(*tied_codes, queries, database, ties="expected"))


def test_interpolated_precision_retrieves_tie_groups_as_units():
    codes, labels = make_codes_at_distances([0, 1, 1, 1, 2]), [0, 1, 0, 1, 0]
    assert evaluate(ZERO, codes, [1], labels, "pr@0.5:interpolated", "expected") == {
        "pr@0.5:interpolated": 0.5
    }


@pytest.mark.parametrize("curve", ["pr", "pr:interpolated", "pr:radius", "precision:curve"])
def test_curve_points_round_trip_through_names(curve):
    points = parse_metrics(curve, bits=300)
    assert {point.curve for point in points} == {curve}
    assert parse_metrics([point.name for point in points]) == points
    assert [point.x for point in points] == sorted(point.x for point in points)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 255), (255, 1)])
def test_unpacked_codes_are_rejected(low, high):
    codes = np.where(np.random.default_rng(0).random((6, 16)) < 0.5, low, high).astype(np.uint8)
    with pytest.raises(InputError, match="appear to be unpacked"):
        evaluate(codes, codes, range(6), range(6))
    assert evaluate(codes, codes, range(6), range(6), "map", packed=True) == {"map": 1}


def test_disjoint_labels_are_rejected():
    with pytest.raises(InputError, match="no query shares a label"):
        evaluate(ZERO, make_codes_at_distances([1, 2]), ["1"], ["cat", "dog"])


@pytest.mark.parametrize("ties", ["order", "expected"])
def test_perfect_ranking_of_five_captions_has_full_hit_rate_and_partial_recall(ties):
    codes, labels = make_codes_at_distances([0] * 5 + [9] * 10), [0] * 5 + [1] * 10
    scores = evaluate(ZERO, codes, [0], labels, ["hit@1", "mrr", "recall@1"], ties)
    assert scores == pytest.approx({"hit@1": 1, "mrr": 1, "recall@1": 0.2})


def test_expected_hit_rate_and_mrr_of_large_tie_group_match_scipy():
    labels, miss_counts = np.arange(20_000) < 70, np.arange(19_931)
    probabilities = nhypergeom(20_000, 19_930, 1).pmf(miss_counts)
    scores = evaluate(ZERO, np.zeros((20_000, 16), np.uint8), [True], labels, ["hit@100", "mrr"], "expected")
    assert scores == pytest.approx(
        {"hit@100": probabilities[:100].sum(), "mrr": probabilities @ (1 / (1 + miss_counts))}
    )


@pytest.mark.parametrize("name", ["R@5", "r @ 5"])
def test_ambiguous_r_at_k_is_rejected_with_both_meanings(name):
    with pytest.raises(InputError, match=r"ambiguous.*'hit@5'.*'recall@5'"):
        parse_metrics(name)


@pytest.mark.parametrize("name", ["map@R", "map@K", "precision@R", "r-precision", "ndcg", "map@0", "mrr@10"])
def test_invalid_cutoff_gets_no_suggestion_of_another_metric(name):
    with pytest.raises(InputError, match="choose from"):
        parse_metrics(name)


@pytest.mark.parametrize(("name", "suggestion"), [("ndgc@50", "ndcg@50"), ("hits@10", "hit@10")])
def test_suggestion_for_misspelt_name_retains_cutoff(name, suggestion):
    with pytest.raises(InputError, match=f"did you mean '{suggestion}'"):
        parse_metrics(name)


def test_data_frames_of_codes_and_labels_are_joined_by_id():
    codes = pd.DataFrame(make_codes_at_distances([0, 5, 9]), index=["a", "b", "c"])
    labels = pd.Series(["dog", "dog", "cat"], index=["c", "b", "a"])
    assert evaluate(ZERO, codes, ["cat"], labels, "mrr") == {"mrr": 1}

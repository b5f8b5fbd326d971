import csv

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from oscmfh import InputError, evaluate
from oscmfh.io.code_files import read_codes
from oscmfh.retrieval.codes import pack_bits
from tests.io.writers import write_arrays
from tests.support import run_cli


def make_code_arrays(bits=19):
    rng = np.random.default_rng(0)
    centres, content = rng.standard_normal((4, bits)), {}
    for split, rows in (("q", 12), ("r", 50)):
        content[f"{split}_l"] = labels = np.eye(4)[np.arange(rows) % 4]
        for variant in ("img", "txt"):
            content[f"{split}_{variant}"] = labels @ centres + 2 * rng.standard_normal((rows, bits))
    return content


def compute_expected_scores(content, metrics=("map@100", "map", "ndcg@100"), ties="order"):
    return {
        (direction, metric): value
        for direction, query, database in (("i2t", "q_img", "r_txt"), ("t2i", "q_txt", "r_img"))
        for metric, value in evaluate(
            pack_bits(content[query]),
            pack_bits(content[database]),
            content["q_l"],
            content["r_l"],
            metrics,
            ties,
        ).items()
    }


def run_score(*arguments):
    header, *rows = csv.reader(run_cli("score", *arguments, "--format", "csv").stdout.splitlines())
    assert header == ["direction", "metric", "value"]
    return {(direction, metric): float(value) for direction, metric, value in rows}


@pytest.mark.parametrize("file_format", ["v5", "v7.3", "npy"])
@pytest.mark.parametrize(
    "convert",
    [np.sign, np.float32, lambda v: v > 0, lambda v: (v > 0).astype(np.uint8), lambda v: np.sign(v).T],
    ids=["±1", "real", "logical", "0/1", "transposed"],
)
def test_code_representations_have_equal_scores(tmp_path, file_format, convert):
    content = make_code_arrays()
    converted = {name: values if name.endswith("_l") else convert(values) for name, values in content.items()}
    assert run_score(write_arrays(tmp_path, converted, file_format)) == compute_expected_scores(content)


@pytest.mark.parametrize("bits", [1, 12, 50, 300])
def test_code_length_metrics_and_ties_are_applied(tmp_path, bits):
    content = make_code_arrays(bits)
    path = write_arrays(
        tmp_path, content | {name: content[name].argmax(axis=1) for name in ("q_l", "r_l")}, "v5"
    )
    options = ["--metric", "map@5:trec", "--metric", "precision@r2", "--ties", "expected"]
    assert run_score(path, *options) == compute_expected_scores(
        content, ["map@5:trec", "precision@r2"], "expected"
    )


def test_worked_example_with_explicit_arrays(tmp_path):
    ranked = {"B": np.tri(8, k=-1), "classes": np.array([1, 0, 1, 0, 0, 1, 1, 1])}
    path = write_arrays(tmp_path, {"query": np.zeros((1, 8)), "out": ranked}, "v5")
    (tmp_path / "query_class.txt").write_text("1\n")
    options = ["--query-text", "query", "--database-image", "out.B", "--query-labels", "query_class.txt"]
    scores = run_score(path, *options, "--database-labels", "out.classes", "--metric", "map@4")
    assert scores == {("t2i", "map@4"): pytest.approx(5 / 6)}


ROLES = ["q_img", "q_txt", "r_img", "r_txt", "q_l", "r_l"]
PAIRS = {"i2t": (0, 3), "t2i": (1, 2), "i2i": (0, 2), "t2t": (1, 3)}


def make_sign_arrays(bits=64):
    return {name: v if name.endswith("_l") else np.sign(v) for name, v in make_code_arrays(bits).items()}


def convert_codes(content, convert):
    return {name: v if name.endswith("_l") else convert(v > 0) for name, v in content.items()}


def compute_reference_map(content, directions=("i2t", "t2i"), self_matches=None, skip_empty=False):
    """Return full mAP by its definition, one query at a time."""
    scores = {}
    for direction in directions:
        queries, database = (content[ROLES[index]] for index in PAIRS[direction])
        precisions = []
        for query_index, (code, labels) in enumerate(zip(queries, content["q_l"], strict=True)):
            order = np.argsort(-(database @ code), kind="stable")
            order = order if self_matches is None else order[order != self_matches[query_index]]
            ranks = np.flatnonzero(content["r_l"][order] @ labels) + 1
            if len(ranks) or not skip_empty:
                precisions.append(np.sum(np.arange(1, len(ranks) + 1) / ranks) / max(1, len(ranks)))
        scores[direction, "map"] = pytest.approx(np.mean(precisions))
    return scores


def run_map_score(*arguments):
    return run_score(*arguments, "--metric", "map")


@pytest.mark.parametrize("file_format", ["npz", "v5"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda b: b,
        lambda b: (b.astype(int) - 128).astype(np.int8),
        lambda b: b.astype(int) - 128,
        lambda b: b.astype(float),
        lambda b: b.view(np.int64),
        lambda b: b.view(np.uint64),
        lambda b: b.view(np.int32).T,
    ],
    ids=["uint8", "int8", "int8 in int64", "bytes in doubles", "int64", "uint64", "int32 transposed"],
)
def test_packed_codes_require_packed_option(tmp_path, file_format, convert):
    path = write_arrays(
        tmp_path,
        convert_codes(make_sign_arrays(), lambda bits: convert(np.packbits(bits, axis=1))),
        file_format,
    )
    assert "--packed" in run_cli("score", path, status=2).stderr
    assert run_map_score(path, "--packed") == compute_reference_map(make_sign_arrays())
    assert "64 bits" in run_cli("score", path, "--packed").stdout


def test_rounded_packed_words_are_rejected(tmp_path):
    def make_words(variant):
        return convert_codes(
            make_sign_arrays(), lambda bits: np.packbits(bits, axis=1).view(np.uint32).astype(variant)
        )

    assert run_map_score(write_arrays(tmp_path, make_words(np.float64)), "--packed") == compute_reference_map(
        make_sign_arrays()
    )
    assert (
        "exact integers"
        in run_cli("score", write_arrays(tmp_path, make_words(np.float32)), "--packed", status=2).stderr
    )


def test_signed_integers_need_explicit_unpacked_option(tmp_path):
    path = write_arrays(tmp_path, convert_codes(make_sign_arrays(), lambda bits: np.where(bits, 7, -3)))
    assert "--no-packed" in run_cli("score", path, status=2).stderr
    assert run_map_score(path, "--no-packed") == compute_reference_map(make_sign_arrays())


@pytest.mark.parametrize("option", ["--packed", "--no-packed", "--ties=order"])
def test_bytes_of_0_and_255_are_rejected(tmp_path, option):
    path = write_arrays(tmp_path, convert_codes(make_sign_arrays(), lambda bits: bits.astype(np.uint8) * 255))
    assert "0/1" in run_cli("score", path, option, status=2).stderr


@pytest.mark.parametrize(
    "names",
    [
        "Qi Qt Di Dt query_L retrieval_L",
        "BxTest ByTest BxTrain ByTrain LTest LTrain",
        "qBX qBY rBX rBY query_labels db_labels",
        "img_query_code txt_query_code img_db_code txt_db_code query_lab db_lab",
        "qu_BI qu_BT re_BI re_BT qu_L re_L",
    ],
)
def test_common_array_names_are_recognised(tmp_path, names):
    content = dict(zip(names.split(), map(make_sign_arrays().get, ROLES), strict=True))
    assert run_map_score(write_arrays(tmp_path, content, "v5")) == compute_reference_map(make_sign_arrays())


def test_single_modality_and_shared_database_are_scored(tmp_path):
    content = make_sign_arrays()
    images = {name: values for name, values in content.items() if "txt" not in name}
    assert run_map_score(write_arrays(tmp_path, images)) == compute_reference_map(content, ["i2i"])
    unnamed = {"tst_binary": "q_img", "trn_binary": "r_img", "tst_label": "q_l", "trn_label": "r_l"}
    assert run_map_score(
        write_arrays(tmp_path, {new: content[old] for new, old in unnamed.items()}, "npy")
    ) == compute_reference_map(content, ["i2i"])
    options = ["--direction", "t2t", "--direction", "i2t"]
    assert run_map_score(write_arrays(tmp_path, content), *options) == compute_reference_map(
        content, ["t2t", "i2t"]
    )
    shared = {name: content[name] for name in ("q_img", "q_txt", "q_l", "r_l")} | {"B": content["r_img"]}
    assert run_map_score(write_arrays(tmp_path, shared)) == compute_reference_map(
        content | {"r_txt": content["r_img"]}
    )


def test_features_are_not_scored_as_codes(tmp_path):
    content, features = make_sign_arrays(), make_code_arrays(33)
    names = ["I_te", "T_te", "I_db", "T_db", "L_te", "L_db"]
    data = write_arrays(tmp_path, dict(zip(names, map(features.get, ROLES), strict=True)))
    codes = {f"B_{name}": content[role] for name, role in zip(names, ROLES[:4], strict=False)}
    assert run_map_score(write_arrays(tmp_path, codes, name="codes"), data) == compute_reference_map(content)
    unrecognised = write_arrays(
        tmp_path, {f"mine{n}": content[role] for n, role in enumerate(ROLES[:4])}, name="unrecognised"
    )
    assert "I_db looks like features" in run_cli("score", unrecognised, data, status=2).stderr


def test_square_label_matrix_follows_other_arrays(tmp_path):
    content = {name: values[:4] if name[0] == "q" else values for name, values in make_sign_arrays().items()}
    content["q_l"] = np.eye(4)[[1, 2, 3, 0]]
    content["q_img"], content["q_txt"] = content["r_img"][1:5], content["r_txt"][5:9]
    assert run_map_score(
        write_arrays(tmp_path, {name: values.T for name, values in content.items()})
    ) == compute_reference_map(content)


@pytest.mark.parametrize("strings", [False, True])
def test_codes_in_text_files_are_scored(tmp_path, strings):
    for name, values in make_sign_arrays().items():
        if strings and not name.endswith("_l"):
            np.savetxt(tmp_path / f"{name}.txt", values > 0, "%d", "")
        else:
            np.savetxt(tmp_path / f"{name}.csv", values, "%d", ",")
    assert run_map_score(tmp_path) == compute_reference_map(make_sign_arrays())


def test_default_pandas_header_above_bit_strings_is_skipped(tmp_path):
    content = convert_codes(
        make_sign_arrays(), lambda bits: ["".join(map(str, row)) for row in bits.astype(int)]
    )
    for name, values in content.items():
        column = values.argmax(axis=1) if name.endswith("_l") else values
        pd.Series(column).to_csv(tmp_path / f"{name}.csv", index=False)
    assert run_map_score(tmp_path) == compute_reference_map(make_sign_arrays())


@pytest.mark.parametrize("file_format", ["npz", "v5"])
def test_bit_strings_in_arrays_are_scored(tmp_path, file_format):
    content = convert_codes(
        make_sign_arrays(), lambda bits: np.array(["".join(map(str, row)) for row in bits.astype(int)])
    )
    assert run_map_score(write_arrays(tmp_path, content, file_format)) == compute_reference_map(
        make_sign_arrays()
    )
    content["r_txt"][3] = "2" * 64
    assert (
        "row 4 is not a string of 64 bits"
        in run_cli("score", write_arrays(tmp_path, content, file_format), status=2).stderr
    )


@pytest.mark.parametrize("convert", [np.array, np.transpose, lambda s: 2 * s - 1, sparse.csc_array])
def test_relevance_matrix_replaces_labels(tmp_path, convert):
    content = make_sign_arrays()
    codes = {name: content[name] for name in ROLES[:4]} | {"S": convert(content["q_l"] @ content["r_l"].T)}
    assert "--relevance" in run_cli("score", write_arrays(tmp_path, codes, "v5"), status=2).stderr
    assert run_map_score(write_arrays(tmp_path, codes, "v5"), "--relevance", "S") == compute_reference_map(
        content
    )


def test_all_positive_relevance_gets_warning(tmp_path):
    similarities = np.random.default_rng(0).uniform(0.1, 1, (12, 50))
    output = run_cli(
        "score", write_arrays(tmp_path, make_sign_arrays() | {"S": similarities}), "--relevance", "S"
    ).stdout
    assert "every item is relevant" in output
    assert "query-blind" not in output
    assert "every item is relevant" not in run_cli("score", write_arrays(tmp_path, make_sign_arrays())).stdout


def test_square_relevance_matrix_requires_orientation(tmp_path):
    content = {
        name: values[:12] if name[0] == "q" else values[1:13] for name, values in make_sign_arrays().items()
    }
    path = write_arrays(tmp_path, content | {"S": content["r_l"] @ content["q_l"].T})
    assert "--relevance-rows" in run_cli("score", path, "--relevance", "S", status=2).stderr
    assert run_map_score(path, "--relevance", "S", "--relevance-rows", "database") == compute_reference_map(
        content
    )


def test_queries_without_relevant_items_can_be_excluded(tmp_path):
    content = make_sign_arrays()
    content["q_l"][:3] = 0
    path = write_arrays(tmp_path, content)
    assert "3 of 12 queries have no relevant item" in run_cli("score", path).stdout
    assert run_map_score(path) == compute_reference_map(content)
    assert run_map_score(path, "--leave-out-empty") == compute_reference_map(content, skip_empty=True)


@pytest.mark.parametrize("rows", [np.arange(38, 50), np.arange(47, 0, -4)], ids=["a run", "scattered"])
def test_self_matches_can_be_excluded(tmp_path, rows):
    content = make_sign_arrays()
    assert "also in the database" not in run_cli("score", write_arrays(tmp_path, content)).stdout
    assert (
        "--own-rows" in run_cli("score", write_arrays(tmp_path, content), "--leave-out-self", status=2).stderr
    )
    content |= {f"q{name[1:]}": content[name][rows] for name in ("r_img", "r_txt", "r_l")}
    path = write_arrays(tmp_path, content | {"mine": rows})
    error = run_cli("score", path, status=2).stderr
    assert "12 of 12 queries are also in the database" in error and "--keep-self or --leave-out-self" in error
    assert run_map_score(path, "--keep-self") == compute_reference_map(content)
    for direction in ("i2t", "t2i"):
        scores = run_map_score(path, "--leave-out-self", "--direction", direction)
        assert scores == compute_reference_map(content, [direction], rows)
    assert "only one" in run_cli("score", path, "--keep-self", "--own-rows", "mine", status=2).stderr
    assert run_map_score(path, "--leave-out-self") == compute_reference_map(content, self_matches=rows)
    assert run_map_score(path, "--own-rows", "mine", "--direction", "i2i") == compute_reference_map(
        content, ["i2i"], rows
    )


def test_self_match_that_changes_no_score_needs_no_option(tmp_path):
    rng = np.random.default_rng(0)
    queries, database = (np.sign(rng.standard_normal((row_count, 64))) for row_count in (200, 500))
    queries[0] = database[0]
    labels = np.arange(500) % 4
    path = write_arrays(tmp_path, {"q_img": queries, "r_img": database, "q_l": labels[:200], "r_l": labels})
    assert "1 of 200 queries are also in the database" in run_cli("score", path).stdout


@pytest.mark.parametrize("options", [[], ["--relevance", "S"]])
def test_database_sorted_by_class_scores_as_shuffled_by_default(tmp_path, options):
    # Equal codes carry no information, but database order would rank the first class perfectly.
    labels = np.repeat([0, 1], 30)
    content = {"q_img": np.ones((2, 8)), "r_txt": np.ones((60, 8)), "q_l": np.zeros(2), "r_l": labels}
    path = write_arrays(tmp_path, content | {"S": np.tile(labels == 0, (2, 1))})
    options = [*options, "--metric", "precision@10"]
    assert run_score(path, *options) == {("i2t", "precision@10"): pytest.approx(0.5)}
    assert run_score(path, *options, "--ties", "order") == {("i2t", "precision@10"): 1}
    assert "sorted by class, so ties are averaged" in run_cli("score", path, *options).stdout


def test_own_rows_must_have_query_labels(tmp_path):
    content = make_sign_arrays()
    path = write_arrays(tmp_path, content)
    assert run_map_score(path, "--own-rows", "first 12") == compute_reference_map(
        content, self_matches=range(12)
    )
    assert "they are not the queries" in run_cli("score", path, "--own-rows", "2-13", status=2).stderr


def test_tie_aware_score_is_printed_if_ties_matter(tmp_path):
    content = {
        "q_img": np.ones((1, 8)),
        "r_txt": np.ones((4, 8)),
        "q_l": np.ones(1),
        "r_l": np.repeat([1, 2], 2),
    }
    path = write_arrays(tmp_path, content)
    output = " ".join(run_cli("score", path, "--metric", "map", "--metric", "precision@4").stdout.split())
    assert "image→text, order-free" in output
    assert f"map 1.0000 {49 / 72:.4f}" in output
    assert "order-free, it is 0.6806" in run_cli("score", path, "--metric", "map", "--format", "csv").stderr
    assert "order-free" not in run_cli("score", path, "--metric", "precision@4").stdout


def test_codes_without_labels_are_checked_against_row_counts(tmp_path):
    content = {
        "B_I_te": make_sign_arrays()["q_img"].T,
        "B_T_te": make_sign_arrays()["q_txt"].T,
        "B": make_sign_arrays()["r_img"].T,
    }
    path = write_arrays(tmp_path, content | {"seconds": [0.5, 2]}, "v5")
    read = read_codes(path, row_counts={"query": 12, "database": 50}, bits=64)
    np.testing.assert_array_equal(read.codes["database", "text"], pack_bits(make_sign_arrays()["r_img"]))
    assert (read.directions, read.seconds.tolist()) == (["i2t", "t2i"], [0.5, 2])
    with pytest.raises(InputError, match="expected 49 rows each"):
        read_codes(path, row_counts={"query": 12, "database": 49}, bits=64)
    with pytest.raises(InputError, match="64 bits; expected 32"):
        read_codes(path, row_counts={"query": 12, "database": 50}, bits=32)


def test_table_describes_protocol(tmp_path):
    content = make_code_arrays()
    output = " ".join(
        run_cli(
            "score", write_arrays(tmp_path, content), "--metric", "precision@10", "--ties", "expected"
        ).output.split()
    )
    i2t, t2i = compute_expected_scores(content, ["precision@10"], "expected").values()
    assert "data.npz: 12 queries, 50 database items, 19 bits, 4 classes" in output
    assert "random floor query-blind floor" in output
    assert f"precision@10 {i2t:.4f} {t2i:.4f} 0.2500 " in output
    assert "precision of the top 10. Ties: averaged over every order" in output
    assert "Read q_img as query image, q_txt as query text, q_l as query labels, r_img" in output
    assert "Warning" not in output


def test_warnings_are_not_in_csv(tmp_path):
    content = make_code_arrays() | {"r_img": np.ones((50, 19))}
    content["q_txt"][0, :2] = 0
    result = run_cli("score", write_arrays(tmp_path, content), "--format", "csv")
    assert "database image codes have collapsed: 19 of 19 bits are constant" in result.stderr
    assert "q_txt has 2 zeros" in result.stderr
    assert len(result.stdout.splitlines()) == 7


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"r_l": None}, [], "--database-labels ARRAY"),
        ({"r_txt": None}, ["--query-image", "q_img"], "--database-text ARRAY"),
        ({"test_img": np.ones((12, 19))}, [], "could be q_img or test_img"),
        ({}, ["--query-image", "q_im"], "did you mean 'q_img'"),
        ({}, ["--metric", "mapp"], "did you mean 'map'"),
        ({"r_txt": np.ones((50, 8))}, [], "r_txt 8; they must be equal"),
        ({"r_l": np.ones((49, 4))}, [], "r_l is 49 × 4; each array needs one row"),
        ({"r_l": np.ones((50, 5))}, [], "label matrices have 4 and 5 columns"),
        ({"q_l": np.arange(12) % 4 + 1, "r_l": np.arange(50) % 4}, [], "off by one"),
        ({}, ["--query-labels", "q_img", "--query-image", "q_img"], "q_img cannot be both"),
        ({}, ["--packed"], "must be exact integers"),
        ({"S": np.full((12, 50), -0.5)}, ["--relevance", "S"], "grades from 0 up"),
        ({"r_l": np.zeros((50, 4))}, [], "no query shares a label"),
        ({"q_img": np.full((12, 19), np.nan)}, [], "q_img contains NaN in row 1 "),
        ({"q_img": np.full((12, 19), 0.7)}, [], "subtract the threshold"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, change, options, message):
    content = {name: values for name, values in (make_code_arrays() | change).items() if values is not None}
    assert message in run_cli("score", write_arrays(tmp_path, content), *options, status=2).stderr


@pytest.mark.parametrize("transposed_content", ["codes", "labels"])
def test_labels_do_not_orient_square_codes(tmp_path, transposed_content):
    content = {name: values[:12] for name, values in make_sign_arrays(12).items()}
    stored = {
        name: v.T if name.endswith("_l") == (transposed_content == "labels") else v
        for name, v in content.items()
    }
    path = write_arrays(tmp_path, stored)
    assert "--query-image q_img" in run_cli("score", path, status=2).stderr
    assert run_map_score(
        path, "--query-image", "q_img'" if transposed_content == "codes" else "q_img"
    ) == compute_reference_map(content)


def test_codes_with_singleton_axis_are_scored(tmp_path):
    content = {name: values[:, None] for name, values in make_sign_arrays().items()}
    assert run_map_score(write_arrays(tmp_path, content)) == compute_reference_map(make_sign_arrays())

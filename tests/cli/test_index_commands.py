import io
import json

import numpy as np
import pandas as pd
import pytest
import scipy.io

from oscmfh import Index, evaluate, run_experiment
from tests.index.support import CLASS_IDS, IMAGE, LABELS, TEXT
from tests.support import run_cli, start_cli_process, wait_for_process


def test_create_add_search_remove_and_info(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = ["=1+1", *(f"item {n}" for n in range(1, 60))]
    scipy.io.savemat("first.mat", {"image": IMAGE[:60].T, "text": TEXT[:60].T})  # Features first.
    (tmp_path / "items.csv").write_text(
        "id,label\n" + "".join(f"{i},{n}\n" for i, n in zip(ids, LABELS, strict=False))
    )
    np.save("query.npy", TEXT[60])
    np.savez("removed.npz", image=IMAGE[6], text=TEXT[6])

    run_cli("index", "create", "i.h5", "--bits", 32)
    assert "no trained model" in run_cli("index", "search", "i.h5", "--text", "query.npy", status=2).stderr
    add_options = [
        "--ids",
        "items.csv:id",
        "--labels",
        "items.csv:label",
        "--image",
        "first.mat",
        "--text",
        "first.mat",
    ]
    summary, added = run_cli("index", "add", "i.h5", *add_options).stdout.splitlines()
    assert "first.mat:image (transposed) as image" in summary and "items.csv:label as labels" in summary
    assert "60 items" in added
    assert "already in the index" in run_cli("index", "add", "i.h5", *add_options, status=2).stderr

    def run_search(output_format):
        return run_cli(
            "index",
            "search",
            "i.h5",
            "--text",
            "query.npy",
            "-k",
            2,
            "--likeness",
            0,
            "--format",
            output_format,
        ).stdout

    assert [hit["id"] for hit in json.loads(run_search("json"))] == ["=1+1", "item 6"]
    assert run_search("csv").startswith("query,rank,id,distance\n1,1,'=1+1,")
    assert "item 6" in run_search("table")
    run_cli("index", "remove", "i.h5", "item 6", "--image", "removed.npz", "--text", "removed.npz")
    assert "item 6" not in run_search("table")
    info = json.loads(run_cli("index", "info", "i.h5", "--format", "json").stdout)
    assert (info["items"], info["method"], len(info["classes"])) == (59, "mesh", len(set(CLASS_IDS)))
    assert "bits=32" in run_cli("index", "info", "i.h5").stdout


@pytest.mark.parametrize("method", ["mesh", "oscmfh"])
def test_incremental_wiki_index_scores_equal_runner(wiki, tmp_path, method):
    path, chunk_path = tmp_path / "wiki.h5", tmp_path / "chunk.npz"
    run_cli("index", "create", path, "--method", method)
    order = np.random.default_rng(0).permutation(len(wiki.train))
    for ids in np.split(order, range(200, len(order), 200)):
        pairs = wiki.train.take(ids)
        np.savez(chunk_path, ids=ids, image=pairs.image, text=pairs.text, labels=pairs.labels)
        wait_for_process(
            start_cli_process(
                "index",
                "add",
                path,
                *(f"--{role}={chunk_path}:{role}" for role in ("ids", "image", "text", "labels")),
            )
        )
    index = Index.open(path)
    codes, ids = index.codes()
    scores = [
        evaluate(
            index.method.encode(getattr(wiki.queries, m), m),
            codes,
            wiki.queries.labels,
            wiki.train.labels[ids],
            "map",
        )["map"]
        for m in ("image", "text")
    ]
    entry = {"name": "mesh", "trust_labels": True} if method == "mesh" else method
    settings = {"dataset": "wiki", "methods": [entry], "bits": 64, "seeds": 1, "metrics": "map"}
    assert scores == pytest.approx(
        run_experiment(settings, tmp_path / "out", jobs=1).scores.value.tolist(), abs=1e-9
    )


def test_add_reads_pandas_csv_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {
        "ids": [f"p{n}" for n in range(60)],
        "labels": LABELS[:60],
        "image": IMAGE[:60],
        "text": TEXT[:60],
    }
    for role, values in columns.items():
        pd.DataFrame(values).to_csv(f"{role}.csv", index=False)
    run_cli("index", "create", "i.h5", "--method", "oscmfh")
    assert "now has 60 items" in run_cli("index", "add", "i.h5", *(f"--{r}={r}.csv" for r in columns)).stdout
    options = ["--text", "text.csv", "--against", "text", "-k", 1, "--format", "json"]
    assert [hit["id"] for hit in json.loads(run_cli("index", "search", "i.h5", *options).stdout)] == columns[
        "ids"
    ]
    hits = json.loads(run_cli("index", "search", "i.h5", *options, "--label", "kind 1").stdout)
    assert {int(hit["id"][1:]) % 6 for hit in hits} == {1}
    assert "no model" in run_cli("index", "search", "i.h5", "--words", "a cat", status=2).stderr
    assert "pass one of" in run_cli("index", "add", "i.h5", "--image", "image.csv", status=2).stderr


def test_control_characters_in_ids_and_labels_are_escaped(tmp_path):
    control_strings = ["\x1b[2Jclear", "one\r=2+2", "\x9b31m\x07"]
    with Index.create(tmp_path / "i.h5", "oscmfh") as index:
        index.add(control_strings, IMAGE[:3], TEXT[:3], control_strings)
    np.save(tmp_path / "query.npy", TEXT[0])
    search = ["index", "search", index.path, "--text", tmp_path / "query.npy"]
    results = [run_cli(*search, "--format", form) for form in ("table", "json", "csv")]
    results += [run_cli("index", "info", index.path), run_cli(*search, "--label", "other")]
    for result in results:
        assert not set(result.output_bytes.decode()) & set("\x1b\r\x9b\x07")
        assert "clear" in result.output
    assert {hit["id"] for hit in json.loads(results[1].stdout)} == set(control_strings)
    assert len(pd.read_csv(io.StringIO(results[2].stdout))) == 3


def test_add_joins_tables_by_id_and_heading(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = pd.Index([f"p{row}" for row in range(60)], name="id")
    image = pd.DataFrame(IMAGE[:60], ids, [f"f{column}" for column in range(12)])
    run_cli("index", "create", "i.h5", "--store-vectors")
    for rows, columns in ((slice(30), image.columns), (slice(30, 60), image.columns[::-1])):
        pd.DataFrame({"label": LABELS[:60]}, ids)[rows].to_csv("items.csv")
        image[rows][columns].sort_values("f3").to_csv("image.csv")
        run_cli("index", "add", "i.h5", "--ids=items.csv:id", "--labels=items.csv:label", "--image=image.csv")
    index = Index.open("i.h5")
    assert index.search(IMAGE[:60], "image", 1)[1].ravel().tolist() == list(ids)
    assert index.get_labels(ids) == [{label} for label in LABELS[:60]]

    (tmp_path / "allowed.txt").write_text("p3\np44\nunknown\n")
    result = run_cli("index", "search", "i.h5", "--image=image.csv", "--ids=allowed.txt", "--format=json")
    assert {hit["id"] for hit in json.loads(result.stdout)} == {"p3", "p44"}
    image[:30].to_csv("image.csv")
    result = run_cli("index", "add", "i.h5", "--ids=items.csv:id", "--image=image.csv", status=2)
    assert "does not have" in result.stderr

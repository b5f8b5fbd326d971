import dataclasses
import errno
import json

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from oscmfh import OSCMFH, InputError, evaluate
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.io import loading
from tests.experiment.support import read_files, run_and_count
from tests.support import (
    compute_mean_scores,
    fit_stream,
    get_data_file,
    make_small_dataset,
    run_cli,
    save_dataset,
)

pytestmark = pytest.mark.usefixtures("no_figures")


def test_wiki_run_matches_table_2(tmp_path):
    get_data_file("wiki/wikiData.mat")
    result = run_cli("run", "wiki", "--out", tmp_path, "--set", "methods=oscmfh", "--jobs", 1)
    assert "0.2382 (" in result.stdout and "Table 2" in result.stdout
    assert "I_tr as train image" in result.stderr
    assert "%|" not in result.stderr  # No progress bar in a pipe.
    runs, times = (pd.read_csv(tmp_path / name) for name in ("runs.csv", "times.csv"))
    assert ",".join(runs).startswith("dataset,method,bits,seed,round,direction,metric,value,scenario")
    assert ",".join(times).startswith("dataset,method,bits,seed,round,mode,seconds,scenario")
    assert (len(runs), set(runs["round"]), len(times)) == (4 * 5 * 2 * 3, {11}, 0)
    assert pd.read_csv(tmp_path / "summary.csv").difference.abs().max() < 0.03
    assert {"config", "data", "versions", "hardware", "threads"} <= json.loads(
        (tmp_path / "manifest.json").read_text()
    ).keys()


def test_runner_and_library_have_equal_scores(settings, tmp_path):
    scores = run_and_count(settings, tmp_path / "out")[0].scores.groupby("direction").value.mean()
    assert scores.tolist() == pytest.approx(
        compute_mean_scores("oscmfh", make_small_dataset(), 60, 2, "map", bits=8)
    )


def test_only_missing_runs_are_trained(settings, tmp_path):
    out = tmp_path / "out"
    first, count = run_and_count(settings, out)
    assert count == 2
    assert run_and_count(settings, out, metrics=["map", "recall@5"], ties="expected")[1] == 0
    assert run_and_count(settings, out, seeds=3)[1] == 1
    assert run_and_count(settings, out, methods=["oscmfh", "oscmfh-u"])[1] == 2
    assert (
        run_and_count(settings, out, methods=[{"name": "oscmfh", "label": "same", "gamma": "1e-2"}])[1] == 0
    )
    for change in ({"methods": [{"name": "oscmfh", "mu": 1}]}, {"chunk_size": 50}, {"order": "file"}):
        assert run_and_count(settings, out, **change)[1] == 2
    second, count = run_and_count(settings, out, force=True)
    assert count == 2
    assert_frame_equal(second.scores, first.scores)

    data = make_small_dataset()
    data.train.image[5, 5] += 1
    save_dataset(settings["dataset"], data)
    assert run_and_count(settings, out)[1] == 2


def test_sweep_accepts_numpy_numbers(settings, tmp_path):
    methods = {"name": "oscmfh", "iterations": list(np.arange(1, 3))}
    assert run_and_count(settings, tmp_path / "out", methods=methods, seeds=1)[1] == 2


def test_dry_run_lists_runs_and_writes_nothing(tmp_path):
    arguments = [
        "run",
        "demo",
        "--out",
        tmp_path / "out",
        "--set",
        "methods=oscmfh",
        "--set",
        "bits=8",
        "-j",
        1,
    ]
    assert run_cli(*arguments, "--dry-run").stdout.splitlines() == [
        f"oscmfh, 8 bits, seed {n}" for n in range(3)
    ]
    assert not (tmp_path / "out").exists()
    run_cli(*arguments)
    assert run_cli(*arguments, "--dry-run").stdout == ""


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-40], lambda b: b[:200] + b"????" + b[204:]])
def test_only_damaged_result_is_retrained(settings, tmp_path, damage):
    first, _ = run_and_count(settings, tmp_path / "out")
    path = next((tmp_path / "out").rglob("*.npz"))
    path.write_bytes(damage(path.read_bytes()))
    assert "missing or damaged" in run_cli("report", tmp_path / "out", status=2).stderr
    second, count = run_and_count(settings, tmp_path / "out")
    assert count == 1
    assert_frame_equal(second.scores, first.scores)


def test_user_files_are_not_modified(settings, tmp_path, monkeypatch):
    monkeypatch.undo()  # This test needs its figures.
    out = tmp_path / "out"
    out.mkdir()
    (out / "README.md").write_text("mine")
    with pytest.raises(InputError, match=r"README\.md: oscmfh did not write"):
        run_and_count(settings, out)
    assert [path.name for path in out.iterdir()] == ["README.md"]

    (out / "README.md").rename(out / "notes.md")
    run_and_count(settings, out, bits=[8, 16])
    assert (out / "bits.png").exists()
    (out / "bits.pdf").write_text("edited")
    run_and_count(settings, out)  # One length needs no figure, so the generated ones are removed.
    assert not (out / "bits.png").exists()
    assert ((out / "notes.md").read_text(), (out / "bits.pdf").read_text()) == ("mine", "edited")


def test_unwritable_output_directory_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    assert "choose another --out" in run_cli("run", "demo", "--out", tmp_path / "file/out", status=2).stderr


def test_offline_mode_retrains_in_every_round(settings, tmp_path, monkeypatch):
    rows, solve = [], OSCMFH._hash_functions
    monkeypatch.setattr(
        OSCMFH, "_hash_functions", lambda m: rows.append((m.bits, m._means[0].count)) or solve(m)
    )
    report, _ = run_and_count(settings, tmp_path / "out", modes=["online", "offline"], seeds=1)
    assert [count for bits, count in rows if bits == 8] == [60, 120, 180, 240] * 2
    assert report.times.groupby("mode").size().to_dict() == {"offline": 4, "online": 4}
    offline = report.scores.query("method == 'oscmfh (offline)'").value
    assert offline.tolist() == pytest.approx(
        compute_mean_scores("oscmfh", make_small_dataset(), 240, 1, "map", bits=8)
    )


def test_each_round_is_scored_on_rows_so_far(settings, tmp_path):
    scores = run_and_count(settings, tmp_path / "all", rounds="all", order="file", seeds=1)[0].scores
    data = make_small_dataset()
    early = dataclasses.replace(data, train=data.train.take(slice(120)))
    expected = compute_mean_scores("oscmfh", early, 60, 1, "map", "file", bits=8)
    assert scores.query("round == 2").value.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mode", "database_modality"), [("encoded", "text"), ("same-modality", "image"), ("separate", "text")]
)
def test_database_modes_match_direct_encoding(settings, tmp_path, mode, database_modality):
    data = make_small_dataset()
    database = make_small_dataset(rows=100).train if mode == "separate" else data.train
    if mode == "separate":
        save_dataset(settings["dataset"], dataclasses.replace(data, database=database))
    report, _ = run_and_count(
        settings, tmp_path / "out", database=None if mode == "separate" else mode, order="file", seeds=1
    )
    method = fit_stream(OSCMFH(bits=8), data.train, 60)
    codes = (
        method.encode(data.queries.image, "image"),
        method.encode(getattr(database, database_modality), database_modality),
    )
    expected = evaluate(*codes, data.queries.labels, database.labels, "map")["map"]
    assert report.scores.value[0] == pytest.approx(expected)
    assert set(report.summary.database) == {mode.replace("separate", "encoded")}


@pytest.mark.parametrize(("rounds", "curve_rounds"), [("all", {4}), ([2, 4], {2, 4})])
def test_curves_are_scored_in_last_or_listed_rounds(settings, tmp_path, rounds, curve_rounds):
    scores = run_and_count(settings, tmp_path / "out", rounds=rounds, metrics="map, pr", seeds=1)[
        0
    ].results.scores
    assert set(scores[scores.metric != "map"]["round"]) == curve_rounds
    assert 2 in set(scores[scores.metric == "map"]["round"])


def test_training_sample_searches_all_rows(settings, tmp_path):
    settings["dataset"] = {"path": settings["dataset"], "train": 100}
    report, _ = run_and_count(settings, tmp_path / "out", order="file", seeds=1)
    data, sample = make_small_dataset(), np.sort(np.random.default_rng(0).permutation(240)[:100])
    method = fit_stream(OSCMFH(bits=8), data.train.take(sample), 60)
    codes = method.encode(data.queries.image, "image"), method.encode(data.train.text, "text")
    expected = evaluate(*codes, data.queries.labels, data.train.labels, "map")["map"]
    assert report.scores.value[0] == pytest.approx(expected)
    assert (
        run_and_count(settings, tmp_path / "out", validation=20)[0]
        .results.sources[0]
        .manifest.rows[0]
        .database
        == "encoded"
    )


def test_validation_is_independent_of_test_queries(settings, tmp_path):
    first, _ = run_and_count(settings, tmp_path / "a", validation=50)
    data = make_small_dataset()
    data.queries.image[:] = np.random.default_rng(0).random(data.queries.image.shape)
    save_dataset(settings["dataset"], data)
    assert_frame_equal(run_and_count(settings, tmp_path / "b", validation=50)[0].scores, first.scores)
    assert "(validation)" in first.text("markdown") and "190 training pairs" in first.text("markdown")


def test_newer_format_version_is_rejected(settings, tmp_path):
    run_and_count(settings, tmp_path / "out")
    assert RunStore(tmp_path / "out").directory == tmp_path / "out/store/v2"
    manifest = tmp_path / "out/manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 3'))
    assert "upgrade oscmfh" in run_cli("report", tmp_path / "out", status=2).stderr


def test_full_disk_changes_no_file(settings, tmp_path, monkeypatch):
    def fail_with_full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_and_count(settings, tmp_path / "out")
    before = read_files(tmp_path / "out")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", fail_with_full_disk)
        run_and_count(settings, tmp_path / "out", seeds=3)
    assert read_files(tmp_path / "out") == before
    assert run_and_count(settings, tmp_path / "out", seeds=3)[1] == 1


def test_dry_run_does_not_download_missing_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("OSCMFH_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(
        loading, "load_dataset", lambda *args, **kwargs: pytest.fail("the dataset was loaded")
    )
    settings = ["methods={name: oscmfh, gamma: [1, 2]}", "select=map", "bits=8", "seeds=1"]
    result = run_cli(
        "run", "wiki", "--dry-run", "--out", tmp_path / "out", *(f"--set={each}" for each in settings)
    )
    assert "not downloaded yet" in result.stderr and "3 of 3 runs" in result.stderr
    assert result.stdout.splitlines()[-1] == "oscmfh, 8 bits, seed 0"
    assert not any(tmp_path.iterdir())

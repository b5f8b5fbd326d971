"""`oscmfh codes` and `load_codes`."""

from dataclasses import replace
from io import StringIO

import numpy as np
import pandas as pd
import pytest

from oscmfh import InputError, load_codes, make_method, run_experiment
from oscmfh.report.document import Report
from tests.experiment.test_formats import extract_fixture
from tests.support import make_small_dataset, run_cli, unpack_signs

DATA = make_small_dataset()
SETTINGS = {"dataset": DATA, "chunk_size": 60, "bits": 12, "seeds": 1, "metrics": ["map@100", "map"]}


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    monkeypatch.setattr(Report, "plots", [])


@pytest.mark.parametrize(
    ("changes", "directions"),
    [
        ({}, [None]),
        ({"methods": "ocmh", "frozen_codes": True, "scenario": {"tasks": 3}, "rounds": [3]}, [None]),
        ({"dataset": replace(DATA, database=DATA.train.take(slice(100)))}, [None]),
        ({"scenario": {"missing_modalities": 0.4, "split": "random"}}, ["i2t", "t2i"]),
    ],
)
def test_exported_codes_score_as_in_table(tmp_path, changes, directions):
    report, path = run_experiment(SETTINGS | changes, tmp_path / "out", jobs=1), tmp_path / "codes.npz"
    frames = []
    for direction in directions:
        run_cli("codes", report.folder, "--out", path, *(["--direction", direction] if direction else []))
        options = [
            "--ties",
            report.results.config.ties,
            "--metric",
            "map@100",
            "--metric",
            "map",
            "--format",
            "csv",
        ]
        frames.append(pd.read_csv(StringIO(run_cli("score", path, *options).stdout)))
    scores = report.scores.merge(pd.concat(frames), on=["direction", "metric"])
    assert len(scores) == 4 and scores.value_x.tolist() == pytest.approx(scores.value_y.tolist(), abs=1e-6)


@pytest.mark.parametrize("scenario", [{}, {"tasks": 3}, {"split": "random"}])
def test_indices_identify_dataset_rows(tmp_path, scenario):
    run_experiment(SETTINGS | {"scenario": scenario}, tmp_path, jobs=1)
    arrays = load_codes(tmp_path)
    pooled = np.vstack([DATA.train.labels, DATA.queries.labels])
    query_labels = pooled if "split" in scenario else DATA.queries.labels
    assert np.array_equal(query_labels[arrays["query_indices"]], arrays["query_labels"])
    assert np.array_equal(pooled[arrays["database_indices"]], arrays["database_labels"])
    assert len(set(arrays["database_indices"])) == 240


def test_selection_returns_that_runs_codes(tmp_path):
    grid = {"methods": "oscmfh, oash", "bits": [8, 12], "seeds": 2, "scenario": {"label_flip": [0, 0.5]}}
    run_experiment(SETTINGS | grid | {"chunk_size": "all"}, tmp_path, jobs=1)
    arrays = load_codes(tmp_path, "OASH", 12, 1, scenario="clean")
    pairs = DATA.train.take(arrays["database_indices"])
    method = make_method("oash", bits=12, seed=1).fit(pairs.image, pairs.text, pairs.labels)
    assert np.array_equal(
        arrays["query_text_codes"], unpack_signs(method.encode(DATA.queries.text, "text"), 12)
    )
    for arguments, options, message in [
        ((), {}, "specify `method`; choose one of 'oscmfh', 'oash'"),
        (("oash", 16), {}, "no run with bits 16; choose one of '8', '12'"),
        (("oash", 8, 0), {}, "choose one of 'clean', 'label_flip=0.5'"),
        (("oash", 8, 0), {"scenario": "clean", "round": 2}, "round 2 is not stored"),
    ]:
        with pytest.raises(InputError, match=message):
            load_codes(tmp_path, *arguments, **options)


def test_incomplete_rows_require_direction(tmp_path):
    run_experiment(SETTINGS | {"scenario": {"missing_modalities": 0.4}}, tmp_path, jobs=1)
    assert (
        "specify `direction`" in run_cli("codes", tmp_path, "--out", tmp_path / "codes.npz", status=2).stderr
    )


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_formats_have_codes_without_indices(tmp_path, version):
    directory = extract_fixture(version, "untimed", tmp_path)
    run = pd.read_csv(directory / "runs.csv").iloc[0]
    arrays = load_codes(directory, run.method, run.bits, run.seed)
    assert arrays["query_image_codes"].shape[1] == run.bits and "query_indices" not in arrays

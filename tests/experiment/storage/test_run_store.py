import shutil
from dataclasses import replace

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from oscmfh import run_experiment
from oscmfh.api.reporting import rebuild_report
from oscmfh.experiment import scoring
from oscmfh.experiment.results import load_results
from oscmfh.experiment.storage import run_store
from oscmfh.experiment.storage.manifest import read_manifest
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.retrieval.metrics import parse_metrics
from tests.experiment.support import read_files

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def out(settings, tmp_path):
    run_experiment(settings | {"floors": False}, tmp_path / "out", jobs=1)
    return tmp_path / "out"


@pytest.fixture
def store(out):
    return RunStore(out)


@pytest.fixture
def keys(store):
    return [path.stem for path in store.directory.glob("*.npz")]


def test_flipped_bit_is_detected_at_any_offset(store, keys):
    path = store.directory / f"{keys[0]}.npz"
    content = path.read_bytes()
    assert store.load_result(keys[0]) is not None
    for offset in range(0, len(content), 7):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        assert store.load_result(keys[0]) is None


def test_result_under_wrong_key_is_rejected(store, keys):
    shutil.copy(store.directory / f"{keys[0]}.npz", store.directory / f"{keys[1]}.npz")
    assert store.load_result(keys[1]) is None


def test_linked_run_survives_removal_of_source_and_loads_in_numpy(store, keys, tmp_path):
    target = RunStore(tmp_path / "target")
    for _ in range(2):
        target.link_run(keys[0], store)
    shutil.rmtree(store.directory)
    assert target.load_result(keys[0]) is not None and target.load_scores(keys[0]).means
    with np.load(target.directory / f"{keys[0]}.npz") as archive:
        assert "query_labels" in archive


def test_new_scores_are_saved_only_for_their_result(out, store, keys, monkeypatch):
    metrics = parse_metrics("ndcg@7")

    def has_metric(key):
        return any(score_key[-1] == "ndcg@7" for score_key in store.load_scores(key).means)

    rebuild_report([out], metrics, out=out.parent / "combined")
    assert not has_metric(keys[0])
    expected = rebuild_report([out], metrics).scores
    with monkeypatch.context() as patch:
        patch.setattr(scoring, "score_queries", None)
        assert_frame_equal(rebuild_report([out], metrics).scores, expected)
    shutil.copy(store.directory / f"{keys[0]}.scores", store.directory / f"{keys[1]}.scores")
    assert has_metric(keys[0]) and not has_metric(keys[1])
    result = store.load_result(keys[0])
    store.save_result(keys[0], replace(result, arrays={"query_labels": result.arrays["query_labels"]}))
    assert not has_metric(keys[0])


def test_scores_are_recomputed_after_package_changes(out, monkeypatch):
    monkeypatch.setattr(scoring, "score_queries", lambda *arguments: {"map": np.array([0.125])})
    assert 0.125 not in set(rebuild_report([out]).scores.value)
    monkeypatch.setattr(run_store, "compute_package_hash", lambda: "changed")
    assert set(rebuild_report([out]).scores.value) == {0.125}


def test_stored_scores_are_loaded_without_decoding_codes_or_writing(out, store, monkeypatch):
    monkeypatch.setattr(scoring, "score_queries", None)
    monkeypatch.setattr("oscmfh.experiment.run_result.RunResult.get_codes", None)
    before, manifest = read_files(out), read_manifest(out)
    results = load_results(out, manifest, scoring.score_runs(manifest, store, include_query_scores=True))
    assert [len(values) for values in results.query_scores.value] == [40] * 4
    assert results.query_scores.value.map(np.mean).tolist() == results.scores.value.tolist()
    assert read_files(out) == before

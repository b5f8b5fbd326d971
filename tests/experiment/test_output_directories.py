"""Output directories: their names, their datasets, and reports that combine several."""

import errno
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy.io import savemat

from oscmfh import OSCMFH, InputError
from oscmfh.api.reporting import rebuild_report
from oscmfh.experiment.datasets import get_default_output_directory, load_dataset
from oscmfh.experiment.loading import load_config
from oscmfh.experiment.storage.manifest import read_manifests
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.retrieval.metrics import parse_metrics
from tests.experiment.support import read_files, run_and_count
from tests.support import make_small_dataset, run_cli, save_dataset

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def other_path(tmp_path):
    """Return the path of different data under the same file name as the dataset of `settings`."""
    (tmp_path / "elsewhere").mkdir()
    save_dataset(tmp_path / "elsewhere/small.npz", make_small_dataset(seed=1))
    return str(tmp_path / "elsewhere/small.npz")


def test_overridden_dataset_changes_default_directory_and_title(settings, other_path):
    overrides = [
        {"dataset": "demo"},
        {"dataset": other_path},
        {"dataset.path": settings["dataset"]},
        {"dataset.queries": 100},
        {"datasets": ["wiki", "demo"]},
    ]
    configs = [load_config("wiki", each) for each in overrides]
    directories = {get_default_output_directory(config) for config in configs}
    assert len(directories - {Path("results/wiki")}) == 5 and Path("results/wiki-on-demo") in directories
    assert {config.title for config in configs} == {None}
    assert load_dataset(configs[2]).name == "small"
    assert (
        load_dataset(load_config("wiki", {"dataset.name": "Mine", "dataset.path": other_path})).name == "Mine"
    )
    assert load_config("wiki", {"dataset": other_path, "title": "Mine"}).title == "Mine"
    for protocol in ({"scenario.label_noise": 0.2}, {"features": "unit"}, {"order": "by-class"}):
        assert load_config("wiki", protocol).title is None
    same = load_config("wiki", {"dataset": "Wiki", "bits": 8})
    assert get_default_output_directory(same) == Path("results/wiki") and "Table 2" in same.title


def test_directory_of_other_dataset_is_rejected(settings, other_path, tmp_path):
    out = tmp_path / "out"
    run_and_count(settings, out)
    before = read_files(out)
    for change in (
        {"dataset": other_path},
        {"dataset": make_small_dataset(seed=2)},
        {"dataset": None, "datasets": [other_path]},
    ):
        with pytest.raises(InputError, match=r"holds results on other data \(small: .* another --out"):
            run_and_count(settings, out, **change)
    assert read_files(out) == before
    moved = shutil.copy(settings["dataset"], tmp_path / "moved.npz")
    assert run_and_count(settings, out, dataset=moved)[1] == 0
    assert run_and_count(settings, out, dataset=moved, validation=40)[1] == 2


def test_directory_of_several_other_datasets_is_rejected(settings, other_path, tmp_path):
    out = tmp_path / "out"
    run_and_count(settings, out, dataset=None, datasets=[settings["dataset"]])
    for change in (
        {"dataset": other_path},
        {"dataset": None, "datasets": [{"path": other_path, "name": "other"}]},
    ):
        with pytest.raises(InputError, match="holds results on other data"):
            run_and_count(settings, out, **change)
    moved = shutil.copy(settings["dataset"], other_path)
    assert run_and_count(settings, out, dataset=None, datasets=[moved])[1] == 0


def test_substituted_registry_file_is_labelled_as_not_papers_data(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("OSCMFH_DATA", str(tmp_path))
    (tmp_path / "wiki").mkdir()
    data = make_small_dataset()
    arrays = {
        f"{letter}_{split}": matrix
        for split, pairs in (("tr", data.train), ("te", data.queries))
        for letter, matrix in zip("ITL", (pairs.image, pairs.text, pairs.labels), strict=True)
    }
    savemat(tmp_path / "wiki/wikiData.mat", arrays)
    assert "mAP on Wiki (not the paper's data)" in str(
        run_and_count(settings, tmp_path / "out", dataset="wiki")[0]
    )


def test_failed_forced_run_keeps_stored_scores(settings, tmp_path, monkeypatch):
    first, _ = run_and_count(settings, tmp_path / "out")
    table = (tmp_path / "out/runs.csv").read_text()

    def raise_memory_error(method, chunk):
        raise MemoryError("simulated failure")

    monkeypatch.setattr(OSCMFH, "learn", raise_memory_error)
    second, _ = run_and_count(settings, tmp_path / "out", force=True)
    assert len(second.failures) == 2 and "simulated failure" in second.failures[0]
    assert (tmp_path / "out/runs.csv").read_text() == table
    assert run_cli("report", tmp_path / "out").stdout == f"{first}\n"


@pytest.mark.parametrize("change", [{"force": True}, {"chunk_size": 50}])
def test_unwritable_store_changes_no_file(settings, tmp_path, monkeypatch, change):
    def fail_with_full_disk(store, key, result):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_and_count(settings, tmp_path / "out")
    before = read_files(tmp_path / "out")
    monkeypatch.setattr(RunStore, "save_result", fail_with_full_disk)
    with pytest.raises(OSError, match="No space"):
        run_and_count(settings, tmp_path / "out", **change)
    assert read_files(tmp_path / "out") == before


def test_several_datasets_get_subdirectories_and_combined_report(settings, other_path, tmp_path):
    first, second = (
        run_and_count(settings, tmp_path / "a")[0],
        run_and_count(settings, tmp_path / "b", dataset=other_path)[0],
    )
    datasets = [settings["dataset"], {"path": other_path, "name": "../Other one"}]
    both, count = run_and_count(settings, tmp_path / "both", dataset=None, datasets=datasets)
    assert count == 4 and [source.directory.name for source in both.results.sources] == ["small", "other-one"]
    assert both.scores.value.tolist() == [*first.scores.value, *second.scores.value]
    assert_frame_equal(rebuild_report([tmp_path / "both/other-one"]).results.scores, second.results.scores)

    (tmp_path / "both").rename(tmp_path / "moved")
    rebuild_report([tmp_path / "moved"], parse_metrics("ndcg@5"))
    assert set(pd.read_csv(tmp_path / "moved/runs.csv").metric) == {"map", "ndcg@5"}
    assert [len(each.config.metrics) for each in read_manifests(tmp_path / "moved").values()] == [2, 2]
    with pytest.raises(InputError, match="two are called 'small'; set a distinct `name` for each"):
        run_and_count(settings, tmp_path / "c", dataset=None, datasets=[settings["dataset"], other_path])


def test_combined_report_writes_only_to_out(settings, other_path, tmp_path):
    directories = [tmp_path / "all/a", tmp_path / "all/b"]
    run_and_count(settings, directories[0])
    run_and_count(settings, directories[1], dataset={"path": other_path, "name": "other"})
    before = read_files(tmp_path)
    assert set(rebuild_report(directories).scores.dataset) == {"small", "other"}
    with pytest.raises(InputError, match="choose another --out"):
        rebuild_report(directories, out=directories[0])
    assert read_files(tmp_path) == before
    rebuild_report(directories, out=tmp_path / "paper")
    assert set(rebuild_report([tmp_path / "paper"], ties="expected").scores.dataset) == {"small", "other"}
    assert before.items() <= read_files(tmp_path).items()


def test_combined_report_scores_every_metric_for_every_method(settings, tmp_path):
    run_and_count(settings, tmp_path / "a", methods="oash", metrics=["map", "pr:radius"], bits=16)
    run_and_count(settings, tmp_path / "b", metrics="map@10")
    scores = rebuild_report([tmp_path / "a", tmp_path / "b"]).scores
    first, second = (set(rows.metric) for _, rows in scores.groupby("method"))
    assert first == second >= {"map", "map@10"}


def test_subdirectories_have_distinct_latex_labels(settings, tmp_path):
    path, out = settings.pop("dataset"), tmp_path / "out"
    run_and_count(settings, out, datasets=[{"path": path, "name": name} for name in "ab"], seeds=1)
    for _ in range(2):
        for directory, label in (("", "experiment"), ("a", "experiment:a"), ("b", "experiment:b")):
            assert f"\\label{{tab:{label}:map}}" in (out / directory / "table-map.tex").read_text()
        rebuild_report([out])

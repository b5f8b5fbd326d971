"""Experiments on features that stay on disk."""

import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from pandas.testing import assert_frame_equal
from scipy.io import loadmat

from oscmfh import InputError, load_dataset, run_experiment
from oscmfh.data.features import to_dense
from oscmfh.data.lazy_features import LazyFeatures
from oscmfh.data.scenarios import Scenario
from oscmfh.data.stream import DataStream
from oscmfh.io.layout.references import open_files
from tests.experiment.support import make_spy_class
from tests.experiment.test_export import export
from tests.support import keep_features_on_disk, make_small_dataset, save_dataset

pytestmark = pytest.mark.usefixtures("no_figures")

SCENARIO = {"label_noise": 0.1, "tasks": 2, "split": "random", "missing_modalities": 0.3}


@pytest.mark.parametrize(
    "changes",
    [
        {"methods": ["oscmfh", "mesh", "scm"], "modes": ["online", "offline"]},
        {"scenario": SCENARIO, "features": "standard", "database": "encoded", "rounds": "all"},
        {"validation": 50, "features": "unit", "database": "encoded", "frozen_codes": True},
    ],
)
def test_lazy_and_loaded_features_have_equal_scores(settings, tmp_path, changes):
    expected = run_experiment(settings | changes, tmp_path / "memory", jobs=1)
    with keep_features_on_disk():
        dataset = load_dataset(settings["dataset"])
    report = run_experiment(settings | changes | {"dataset": dataset}, tmp_path / "disk", jobs=1)
    assert dataset.train.is_on_disk and not report.failures
    assert_frame_equal(report.scores, expected.scores, check_exact=True)


def test_workers_read_lazy_features(settings, tmp_path):
    expected = run_experiment(settings, tmp_path / "memory", jobs=1)
    with keep_features_on_disk():
        report = run_experiment(settings, tmp_path / "disk", jobs=2)
    assert_frame_equal(report.scores, expected.scores, check_exact=True)


@pytest.mark.parametrize("scenario", [{}, SCENARIO])
@pytest.mark.parametrize("database", ["learned", "encoded"])
def test_online_run_reads_bounded_number_of_rows(tmp_path, monkeypatch, scenario, database):
    def read_rows(indices):
        row_counts.append(len(indices))
        return dataset.train.image[indices]

    monkeypatch.setattr("oscmfh.methods.base._ENCODE_BLOCK_ROWS", 60)
    monkeypatch.setattr("oscmfh.data.features._BLOCK_VALUE_COUNT", 12 * 60)
    dataset, row_counts = make_small_dataset(rows=600), []
    train = replace(dataset.train, image=LazyFeatures(dataset.train.image.shape, read_rows))
    settings = {"dataset": replace(dataset, train=train), "chunk_size": 60, "bits": 8, "seeds": 1}
    settings |= {"scenario": scenario, "database": database, "rounds": "all", "features": "unit"}
    assert not run_experiment(settings, tmp_path, jobs=1).failures
    assert max(row_counts) == 60


@pytest.mark.parametrize("scenario", [{}, SCENARIO])
def test_stream_check_is_independent_of_storage(settings, scenario):
    with keep_features_on_disk():
        dataset = load_dataset(settings["dataset"])
    streams = [
        DataStream(each, 60, 1, scenario=Scenario(**scenario))
        for each in (dataset, load_dataset(settings["dataset"]))
    ]
    assert streams[0].stream_check == streams[1].stream_check


@pytest.mark.parametrize("changes", [{"methods": "cmfh"}, {"modes": "offline"}, {"chunk_size": "all"}])
def test_run_that_needs_all_rows_is_rejected_before_training(tmp_path, monkeypatch, changes):
    save_dataset(tmp_path / "data.npz", make_small_dataset(rows=100_000, tags=None))
    monkeypatch.setattr("oscmfh.utils.memory.get_available_memory", lambda: 30 * 10**6)
    chunks = []
    methods = [make_spy_class(lambda method, chunk: chunks.append(chunk)), changes.pop("methods", "oscmfh")]
    settings = {"dataset": str(tmp_path / "data.npz"), "bits": 8, "methods": methods} | changes
    with pytest.raises(InputError, match=r"on 100,000 rows at once needs .* use an online method"):
        run_experiment(settings, tmp_path / "out")
    assert not chunks


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_DATA and RLIMIT_AS")
@pytest.mark.parametrize(("limit", "usage"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_dataset_larger_than_resource_limit_is_streamed(tmp_path, limit, usage):
    """The file has 600 MB of zeros, which occupy no disk space, and the process may allocate 400 MB."""
    image = np.lib.format.open_memmap(tmp_path / "image.npy", "w+", np.float32, (150_000, 1_000))
    image[:16_000] = 1
    np.save(tmp_path / "text.npy", np.ones((150_000, 2), np.float32))
    np.save(tmp_path / "labels.npy", np.arange(150_000) % 2)
    script = f"""
import psutil, resource, sys
from oscmfh import load_dataset
from oscmfh.data.stream import DataStream
size = psutil.Process().memory_info().{usage} + 400_000_000
resource.setrlimit(resource.{limit}, (size, size))
dataset = load_dataset(sys.argv[1])
stream = DataStream(dataset, 5000, 0, features="as-is")
rounds = range(1, stream.round_count + 1)
total = sum(stream.get_training_pairs(stream.get_chunk_indices(n)).image.sum(dtype=int) for n in rounds)
print(total + dataset.queries.to_memory().image.sum(dtype=int))
"""
    output = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, check=True).stdout
    assert int(output) == 16_000 * 1_000


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_large_export_is_version_73_with_same_values(settings, tmp_path, monkeypatch, is_on_disk):
    settings |= {"seeds": 1, "scenario": SCENARIO}
    export(settings, tmp_path / "small")
    expected = {
        name: a
        for name, a in loadmat(tmp_path / "small/seed-0.mat", spmatrix=False).items()
        if name[0] != "_"
    }
    monkeypatch.setattr("oscmfh.io.matlab_writer._MAX_VERSION_5_BYTES", 0)
    monkeypatch.setattr("oscmfh.io.matlab_writer._CHUNK_BYTES", 500)
    if is_on_disk:
        monkeypatch.setattr("oscmfh.io.layout.conversion._MAX_MEMORY_FRACTION", 0)
    for _ in range(2):  # The second export replaces the first.
        [path] = export(settings, tmp_path / "large")
    assert h5py.is_hdf5(path)
    with open_files(path) as files:
        assert {array.name for array in files.arrays} == expected.keys()
        for array in files.arrays:
            np.testing.assert_array_equal(array.read(), to_dense(expected[array.name]))


def test_export_has_masks_of_incomplete_rows(settings, tmp_path):
    [path] = export(settings, tmp_path / "x", seeds=[3], scenario={"missing_modalities": 0.4})
    stream = DataStream(load_dataset(settings["dataset"]), 60, 3, scenario=Scenario(missing_modalities=0.4))
    exported, data = load_dataset(path), loadmat(path, spmatrix=False)
    np.testing.assert_array_equal(exported.train.masks, stream.get_database_masks(4))
    assert (data["has_image"].sum(), data["has_text"].sum()) == (192, 192)
    assert not data["I_tr"][~exported.train.has_image].any()
    assert "has_image" not in loadmat(export(settings, tmp_path / "x", seeds=[3])[0], spmatrix=False)

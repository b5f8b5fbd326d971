"""Output directories that earlier releases wrote.

Version 0.1.0 wrote format-1.zip, and version 0.2.0 wrote format-2.zip, both from `make_small_dataset` and
without figures.
"""

import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from oscmfh import run_experiment
from oscmfh.api.reporting import rebuild_report
from oscmfh.retrieval.metrics import parse_metrics
from tests.experiment.support import read_files

pytestmark = pytest.mark.usefixtures("no_figures")


def extract_fixture(version, name, destination):
    with zipfile.ZipFile(Path(__file__).with_name(f"format-{version}.zip")) as archive:
        archive.extractall(destination)
    return destination / name


def assert_tables_unchanged(old_frames):
    for path, expected in old_frames.items():
        assert_frame_equal(pd.read_csv(path)[expected.columns], expected, atol=1e-7)


@pytest.mark.parametrize("name", ["untimed", "timed"])
def test_format_1_directory_is_read_completely(settings, tmp_path, monkeypatch, name):
    directory = extract_fixture(1, name, tmp_path)
    file_names = ["runs.csv", "times.csv"] if name == "timed" else ["runs.csv"]
    old_frames = {directory / each: pd.read_csv(directory / each) for each in file_names}
    old_config = json.loads((directory / "manifest.json").read_text())["config"]
    for _ in range(2):  # The second call reads the manifest that the first wrote.
        report = rebuild_report([directory])
        assert not report.failures and report.times.empty == (name == "untimed")
        assert_tables_unchanged(old_frames)
    assert "recall@7" in set(rebuild_report([directory], parse_metrics("recall@7")).scores.metric)

    monkeypatch.chdir(tmp_path)
    assert not run_experiment(old_config, directory, jobs=1).failures
    assert any((directory / "store/v1").iterdir())


@pytest.mark.parametrize(
    ("name", "distinctive_file"),
    [
        ("untimed", "lead.csv"),
        ("timed", "times.csv"),
        ("tasks", "tasks.csv"),
        ("select", "choices.csv"),
        ("datasets", "other/runs.csv"),
    ],
)
def test_format_2_directory_is_read_completely(tmp_path, name, distinctive_file):
    directory = extract_fixture(2, name, tmp_path)
    old_frames = {path: pd.read_csv(path) for path in directory.rglob("*.csv") if path.name != "summary.csv"}
    old_means = pd.read_csv(directory / "summary.csv")["mean"]
    old_results = {path: content for path, content in read_files(directory).items() if path.suffix == ".npz"}
    assert len(old_frames[directory / distinctive_file])
    for _ in range(2):  # The second call reads the scores that the first saved.
        report = rebuild_report([directory])
        assert not report.failures
        assert report.summary["mean"].tolist() == pytest.approx(old_means.tolist())
        assert_tables_unchanged(old_frames)
    assert "recall@3" in set(rebuild_report([directory], parse_metrics("recall@3")).scores.metric)
    assert old_results.items() <= read_files(directory).items()

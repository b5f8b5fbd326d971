"""User-defined methods from a file or a notebook, and in-memory datasets."""

import pickle
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from oscmfh import OSCMFH, InputError, run_experiment
from oscmfh.data.dataset import Dataset, Pairs
from oscmfh.data.features import to_dense
from oscmfh.experiment.loading import load_config
from oscmfh.experiment.method_specs import build_method_specs
from tests.experiment.support import ClassCodes, run_and_count
from tests.support import make_small_dataset, run_cli

pytestmark = pytest.mark.usefixtures("no_figures")

FADE = """\
from __future__ import annotations

import numpy as np
from fading import faded

from oscmfh.methods.base import About, Basis, Linear, Method
from oscmfh.methods.parameters import parameter


class Fade(Method):
    about = About("Fade", "A test", Basis.OWN)

    decay: float = parameter(0.5, "weight of the past")

    def _start(self, chunk):
        self._class_codes = self._rng.standard_normal((chunk.classes, self.bits))
        self._sums, self._codes = [0, 0], []

    def _learn(self, chunk):
        codes = np.sign(chunk.labels @ self._class_codes)
        self._sums = [faded(s, self.decay) + v.rows.T @ codes for s, v in zip(self._sums, chunk.views)]
        self._codes.append(np.packbits(codes > 0, axis=1))

    def _hash_functions(self):
        return [Linear(sums) for sums in self._sums]

    def _database_codes(self, modality):
        return np.vstack(self._codes)
"""
FADING = """\
def faded(sums, decay):
    if decay < 0 and not isinstance(sums, int):
        return 1 / 0
    return decay * sums
"""


@pytest.fixture
def config(tmp_path):
    directory = tmp_path / "paper"
    directory.mkdir()
    (directory / "fade.py").write_text(FADE)
    (directory / "fading.py").write_text(FADING)
    (directory / "mine.yaml").write_text(
        "dataset: demo\nbits: 8\nseeds: 2\nmetrics: map\nfloors: false\n"
        "methods:\n  - {name: ./fade.py:Fade, label: Ours, decay: [0.1, 0.9]}\n"
    )
    return directory / "mine.yaml"


def test_method_file_supports_sweeps_and_is_not_executed_by_report(config, tmp_path):
    out = tmp_path / "out"
    assert "Ours decay=0.9" in run_cli("run", config, "--out", out, "-j", 1).stdout
    assert run_cli("run", config, "--out", out, "--dry-run", "--resume").stdout == ""
    assert len(run_cli("run", config, "--out", out, "--dry-run").stdout.splitlines()) == 4

    (config.parent / "fade.py").write_text("raise SystemExit('it was run')")
    assert "Ours decay=0.9" in run_cli("report", out, "--metric", "ndcg@5").stdout


def test_failure_reports_round_user_line_and_traceback(config, tmp_path):
    out, arguments = (
        tmp_path / "out",
        ["--set", f"methods={{name: '{config.parent}/fade.py:Fade', decay: -1}}"],
    )
    errors = run_cli("run", config, "--out", out, "-j", 1, *arguments, status=1).stderr
    assert "seed 1: ZeroDivisionError: division by zero (round 2, fading.py, line 3)" in errors
    assert str(out / "failures.txt") in errors
    run_cli("report", out, status=1)
    tracebacks = (out / "failures.txt").read_text()
    assert (
        tracebacks.count("Traceback") == 1
        and 'fade.py", line 21' in tracebacks
        and "return 1 / 0" in tracebacks
    )
    with pytest.raises(ZeroDivisionError):
        run_cli("run", config, "--out", out, "-j", 2, "--debug", *arguments)
    run_cli("run", config, "--out", out, "-j", 1, "--set", "seeds=1")
    assert not (out / "failures.txt").exists()


def test_failure_in_worker_reports_user_file(config, tmp_path):
    methods = {"name": f"{config.parent}/fade.py:Fade", "decay": -1}
    report = run_experiment(config, tmp_path / "out", overrides={"methods": methods}, jobs=2)
    assert report.failures[0].endswith("(round 2, fading.py, line 3)")
    assert "return 1 / 0" in (tmp_path / "out/failures.txt").read_text()


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize(
    ("top_level_import", "deferred_import"),
    [("", "from tools.fading import faded"), ("from tools import fading", "faded = fading.faded")],
)
def test_method_file_imports_current_sibling_modules(
    settings, tmp_path, jobs, top_level_import, deferred_import
):
    source = FADE.replace("from fading import faded", top_level_import)
    source = source.replace("codes = np.sign", f"{deferred_import}; codes = np.sign")

    def score_with_factors(*factors):
        for name, factor in zip("ab", factors, strict=True):
            (tmp_path / name / "tools").mkdir(exist_ok=True, parents=True)
            (tmp_path / name / "fade.py").write_text(source)
            (tmp_path / name / "tools/fading.py").write_text(
                f"def faded(sums, decay): return {factor} * sums"
            )
        methods = [{"name": f"{tmp_path / name}/fade.py:Fade", "label": name} for name in "ab"]
        frame = run_experiment(settings | {"methods": methods}, tmp_path / "out", jobs=jobs).scores
        return [frame.value[frame.method == name].tolist() for name in "ab"]

    original, negated = score_with_factors(1, -3)
    assert original != negated
    assert score_with_factors(-3, 1) == [negated, original]


def test_different_methods_have_distinct_titles(settings, tmp_path):
    class Inherits(OSCMFH):
        pass

    class Copied(ClassCodes):
        about = replace(ClassCodes.about)

    def list_titles(*methods):
        return [spec.title for spec in build_method_specs(load_config(settings | {"methods": methods}))]

    assert list_titles(Inherits) == ["Inherits"]
    assert list_titles(Copied) == ["ClassCodes"]
    assert list_titles(Copied, ClassCodes, "oscmfh", Inherits) == [
        "Copied",
        "ClassCodes",
        "OSCMFH",
        "Inherits",
    ]
    with pytest.raises(InputError, match="different methods are called 'OSCMFH'"):
        list_titles("oscmfh", {"label": "OSCMFH", "codes": "theirs.mat"})


def test_file_and_notebook_classes_run_on_workers_without_source(config, tmp_path):
    """The script simulates a notebook: its class is in `__main__`, and has no source file."""
    script = f"""
import os, pickle, shutil
from distributed import LocalCluster
from oscmfh import run_experiment
from oscmfh.methods.registry import load_method_class

with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
    Fade = load_method_class({str(config.parent / "fade.py:Fade")!r})
    class Notebook(Fade):
        def _learn(self, chunk):
            assert (os.getpid() == MAIN_PID) == (BACKEND == "serial") or chunk.count == 80  # Or warming up.
            super()._learn(chunk)
    MAIN_PID, scores = os.getpid(), []
    shutil.rmtree({str(config.parent)!r})
    settings = dict(dataset="demo", methods=[Fade, Notebook], bits=8, seeds=1, metrics="map")
    backends = dict(serial=dict(jobs=1), workers=dict(jobs=2), dask=dict(scheduler=cluster.scheduler_address))
    for BACKEND, options in backends.items():
        report = run_experiment(settings, BACKEND, **options)
        assert not report.failures, report.failures
        scores.append(report.scores)
open("scores.pickle", "wb").write(pickle.dumps(scores))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)
    serial, *others = pickle.loads((tmp_path / "scores.pickle").read_bytes())
    assert set(serial.method) == {"Fade", "Notebook"}
    for scores in others:
        assert_frame_equal(scores, serial)


def test_unpicklable_class_runs_in_process(settings, tmp_path):
    with (tmp_path / "log").open("w") as log:

        class Logging(ClassCodes):
            def _start(self, chunk):
                log.write("started\n")
                super()._start(chunk)

        assert not run_experiment(settings | {"methods": Logging}, tmp_path / "out", jobs=2).failures
    assert (tmp_path / "log").read_text() == "started\n" * 2


def test_unserializable_parameter_is_rejected(settings):
    with pytest.raises(InputError, match="item 1: parameters: ridge: expected numbers or strings"):
        load_config(settings | {"methods": {"name": ClassCodes, "ridge": np.tanh}})


def test_wrong_code_shape_fails_run(settings, tmp_path):
    class LastChunkOnly(ClassCodes):
        def _database_codes(self, modality):
            return self._codes[-1]

    report, _ = run_and_count(settings, tmp_path / "out", methods=LastChunkOnly, seeds=1)
    assert "shape (60, 1), and should be packed uint8 of shape (240, 1)" in report.failures[0]


def test_in_memory_dataset_and_file_have_equal_scores(settings, tmp_path):
    def to_raw_pairs(pairs):
        names = [{f"class {index}" for index in np.flatnonzero(row)} for row in pairs.labels]
        return Pairs(pd.DataFrame(pairs.image), to_dense(pairs.text), names)

    dataset = Dataset(
        "small", "built in memory", *map(to_raw_pairs, make_small_dataset().parts), is_papers=True
    )
    report, _ = run_and_count(settings, tmp_path / "memory", dataset=dataset)
    assert_frame_equal(report.scores, run_and_count(settings, tmp_path / "file")[0].scores)
    assert run_and_count(settings, tmp_path / "memory", dataset=dataset)[1] == 0
    assert not report.results.sources[0].manifest.data.is_papers


def test_documented_in_memory_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/configs.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["report"].scores.value.min() > 0.6  # Chance is 0.2.


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda pairs: {"image": pairs.image * np.nan}, "queries: image contains NaN in row 1"),
        (
            lambda pairs: {"image": pairs.image[:, :5]},
            "queries: image has 5 features, but train has 12",
        ),
        (lambda pairs: {"labels": pairs.labels * 0}, "no query shares a label"),
    ],
)
def test_invalid_in_memory_dataset_is_rejected(settings, tmp_path, corrupt, message):
    data = make_small_dataset()
    with pytest.raises(InputError, match=message):
        run_and_count(
            settings,
            tmp_path / "out",
            dataset=replace(data, queries=replace(data.queries, **corrupt(data.queries))),
        )


def test_dataset_without_relevant_items_is_rejected(tmp_path):
    rows = np.eye(4, 3)
    np.savez(tmp_path / "apart.npz", image=rows, text=rows + 1, labels=list("abcd"))
    with pytest.raises(InputError, match="apart: no query shares a label"):
        run_experiment({"dataset": str(tmp_path / "apart.npz")}, tmp_path / "out")

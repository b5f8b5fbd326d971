"""Which stored runs are reused: those of built-in methods, and those of user-defined methods on request."""

import importlib
import os
import shutil
import subprocess
import sys
import time

import pytest
import yaml

from oscmfh import InputError, run_experiment
from oscmfh.api.reporting import rebuild_report
from oscmfh.experiment.environment import PACKAGE_DIRECTORY
from oscmfh.experiment.storage import cache_key
from tests.experiment.support import ClassCodes, run_and_count
from tests.support import run_cli

pytestmark = pytest.mark.usefixtures("no_figures")

SOURCE = """\
import os

from oscmfh import OSCMFH


class Custom(OSCMFH):
    def _start(self, chunk):
        self._rng.random(int(os.environ.get("DRAW_COUNT", 0)))
        super()._start(chunk)
"""


@pytest.fixture
def method_path(tmp_path):
    (tmp_path / "custom.py").write_text(SOURCE)
    return tmp_path / "custom.py"


@pytest.mark.parametrize("jobs", [1, 2])
def test_user_defined_method_sees_changed_environment(settings, method_path, tmp_path, monkeypatch, jobs):
    scores = []
    for draw_count in ("0", "5", "0"):
        monkeypatch.setenv("DRAW_COUNT", draw_count)
        report = run_experiment(settings | {"methods": f"{method_path}:Custom"}, tmp_path / "out", jobs=jobs)
        scores.append(report.scores.value.tolist())
    assert scores[0] == scores[2] != scores[1]


@pytest.mark.parametrize(("entry", "options"), [({"cache": True}, {}), ({}, {"resume": True})])
def test_requested_reuse_ends_when_method_file_changes(settings, method_path, tmp_path, entry, options):
    def count_runs(**more_options):
        methods = ["oscmfh", {"name": f"{method_path}:Custom", **entry}]
        return run_and_count(settings, tmp_path / "out", methods=methods, **options, **more_options)[1]

    assert [count_runs(), count_runs(), count_runs(force=True)] == [4, 0, 4]
    method_path.write_text(SOURCE.replace(", 0)", ", 1)"))
    assert [count_runs(), count_runs()] == [2, 0]


def test_classes_with_equal_names_and_files_do_not_share_runs(settings, tmp_path):
    methods = [
        {"name": type("Variant", (ClassCodes,), {"__module__": __name__}), "label": label} for label in "ab"
    ]
    assert run_and_count(settings, tmp_path / "out", methods=methods)[1] == 4


def test_report_rejects_user_defined_runs_with_equal_keys_but_different_scores(
    settings, method_path, tmp_path, monkeypatch
):
    for name, draw_count in (("a", "0"), ("b", "0"), ("c", "5")):
        monkeypatch.setenv("DRAW_COUNT", draw_count)
        run_and_count(settings, tmp_path / name, methods=f"{method_path}:Custom")
    assert len(rebuild_report([tmp_path / "a", tmp_path / "b"]).scores) == 4
    with pytest.raises(InputError, match="from different settings or code"):
        rebuild_report([tmp_path / "a", tmp_path / "c"])


def test_cache_false_retrains_built_in_method(settings, tmp_path):
    methods = {"name": "oscmfh", "cache": False}
    assert [run_and_count(settings, tmp_path / "out", methods=methods)[1] for _ in range(2)] == [2, 2]


def test_run_prints_one_line_about_reuse(settings, method_path, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(settings | {"methods": ["oscmfh", "./custom.py:Custom"]}))

    def list_reuse_lines(*options):
        errors = run_cli("run", config, "--out", tmp_path / "out", "-j", 1, *options).stderr
        return [line for line in errors.splitlines() if line.startswith("Reused")]

    hint = "user-defined methods are reused only with `cache: true` or --resume."
    assert list_reuse_lines() == [f"Reused 0 of 4 runs; {hint}"]
    assert list_reuse_lines() == [f"Reused 2 of 4 runs; {hint}"]
    assert list_reuse_lines("--resume") == ["Reused 4 of 4 runs, 2 of them of user-defined methods."]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_unfinished_retraining_leaves_no_earlier_result(settings, tmp_path, error):
    failing_seeds = set()

    class Interruptible(ClassCodes):
        def _start(self, chunk):
            if self.seed in failing_seeds:
                raise error
            super()._start(chunk)

    settings |= {"methods": Interruptible}
    run_and_count(settings, tmp_path / "out")
    failing_seeds.add(1)
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            run_and_count(settings, tmp_path / "out")
    else:
        assert set(run_and_count(settings, tmp_path / "out")[0].scores.seed) == {0}
    failing_seeds.clear()
    assert run_and_count(settings, tmp_path / "out", resume=True)[1] == 1


def test_invalid_scheduler_address_keeps_stored_runs(settings, method_path, tmp_path):
    settings |= {"methods": f"{method_path}:Custom"}
    run_and_count(settings, tmp_path / "out")
    with pytest.raises(InputError, match="--scheduler"):
        run_experiment(settings, tmp_path / "out", scheduler="no-such-protocol://")
    assert run_and_count(settings, tmp_path / "out", resume=True)[1] == 0


def test_redefined_notebook_class_is_retrained(settings, tmp_path):
    def count_runs(method):
        return run_and_count(settings, tmp_path / "out", methods={"name": method, "cache": True})[1]

    counts = []
    for _ in range(2):
        exec(SOURCE, namespace := {"__name__": "notebook"})
        counts += [count_runs(namespace["Custom"]) for _ in range(2)]
    assert counts == [2, 0, 2, 0]


def test_reloaded_module_does_not_reuse_runs_of_outdated_class(settings, method_path, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "custom", raising=False)
    module = importlib.import_module("custom")
    method_path.write_text(SOURCE.replace(", 0)", ", 55)"))
    os.utime(method_path, (time.time() + 5,) * 2)
    outdated, _ = run_and_count(settings, tmp_path / "out", methods=module.Custom, resume=True)
    current, count = run_and_count(
        settings, tmp_path / "out", methods=importlib.reload(module).Custom, resume=True
    )
    assert count == 2 and current.scores.value.tolist() != outdated.scores.value.tolist()


def test_package_hash_covers_every_source_file_but_not_its_location(tmp_path):
    def compute_hash_of_copy():
        script = "from oscmfh.experiment.storage.cache_key import *; print(compute_package_hash())"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip()

    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "oscmfh", ignore=shutil.ignore_patterns("__pycache__"))
    assert compute_hash_of_copy() == cache_key.compute_package_hash()
    with (tmp_path / "oscmfh/methods/linalg.py").open("a") as file:
        file.write("TOLERANCE = 1\n")
    assert compute_hash_of_copy() != cache_key.compute_package_hash()


@pytest.mark.parametrize("library", ["numpy", "scipy", "numba"])
def test_package_hash_covers_library_versions(monkeypatch, library):
    original, versions = cache_key.compute_package_hash(), cache_key.get_versions()
    monkeypatch.setattr(cache_key, "get_versions", lambda: versions | {library: "0.0"})
    assert cache_key.compute_package_hash.__wrapped__() != original

"""Batches that train in lockstep, and runs that several experiments share."""

import weakref

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from oscmfh import InputError
from oscmfh.api.pipeline import run_combined
from oscmfh.api.reporting import rebuild_report
from oscmfh.experiment.execution.scheduling import balance_batches, make_batches
from oscmfh.experiment.loading import load_config
from oscmfh.experiment.planning import build_plan
from oscmfh.experiment.runner import ExecutionOptions
from oscmfh.experiment.training import get_first_run
from oscmfh.methods.batch.scm import SCM
from tests.experiment.support import ClassCodes, make_spy_class, run_and_count
from tests.support import make_small_dataset

pytestmark = pytest.mark.usefixtures("no_figures")

DATA = make_small_dataset()
SETTINGS = {"dataset": DATA, "chunk_size": 60, "bits": [8, 12], "seeds": 1, "metrics": "map"}


@pytest.mark.parametrize(("timing", "expected_count"), [(False, 4), (True, 16)])
def test_memoized_value_is_computed_once_per_round_and_then_freed(tmp_path, timing, expected_count):
    references = []

    def compute():
        assert not any(earlier() is not None for earlier in references)
        references.append(weakref.ref(result := np.zeros(1)))
        return result

    method = make_spy_class(lambda method, chunk: chunk.count == 60 and chunk.shared("key", compute))
    report, _ = run_and_count(SETTINGS, tmp_path, methods={"name": method, "ridge": [1, 2]}, timing=timing)
    assert not report.failures and len(references) == expected_count
    assert len(report.times) == (16 if timing else 0)


@pytest.mark.parametrize("timing", [False, True])
def test_moments_are_reused_across_methods_unless_timed(tmp_path, timing):
    grams = {"first": [], "second": []}

    def make_recorder(name):
        return make_spy_class(lambda method, chunk: grams[name].append(chunk.views[0].gram))

    class Second(make_recorder("second")):
        pass

    run_and_count(SETTINGS, tmp_path, methods=[make_recorder("first"), Second], bits=8, timing=timing)
    assert np.shares_memory(grams["first"][-1], grams["second"][-1]) != timing


def test_batched_and_sequential_runs_have_equal_scores(tmp_path):
    methods = ["oscmfh", "ocmfh", "fomh", "doch"]
    batched, separate = (
        run_and_count(SETTINGS, tmp_path / f"{timed}", methods=methods, timing=timed)[0] for timed in (0, 1)
    )
    assert_frame_equal(batched.scores, separate.scores)


def test_failed_run_does_not_affect_its_batch(tmp_path):
    def overwrite_features(method, chunk):
        if method.ridge == 2 and method.rounds_ == 1:
            chunk.pairs.image[:] = 0

    report, _ = run_and_count(
        SETTINGS,
        tmp_path / "a",
        methods={"name": make_spy_class(overwrite_features), "label": "S", "ridge": [2, 1]},
        bits=8,
    )
    assert len(report.failures) == 1 and "read-only (round 2, test_scheduling.py, line " in report.failures[0]
    expected, _ = run_and_count(SETTINGS, tmp_path / "b", methods=ClassCodes, bits=8)
    assert report.scores.value.tolist() == expected.scores.value.tolist()


@pytest.mark.parametrize(("gigabytes", "order"), [(0, [8, 12] * 4), (3, [8] * 4 + [12] * 4)])
def test_available_memory_limits_batch_size(tmp_path, monkeypatch, gigabytes, order):
    for module in ("oscmfh.utils.memory", "oscmfh.experiment.execution.local"):
        monkeypatch.setattr(f"{module}.get_available_memory", lambda: 4 << 30)
    lengths = []
    method = make_spy_class(lambda method, chunk: lengths.append(method.bits))
    method.memory_needed = lambda self, widths, rows: gigabytes << 30
    run_and_count(SETTINGS, tmp_path, methods=method)
    assert lengths == order


@pytest.mark.parametrize("select", [None, "map"])
def test_method_exceeding_memory_is_rejected_before_training(tmp_path, select):
    class Oversized(ClassCodes):
        gram_copies = 1e12

    with pytest.raises(InputError, match=r"ClassCodes on 12 image features .* GB is"):
        run_and_count(
            SETTINGS, tmp_path / "out", methods=[{"name": "oscmfh", "mu": [1, 2]}, Oversized], select=select
        )
    assert not (tmp_path / "out").exists()


def test_stored_run_is_reused_for_any_subset_of_its_rounds(tmp_path):
    assert run_and_count(SETTINGS, tmp_path / "a", rounds=[1, 3], bits=8)[1] == 1
    assert run_and_count(SETTINGS, tmp_path / "a", rounds=[2, 4], bits=8)[1] == 1
    early, count = run_and_count(SETTINGS, tmp_path / "a", rounds=[1, 2], bits=8)
    assert count == 0
    assert_frame_equal(early.scores, run_and_count(SETTINGS, tmp_path / "b", rounds=[1, 2], bits=8)[0].scores)


def test_combined_plans_train_each_run_once(tmp_path):
    changes = {
        "table": {"metrics": "map, ndcg@10"},
        "curves": {"rounds": "all", "bits": 8},
        "sweep": {"methods": {"name": "oscmfh", "gamma": [0.01, 1]}, "bits": 8},
        "tuning": {"validation": 40, "bits": 8},
    }
    experiments = [(load_config(SETTINGS | change), tmp_path / name) for name, change in changes.items()]
    totals = []
    options = ExecutionOptions(jobs=1, progress=lambda done, total: totals.append(total))
    reports = list(run_combined(experiments, DATA, tmp_path / "shared", options))
    assert set(totals) == {3}
    assert len({path.stat().st_ino for path in tmp_path.rglob("*.npz")}) == 3 + 1

    (tmp_path / "shared").rename(tmp_path / "moved")
    for (name, change), report in zip(changes.items(), reports, strict=True):
        separate, _ = run_and_count(SETTINGS, tmp_path / f"{name}-separate", **change)
        assert_frame_equal(report.scores, separate.scores)
        assert_frame_equal(rebuild_report([tmp_path / name]).scores, separate.scores)


@pytest.fixture
def trained_bits(monkeypatch):
    """Record the code length of each call to SCM._train."""
    lengths, train = [], SCM._train

    def record_training(method, chunk, rng):
        lengths.append(method.bits)
        return train(method, chunk, rng)

    monkeypatch.setattr(SCM, "_train", record_training)
    return lengths


@pytest.mark.parametrize("available_bytes", [1 << 24, 1 << 34])
def test_batch_method_trains_once_for_all_database_modes(
    tmp_path, monkeypatch, trained_bits, available_bytes
):
    monkeypatch.setattr("oscmfh.experiment.execution.local.get_available_memory", lambda: available_bytes)
    methods = [{"name": "scm", "database": database} for database in ("encoded", "same-modality")]
    batched, _ = run_and_count(SETTINGS, tmp_path / "a", methods=methods, rounds=[2, 4])
    assert sorted(trained_bits) == [8, 8, 12, 12]
    separate = [
        run_and_count(SETTINGS, tmp_path / "b", methods=method, rounds=[2, 4])[0] for method in methods
    ]
    assert batched.scores.value.tolist() == [value for report in separate for value in report.scores.value]


@pytest.mark.parametrize(
    ("changes", "count"),
    [({}, 1), ({"order": "shuffled"}, 3), ({"scenario": {"label_noise": 0.2}}, 3), ({"methods": "cmfh"}, 3)],
)
def test_deterministic_run_is_shared_by_all_seeds(tmp_path, changes, count):
    report, trained_count = run_and_count(
        SETTINGS | {"methods": "scm", "order": "file"}, tmp_path, seeds=3, bits=8, **changes
    )
    assert trained_count == count and set(report.scores.seed) == {0, 1, 2}


def test_largest_batches_start_first_and_stay_grouped_by_stream():
    config = load_config(SETTINGS | {"methods": ["scm", {"name": "cmfh", "mu": [1, 2]}], "seeds": 2})
    batches = balance_batches(make_batches(build_plan(config, DATA).runs, DATA, 1 << 30), worker_count=2)
    order = [(get_first_run(batch).stream.seed, get_first_run(batch).method.__name__) for batch in batches]
    assert order == [(0, "CMFH"), (0, "SCM"), (1, "CMFH"), (1, "SCM")]


def test_code_lengths_of_batch_method_share_batch_at_any_memory_limit():
    config = load_config(SETTINGS | {"methods": {"name": "dsmfh", "alpha": [1, 2]}})
    batches = make_batches(build_plan(config, DATA).runs, DATA, max_bytes=0)
    settings = [
        [(run.parameters["alpha"], run.parameters["bits"]) for run in batch.values()] for batch in batches
    ]
    assert settings == [[(1, 8), (1, 12)], [(2, 8), (2, 12)]]

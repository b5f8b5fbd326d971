from dataclasses import replace

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from oscmfh.api.reporting import rebuild_report
from oscmfh.methods.base import Linear
from tests.experiment.support import ClassCodes, run_and_count
from tests.support import compute_mean_scores, make_small_dataset, run_cli

pytestmark = pytest.mark.usefixtures("no_figures")

DATA = make_small_dataset()
RIDGES = [1e-6, 3, 1e4]
SETTINGS = {
    "dataset": DATA,
    "methods": [{"name": ClassCodes, "label": "Ours", "ridge": RIDGES}, "oscmfh"],
    "chunk_size": 60,
    "bits": [24, 32],
    "seeds": 2,
    "metrics": "ndcg@10",
    "select": "mAP",
    "validation": 60,
}


def test_best_validation_setting_is_retrained_and_scored_on_test_queries(tmp_path):
    report, count = run_and_count(SETTINGS, tmp_path)
    assert count == 3 * 4 + 2 * 4
    validation_data, choices = DATA.for_validation(60), report.results.choices
    for bits in (24, 32):
        means = [
            compute_mean_scores(ClassCodes, validation_data, 60, 2, "map", bits=bits, ridge=r).mean()
            for r in RIDGES
        ]
        bits_choices = choices[choices.bits == bits]
        assert bits_choices.value.tolist() == pytest.approx(means)
        assert bits_choices.chosen.tolist() == [mean == max(means) for mean in means]
        expected = compute_mean_scores(
            ClassCodes, DATA, 60, 2, "ndcg@10", bits=bits, ridge=RIDGES[np.argmax(means)]
        )
        scores = report.scores[(report.scores.method == "Ours") & (report.scores.bits == bits)]
        assert scores.groupby("direction").value.mean().tolist() == pytest.approx(expected)
    assert run_and_count(SETTINGS, tmp_path, resume=True)[1] == 0
    assert_frame_equal(rebuild_report([tmp_path]).results.choices, choices)


@pytest.mark.parametrize("validation", [60, None])
def test_test_queries_do_not_affect_choice(tmp_path, validation):
    other = replace(DATA, queries=make_small_dataset(seed=1).train.take(slice(77)))
    first, second = (
        run_and_count(SETTINGS, tmp_path / name, dataset=data, validation=validation, bits=24)[0]
        for name, data in (("a", DATA), ("b", other))
    )
    assert_frame_equal(first.results.choices, second.results.choices)
    assert first.scores.value.tolist() != second.scores.value.tolist()


class Degenerate(ClassCodes):
    """With a ridge of 3 it has the best codes, padded with constant bits. With 5 it fails."""

    def _hash_functions(self):
        if self.ridge == 5:
            raise ArithmeticError("simulated failure")
        if self.ridge != 3:
            return [
                Linear(self._rng.standard_normal((feature_count, self.bits)))
                for feature_count in self.widths_
            ]
        return [
            Linear(f.weights * (np.arange(self.bits) >= self.bits // 4)) for f in super()._hash_functions()
        ]


def test_collapsed_or_failed_setting_is_not_chosen(tmp_path):
    report, _ = run_and_count(
        SETTINGS, tmp_path, methods={"name": Degenerate, "ridge": [3, 5, 1]}, bits=16, seeds=1
    )
    choices = report.results.choices
    assert choices.value.idxmax() == 0 and np.isnan(choices.value[1])
    assert (choices.collapsed.tolist(), choices.chosen.tolist()) == (
        [True, False, False],
        [False, False, True],
    )
    assert len(report.failures) == 1 and "ridge=5 (validation)" in report.failures[0]

    report, _ = run_and_count(
        SETTINGS, tmp_path, methods={"name": Degenerate, "ridge": [3, 5]}, bits=16, seeds=1
    )
    assert report.scores.empty and "found no setting to choose" in report.failures[0]


def test_dry_run_lists_validation_runs_first(tmp_path):
    settings = ["methods={name: oscmfh, gamma: [1, 2]}", "select=map", "bits=8", "seeds=1"]
    output = run_cli(
        "run", "demo", "--out", tmp_path, "--dry-run", *(f"--set={each}" for each in settings)
    ).stdout
    assert output.splitlines() == [
        f"oscmfh{setting}, 8 bits, seed 0"
        for setting in (" gamma=1 (validation)", " gamma=2 (validation)", "")
    ]


def test_selection_works_with_two_classes(tmp_path):
    report, _ = run_and_count(
        SETTINGS, tmp_path, dataset=make_small_dataset(classes=2, labels_per_row=1), validation=60
    )
    assert report.failures == [] and report.results.choices.chosen.sum() == 2

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind, ttest_rel

from oscmfh import OSCMFH, Dataset, Pairs
from oscmfh.experiment.result_set import ResultSet
from oscmfh.report.document import Report
from oscmfh.report.statistics import CELL_KEYS, compute_forgetting
from tests.support import run_cli


def get_cell_texts(report, title):
    """Return the cell texts of the table whose title starts with `title`, by section and row label."""
    [table] = [table for table in report.build_tables() if table.title.startswith(title)]
    return [{row[0].text: [cell.text for cell in row[1:]] for row in section} for section in table.cells]


def replace_values(report, frame_name, get_value):
    """Return a report in which the frame `frame_name` has the value `get_value(row)` in each row."""
    frames = report.results.frames
    frame = frames[frame_name].assign(value=list(map(get_value, frames[frame_name].itertuples())))
    return Report(ResultSet(report.results.sources, frames | {frame_name: frame}), report.folder)


def test_ranks_ignore_method_groups(run_report):
    methods = ["oscmfh", "ocmh", {"name": "oash", "group": "Mine"}, {"name": "olsh", "group": "Mine"}]
    report = run_report(methods=methods, seeds=3)
    text = report.text("markdown")
    assert "Mine:" in text
    for direction, cells in report.summary.groupby("direction"):
        best, second = cells.nlargest(2, "mean").itertuples()
        assert cells.method[cells.best].tolist() == [best.method]
        assert cells.method[cells.second].tolist() == [second.method]
        values = report.scores[report.scores.direction == direction]
        samples = (values[values.method == cell.method].value for cell in (best, second))
        assert best.p_value == pytest.approx(ttest_ind(*samples, equal_var=False).pvalue)
        dagger = "†" if best.p_value < 0.05 else ""
        assert f"**{best.mean:.4f} ± {best.std:.4f}{dagger}**" in text
    assert "±" not in run_cli("report", report.folder, "--no-spread").stdout


def test_equal_rounded_means_have_equal_rank(run_report):
    values = {"oscmfh": 0.3, "ocmh": 0.26681, "oash": 0.26679}
    summary = replace_values(
        run_report(methods=list(values)), "scores", lambda row: values[row.method]
    ).summary
    assert set(summary.method[summary.second]) == {"ocmh", "oash"}


def test_database_modes_are_ranked_separately(run_report):
    report = run_report(methods=["oash", "sdmfh", {"name": "scm", "database": "same-modality"}])
    assert set(report.summary[report.summary.best].method) <= {"oash", "sdmfh"}
    assert all(
        mark in report.text("markdown") for mark in ("SDMFH (stand-in", "no reproduction", "image→image")
    )


def test_section_titles_are_unique(run_report):
    [table] = run_report(methods=["oscmfh", {"name": "oash", "database": "encoded"}]).build_tables()
    assert len(set(table.section_titles)) == len(table.sections) == 5


def test_mean_over_rounds_matches_scores(run_report):
    report = run_report(rounds="all")
    expected = report.scores[report.scores.direction == "t2i"].value.mean()
    assert get_cell_texts(report, "Mean mAP@100 over")[1]["OSCMFH"] == [f"{expected:.4f}"]


def test_forgetting_and_task_mean_match_worked_example(run_report):
    report = run_report(methods="oscmfh, oash", scenario={"tasks": 3})
    # Task 1 peaks late and falls by 0.3; task 2 only rises. The other method never changes.
    scores = {(1, 1): 0.5, (2, 1): 0.7, (3, 1): 0.4, (2, 2): 0.2, (3, 2): 0.3, (3, 3): 0.8}
    worked = replace_values(
        report, "task_scores", lambda row: scores[row.after, row.task] if row.method == "oscmfh" else 0.1
    )
    assert get_cell_texts(worked, "Final mean")[0]["OSCMFH"] == ["0.5000"]
    assert get_cell_texts(worked, "Forgetting")[0]["OSCMFH"] == ["0.1500"]
    [each_task, _] = get_cell_texts(worked, "mAP@100 of each")
    assert each_task["OSCMFH"] == ["0.500", "0.700", "0.400", "0.200", "0.300", "0.800"]
    assert "**0.0000**" in worked.text("markdown")  # The least forgetting is the best.
    assert len(pd.read_csv(report.folder / "tasks.csv")) == 2 * 2 * len(scores)


def test_external_codes_of_last_round_have_no_forgetting(run_report, tmp_path):
    rng = np.random.default_rng(0)
    rows = {"q_img": 400, "q_txt": 400, "B": 4000}
    np.savez(tmp_path / "codes.npz", **{name: rng.choice([-1, 1], (n, 8)) for name, n in rows.items()})
    external = {"label": "Theirs", "codes": str(tmp_path / "codes.npz")}
    report = run_report(methods=["oscmfh", external], scenario={"tasks": 3})
    forgetting = get_cell_texts(report, "Forgetting")[0]
    assert forgetting["Theirs"] == ["–"] and float(forgetting["OSCMFH"][0]) > 0
    assert float(get_cell_texts(report, "Final mean")[0]["Theirs"][0]) > 0
    assert "Forgetting" not in str(run_report("alone", methods=[external], scenario={"tasks": 3}))


def test_forgetting_excludes_seed_that_has_not_finished_last_task():
    rows = [(0, 1, 1, 0.9), (0, 2, 1, 0.7), (0, 3, 1, 0.5), (1, 1, 1, 0.9), (1, 2, 1, 0.8), (2, 1, 1, 0.9)]
    scores = pd.DataFrame(rows, columns=["seed", "after", "task", "value"])
    forgetting = compute_forgetting(scores.assign(**dict.fromkeys(CELL_KEYS, 0)))
    assert forgetting.set_index("seed").value.to_dict() == {0: pytest.approx(0.4)}


@pytest.mark.parametrize(
    "settings", [{"scenario": {"tasks": 2}, "rounds": [1]}, {"scenario": {"split": "random"}}]
)
def test_different_queries_per_seed_are_paired_by_seed_only(run_report, settings):
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 4  # Balanced, so every seed scores the same number of queries.
    pairs = Pairs(*(rng.normal(size=(4, n))[labels] + rng.normal(size=(200, n)) for n in (6, 7)), labels)
    data = Dataset("balanced", "generated data", pairs.take(slice(160)), pairs.take(slice(160, None)))
    report = run_report(
        dataset=data, methods="oscmfh, ocmfh", seeds=4, chunk_size=40, report={"ours": "oscmfh"}, **settings
    )
    means = report.scores.set_index(["method", "direction"]).value.sort_index()
    assert len(report.comparisons) == 2
    for test in report.comparisons.itertuples():
        expected = ttest_rel(means["oscmfh", test.direction], means["ocmfh", test.direction]).pvalue
        assert test.p_value == pytest.approx(expected, rel=1e-4)


def test_task_with_few_queries_does_not_enter_means(run_report):
    report = run_report(scenario={"tasks": 3}, seeds=3)
    results = report.results
    scores = results.frames["task_scores"]
    # Task 1 has 2 queries for seed 0, and none for seed 1. Task 2 has 2 queries for seed 1.
    scores = scores[(scores.task != 1) | (scores.seed != 1)]
    is_small = scores.task == scores.seed.map({0: 1, 1: 2})
    values = np.where(is_small, 1 / scores.after, 0.6 - 0.1 * (scores.after - scores.task))
    frames = results.frames | {"task_scores": scores.assign(queries=np.where(is_small, 2, 100), value=values)}
    worked = Report(ResultSet(results.sources, frames), report.folder)
    [each_task, _] = get_cell_texts(worked, "mAP@100 of each")
    assert each_task["OSCMFH"] == ["0.600", "0.500", "0.400", "0.600", "0.500", "0.600"]
    assert each_task["queries per seed"] == ["0–100"] * 3 + ["2–100"] * 2 + ["100"]
    assert each_task["seeds in the mean"] == ["1", "1", "1", "2", "2", "3"]
    assert get_cell_texts(worked, "Forgetting")[0]["OSCMFH"] == ["0.1250"]
    assert get_cell_texts(worked, "Final mean")[0]["OSCMFH"] == ["0.5500"]
    assert "(2 of 3 seeds)" in str(worked) and "failed" not in str(worked)
    counts = (
        pd.read_csv(report.folder / "tasks.csv").query("after == 3").groupby(["seed", "direction"]).queries
    )
    assert set(counts.sum()) == {400}


def test_pairwise_comparisons_match_scipy(run_report):
    report = run_report(methods="ocmh, oscmfh, oash", report={"ours": "oash"})
    assert "Lead of OSCMFH" in run_cli("report", report.folder, "--ours", "OSCMFH").stdout
    tests = pd.read_csv(report.folder / "lead.csv")
    query_scores = report.results.query_scores.set_index(["method", "direction"])["value"]
    assert sorted(tests.method) == ["oash", "oash", "ocmh", "ocmh"]
    for test in tests.itertuples():
        tested, other = query_scores["oscmfh", test.direction], query_scores[test.method, test.direction]
        assert test.difference == pytest.approx(tested.mean() - other.mean())
        assert test.p_value == pytest.approx(ttest_rel(tested, other).pvalue, rel=1e-6, abs=0)
    assert tests.p_holm.min() == pytest.approx(4 * tests.p_value.min(), rel=1e-6, abs=0)


def test_each_significance_mark_belongs_to_one_test(run_report):
    report = run_report(methods="oscmfh, ocmfh", seeds=3, report={"ours": "oscmfh"})
    scores, comparisons = (
        {cell.suffix for section in table.cells for row in section for cell in row} - {""}
        for table in report.build_tables()
    )
    assert (scores, comparisons) == ({"†"}, {"‡"})


def test_ours_naming_sweep_disables_pairwise_comparisons(run_report):
    report = run_report(methods=[{"name": "oscmfh", "mu": [1, 2]}, "oash"], report={"ours": "oscmfh"})
    assert "Lead of" not in str(report) and "name one of its rows" in str(report)


def test_selection_table_shows_chosen_setting(run_report):
    report = run_report(methods=[{"name": "oscmfh", "gamma": [1e-3, 1e5]}], validation=300, select="map")
    assert get_cell_texts(report, "Settings chosen") == [{"OSCMFH": ["γ=0.001"]}]
    assert "300 held-out training rows" in report.text("markdown")
    assert pd.read_csv(report.folder / "choices.csv").chosen.tolist() == [True, False]


def test_time_table_has_seconds_per_method_and_round(run_report):
    report = run_report(methods="oscmfh, oash", timing=True)
    [rows] = get_cell_texts(report, "Training seconds")
    seconds = report.times[report.times.method == "oscmfh"].seconds
    totals = report.times[report.times.method == "oscmfh"].sum(numeric_only=True)
    expected = [f"{value:.4f}" for value in [*seconds, totals.seconds, totals.wall_seconds]]
    assert len(rows) == 2 and rows["OSCMFH"] == [*expected, f"{1000 * totals.query_seconds:.2f}"]


def test_external_codes_are_ranked_and_their_times_marked_as_reported(run_report, tmp_path):
    rng = np.random.default_rng(0)
    rows = {"BxTest": 400, "ByTest": 400, "BxTrain": 4000, "ByTrain": 4000}
    np.savez(
        tmp_path / "codes.npz",
        seconds=np.full(8, 1.5),
        **{name: rng.choice([-1, 1], (n, 8)) for name, n in rows.items()},
    )
    methods = ["oscmfh", {"label": "Theirs", "codes": str(tmp_path / "codes.npz")}]
    report = run_report(methods=methods, modes="online, offline", rounds="all", report={"ours": "theirs"})
    assert list(get_cell_texts(report, "mAP@100")[0]) == ["OSCMFH", "OSCMFH (offline)", "Theirs"]
    assert get_cell_texts(report, "Mean mAP@100 over")[0]["Theirs"] == ["–"]
    assert get_cell_texts(report, "Training seconds")[0]["Theirs"][-3:] == ["12.0000", "–", "–"]
    assert "The seconds of Theirs are as its own program reported" in report.text("markdown")


class FailingMethod(OSCMFH):
    def learn(self, chunk):
        if self.seed == 0 or self.bits == 8:
            raise ArithmeticError("expected failure")
        return super().learn(chunk)


@pytest.mark.parametrize("bits", [[8], [8, 12]])
def test_failed_runs_are_marked_in_tables(run_report, bits):
    methods = [{"name": FailingMethod, "label": "Mine"}]
    settings = {"scenario": {"tasks": 2}, "rounds": "all", "timing": True, "report": {"ours": "mine"}}
    text = run_report(methods=methods, bits=bits, seeds=2, **settings).text("markdown")
    assert "| failed" in text and ("(1 of 2 failed)" in text) == (12 in bits)


def test_curve_metrics_have_no_table(run_report):
    report = run_report(metrics="pr")
    assert not report.build_tables() and "summary.csv" in str(report)


def test_failure_names_its_scenario_once(run_report):
    [message] = run_report(scenario={"missing_modalities": [0, 1]}).failures
    assert message.startswith("demo: oscmfh") and message.count("missing_modalities=1") == 1

"""Reports that combine several output directories."""

import pandas as pd
import pytest

from oscmfh.experiment.result_set import ResultSet
from oscmfh.report.document import Report
from tests.support import make_small_dataset, run_cli, save_dataset


@pytest.fixture
def dataset_paths(tmp_path):
    for seed, name in enumerate(["first", "second"]):
        save_dataset(tmp_path / f"{name}.npz", make_small_dataset(seed=seed))
    return tmp_path / "first.npz", tmp_path / "second.npz"


def test_combined_table_has_column_per_dataset_and_dash_for_missing_runs(run_report, dataset_paths, tmp_path):
    first, second = (
        run_report("a", dataset=dataset_paths[0], methods="oscmfh, oash"),
        run_report("b", dataset=dataset_paths[1]),
    )
    lines = run_cli("report", first.folder, second.folder, "--format", "markdown").stdout.splitlines()
    header, _, oscmfh, oash = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines[2:6])
    assert header == ["Task", "Method", "first, 8 bits", "second, 8 bits"]
    assert oscmfh == ["image→text", "OSCMFH", *(f"{each.summary['mean'][0]:.4f}" for each in (first, second))]
    assert oash[-1] == "–"
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["a", "b"]


def test_methods_from_two_directories_are_ranked_together_without_duplicates(
    run_report, dataset_paths, tmp_path
):
    expected = run_report("all", dataset=dataset_paths[0], methods="oscmfh, oash, ocmh").summary
    directories = [
        run_report(other, dataset=dataset_paths[0], methods=["oscmfh", other]).folder
        for other in ("oash", "ocmh")
    ]
    run_cli("report", *directories, "--out", tmp_path / "both")
    merged = pd.read_csv(tmp_path / "both/summary.csv")
    columns = ["method", "direction", "seeds", "best"]
    assert merged[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ties": "expected"}, "`ties`"),
        ({"order": "file"}, "`order`"),
        ({"features": "unit"}, "`features`"),
        ({"database": "encoded"}, "`database`"),
        ({"seeds": 2}, "`seeds`"),
        ({"validation": 30}, "the queries"),
        ({"rounds": [1]}, "the last round scored"),
    ],
)
def test_different_protocols_are_rejected(run_report, dataset_paths, tmp_path, change, cause):
    directories = (
        run_report("a", dataset=dataset_paths[0]).folder,
        run_report("b", dataset=dataset_paths[1], **change).folder,
    )
    assert (
        f"differ in {cause}" in run_cli("report", *directories, "--out", tmp_path / "both", status=2).stderr
    )
    assert not (tmp_path / "both").exists()


def test_explicit_defaults_equal_implicit_defaults(run_report, dataset_paths):
    explicit = run_report("b", dataset=dataset_paths[1], database="learned", features="as-is")
    assert (
        "on first and second"
        in run_cli("report", run_report("a", dataset=dataset_paths[0]).folder, explicit.folder).stdout
    )


def test_conflicting_dataset_names_and_labels_are_rejected(run_report, dataset_paths):
    directory = run_report("a", dataset=dataset_paths[0]).folder
    others = {
        "the data's content": run_report("b", dataset={"path": dataset_paths[1], "name": "first"}),
        "`chunk_size`": run_report("c", dataset=dataset_paths[0], chunk_size=80),
        "the `label` of one": run_report(
            "d", dataset=dataset_paths[0], methods=[{"name": "oscmfh", "mu": 1}]
        ),
    }
    for cause, other in others.items():
        assert cause in run_cli("report", directory, other.folder, status=2).stderr


def test_label_must_identify_one_method_and_one_setting_per_dataset(run_report, dataset_paths):
    def run_with_same_label(directory, dataset, bits=8, **method):
        return run_report(directory, dataset=dataset, bits=bits, methods=[{"label": "Ours", **method}]).folder

    first = run_with_same_label("a", dataset_paths[0], name="oscmfh")
    for other in (
        run_with_same_label("b", dataset_paths[1], name="oash"),
        run_with_same_label("c", dataset_paths[0], 16, name="oscmfh", mu=1),
    ):
        assert "the `label` of one" in run_cli("report", first, other, status=2).stderr
    tuned_separately = run_with_same_label("d", dataset_paths[1], name="oscmfh", mu=1)
    assert "μ=1 (on second)" in run_cli("report", first, tuned_separately).stdout


def test_mean_over_rounds_requires_all_rounds(run_report, dataset_paths):
    early, late, complete = (
        run_report(name, dataset=dataset_paths[0], chunk_size=50, methods=name, rounds=rounds).results
        for name, rounds in (("oscmfh", [1, 3]), ("oash", [2, 3]), ("ocmh", [1, 2, 3]))
    )
    assert [
        table.name for table in Report(ResultSet.concat([early, late]), dataset_paths[0]).build_tables()
    ] == ["map-100"]
    means = Report(ResultSet.concat([early, late, complete]), dataset_paths[0]).build_tables()[1]
    assert [row[1].text == "–" for row in means.sections[0]] == [True, True, False]


def test_ours_is_read_from_any_directory(run_report, dataset_paths):
    baselines = run_report("a", dataset=dataset_paths[0], methods="oash")
    highlighted = run_report("b", dataset=dataset_paths[0], report={"ours": "oscmfh"})
    assert "Lead of OSCMFH" in run_cli("report", baselines.folder, highlighted.folder).stdout


def test_duplicate_titles_get_separate_curves_and_tables(run_report, dataset_paths, tmp_path):
    datasets = [
        {"path": path, "name": name, "title": "Same"}
        for path, name in zip(dataset_paths, "数据", strict=True)
    ]
    first, second = (
        run_report(directory, datasets=datasets, methods=[method], bits=[8, 16], timing=True).results
        for directory, method in (("a", "oscmfh"), ("b", {"name": "ocmfh", "label": "OSCMFH"}))
    )
    report = Report(ResultSet.concat([first, second]), tmp_path)
    plotted_means = [
        mean for panel in report.plots[0].panels for curve in panel.curves for mean in curve.mean
    ]
    assert sorted(plotted_means) == pytest.approx(sorted(report.summary["mean"]))
    assert sum(name.startswith("table-time") for name in report.render_files()) == 4

import csv
import os
import re
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from oscmfh import OSCMFH, run_experiment
from oscmfh.report.figures.panels import Curve, CurvePanel
from oscmfh.report.figures.plot import Plot
from oscmfh.report.figures.styles import LegendEntry
from oscmfh.report.latex_files import render_latex_files
from oscmfh.utils.escaping import escape_markdown
from tests.report.latex import TEMPLATES, compile_latex, extract_words, make_document
from tests.support import make_small_dataset, run_cli, save_dataset

ROOT = Path(__file__).parents[2]
LABELS = ["=1+1", "a|b", "50%_x", "../x", "_$\\frac{1}$ <b>&#~^ [γ]*", "two\r=lines\x1b[31m"]


@pytest.fixture(scope="module")
def special_label_report(tmp_path_factory):
    methods = [{"name": "oscmfh", "label": label, "gamma": 10.0**n} for n, label in enumerate(LABELS)]
    settings = {"dataset": "demo", "bits": [8, 16], "seeds": 2, "methods": methods, "title": "100% & more"}
    return run_experiment(settings, tmp_path_factory.mktemp("report") / "out", jobs=1)


def test_labels_are_escaped_in_csv_markdown_and_file_names(special_label_report):
    for name in ("runs.csv", "summary.csv"):
        with (special_label_report.folder / name).open(newline="") as file:
            labels = {row["method"] for row in csv.DictReader(file)}
        assert labels == {"'=1+1", *LABELS[1:-1], "two\n=lines [31m"}
    table = special_label_report.text("markdown")
    assert all(escape_markdown(label) in table for label in LABELS)
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in table.splitlines() if line.startswith("|")} == {5}
    assert "<b>" not in table and "\x1b" not in table + str(special_label_report)
    assert [path.name for path in special_label_report.folder.parent.iterdir()] == ["out"]


def test_labels_are_escaped_in_latex(special_label_report, tmp_path):
    source = "".join(
        (special_label_report.folder / name).read_text() for name in ("protocol.tex", "tables.tex")
    )
    assert {"=1+1", "../x"} <= {
        word for word, _ in extract_words(compile_latex(tmp_path, make_document(source)))
    }


def test_version_1_csv_columns_come_first(special_label_report):
    starts = {
        "runs.csv": "dataset,method,bits,seed,round,direction,metric,value,",
        "times.csv": "dataset,method,bits,seed,round,mode,seconds,",
        "summary.csv": "dataset,method,bits,direction,metric,mean,std,seeds,database,"
        "published,difference,best,p_value,",
    }
    assert all(
        (special_label_report.folder / name).read_text().startswith(start) for name, start in starts.items()
    )


def test_csv_files_map_each_label_to_its_table_title(run_report):
    methods = ["oash", {"name": "oscmfh", "gamma": [1, 2]}]
    settings = {"modes": "online, offline", "scenario": {"tasks": 2}, "report": {"ours": "oash"}}
    report = run_report(methods=methods, **settings)
    titles = {row[0].text for row in report.build_tables()[0].cells[0]}
    assert {"OASH (reconstruction, offline)", "OSCMFH γ=2"} <= titles
    for name in ("runs.csv", "times.csv", "summary.csv", "tasks.csv", "lead.csv"):
        frame = pd.read_csv(report.folder / name)
        assert set(frame.method_title) == titles - (
            {"OASH (reconstruction)"} if name == "lead.csv" else set()
        )
        assert set(frame.method_title[frame.method == "oscmfh gamma=2"]) <= {
            "OSCMFH γ=2",
            "OSCMFH γ=2 (offline)",
        }


@pytest.mark.parametrize("storage", ["python", "pyarrow"])
def test_files_do_not_depend_on_string_storage(run_report, storage):
    if storage == "pyarrow":
        pytest.importorskip("pyarrow")
    methods = [{"name": "oscmfh", "mu": [1, 2], "gamma": [1, 2]}, "oash"]
    settings = {"scenario": {"tasks": 2}, "metrics": "map, pr:radius", "report": {"ours": "oash"}}
    expected = run_report(methods=methods, rounds="all", objective=True, **settings)
    with pd.option_context("mode.string_storage", storage):
        report = run_report(methods=methods, rounds="all", objective=True, **settings)
        assert report.scores.metric.dtype.storage == storage
        assert report.render_files() == expected.render_files()


def test_readme_links_to_all_figures_and_only_to_existing_files(special_label_report):
    targets = re.findall(r"\]\(([^#)]+)\)", (special_label_report.folder / "README.md").read_text())
    assert {"bits.png", "bits.pdf", "runs.csv"} <= set(targets)
    assert all((special_label_report.folder / target).exists() for target in targets)


def test_provenance_notes_appear_exactly_once(run_report):
    text = run_report(methods=["oscmfh", "oash"], seeds=2, metrics=["map@100", "map"]).text("markdown")
    phrases = [
        "generated data",
        "items found",
        "database is learned",
        "2 seeds",
        "Welch",
        "not scaled",
        "Floors",
    ]
    assert [text.count(fact) for fact in phrases] == [1] * len(phrases)
    assert "## mAP@100 on demo (generated)" in text and "OASH (reconstruction)" in text
    assert "ublished" not in text


def test_feature_scaling_is_reported(run_report):
    assert "unit length" in run_report(features="unit").text("markdown")


def test_thread_count_is_reported_only_if_blas_was_limited(run_report):
    report = run_report(timing=True)
    report.results.sources[0].manifest.hardware["threads_held"] = True
    assert "1 thread" in report.text("markdown")
    report.results.sources[0].manifest.hardware["threads_held"] = False
    assert "1 thread" not in report.text("markdown")


def test_collapsed_codes_are_reported(run_report, tmp_path):
    data = make_small_dataset()
    data.queries.image[:] = 1
    save_dataset(tmp_path / "data.npz", data)
    assert "Collapsed codes: OSCMFH, in 1 of 1 runs" in run_report(dataset=tmp_path / "data.npz").text(
        "markdown"
    )


def test_report_scores_other_metrics_without_training(run_report, tmp_path, monkeypatch):
    expected = run_report("a", metrics="ndcg@50", ties="expected").summary
    directory = run_report("b").folder
    monkeypatch.setattr(OSCMFH, "learn", None)
    output = run_cli(
        "report", directory, "--metric", "NDCG@50", "--ties", "expected", "--format", "csv"
    ).stdout
    assert pd.read_csv(StringIO(output))["mean"].tolist() == pytest.approx(expected["mean"].tolist())
    assert set(pd.read_csv(directory / "runs.csv").metric) == {"map@100", "ndcg@50"}
    assert r"\toprule" in run_cli("report", directory, "--format", "latex").stdout
    assert "manifest.json" in run_cli("report", tmp_path, status=2).stderr


def test_report_command_accepts_read_only_directory(special_label_report, monkeypatch):
    before = (special_label_report.folder / "runs.csv").read_text()
    monkeypatch.setattr("os.access", lambda path, mode: mode != os.W_OK)
    result = run_cli("report", special_label_report.folder, "--metric", "recall@5")
    assert "Recall@5 on demo" in result.stdout and "read-only" in result.stderr
    assert (special_label_report.folder / "runs.csv").read_text() == before


def test_early_round_baselines_are_averaged_over_seeds(run_report):
    def get_baseline(*seeds):
        baselines = run_report(seeds=seeds, rounds=[1]).results.baselines
        return baselines.set_index(["baseline", "metric"])["value"]["random", "map@100"]

    assert get_baseline(0) != get_baseline(1)
    assert get_baseline(0, 1) == pytest.approx((get_baseline(0) + get_baseline(1)) / 2)


def test_non_latin_label_logs_xelatex_warning(run_report, caplog):
    run_report(methods=[{"name": "oscmfh", "label": "方法"}])
    assert "XeLaTeX" in caplog.text


def test_bundled_paper_compiles_in_both_templates_without_overfull_boxes(tmp_path):
    for name in "ab":
        save_dataset(tmp_path / f"{name}.npz", make_small_dataset(seed=ord(name)))
    datasets = [str(tmp_path / f"{name}.npz") for name in "ab"]
    overrides = {
        "datasets": datasets,
        "methods": ["oash", "oscmfh"],
        "bits": 16,
        "seeds": 2,
        "metrics": "map@100",
    }
    run_experiment(ROOT / "configs/paper.yaml", tmp_path / "results/paper", overrides=overrides, jobs=1)
    source = (ROOT / "configs/paper.tex").read_text()
    for template, option in TEMPLATES.items():
        start = rf"\\documentclass[{option}]{{{template}}}"
        pdf = compile_latex(tmp_path, re.sub(r"(?m)^\\documentclass.*", start, source))
        assert {"OSCMFH", "Round"} <= {word for word, _ in extract_words(pdf)}
    assert "undefined" not in (tmp_path / "main.log").read_text(errors="replace")


def test_same_named_figures_resolve_to_their_report_directory(tmp_path):
    for name in ("oscmfh", "ocmfh"):
        (tmp_path / name).mkdir()
        panel = CurvePanel(name, "x", "y", [Curve(LegendEntry("curve"), [1], np.ones(1), np.zeros(1))])
        plot = Plot("bits", "Title", "", [panel])
        (tmp_path / name / "bits.pdf").write_bytes(plot.render_files()["bits.pdf"])
        (tmp_path / name / "figures.tex").write_text(render_latex_files([], [plot], [], name)["figures.tex"])
    body = r"\graphicspath{{oscmfh/}{ocmfh/}}\input{oscmfh/figures.tex}\input{ocmfh/figures.tex}"
    assert {"oscmfh", "ocmfh"} <= {
        word for word, _ in extract_words(compile_latex(tmp_path, make_document(body)))
    }

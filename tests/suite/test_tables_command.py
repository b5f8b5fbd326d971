import dataclasses
import gzip
import json
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from oscmfh import OSCMFH, run_experiment
from oscmfh.io.datasets.registry import DATASET_REGISTRY
from oscmfh.report.document import Report, ReportOptions
from oscmfh.report.figures.plot import Plot
from oscmfh.suite.definition import Suite, load_suite
from oscmfh.suite.score_cache import SCORES_FILE_NAME, SavedScores, load_scores, save_scores
from tests.support import make_small_dataset, run_cli, save_dataset

ROOT = Path(__file__).parents[2]
OVERRIDES = {"methods": "oscmfh, oash", "seeds": 1, "bits": [16], "metrics": "map@100", "report.ours": "oash"}


@pytest.fixture(autouse=True)
def skip_figure_rendering(monkeypatch):
    monkeypatch.setattr(
        Plot, "render_files", lambda plot, directory: {f"{plot.name}.{each}": b"" for each in ("png", "pdf")}
    )


@pytest.fixture
def suite(tmp_path, monkeypatch):
    """Replace the suite with two sections on two small files, and on a third file that does not exist."""
    monkeypatch.setenv("OSCMFH_DATA", str(tmp_path))
    names = ["first", "second", "absent"]
    for seed, name in enumerate(names[:2]):
        save_dataset(tmp_path / f"{name}.npz", make_small_dataset(seed=seed))
    suite = Suite(
        datasets=[
            {"name": name, "source": {"path": f"{name}.npz", "title": name.title()}, "hint": "Get it."}
            for name in names
        ],
        sections=[
            {"name": name, "title": name.title(), "runs": {config: names}, "overrides": OVERRIDES}
            for name, config in (("scores", "wiki"), ("rounds", "rounds"))
        ],
        exhibits=[
            {"title": "Figure 1", "datasets": names, "sections": ["rounds"], "figure": "rounds-map-100"}
        ],
    )
    monkeypatch.setattr("oscmfh.suite.definition.load_suite", lambda: suite)
    return suite


def run_tables(directory, *options):
    run_cli("tables", "--out", directory, "--jobs", "1", *options)
    return directory


def read_pages(directory):
    paths = [path for path in directory.rglob("*") if path.suffix in (".md", ".csv", ".tex")]
    return {path.relative_to(directory): path.read_text() for path in paths}


def list_link_targets(page):
    """Return the files that the relative links of a Markdown page resolve to."""
    targets = [page.parent / link for link in re.findall(r"\]\(([^#)]+)\)", page.read_text())]
    return [(target / "README.md" if target.is_dir() else target).resolve() for target in targets]


def test_run_shared_by_two_sections_trains_once(suite, tmp_path, monkeypatch):
    started, start = [], OSCMFH._start
    monkeypatch.setattr(OSCMFH, "_start", lambda method, chunk: (started.append(1), start(method, chunk))[1])
    directory = run_tables(tmp_path / "results", "--dataset", "first")
    assert len(started) == 1
    run_tables(directory, "--dataset", "first")
    assert len(started) == 1


def test_latex_labels_are_unique_across_pages(suite, tmp_path):
    directory = run_tables(tmp_path / "results")
    sources = [path.read_text() for name in ("tables.tex", "figures.tex") for path in directory.rglob(name)]
    labels = re.findall(r"\\label\{(.*?)\}", "".join(sources))
    assert len(labels) == len(set(labels)) > 6


def test_front_page_has_statuses_valid_links_and_one_description_per_dataset(suite, tmp_path):
    suite.sections[1].overrides["validation"] = 40
    page = run_tables(tmp_path / "results") / "README.md"
    text, targets = page.read_text(), list_link_targets(page)
    assert text.count("- First is") == 1 and str(tmp_path) not in text
    assert "- Absent: **not run**. Get it. Then run `oscmfh tables --section rounds --dataset absent`" in text
    assert "**reproduced**" not in text
    assert page.parent / "suite/rounds/first/rounds-map-100.png" in targets
    assert all(target.exists() for target in targets)


def test_pages_are_unchanged_when_dataset_and_store_are_missing(suite, tmp_path):
    directory = run_tables(tmp_path / "results")
    expected = read_pages(directory)
    (tmp_path / "second.npz").unlink()
    for store in list(directory.rglob("store")):
        shutil.rmtree(store)
    assert read_pages(run_tables(directory)) == expected


def test_render_only_restores_all_pages_from_saved_scores(suite, tmp_path):
    original = run_tables(tmp_path / "original")
    for path in original.rglob(SCORES_FILE_NAME):
        copy = tmp_path / "copy" / path.relative_to(original)
        copy.parent.mkdir(parents=True)
        shutil.copy(path, copy)
    for path in tmp_path.glob("*.npz"):
        path.unlink()
    pages = read_pages(run_tables(tmp_path / "copy", "--render-only"))
    assert pages == read_pages(original)
    assert "Lead of OASH" in pages[Path("suite/scores/first/README.md")]


def test_partial_runs_and_full_run_have_equal_pages(suite, tmp_path):
    directory = run_tables(tmp_path / "partial", "--section", "rounds", "--dataset", "second")
    assert [path.parent.name for path in directory.rglob("manifest.json")] == ["second"]
    run_tables(directory, "--dataset", "first")
    run_tables(directory, "--section", "scores")
    assert read_pages(directory) == read_pages(run_tables(tmp_path / "full"))


def test_results_of_earlier_protocol_are_excluded_from_section_page(suite, tmp_path):
    directory = run_tables(tmp_path / "results", "--section", "scores", "--dataset", "second")
    suite.sections[0].overrides["ties"] = "expected"
    run_tables(directory, "--section", "scores", "--dataset", "first")
    assert set(pd.read_csv(directory / "suite/scores/summary.csv").dataset) == {"first"}
    assert "[Second](suite/scores/second/)" in (directory / "README.md").read_text()


def test_unwritable_front_page_is_rejected_before_training(suite, tmp_path):
    (tmp_path / "README.md").write_text("User content")
    assert "README.md" in run_cli("tables", "--out", tmp_path, status=2).stderr
    assert not (tmp_path / "suite").exists()


class FailingOnSeedZero(OSCMFH):
    def learn(self, chunk):
        if self.seed == 0:
            raise ArithmeticError("expected failure")
        return super().learn(chunk)


def test_saved_scores_render_same_files_as_original_results(tmp_path):
    config = {
        "dataset": make_small_dataset(),
        "methods": ["oscmfh", "oash", {"name": FailingOnSeedZero, "label": "Failing"}],
        "scenario": {"tasks": 2, "label_noise": [0, 0.2]},
        "report": {"ours": "oash"},
    }
    config |= {"bits": 8, "seeds": 2, "timing": True, "objective": True}
    report = run_experiment(config, tmp_path, jobs=1)
    save_scores(tmp_path, SavedScores(report.results, report.comparisons))
    saved = load_scores(tmp_path)
    files = Report(saved.results, tmp_path, ReportOptions(comparisons=saved.comparisons)).render_files()
    assert len(report.failures) == 2 and {"lead.csv", "tasks.csv"} <= files.keys()
    assert files == report.render_files()


@pytest.mark.parametrize("content", [b"text", gzip.compress(json.dumps({"manifest": {}}).encode())])
def test_damaged_scores_file_is_rejected(suite, tmp_path, content):
    (tmp_path / "suite/scores/first").mkdir(parents=True)
    (tmp_path / "suite/scores/first" / SCORES_FILE_NAME).write_bytes(content)
    assert "damaged" in run_cli("tables", "--out", tmp_path, "--render-only", status=2).stderr


def test_bundled_jobs_have_valid_configs():
    for job in load_suite().select_jobs():
        assert job.load_config().methods
        assert isinstance(job.dataset.source, dict) or job.dataset.name in DATASET_REGISTRY


def test_command_lists_validates_names_and_skips_missing_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("OSCMFH_DATA", str(tmp_path / "data"))
    monkeypatch.setitem(DATASET_REGISTRY, "wiki", dataclasses.replace(DATASET_REGISTRY["wiki"], remote=None))
    assert "convergence: Figure 5" in run_cli("tables", "--list").stdout
    assert "did you mean 'rounds'" in run_cli("tables", "--section", "round", status=2).stderr
    result = run_cli("tables", "--out", tmp_path / "out", "--dataset", "wiki,nuswide", "--section", "rounds")
    assert "oscmfh data prepare nuswide" in result.stderr
    text = (tmp_path / "out/README.md").read_text()
    assert "**approximated**" not in text and "0.7753" in text  # OSCMFH in Table 4.


@pytest.fixture(scope="module")
def committed_scores(tmp_path_factory):
    return shutil.copytree(ROOT / "results", tmp_path_factory.mktemp("clone") / "results")


@pytest.mark.parametrize(
    ("page", "table_number", "first_heading", "published_value"),
    [
        ("table-3-approximation/edges-pca", "3", "mAP@100", "0.7878"),
        ("table-5-approximation/mscoco-vgg16", "5", "mAP@100", "0.5363"),
        ("time", "6", "Training seconds in each round on MIRFlickr-edges", "51.31"),
        ("ablation", "7", "mAP@100 on MIRFlickr-edges", "0.7826"),
    ],
)
def test_page_starts_with_published_table(
    committed_scores, page, table_number, first_heading, published_value
):
    run_tables(committed_scores, "--render-only", "--section", page.split("/")[0])
    text = (committed_scores / "suite" / page / "README.md").read_text()
    first_table = text.split("\n## ")[1]
    assert first_table.startswith(first_heading) and published_value in first_table
    assert set(re.findall(r"are from Table (\d)", text)) == {table_number}
    assert "an approximation, not a reproduction" in text
    headings = re.findall(
        r"^## (Table \d|Figure \d|The DSMFH)", (committed_scores / "README.md").read_text(), re.M
    )
    assert headings == [
        *(f"Table {n}" for n in range(1, 8)),
        *(f"Figure {n}" for n in range(2, 7)),
        "The DSMFH",
    ]


def test_tracked_pages_link_only_to_tracked_files():
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("requires a git checkout")
    output = subprocess.run(
        ["git", "ls-files", "results"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    tracked = {(ROOT / name).resolve() for name in output.stdout.splitlines()}
    targets = {target for page in tracked if page.suffix == ".md" for target in list_link_targets(page)}
    assert targets <= tracked
    assert {path for path in tracked if path.suffix in (".md", ".png")} - targets <= {
        ROOT / "results/README.md"
    }

"""The manual's examples run, its links resolve, and its reference lists are complete."""

import inspect
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

from oscmfh.data.scenarios import Scenario
from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.config.sections import DataSource, MethodEntry, ReportConfig
from oscmfh.experiment.config.yaml_parser import parse_yaml
from oscmfh.experiment.loading import load_config
from oscmfh.report.document import _CSV_COLUMNS
from oscmfh.retrieval.metrics import _METRIC_CLASSES
from scripts import make_docs
from tests.methods.examples import get_tutorial_source
from tests.support import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCORE = r"(\d\.\d{4})"


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def list_anchors(page):
    """Return the fragment identifiers that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", ["README.md", "docs/index.md", "docs/extending.md", "docs/formats.md", "docs/tutorial.md"]
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # test_testing.py runs the example that needs PyTorch.
    code = "\n".join(block for block in find_code_blocks(page, "python") if "import torch" not in block)
    assert code
    exec(code, {"__name__": __name__})


@pytest.mark.parametrize("text", [text for page in PAGES for text in find_code_blocks(page, "yaml")])
def test_yaml_examples_are_valid_configs(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "codewords.py").write_text(get_tutorial_source())
    assert load_config(parse_yaml(text)).methods


def test_tutorial_output_matches_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "first.yaml").write_text(find_code_blocks("docs/tutorial.md", "yaml")[0])
    transcript = "".join(find_code_blocks("docs/tutorial.md", "console"))
    steps = transcript.split("$ oscmfh ")[1:]
    assert steps
    for step in steps:
        command, _, expected = step.partition("\n")
        # "..." stands for any lines. Scores are compared numerically, since they depend on the BLAS build.
        pattern = ".*?".join(
            SCORE.join(map(re.escape, re.split(SCORE, excerpt)[::2])) for excerpt in expected.split("...\n")
        )
        output = run_cli(*shlex.split(command)).stdout
        match = re.fullmatch(pattern, output, re.DOTALL)
        assert match, output
        expected_scores = list(map(float, re.findall(SCORE, expected)))
        assert list(map(float, match.groups())) == pytest.approx(expected_scores, abs=0.002)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = read_page("README.md")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("configs.md", Config.model_fields),
        ("configs.md", DataSource.model_fields.keys() - {"data"}),
        ("configs.md", MethodEntry.model_fields),
        ("reports.md", ReportConfig.model_fields),
        ("scenarios.md", [field.name for field in fields(Scenario)]),
    ],
    ids=["config", "dataset", "method-entry", "report", "scenario"],
)
def test_config_keys_are_documented(page, names):
    text = read_page(f"docs/{page}")
    assert [name for name in names if not re.search(f"`{name}[`:]", text)] == []


def test_metrics_are_documented():
    text = read_page("docs/metrics.md")
    names = [re.sub(r"@10*\b", "@K", example) for cls in _METRIC_CLASSES for example in cls.examples]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_csv_columns_are_documented():
    rows = re.findall(r"^\| `(\w+\.csv)` \|.*`(.*)` \|$", read_page("docs/output.md"), re.MULTILINE)
    assert {file_name: columns.replace(",", " ") for file_name, columns in rows} == _CSV_COLUMNS


@pytest.mark.parametrize("page", make_docs.PAGES)
def test_generated_pages_are_current(page):
    text = read_page(f"docs/{page}")
    assert text == make_docs.render_page(page), "run `make docs`"


def test_public_names_document_every_argument():
    missing = []
    for name, value in make_docs.iterate_public_objects():
        text = inspect.getdoc(value) or ""
        if not text:
            missing.append(name)
        for argument in make_docs.get_arguments(value):
            if not re.search(rf"^ +[\w*, ]*\b{argument.name}\b[\w, ]*:", text, re.MULTILINE):
                missing.append(f"{name}({argument.name})")
    assert missing == []

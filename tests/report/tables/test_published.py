from io import StringIO

import pandas as pd
import pytest

from tests.report.latex import compile_latex, make_document
from tests.support import run_cli


@pytest.fixture(autouse=True)
def use_empty_data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("OSCMFH_DATA", str(tmp_path / "nothing"))


def test_table_is_selected_by_number_or_dataset():
    table = run_cli("published", "2").stdout
    assert table.count("as printed") == 1 and "not measured here" in table
    assert [line.split()[1] for line in table.splitlines() if line.startswith("OSCMFH")] == [
        "0.2382",
        "0.6471",
    ]
    assert run_cli("published", "Wiki").stdout.count("as printed") == 2
    assert "2.97" in run_cli("published", "6").stdout


def test_all_published_values_are_rendered():
    cells = pd.read_csv(StringIO(run_cli("published", "--format", "csv").stdout))
    text = run_cli("published", "--format", "markdown").stdout
    assert len(cells) == 480
    assert all(f"{value:.4f}" in text for value in cells["map"].dropna())
    assert all(str(value) in text for value in cells.seconds.dropna())


def test_unmatched_names_are_rejected():
    assert "did you mean 'mscoco'" in run_cli("published", "coco", status=2).stderr
    assert "no published table" in run_cli("published", "2", "mscoco", status=2).stderr


def test_published_tables_compile(tmp_path):
    assert compile_latex(tmp_path, make_document(run_cli("published", "--format", "latex").stdout)).exists()

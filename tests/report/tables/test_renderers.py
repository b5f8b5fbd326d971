import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oscmfh.report.tables.formats import render_tables
from oscmfh.report.tables.model import Table, TableCell
from oscmfh.report.tables.terminal import render_terminal_table
from tests.report.latex import TEMPLATES, compile_latex, extract_words, make_document
from tests.support import run_cli


def make_table(dataset_count, method_count, name="OCMH (reconstruction)", std=0.003):
    """Return a table with distinct cell values and four code lengths per dataset."""
    columns = range(4 * dataset_count)
    rows = [
        [name, *(TableCell(f"0.{row:02}{column:02}", std, rank=row + 1, suffix="†") for column in columns)]
        for row in range(method_count)
    ]
    headers = ["Method", *(f"{16 << column % 4} bits" for column in columns)]
    spans = ["", *(f"Dataset {column // 4}" for column in columns)]
    label = f"scores-{dataset_count}-{method_count}"
    return Table("A title", headers, [rows], ["A note. " * 30], ["image→text"], spans=spans, name=label)


def list_cell_texts(table):
    return sorted(cell.text for row in table.sections[0] for cell in row[1:])


@given(st.integers(40, 200), st.integers(1, 4), st.integers(1, 90))
def test_terminal_table_fits_width_and_has_all_values(width, dataset_count, label_length):
    table = make_table(dataset_count, 3, "n" * label_length)
    text = render_terminal_table(table, width)
    assert max(map(len, text.splitlines())) <= width
    assert sorted(re.findall(r"0\.\d{4}(?= ?±)", text)) == list_cell_texts(table)


def test_four_code_lengths_fit_in_80_columns():
    assert render_terminal_table(make_table(1, 3), 80).count("Method") == 1


def test_methods_output_fits_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    assert max(map(len, run_cli("methods").stdout.splitlines())) <= 70


@pytest.mark.parametrize("format", ["terminal", "markdown"])
def test_shared_note_is_rendered_once(format):
    tables = [Table(name, ["a"], [[["1"]]], ["Shared.", f"Own {name}."]) for name in "AB"]
    text = render_tables(tables, format, ["General."], "")
    assert re.findall(r"Shared|General|Own .", text) == ["Own A", "Own B", "General", "Shared"]


@pytest.mark.parametrize("template", TEMPLATES)
def test_large_latex_tables_fit_page_at_minimum_font_size(template, tmp_path):
    tables = [
        make_table(1, 9, "OSCMFH"),
        make_table(4, 14),
        make_table(4, 5, "OSCMFH", None),
        make_table(2, 70, "word " * 12),
    ]
    text = render_tables(tables, "latex", [], "test")
    assert text.startswith(r"\begin{table}")
    assert r"\textbf{0.0000}" in text and r"\underline{0.0100}" in text
    words = extract_words(compile_latex(tmp_path, make_document(text, template)))
    numbers = [(found[0], height) for word, height in words if (found := re.match(r"0\.\d{4}", word))]
    assert sorted(number for number, _ in numbers) == sorted(
        n for table in tables for n in list_cell_texts(table)
    )
    # A word in 8-point type is 7 points high. Without its fonts, acmart uses a wider fallback font.
    assert min(height for _, height in numbers) > (6.7 if template == "IEEEtran" else 5.9)


@pytest.mark.parametrize("width", [40, 120])
def test_wide_characters_keep_columns_aligned(width):
    rows = [["跨模态在线哈希方法" * 3, "0.1111"], ["e\u0301", "0.2222"], ["plain", "0.3333"]]
    lines = render_terminal_table(Table("A title", ["Method", "16 bits"], [rows], []), width).splitlines()

    def measure_width(text):
        return sum(2 if c >= "\u4e00" else 0 if c == "\u0301" else 1 for c in text)

    assert len({measure_width(line[: line.index("0.")]) for line in lines if "0." in line}) == 1
    assert max(map(measure_width, lines)) <= width

import csv
import unicodedata
from io import StringIO

from hypothesis import example, given
from hypothesis import strategies as st

from oscmfh.utils.escaping import escape_csv, slugify

SPECIAL_TEXT = st.text(st.sampled_from('a=+-@ ,"\t\r\n\x1b\x85\u2028é'), max_size=8)


@given(SPECIAL_TEXT)
@example("a\r=1+1")
def test_escape_csv_yields_one_cell_without_formula(text):
    written = StringIO()
    csv.writer(written, lineterminator="\n").writerow(["first", escape_csv(text), "last"])
    # Reading with universal newlines takes a bare carriage return for the end of a row, as spreadsheets do.
    [(first, cell, last)] = csv.reader(StringIO(written.getvalue(), newline=None))
    assert (first, last) == ("first", "last")
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))
    assert all(character == "\n" or unicodedata.category(character) != "Cc" for character in cell)


def test_escape_csv_preserves_ordinary_text():
    assert escape_csv('naïve, "quoted"\nand more') == 'naïve, "quoted"\nand more'


def test_slugify_removes_path_separators():
    assert slugify("../mAP@100:walk") == "map-100-walk"

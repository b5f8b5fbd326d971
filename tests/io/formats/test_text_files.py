"""Labels, ids and numbers in text files, as people save them."""

import csv
import re
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from oscmfh import InputError
from oscmfh.data.features import as_features, to_dense
from oscmfh.io.formats.delimited import read_columns
from oscmfh.io.formats.text.ids import parse_ids
from oscmfh.io.formats.text.labels import parse_labels
from oscmfh.io.loading import read_items
from tests.io.writers import list_classes_by_row


def write_text_file(tmp_path, text, key=""):
    path = tmp_path / "file.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return f"{path}:{key}" if key else path


def read_values(reference, content, row_count=None):
    items = read_items(**{content: reference}, row_count=row_count)
    if content == "labels":
        return list_classes_by_row(items.labels)
    return items.ids if content == "ids" else to_dense(as_features(items.features[content], content)).tolist()


SETS = [{"sky", "sea"}, set(), {"sea"}, {"sky"}]
NAMES = [{"hot dog"}, {"dog"}, {"dog"}]
NUMBERS = [{3}, {1}, {3}]
COMPOUND = ["polar bear", "teddy bear", "orange", "juice", "orange juice"]


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("3\n1\n3\n", "", NUMBERS),
        ("3,1,3\n", "", NUMBERS),
        ("\ufefflabel\r\n3\r\n1\r\n3\r\n\r\n", "", NUMBERS),
        ("My labels\n\nwhich\n3.0\n1.000e+00\n3\n", "", NUMBERS),
        (",0\n0,3\n1,1\n2,3\n", "", NUMBERS),
        ("0\n3\n1\n3\n", "", NUMBERS),
        ("a x 3\nb y 1\nc z 3\n", "3", NUMBERS),
        ("3 x\n1 y\n3 z\n", "1-1", NUMBERS),
        ("hot dog\ndog\ndog", "", NAMES),
        ("hot dog\ndog\ndog", "1", NAMES),
        ("id;Label;score\n1;hot\xa0dog;0,5\n2;dog;0,1\n3; dog ;0,2\n", "", NAMES),
        ("what\nhot dog\ndog\ndog", "WHAT", NAMES),
        ("Pets of 2020\n\nwhat\nhot dog\ndog\ndog", "what", NAMES),
        ("what\nhot dog\ndog\ndog", "header=yes", NAMES),
        ('"","x"\n"1","hot dog"\n"2","dog"\n"3","dog"\n', "", NAMES),
        ('"x"\n"1" "hot dog"\n"2" "dog"\n"3" "dog"\n', "", NAMES),
        ("sep=;\nMy pets, by content;\n;\nid;label\n1;hot dog\n2;dog\n3;dog\n;\n", "", NAMES),
        ("\n".join(COMPOUND), "", [{name} for name in COMPOUND]),
        ("Thema\n" + "a\nb\n" * 3, "", [{"a"}, {"b"}] * 3),
        ("sky,sea\n\nsea\nsky\n", "", SETS),
        ("labels\nsky;sea\n\nsea\nsky\n", "", SETS),
        ("labels\nsky;sea\n\nsea\nsky\n", "labels", SETS),
        ("sky sea\n\nsea\nsky\n", "split=spaces", SETS),
        ("id,labels\n1,sky;sea\n2,\n3,sea\n4,sky\n", "", SETS),
        ('id,tags\n1,"sky, sea"\n2,NA\n\n3,sea\n4,sky\n', "tags", SETS),
        ("id\tlabels\n1\t['sky', 'sea']\n2\t[]\n3\t['sea']\n4\t['sky']\n", "", SETS),
        ("id\tlabels\n1\t('sky', 'sea')\n2\t()\n3\t('sea',)\n4\t('sky',)\n", "", SETS),
        ("id\tlabels\n1\t{'sky', 'sea'}\n2\tset()\n3\t{'sea'}\n4\t{'sky'}\n", "", SETS),
        ("(none)\n(1)\n(1)\n", "", [{"(none)"}, {"(1)"}, {"(1)"}]),
        ("NA\n3\n1\n", "", [set(), {3}, {1}]),
        ("a,sky,sea\nb\nc,sea\nd,sky\n", "2-", SETS),
        ("file,sky,sea\na,1,1\nb,0,0\nc,0,1\nd,1,0\n", "", SETS),
        ("sky|sea\nTRUE|TRUE\nFALSE|FALSE\nFALSE|TRUE\nTRUE|FALSE\n", "", SETS),
        ("1  -1 1 \n-1 1 -1\n", "", [{0, 2}, {1}]),
        ("1 2\n2\n2 7 0\n", "", [{1, 2}, {2}, {0, 2, 7}]),
        ("a\n\nb\n\n", "", [{"a"}, {"b"}]),
        ("a\n\nb\n\n", "", [{"a"}, set(), {"b"}, set()]),
    ],
)
def test_label_file_is_parsed(tmp_path, text, key, expected):
    assert read_values(write_text_file(tmp_path, text, key), "labels", len(expected)) == expected


@pytest.mark.parametrize(
    ("text", "content", "interpretations"),
    [
        (
            "p/0.jpg 3\np/0.jpg 1\np/1.jpg 3\n",
            "labels",
            [NUMBERS, [{"p/0.jpg 3"}, {"p/0.jpg 1"}, {"p/1.jpg 3"}]],
        ),
        ("a.jpg,3\nb.jpg,1\nc.jpg,3\n", "labels", [NUMBERS]),
        ("a,sky,sea\nb\nc,sea\nd,sky\n", "labels", [SETS]),
        ("label,is_train\n0,1\n1,1\n1,0\n", "labels", [[{0}, {1}, {1}]]),
        ("id,tags\n1,sky sea\n2,\n3,sea\n4,sky\n", "labels", [SETS, [{"sky sea"}, *SETS[1:]]]),
        ('label\n"Food, drink"\nArt\n', "labels", [[{"Food, drink"}, {"Art"}], [{"Food", "drink"}, {"Art"}]]),
        ("label\nFood, drink\nArt\n", "labels", [[{"Food", "drink"}, {"Art"}], [{"Food, drink"}, {"Art"}]]),
        ("011\n001\n011\n", "labels", [[{"011"}, {"001"}, {"011"}]]),
        ("my cat.jpg\nme, too.jpg\n", "ids", [["my cat.jpg", "me, too.jpg"]]),
        (",label\np,cat\nq,dog\n", "ids", [["p", "q"]]),
        ("0\n1\n2\n", "ids", [[0, 1, 2], [1, 2]]),
        ("0,.5,.25\n1,.5,.75\n2,.5,.5\n", "text", [[[0.5, 0.25], [0.5, 0.75], [0.5, 0.5]]]),
        ("f1,f2,label\n.5,.25,3\n.5,.75,1\n", "text", [[[0.5, 0.25], [0.5, 0.75]]]),
        ("0,1,2\n3,4,5\n3,7,8\n", "text", [[[3, 4, 5], [3, 7, 8]], [[0, 1, 2], [3, 4, 5], [3, 7, 8]]]),
    ],
)
def test_ambiguity_error_suggests_key_for_each_interpretation(tmp_path, text, content, interpretations):
    with pytest.raises(InputError) as error_info:
        read_values(write_text_file(tmp_path, text), content)
    keys = re.findall(r"file\.csv:([\w=:-]+)", str(error_info.value))
    results = [read_values(write_text_file(tmp_path, text, key), content) for key in keys]
    assert all(reading in results for reading in interpretations)


@pytest.mark.parametrize(
    ("text", "key", "row_count", "message"),
    [
        ("1\n2\n3\n4\n", "", 3, "is 4 rows; expected 3 rows each"),
        ("cat\ndog\nfish\nbird\n", "", 3, "write FILE:header=yes"),
        ("1,0,0\n" * 5 + "0,#REF!,0\n", "1-", 6, "line 6 is neither"),
        ("1,0,0\n" * 5 + "0,1\n", "", 6, "line 6 is neither"),
        ("0.5\n0.25\n", "", 2, "0.5, which is not a class"),
        ("id,topic\n1,a\n", "topics", 1, "unknown column 'topics'; did you mean 'topic'?"),
        ("id,label\n1,a\n2,b,c\n", "", 2, "line 3 has more fields than the header"),
        ("1,a\n", "3", 1, "count from 1 to 2"),
        ("id\np\nq\n", "", 2, "has only ids"),
        ("label\n", "", 1, "a header and no rows"),
        ("\n \n", "", 1, "is blank"),
        ("café\n".encode("cp1252"), "", 1, "not UTF-8"),
        ("cat\n".encode("utf-16"), "", 1, "not UTF-8"),
    ],
)
def test_invalid_label_file_is_rejected(tmp_path, text, key, row_count, message):
    with pytest.raises(InputError, match=re.escape(message)) as error_info:
        read_values(write_text_file(tmp_path, text, key), "labels", row_count)
    assert "file.csv" in str(error_info.value)


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("\ufeff007\r\n7\r\n1e5\r\n+4471\r\n4471\r\n\r\n", "", ["007", 7, "1e5", "+4471", 4471]),
        ("abc\n1\n2\n", "", ["abc", 1, 2]),
        ("id\n9007199254740993\nNA\n", "", [9007199254740993, "NA"]),
        ("1.000000000000000000e+01\n2.000000000000000000e+00\n", "", [10, 2]),
        ("door\nkey\nfile\n", "", ["door", "key", "file"]),
        ("1.0\n2.0\n", "", ["1.0", "2.0"]),
        ("0\np0\np1\n", "", ["p0", "p1"]),
        ("label,id\ncat,007\ndog,8\n", "", ["007", 8]),
        ("sku,price\nA 1,3\nB 2,4\n", "sku", ["A 1", "B 2"]),
    ],
)
def test_id_file_is_parsed(tmp_path, text, key, expected):
    assert read_values(write_text_file(tmp_path, text, key), "ids") == expected


@pytest.mark.parametrize(
    "text",
    [
        "1.5 2\n 3  4e-1\n",
        ",a,b\n0,1.5,2\n1,3,4e-1\n",
        "id,a,b\np,1.5,2\nq,3,.4\n",
        "a,id,b\n1.5,7,2\n3,8,.4\n",
        "a,b\n1.5,2\n3,.4\n",
        "My features, 2020\n\n0\t1\n1.5\t2\n3\t0.4\n",
        "Features\n1,5;2\n3;0,4\n",
        "a;b\n1,5;2,0\n3,0;0,4\n",
        "# a b\n1.5 2\n3 .4\n",
        '"V1" "V2"\n"1" 1.5 2\n"2" 3 0.4\n',
    ],
)
def test_feature_file_is_parsed(tmp_path, text):
    assert read_values(write_text_file(tmp_path, text), "text") == [[1.5, 2], [3, 0.4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.5 2\n3 4\n5\n", "line 3 has ''"),
        ("1.5,2\n" * 300 + "1.5,2,3\n", "line 301 has more fields"),
        ("1.5,2\n" * 300 + "1.5\n", "line 301 has ''"),
        (",0.5,2\n1.5,3,4\n", "line 1 has ''"),
        ("\t1\t1\t-1\n1\t-1\t1\t1\n", "line 1 has ''"),
        ("nan nan\n1.5 2\n3 4\n", "line 1 has 'nan'"),
        ("a,b\n1.5,2\n3,(4)\n", "line 3 has '.4.'"),
        ("1,234;5\n2,500;7\n", "line 1 has '1,234'"),
    ],
)
def test_non_numeric_cell_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_values(write_text_file(tmp_path, text), "text")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("row,0,1,2\n7,1.5,2,3\n8,.5,4,5\n", "2-"),
        ("0,1,2,part\n1.5,2,3,train\n.5,4,5,test\n", "1-3"),
        ("a,b,c,remark\n1.5,2,3,good\n.5,4,5,bad\n", "1-3"),
    ],
)
def test_header_of_selected_columns_is_skipped(tmp_path, text, key):
    assert read_values(write_text_file(tmp_path, text, key), "text") == [[1.5, 2, 3], [0.5, 4, 5]]


def test_item_table_cells_are_not_converted(tmp_path):
    text = 'Photos\nID,Text,Label,other\n007,"a, b\nand ""c""",polar bear;sea,1\n+1,NA,,2\n'
    columns = read_columns(write_text_file(tmp_path, text), ["image", "text", "id", "labels"])
    assert list(columns) == ["id", "text", "labels"]
    assert (columns["text"], parse_ids(columns["id"])) == (['a, b\nand "c"', "NA"], ["007", "+1"])
    assert list_classes_by_row(parse_labels(columns["labels"])) == [{"polar bear", "sea"}, set()]


WORDS = [*COMPOUND, "cat", "Food, drink", "class 1", "it's", '5" disk', "café", "St. Bernard", "target", "x"]
IDS = ["+4471", "007", 7, 0, 1, -3, "1e5", "1.0", "a b.jpg", "Smith, J", "NA", "p;q", "#1", "0x1F", 10**17]


@st.composite
def draw_table(draw):
    """Return a content type, a pandas object with that content, and the expected rows."""
    row_count = draw(st.integers(3, 12))

    def draw_column(values):
        return draw(st.lists(st.sampled_from(values), min_size=row_count, max_size=row_count))

    value_type = draw(st.sampled_from(["reals", "counts", "names", "numbers", "indicators", "lists", "ids"]))
    if value_type in ("reals", "counts", "indicators"):
        values = {"reals": [0.5, -1e-7, 3.0, 1 / 3], "counts": [0, 1, 2, 3, 40], "indicators": [0, 1]}[
            value_type
        ]
        frame = pd.DataFrame({n: draw_column(values) for n in range(draw(st.integers(2, 5)))})
        names = [f"c{n}" for n in frame] if draw(st.booleans()) else list(frame)
        if value_type != "indicators":
            return "text", frame.set_axis(names, axis=1), frame.to_numpy().tolist()
        expected = [set(np.flatnonzero(row)) for row in frame.to_numpy()]
        return "labels", frame.astype(draw(st.sampled_from([bool, int]))).set_axis(names, axis=1), expected
    if value_type == "ids":
        ids = draw(st.permutations(IDS))[:row_count]
        return "ids", pd.Series(ids, name=draw(st.sampled_from([None, "id"])), dtype=object), ids
    cells = draw_column(
        {"names": WORDS, "numbers": [0, 1, 2, 10], "lists": [[], ["cat"], ["hot dog", "it's"]]}[value_type]
    )
    series = pd.Series(cells, name=draw(st.sampled_from([None, "label", "topic"])))
    return "labels", series, [set(cell) if value_type == "lists" else {cell} for cell in cells]


def check_round_trip(path, content, expected, has_row_count=True):
    """Return whether `path` is accepted. If it is, its values must equal `expected`."""
    try:
        actual = read_values(path, content, len(expected) if has_row_count else None)
    except InputError:
        return False
    if content == "labels":  # The heading c3 names class 3.
        actual = [{int(c[1]) if re.fullmatch(r"c\d", str(c)) else c for c in row} for row in actual]
    assert actual == expected, path.read_text()
    return True


def assert_acceptance_rate(outcomes, min_rate):
    """Fail if the reader passes a property by rejecting the files of any content type."""
    assert set(outcomes) == {"text", "labels", "ids"}
    rates = {content: np.mean(accepted) for content, accepted in outcomes.items()}
    assert min(rates.values()) >= min_rate, rates


def test_pandas_output_round_trips_or_is_rarely_rejected(tmp_path):
    outcomes = defaultdict(list)

    @settings(max_examples=300)
    @given(
        table=draw_table(),
        sep=st.sampled_from(",;\t|"),
        index=st.booleans(),
        header=st.booleans(),
        quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
        lineterminator=st.sampled_from(["\n", "\r\n"]),
        has_row_count=st.booleans(),
    )
    def check_table(table, has_row_count, **options):
        content, values, expected = table
        values.to_csv(tmp_path / "file.csv", **options)
        # Labels are never read alone: the features always give the row count.
        has_row_count |= content == "labels"
        outcomes[content].append(check_round_trip(tmp_path / "file.csv", content, expected, has_row_count))

    check_table()
    assert_acceptance_rate(outcomes, 0.6)


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(table=draw_table(), index=st.booleans())
def test_pandas_defaults_are_accepted(tmp_path, table, index):
    content, values, expected = table
    # Repeated values distinguish integers from row numbers, and a class from a custom heading.
    copy_count = 1 if content == "ids" else 3
    pd.concat([values] * copy_count, ignore_index=True).to_csv(tmp_path / "file.csv", index=index)
    assume(not re.search("Food|Smith|p;q|class 1", (tmp_path / "file.csv").read_text("utf-8")))
    assume("orange juice" not in values.to_string())
    assert check_round_trip(tmp_path / "file.csv", content, expected * copy_count)


def test_numpy_output_round_trips_or_is_rarely_rejected(tmp_path):
    outcomes = defaultdict(list)

    @settings(max_examples=150)
    @given(
        seed=st.integers(0, 10_000),
        value_type=st.sampled_from(["reals", "counts", "indicators", "classes", "ids"]),
        delimiter=st.sampled_from([" ", ",", "\t", ";", ", "]),
        fmt=st.sampled_from(["%.18e", "%g", "%6.2f", "%s"]),
        header=st.sampled_from(["", "made by my own script just now", "columns"]),
    )
    def check_array(seed, value_type, **options):
        rng = np.random.default_rng(seed)
        shape = rng.integers(2, 9), rng.integers(2, 6)
        content, values = {
            "reals": ("text", rng.integers(-9, 9, shape) / 4),
            "counts": ("text", rng.integers(0, 4, shape)),
            "indicators": ("labels", rng.integers(0, 2, shape)),
            "classes": ("labels", rng.integers(0, 4, shape[0])),
            "ids": ("ids", rng.permutation(12)[: shape[0]]),
        }[value_type]
        expected = values.tolist()
        if content == "labels":
            expected = [set(np.flatnonzero(row)) if value_type == "indicators" else {row} for row in values]
        elif content == "ids" and options["fmt"] == "%6.2f":
            expected = [f"{id_:.2f}" for id_ in values]
        np.savetxt(tmp_path / "file.txt", values, **options)
        outcomes[content].append(check_round_trip(tmp_path / "file.txt", content, expected))

    check_array()
    assert_acceptance_rate(outcomes, 0.25)


def test_indicator_pair_in_one_cell_is_rejected(tmp_path):
    with pytest.raises(InputError, match="look like indicators"):
        read_values(write_text_file(tmp_path, "id\tlabels\na\t[0, 1]\nb\t[1, 0]\nc\t[0, 1]\n"), "labels", 3)

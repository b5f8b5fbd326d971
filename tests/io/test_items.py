import pytest

from oscmfh import InputError
from oscmfh.io.items import read_item_table


def read_table(tmp_path, text, **options):
    (tmp_path / "items.csv").write_text(text, encoding="utf-8")
    return read_item_table(tmp_path / "items.csv", **options)


def test_paths_are_relative_to_table_and_are_default_ids(tmp_path):
    items = read_table(tmp_path, "Image,Text\na/1.jpg,NA\n b\\2.jpg ,\n/c/3.jpg,007\n")
    assert items.photos == [tmp_path / "a/1.jpg", tmp_path / "b/2.jpg", tmp_path / "/c/3.jpg"]
    assert (items.texts, items.ids, items.labels) == (
        ["NA", "", "007"],
        ["a/1.jpg", "b\\2.jpg", "/c/3.jpg"],
        None,
    )


def test_text_column_can_be_optional(tmp_path):
    items = read_table(tmp_path, "image,id\na.jpg,7\n", required=())
    assert (items.texts, items.columns) == ([""], {"image", "id"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption\na.jpg,a dog\n", "no column with the heading `text`"),
        ("image,text\n", "no rows"),
        ("image,text\na.jpg,x\n,y\n", "row 2 names no image"),
        ("image,text,id\na.jpg,x,7\nb.jpg,y,7\n", "rows 1 and 2 have the id 7"),
        ("image,text\na.jpg,x\na.jpg,y\n", "rows 1 and 2 have the image 'a.jpg'; join its texts"),
        ("image,text,labels\na.jpg,big, dog,\nb.jpg,cat,pet\n", "line 2 has more fields"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"items\.csv: .*{message}"):
        read_table(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        'image,text\na.jpg,"big dog\nb.jpg,cat\nc.jpg,a 5" nail\n',
        'image\ttext\na.jpg\t"big dog\nb.jpg\tcat"\nc.jpg\tnail\n',
        'text,image\n"big dog,a.jpg\ncat",b.jpg\n',
        'image,text,title\na.jpg,dog,"Rex\nb.jpg,cat,Tom"\n',
    ],
)
def test_unbalanced_quote_is_rejected(tmp_path, text):
    for name in "abc":
        (tmp_path / f"{name}.jpg").touch()
    with pytest.raises(InputError, match="quote that opens on line 2"):
        read_table(tmp_path, text)


def test_long_multiline_text_is_read(tmp_path):
    text = "one, two\n\n" + "long\\" * 999
    assert read_table(tmp_path, f'image,text\na.jpg,"{text}"\n').texts == [text]


def test_trailing_commas_are_ignored(tmp_path):
    assert read_table(tmp_path, "image,text\na.jpg,x,\nb.jpg,y,\n").texts == ["x", "y"]


@pytest.mark.parametrize(
    "cells",
    [
        ["0 1 0", "1 1 0"],
        ["[0, 1]", "[1, 0]"],
        ["[0. 1.]", "[1. 0.]"],
        ["010", "001"],
        ["3 7", "4"],
        ["sky sea", "sky", "sea"],
    ],
)
def test_ambiguous_labels_are_rejected(tmp_path, cells):
    rows = "".join(f'{index}.jpg,x,"{cell}"\n' for index, cell in enumerate(cells))
    with pytest.raises(InputError, match="as in sky;sea"):
        read_table(tmp_path, f"image,text,labels\n{rows}")


def test_compound_names_and_classes_0_and_1_are_accepted(tmp_path):
    rows = "a.jpg,x,hot dog\nb.jpg,x,dog\nc.jpg,x,0;1\nd.jpg,x,1\n"
    labels = read_table(tmp_path, f"image,text,labels\n{rows}").labels
    assert set(map(str, labels.names)) == {"hot dog", "dog", "0", "1"}


def test_empty_label_column_gives_no_labels(tmp_path):
    assert read_table(tmp_path, "image,text,labels\na.jpg,x,\n").labels is None

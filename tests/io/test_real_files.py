import numpy as np
import pytest
from scipy import sparse

from oscmfh import InputError, load_dataset
from oscmfh.io.loading import read_items
from tests.support import get_data_file


@pytest.mark.parametrize("layout", ["one-hot.mat", "v73.mat", "both-label-forms.mat", "original"])
def test_wiki_layouts_have_equal_content_hash(wiki, layout):
    data = load_dataset(get_data_file(f"wiki/layouts/{layout}"))
    assert data.content_hash == wiki.content_hash
    assert not data.is_papers


def test_wiki_is_verified_as_paper_dataset(wiki):
    assert (wiki.name, wiki.is_papers, wiki.chunk_size) == ("wiki", True, 200)


def test_keys_select_label_column_of_original_distribution(wiki):
    keys = {"train_labels": "trainset_txt_img_cat.list:3", "query_labels": "testset_txt_img_cat.list:3"}
    data = load_dataset(get_data_file("wiki/layouts/original/raw_features.mat"), keys=keys)
    assert data.content_hash == wiki.content_hash


def test_cell_array_layout_has_same_pairs(wiki):
    def sort_rows(data):
        rows = np.vstack([np.hstack([split.image, split.text, split.labels]) for split in data.parts])
        return rows[np.lexsort(rows.T)]

    data = load_dataset(get_data_file("wiki/layouts/cell-array.mat"), queries=693)
    np.testing.assert_array_equal(sort_rows(data), sort_rows(wiki))


def test_mirflickr_feature_sets_load_without_keys(edges):
    deep = load_dataset(get_data_file("mirflickr/mirflickr-resnet18.h5"), queries=836)
    assert (edges.train.image.shape, deep.train.image.shape) == ((14_744, 150), (14_744, 512))
    assert sparse.issparse(deep.train.text)
    assert (deep.train.text != edges.train.text).nnz == 0
    np.testing.assert_array_equal(deep.queries.labels, edges.queries.labels)


def test_single_arrays_are_read():
    tags = read_items(text=get_data_file("mirflickr/mirflickr25k-yall.mat"))
    assert tags.features["text"].shape == (20_015, 1386)
    assert read_items(labels=get_data_file("nuswide/top10-labels.mat")).labels.shape == (186_577, 10)
    assert len(set(read_items(get_data_file("mirflickr/mirflickr-edges.mat")).ids)) == 15_580
    assert read_items(f"{get_data_file('wiki/layouts/cell-array.mat')}:view_meaning").ids == ["word", "SIFT"]


def test_labels_only_file_is_rejected():
    with pytest.raises(InputError, match="no array is recognised as image"):
        load_dataset(get_data_file("nuswide/top10-labels.mat"))

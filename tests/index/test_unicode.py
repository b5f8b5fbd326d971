"""The Unicode forms NFC and NFD of a string are the same class or id."""

import numpy as np
import pytest

from oscmfh import MESH, Index, InputError
from oscmfh.data.labels import Labels, as_labels
from oscmfh.utils.escaping import escape_latex
from tests.index.support import IMAGE, TEXT, parametrize_methods

NFC_NAME, NFD_NAME = "caf\u00e9", "cafe\u0301"


def make_unnormalized_labels(*names):
    """Return one row per name without Unicode normalisation, as version 0.1.0 stored labels."""
    return Labels(np.eye(len(names), dtype=np.uint8), list(names))


def test_nfc_and_nfd_are_one_class():
    labels = as_labels([NFC_NAME, NFD_NAME, {NFC_NAME, NFD_NAME}])
    assert (labels.names, labels.matrix.tolist()) == ([NFC_NAME], [[1], [1], [1]])
    assert escape_latex(NFD_NAME) == NFC_NAME


def test_model_keeps_stored_unicode_form():
    model = MESH(bits=16).fit(IMAGE[:2], TEXT[:2], make_unnormalized_labels(NFD_NAME, "sea"))
    model.partial_fit(IMAGE[2:4], TEXT[2:4], [NFC_NAME, NFD_NAME])
    model.merge(MESH(bits=16).fit(IMAGE[4:6], TEXT[4:6], [NFC_NAME, "sea"]))
    assert model.classes_.names == [NFD_NAME, "sea"]
    assert len(np.unique(model.database_codes()[[0, 2, 3, 4]], axis=0)) == 1
    assert model.forget_classes([NFC_NAME]).classes_.names == ["sea"]


@parametrize_methods
@pytest.mark.parametrize("stored", [[NFD_NAME], [NFD_NAME, NFC_NAME]])
def test_label_filter_matches_every_unicode_form(tmp_path, method, stored):
    count = len(stored) + 1
    with Index.create(tmp_path / "index.h5", method) as index:
        index.add(range(count), IMAGE[:count], TEXT[:count], make_unnormalized_labels("sea", *stored))
    index = Index.open(tmp_path / "index.h5")
    index.add([8, 9], IMAGE[8:10], TEXT[8:10], [NFC_NAME, NFD_NAME])
    assert index.classes == ["sea", *stored]
    for label in (NFC_NAME, NFD_NAME):
        assert set(index.search(IMAGE[0], "image", labels=label)[1][0]) == {*range(1, count), 8, 9}


@pytest.mark.parametrize(("stored_id", "requested_id"), [(NFC_NAME, NFD_NAME), (NFD_NAME, NFC_NAME)])
def test_nfc_and_nfd_are_one_id(tmp_path, stored_id, requested_id):
    index = Index.create(tmp_path / "index.h5", shared_space=True)
    with pytest.raises(InputError, match="occurs twice"):
        index.add([stored_id, requested_id], IMAGE[:2])
    index.add([stored_id, "sea"], IMAGE[:2], photos=["a.jpg", "b.jpg"])
    assert index.search(IMAGE[0], "image", k=1)[1].tolist() == [[stored_id]]
    assert index.photo(requested_id).name == "a.jpg"
    with pytest.raises(InputError, match="already in the index"):
        index.add([requested_id], IMAGE[:1])
    index.remove(requested_id)
    assert len(index) == 1 and stored_id not in index

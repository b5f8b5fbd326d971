import h5py
import numpy as np
import pytest

from oscmfh import load_dataset
from oscmfh.data.synthetic import SHAPES, DatasetShape
from oscmfh.io.datasets.registry import DATASET_REGISTRY
from oscmfh.io.datasets.verification import verify_registered_dataset
from oscmfh.io.provenance import Provenance, read_provenance, write_provenance
from tests.support import get_data_file

PROVENANCE = Provenance("made by our recipe", follows="mscoco", queries=5)


@pytest.fixture(autouse=True)
def small_table_1(monkeypatch):
    for name in ("mscoco", "nuswide"):
        monkeypatch.setitem(SHAPES, name, DatasetShape(25, 5, 8, 6, 3, 10))


def write_noise(path, provenance=None):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["image"], file["text"] = rng.random((30, 8)), rng.random((30, 6))
        file["labels"] = np.eye(3, dtype=np.uint8)[np.arange(30) % 3]
        if provenance:
            write_provenance(file, provenance)
    return path


def load_and_verify(name, path, queries=5, has_keys=False):
    return verify_registered_dataset(
        DATASET_REGISTRY[name], path, load_dataset(path, queries=queries), has_keys
    )


def test_is_papers_is_false_for_noise_of_same_shape(tmp_path):
    data = load_and_verify("mscoco", write_noise(tmp_path / "a.h5"))
    assert not data.is_papers
    assert "not the paper's MSCOCO data (it is neither" in data.description


def test_is_papers_requires_provenance_shape_and_no_keys(tmp_path):
    path = write_noise(tmp_path / "a.h5", PROVENANCE)
    data = load_and_verify("mscoco", path)
    assert (data.name, data.is_papers, data.description) == ("mscoco", True, PROVENANCE.description)
    assert not load_and_verify("mscoco", path, queries=6).is_papers
    assert not load_and_verify("mscoco", path, has_keys=True).is_papers
    assert not load_and_verify("nuswide", path).is_papers


def test_provenance_is_read_while_file_is_open(tmp_path):
    with h5py.File(write_noise(tmp_path / "a.h5", PROVENANCE), "r"):
        assert read_provenance(tmp_path / "a.h5") == PROVENANCE


def test_is_papers_is_false_for_other_encoders(tmp_path):
    assert not load_and_verify(
        "mscoco", write_noise(tmp_path / "a.h5", Provenance("other encoders"))
    ).is_papers


def test_is_papers_is_false_after_features_are_modified(tmp_path):
    path = write_noise(tmp_path / "a.h5", PROVENANCE)
    with h5py.File(path, "r+") as file:
        file["text"][29, 5] = 0
    assert not load_and_verify("mscoco", path).is_papers


def test_nuswide_prepared_by_first_release_is_verified(tmp_path):
    path = write_noise(tmp_path / "a.h5")
    assert not load_and_verify("nuswide", path).is_papers
    with h5py.File(path, "r+") as file:
        file["labels"].attrs["concepts"] = ["sky", "clouds", "person"]
    assert load_and_verify("nuswide", path).is_papers


def test_wiki_is_verified_by_checksum(tmp_path):
    published = get_data_file("wiki/wikiData.mat")
    data = load_dataset(published)
    assert verify_registered_dataset(DATASET_REGISTRY["wiki"], published, data, False).is_papers
    (tmp_path / "changed.mat").write_bytes(published.read_bytes()[:-1] + b"?")
    assert not verify_registered_dataset(
        DATASET_REGISTRY["wiki"], tmp_path / "changed.mat", data, False
    ).is_papers


@pytest.mark.parametrize("attribute", [None, "pancakes", 3, '{"description": 5}'])
def test_foreign_recipe_attribute_is_ignored(tmp_path, attribute):
    path = write_noise(tmp_path / "a.h5")
    if attribute is not None:
        with h5py.File(path, "r+") as file:
            file.attrs["recipe"] = attribute
    assert read_provenance(path) is None
    assert read_provenance(tmp_path) is None

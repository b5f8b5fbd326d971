"""`data prepare mscoco` and `data prepare mirflickr` on real samples of the raw distributions."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest

from oscmfh import InputError, load_dataset
from oscmfh.data.dataset import split_query_rows
from oscmfh.data.synthetic import SHAPES, DatasetShape
from oscmfh.encoders import encoder as encoder_module
from oscmfh.encoders.constants import VGG
from oscmfh.io.datasets import mscoco
from oscmfh.io.datasets.registry import DATASET_REGISTRY
from oscmfh.io.distribution import open_distribution
from tests.encoders.models import extract_mirflickr_sample, read_captions, require_model
from tests.support import run_cli

FAST_RUN_OPTIONS = ["--set=methods=oscmfh", "--set=bits=16", "--set=seeds=1", "--set=metrics=map", "--jobs=1"]


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"


def read_arrays(path):
    with h5py.File(path) as file:
        return {name: array[:] for name, array in file.items()}


def test_coco_sample_has_expected_counts_and_runs(coco, tiny_model, data_directory, monkeypatch):
    monkeypatch.setenv("OSCMFH_DATA", str(data_directory))
    assert (
        "oscmfh run mscoco\n"
        in run_cli("data", "prepare", "mscoco", coco, "--image-model", tiny_model).output
    )
    arrays = read_arrays(data_directory / "mscoco/mscoco.h5")
    assert (arrays["labels"].shape, arrays["labels"].sum()) == ((97, 80), 340)

    captions = {int(photo.stem): texts for photo, texts in read_captions(coco).items()}
    assert sum(len(captions[image]) for image in arrays["ids"]) == 485
    words = [set(re.findall("[a-z0-9]+", " ".join(captions[image]).lower())) for image in arrays["ids"]]
    vocabulary = [word.decode() for word in arrays["vocabulary"]]
    assert set(vocabulary) == set().union(*(words[row] for row in split_query_rows(97, 29)[1]))
    assert arrays["text"].tolist() == [[word in row for word in vocabulary] for row in words]

    run_cli("run", "mscoco", *FAST_RUN_OPTIONS, "--out", "results")
    metadata = json.loads((data_directory.parent / "results/manifest.json").read_text())["data"]
    assert "our own recipe" in metadata["description"] and not metadata["is_papers"]


def test_zipped_2014_and_extracted_2017_give_same_rows(coco, tiny_model, tmp_path):
    (tmp_path / "2014/annotations").mkdir(parents=True)
    for split in ("train", "val"):
        (tmp_path / f"2014/{split}2014").mkdir()
        for photo in (coco / f"{split}2017").iterdir():
            shutil.copy(photo, tmp_path / f"2014/{split}2014/COCO_{split}2014_{photo.name}")
        for annotation_type in ("instances", "captions"):
            content = json.loads((coco / f"annotations/{annotation_type}_{split}2017.json").read_text())
            for image in content["images"]:
                image["file_name"] = f"COCO_{split}2014_{image['file_name']}"
            content["images"].reverse()
            (tmp_path / f"2014/annotations/{annotation_type}_{split}2014.json").write_text(
                json.dumps(content)
            )
    for directory in ("annotations", "train2014", "val2014"):
        shutil.make_archive(tmp_path / "zips" / directory, "zip", tmp_path / "2014", directory)
    (tmp_path / "zips/unrelated.zip").write_text("truncated")

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SHAPES, "mscoco", DatasetShape(12, 4, 24, 2000, 80, 4))
        run_cli("data", "prepare", "mscoco", coco, "--image-model", tiny_model, "--out", "2017.h5")
        run_cli("data", "prepare", "mscoco", "zips", "--image-model", tiny_model, "--out", "2014.h5")
    np.testing.assert_equal(read_arrays("2014.h5"), read_arrays("2017.h5"))

    (tmp_path / "zips/val2014.zip").write_bytes((tmp_path / "zips/val2014.zip").read_bytes()[:9999])
    error = run_cli("data", "prepare", "mscoco", "zips", "--out", "cut.h5", status=2).stderr
    assert "contains no COCO_val2014_" in error and "truncated: unrelated.zip, val2014.zip" in error


def test_mask_with_same_name_is_not_used_as_image(coco, tmp_path):
    def find_images():
        with open_distribution(DATASET_REGISTRY["mscoco"].distribution_source, tmp_path) as distribution:
            return mscoco.read_mscoco(distribution)[0].photos

    shutil.copytree(coco, tmp_path, dirs_exist_ok=True)
    shutil.make_archive(tmp_path / "train2017", "zip", coco, "train2017")
    expected = find_images()
    photo = next(photo for photo in expected if photo.parent.name == "train2017")
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks" / photo.name).write_text("a mask")
    assert find_images() == expected

    (tmp_path / "masks").rename(tmp_path / "annotations/train2017")
    with pytest.raises(InputError, match=f"annotations/train2017/{photo.name} and .* differ"):
        find_images()


def test_is_papers_requires_default_models_and_only_sampled_rows_are_embedded(
    coco, tiny_model, data_directory, monkeypatch
):
    require_model(VGG)
    monkeypatch.setenv("OSCMFH_DATA", str(data_directory))
    monkeypatch.setattr(mscoco, "LABELLED_IMAGE_COUNT", 97)
    monkeypatch.setitem(SHAPES, "mscoco", DatasetShape(2, 1, 4096, 10, 80, 2))
    monkeypatch.setattr("oscmfh.encoders.embedding.DEFAULT_VOCABULARY_SIZE", 10)
    decoded, load_image = [], encoder_module.load_image
    monkeypatch.setattr(encoder_module, "load_image", lambda *photo: decoded.append(1) or load_image(*photo))
    run_cli("data", "prepare", "mscoco", coco)
    data = load_dataset("mscoco")
    assert (len(decoded), data.is_papers) == (3, True)
    assert f"our own recipe: images by {VGG}, texts by a bag of 10 words" in data.description

    (data_directory / "mscoco/mscoco.h5").unlink()
    monkeypatch.setitem(SHAPES, "mscoco", DatasetShape(2, 1, 24, 10, 80, 2))
    run_cli("data", "prepare", "mscoco", coco, "--image-model", tiny_model)
    assert not load_dataset("mscoco").is_papers


def test_mirflickr_sample_has_expected_counts_and_runs(tiny_model, data_directory, tmp_path, monkeypatch):
    distribution = extract_mirflickr_sample(tmp_path)
    (distribution / "mirflickr/meta/raw_tags").mkdir()
    (distribution / "mirflickr/meta/raw_tags/tags10.txt").write_text("sky\nwater\nnikon")
    monkeypatch.setenv("OSCMFH_DATA", str(data_directory))
    (data_directory / "mirflickr").mkdir(parents=True)
    (data_directory / "mirflickr/mirflickr25k.mat").write_text("the authors' file")

    output = run_cli("data", "prepare", "mirflickr", distribution, "--image-model", tiny_model).output
    path = data_directory / "mirflickr/mirflickr-prepared.h5"
    arrays = read_arrays(path)
    assert (arrays["text"].shape, arrays["text"].sum()) == ((864, 1386), 4301)
    assert (arrays["labels"].shape, arrays["labels"].sum()) == ((864, 24), 3034)
    assert (data_directory / "mirflickr/mirflickr25k.mat").read_text() == "the authors' file"
    assert f"oscmfh run mirflickr --set dataset={path}" in output
    assert (
        "our own recipe" in run_cli("run", "mirflickr", "--set", f"dataset={path}", *FAST_RUN_OPTIONS).output
    )

    run_cli("data", "reduce-tags", path, "--components", 20, "--queries", 50, "--out", "reduced.h5")
    reduced = load_dataset("reduced.h5")
    assert len(reduced.train) + 50 == np.count_nonzero(arrays["text"].sum(axis=1) >= 2)
    assert reduced.queries.text.shape == (50, 20) and "20 principal components" in reduced.description


@pytest.mark.parametrize(("name", "host"), [("mscoco", "cocodataset.org"), ("mirflickr", "press.liacs.nl")])
def test_empty_directory_error_has_download_url(tiny_model, tmp_path, name, host):
    assert host in run_cli("data", "prepare", name, tmp_path, "--out", "a.h5", status=2).stderr
    assert host in run_cli("data", "list").output

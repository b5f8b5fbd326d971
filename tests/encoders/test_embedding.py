import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from oscmfh import InputError, load_dataset
from oscmfh.encoders import encoder as encoder_module
from oscmfh.encoders.cache import open_embedding_cache
from oscmfh.encoders.opening import open_encoder
from tests.encoders.models import DINO, MINILM, require_model, save_tiny_joint_model
from tests.support import run_cli, start_cli_process

ROW_COUNT = 30
KILL_AFTER_16_IMAGES_SCRIPT = """
import os, signal, sys
from pathlib import Path
from oscmfh.encoders.embedding import embed_items, open_encoder_pair
from oscmfh.io.provenance import Provenance
from oscmfh.io.items import read_item_table

def kill_process(completed, total):
    if completed >= 16:
        os.kill(os.getpid(), signal.SIGKILL)

table, model, out = sys.argv[1:]
items, encoders = read_item_table(Path(table)), open_encoder_pair(model)
embed_items(items, encoders, Path(out), Provenance(""), image_progress=kill_process)
"""


@pytest.fixture
def table(tmp_path):
    (tmp_path / "photos").mkdir()
    rng = np.random.default_rng(0)
    for row in range(ROW_COUNT):
        Image.fromarray(rng.integers(0, 255, (4, 5, 3), np.uint8)).save(tmp_path / f"photos/{row}.png")
    frame = pd.DataFrame(
        {
            "id": [f"{row:03}" for row in range(ROW_COUNT)],
            "image": [f"photos/{row}.png" for row in range(ROW_COUNT)],
            "text": [
                "NA",
                "",
                *(f'A "dog",\nand {"a cat " * (row % 7)}{row}' for row in range(2, ROW_COUNT)),
            ],
            "labels": ["polar bear;sky", "sky", "teddy bear"] * (ROW_COUNT // 3),
        }
    )
    frame.to_csv(tmp_path / "items.csv", index=False)
    return frame


@pytest.fixture
def embed(tmp_path, table, tiny_model):
    def run_embed(*options, status=0):
        paths = (tmp_path / "items.csv", "--out", tmp_path / "out.h5", "--image-model", tiny_model)
        return run_cli("embed", *paths, *options, status=status)

    return run_embed


@pytest.fixture
def decoded_names(monkeypatch):
    """The names of the image files that are decoded_names."""
    names, load_image = [], encoder_module.load_image
    monkeypatch.setattr(
        encoder_module, "load_image", lambda photo, side: names.append(photo.name) or load_image(photo, side)
    )
    return names


def assert_rows_match_individual_encoding(directory, frame, model):
    """Assert that each row of out.h5 equals the features of its image and text encoded individually."""
    encoder = open_encoder(model)
    with h5py.File(directory / "out.h5") as file:
        assert list(file["ids"].asstr()) == list(frame.id)
        images = [encoder.encode_photos([directory / path])[0] for path in frame.image]
        texts = [encoder.encode_texts([text])[0] for text in frame.text]
        for name, expected in (("image", images), ("text", texts)):
            assert list((file[name][:] @ np.transpose(expected)).argmax(axis=1)) == list(range(len(frame)))
            np.testing.assert_allclose(file[name], expected, atol=0.02)
        names = file["class_names"].asstr()[:]
        assert [";".join(names[indicators == 1]) for indicators in file["labels"]] == list(frame.labels)


def test_embed_writes_features_and_model_metadata(embed, table, tiny_model, tmp_path):
    assert "Wrote 30 rows" in embed().output
    assert_rows_match_individual_encoding(tmp_path, table, tiny_model)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["items.csv", "out.h5", "photos"]
    with h5py.File(tmp_path / "out.h5") as file:
        assert (
            json.loads(file.attrs["recipe"])["models"]["text"]["fingerprint"]
            == open_encoder(tiny_model).fingerprint
        )
        assert str(tiny_model.parent) not in file.attrs["recipe"]
    assert "images and texts by tiny-clip" in load_dataset(tmp_path / "out.h5").description


def test_separate_image_and_text_models(embed, table, tmp_path):
    table[:3].to_csv(tmp_path / "items.csv", index=False)
    embed("--image-model", require_model(DINO), "--text-model", require_model(MINILM))
    data = load_dataset(tmp_path / "out.h5")
    assert (data.train.image.shape, data.train.text.shape) == ((2, 384), (2, 384))
    assert f"images by {DINO}, texts by {MINILM}" in data.description


def test_bag_of_words_features(embed, table, tmp_path):
    embed("--text-model", "bow:5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert list(file["vocabulary"].asstr()) == ["a", "and", "dog", "cat", "10"]
        indicators = file["text"][:].tolist()
    assert [indicators[1], indicators[7], indicators[10]] == [
        [0, 0, 0, 0, 0],
        [1, 1, 1, 0, 0],
        [1, 1, 1, 1, 1],
    ]


def test_unreadable_images_are_listed_and_only_changed_images_are_reencoded(
    embed, table, tiny_model, tmp_path, decoded_names
):
    originals = shutil.copytree(tmp_path / "photos", tmp_path / "originals")
    (tmp_path / "photos/3.png").unlink()
    (tmp_path / "photos/20.png").write_text("not found")
    error = embed(status=2).stderr
    assert "2 photos cannot be read" in error and "row 4: " in error and "row 21: " in error
    assert "3.png: there is no such file" in error and "20.png: it is not an image" in error
    assert not (tmp_path / "out.h5").exists()

    for name in ("3.png", "20.png"):
        shutil.copy(originals / name, tmp_path / "photos")
    Image.new("RGB", (9, 9), "red").save(tmp_path / "photos/7.png")
    table[::-1].to_csv(tmp_path / "items.csv", index=False)
    decoded_names.clear()
    embed()
    assert sorted(decoded_names) == ["20.png", "3.png", "7.png"]
    assert_rows_match_individual_encoding(tmp_path, table[::-1], tiny_model)


def test_cache_is_invalidated_by_model_change(embed, table, tmp_path):
    (tmp_path / "photos/0.png").unlink()
    embed(status=2)
    other = save_tiny_joint_model(tmp_path / "tiny-clip", seed=1)
    assert "are skipped" in embed("--image-model", other, "--skip-unreadable").stderr
    assert_rows_match_individual_encoding(tmp_path, table[1:], other)
    assert "less 1 with an unreadable photo" in load_dataset(tmp_path / "out.h5").description


def test_cache_is_invalidated_despite_equal_size_and_mtime(embed, table, tiny_model, tmp_path):
    photo = tmp_path / "photos/1.png"

    def write_image(colour):
        Image.new("RGB", (9, 9), colour).save(photo, "BMP")
        os.utime(photo, (0, 0))

    write_image("red")
    (tmp_path / "photos/0.png").unlink()
    embed(status=2)
    write_image("blue")
    embed("--skip-unreadable")
    assert_rows_match_individual_encoding(tmp_path, table[1:], tiny_model)


def test_embed_resumes_after_sigkill(embed, table, tiny_model, tmp_path, decoded_names):
    arguments = [tmp_path / "items.csv", tiny_model, tmp_path / "out.h5"]
    root = Path(__file__).parents[2]
    killed = subprocess.run([sys.executable, "-c", KILL_AFTER_16_IMAGES_SCRIPT, *arguments], cwd=root)
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "out.h5").exists()
    assert "finished 16 of the photos" in embed().stderr
    assert sorted(decoded_names) == [f"{row}.png" for row in range(16, ROW_COUNT)]
    assert_rows_match_individual_encoding(tmp_path, table, tiny_model)


def test_existing_file_is_replaced_only_with_force(embed, tmp_path):
    (tmp_path / "out.h5").write_text("mine")
    assert "exists already" in embed(status=2).stderr
    assert (tmp_path / "out.h5").read_text() == "mine"
    embed("--force")
    assert h5py.is_hdf5(tmp_path / "out.h5")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "out.mat"], "ends in .h5"),
        (["--image-model", "bow"], "use it as the text model"),
        (["--text-model", "bow:many"], "expected bow:N"),
    ],
)
def test_invalid_options_are_rejected(embed, options, message):
    assert message in embed(*options, status=2).stderr


def test_corrupt_cache_error_names_file(embed, tmp_path):
    (tmp_path / "out.h5.unfinished").write_text("something else" * 99)
    assert "out.h5.unfinished is corrupt" in embed(status=2).stderr


def test_concurrent_job_on_same_output_is_rejected(embed, tmp_path):
    with open_embedding_cache(tmp_path / "out.h5"):
        assert "another process is writing" in embed(status=2).stderr


def test_labels_and_ids_are_optional(embed, table, tmp_path):
    table[["image", "text"]].to_csv(tmp_path / "items.csv", index=False)
    assert "no `labels` column" in embed().output
    with h5py.File(tmp_path / "out.h5") as file:
        assert (sorted(file), list(file["ids"].asstr())) == (["ids", "image", "text"], list(table.image))


def test_repeated_images_prevent_random_split(tmp_path, table, embed):
    table.loc[1, "image"] = table.image[0]
    table.to_csv(tmp_path / "items.csv", index=False)
    embed()
    with pytest.raises(InputError, match="several rows for one image"):
        load_dataset(tmp_path / "out.h5")
    assert len(load_dataset(tmp_path / "out.h5", keys={"query_rows": "last 5"}).queries) == 5


@pytest.mark.parametrize("command", ["embed", "index add"])
def test_process_reports_no_leaks_at_exit(command, table, tiny_model, tmp_path):
    """Triton, which PyTorch imports, reports its objects as leaks if `gc.freeze` has been called."""
    path = tmp_path / "out.h5"
    if command == "embed":
        arguments = [tmp_path / "items.csv", "--out", path, "--image-model", tiny_model]
    else:
        run_cli("index", "create", path, "--model", tiny_model)
        arguments = [path, "--photos", tmp_path / "photos"]
    process = start_cli_process(*command.split(), *arguments)
    _, stderr = process.communicate()
    assert process.returncode == 0 and "leaked" not in stderr, stderr

"""Features that stay on disk: equality with those in memory, the cache of converted arrays, changed files."""

import pickle
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from oscmfh import Index, InputError, load_dataset
from oscmfh.data.features import to_dense
from oscmfh.data.lazy_features import LazyFeatures
from oscmfh.io import array_cache
from oscmfh.io.formats import lazy_array, mapped_files
from oscmfh.io.loading import read_items
from tests.io.writers import write_arrays
from tests.support import keep_features_on_disk, run_cli

ROW_COUNT = 90
_rng = np.random.default_rng(0)
IMAGE = _rng.normal(size=(ROW_COUNT, 7)).astype(np.float16)
TAGS = (_rng.random((ROW_COUNT, 30)) < 0.06).astype(np.uint8)
LABELS = np.arange(ROW_COUNT) % 3
ARRAYS = {"image": IMAGE, "text": TAGS, "labels": LABELS}
MAPPED_FORMATS = ["npy", "npz", "hdf5", "user-block", "big-endian", "safetensors", "shards"]
CONVERTED_FORMATS = ["v5", "v7.3", "gzip", "compressed-npz", "fortran", "parquet", "mixed-shards"]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("OSCMFH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(lazy_array, "BLOCK_BYTES", 200)
    monkeypatch.setattr(mapped_files, "_MAX_MAP_BYTES", 300)
    monkeypatch.setattr("oscmfh.data.features._BLOCK_VALUE_COUNT", 250)
    return array_cache.get_cache_directory()


def write_dataset(directory, file_format, arrays=ARRAYS):
    """Return the arguments of `load_dataset` for `arrays` in `file_format`."""
    path, keys = directory / "data", None
    match file_format:
        case "v5" | "v7.3":
            path = write_arrays(
                directory, arrays | {"image": arrays["image"].astype(np.float32)}, file_format
            )
        case "big-endian":
            path = write_arrays(directory, arrays | {"image": arrays["image"].astype(">f4")}, "npy")
        case "fortran":
            path = write_arrays(directory, {name: np.asfortranarray(a) for name, a in arrays.items()}, "npy")
        case "gzip" | "user-block":
            with h5py.File(path, "w", userblock_size=512) as file:
                for name, array in arrays.items():
                    file.create_dataset(
                        name, data=array, compression="gzip" if file_format == "gzip" else None
                    )
        case "compressed-npz":
            np.savez_compressed(path := directory / "data.npz", **arrays)
        case "safetensors":
            pytest.importorskip("safetensors.numpy").save_file(arrays, path)
        case "parquet":
            pytest.importorskip("pyarrow")
            pd.DataFrame({name: list(a) for name, a in arrays.items()}).to_parquet(path, row_group_size=40)
        case "shards" | "mixed-shards":
            path.mkdir()
            for index, rows in enumerate([slice(1), slice(1, 1), slice(1, 50), slice(50, None)], 8):
                save = np.savez_compressed if file_format == "mixed-shards" and index % 2 else np.savez
                save(path / f"part_{index}.npz", image=arrays["image"][rows], text=arrays["text"][rows])
            np.save(path / "labels.npy", arrays["labels"])
            path, keys = path / "labels.npy", {name: f"part_*.npz:{name}" for name in ("image", "text")}
        case _:
            path = write_arrays(directory, arrays, file_format)
    return {"source": path, "keys": keys}


def load_on_disk(**arguments):
    with keep_features_on_disk():
        return load_dataset(**arguments)


def assert_features_equal(actual, expected):
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    np.testing.assert_array_equal(to_dense(actual), to_dense(expected))


@pytest.mark.parametrize("file_format", MAPPED_FORMATS + CONVERTED_FORMATS)
def test_lazy_dataset_equals_loaded_dataset(tmp_path, file_format):
    arguments = write_dataset(tmp_path, file_format)
    expected, dataset = load_dataset(**arguments), load_on_disk(**arguments)
    assert sparse.issparse(expected.train.text) and not expected.train.is_on_disk
    assert bool(array_cache.list_cache_entries()) == (file_format in CONVERTED_FORMATS)
    assert dataset.content_hash == expected.content_hash
    rows = np.random.default_rng(0).integers(len(expected.train), size=50)
    for modality in ("image", "text"):
        features = getattr(pickle.loads(pickle.dumps(dataset)).train, modality)
        assert isinstance(features, LazyFeatures)
        assert_features_equal(features[rows], getattr(expected.train, modality)[rows])


@given(
    st.slices(ROW_COUNT)
    | st.integers(-ROW_COUNT, ROW_COUNT - 1)
    | st.lists(st.integers(-ROW_COUNT, ROW_COUNT - 1))
    | st.lists(st.booleans(), min_size=ROW_COUNT, max_size=ROW_COUNT)
)
def test_indexing_follows_numpy(rows):
    features = LazyFeatures(IMAGE.shape, IMAGE.__getitem__)
    assert_features_equal(features[rows], IMAGE[rows])
    assert_features_equal(features[rows, 2:5], IMAGE[rows, 2:5])


@pytest.mark.parametrize("rows", [ROW_COUNT, [-ROW_COUNT - 1], [0.5], [True]])
def test_invalid_row_index_is_rejected(rows):
    with pytest.raises(IndexError):
        LazyFeatures(IMAGE.shape, IMAGE.__getitem__)[rows]


def test_placeholder_rows_may_be_nan_only_under_mask(tmp_path):
    has_image = np.arange(ROW_COUNT) != 70
    arrays = ARRAYS | {"image": np.where(has_image[:, None], IMAGE, np.nan)}
    with pytest.raises(InputError, match="contains NaN in row 71"):
        load_on_disk(**write_dataset(tmp_path, "hdf5", arrays))
    arguments = write_dataset(tmp_path, "npz", arrays | {"has_image": has_image})
    assert load_on_disk(**arguments).content_hash == load_dataset(**arguments).content_hash


def test_joined_table_stays_on_disk(tmp_path):
    table = pd.DataFrame({"id": [f"item{row}" for row in range(ROW_COUNT)], "embedding": list(IMAGE)})
    pytest.importorskip("pyarrow")
    table.to_parquet(tmp_path / "image.parquet")
    table.sample(frac=1, random_state=0).to_parquet(tmp_path / "text.parquet")
    with keep_features_on_disk():
        features = read_items(image=tmp_path / "image.parquet", text=tmp_path / "text.parquet").features
    assert isinstance(features["text"], LazyFeatures)
    np.testing.assert_array_equal(features["text"][:], IMAGE)


def test_inspect_prints_same_summary(tmp_path):
    path = write_dataset(tmp_path, "npz", ARRAYS | {"image": IMAGE * (np.arange(7) > 0)})["source"]
    with keep_features_on_disk():
        output = run_cli("inspect", path).stdout
    assert "constant" in output and output == run_cli("inspect", path).stdout


@pytest.mark.parametrize("change", ["truncate", "overwrite", "remove"])
def test_changed_file_is_rejected(tmp_path, change):
    dataset = load_on_disk(**write_dataset(tmp_path, "npy"))
    path = tmp_path / "data/image.npy"
    if change == "remove":
        path.unlink()
    else:
        np.save(path, IMAGE[:1] if change == "truncate" else -IMAGE)
    with pytest.raises(InputError, match=r"image\.npy was changed or removed while it was in use"):
        dataset.train.take(slice(80))


def test_truncated_file_is_rejected(tmp_path):
    arguments = write_dataset(tmp_path, "npy")
    path = tmp_path / "data/image.npy"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        load_on_disk(**arguments)


def test_cache_is_private_and_keyed_by_content(tmp_path, cache_directory):
    path, updates = write_dataset(tmp_path, "gzip")["source"], []
    load_on_disk(source=path, progress=lambda *update: updates.append(update))
    assert (IMAGE.nbytes, IMAGE.nbytes) in updates
    assert sys.platform == "win32" or stat.S_IMODE(cache_directory.stat().st_mode) == 0o700
    entries = array_cache.list_cache_entries()
    load_on_disk(source=shutil.copy(path, tmp_path / "copy.h5"))
    assert len(entries) == 2 and array_cache.list_cache_entries() == entries
    assert any(np.array_equal(np.load(entry), IMAGE) for entry in cache_directory.glob("*.npy"))
    write_dataset(tmp_path, "gzip", ARRAYS | {"image": -IMAGE})
    assert load_on_disk(source=path).content_hash == load_dataset(path).content_hash


def test_cache_key_covers_sources_of_virtual_dataset(tmp_path):
    layout = h5py.VirtualLayout(IMAGE.shape, IMAGE.dtype)
    layout[:] = h5py.VirtualSource("data.h5", "image", IMAGE.shape)
    with h5py.File(tmp_path / "view.h5", "w") as file:
        file.create_virtual_dataset("image", layout)
    for image in (IMAGE, -IMAGE):
        write_arrays(tmp_path, {"image": image}, "hdf5")
        with keep_features_on_disk():
            np.testing.assert_array_equal(read_items(image=tmp_path / "view.h5").features["image"][:], image)


def test_cache_command_lists_and_clears_entries(tmp_path, cache_directory):
    load_on_disk(**write_dataset(tmp_path, "gzip"))
    (cache_directory / "notes.txt").write_text("mine")
    assert f"{tmp_path / 'data'}:image" in run_cli("data", "cache").stdout
    run_cli("data", "cache", "--clear")
    assert {path.name for path in cache_directory.iterdir()} - {"lock"} == {"notes.txt"}
    assert ":image" not in run_cli("data", "cache").stdout


def test_free_disk_space_is_checked_before_conversion(tmp_path, monkeypatch, cache_directory):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"converting .*:text needs .* set OSCMFH_CACHE"):
        load_on_disk(**write_dataset(tmp_path, "gzip"))
    assert not list(cache_directory.glob("*.npy*"))


def test_unusable_cache_directory_is_reported(tmp_path, cache_directory):
    cache_directory.parent.touch()
    with pytest.raises(InputError, match=r"cannot be created .* set OSCMFH_CACHE"):
        load_on_disk(**write_dataset(tmp_path, "gzip"))


def test_killed_or_truncated_entry_is_converted_again(tmp_path, cache_directory):
    path = write_dataset(tmp_path, "gzip")["source"]
    script = (
        "import os, sys; from oscmfh import load_dataset; from oscmfh.io.layout import conversion;"
        "conversion._MAX_MEMORY_FRACTION = 0; load_dataset(sys.argv[1], progress=lambda *_: os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == 9
    assert list(cache_directory.glob(".*.part")) and not array_cache.list_cache_entries()
    for _ in range(2):
        assert load_on_disk(source=path).content_hash == load_dataset(path).content_hash
        assert not list(cache_directory.glob(".*.part"))
        next(cache_directory.glob("*.npy")).write_bytes(b"")


def test_concurrent_loads_convert_once(tmp_path, caplog):
    path = write_dataset(tmp_path, "compressed-npz")["source"]
    with caplog.at_level("INFO", "oscmfh"), keep_features_on_disk(), ThreadPoolExecutor(4) as pool:
        hashes = set(pool.map(lambda _: load_dataset(path).content_hash, range(4)))
    assert hashes == {load_dataset(path).content_hash}
    assert caplog.text.count("Converting") == 2


@pytest.mark.parametrize("method", ["mesh", "oscmfh"])
def test_index_add_trains_in_rounds_with_same_codes(tmp_path, monkeypatch, method):
    monkeypatch.setattr("oscmfh.index.model_adapter._MAX_FEATURE_VALUES", 40 * 37)
    arrays = ARRAYS | {
        "ids": np.arange(ROW_COUNT),
        "labels": np.where(np.arange(ROW_COUNT) % 9, LABELS + 1, -1),
    }
    path = write_arrays(tmp_path, arrays)
    options = [f"--{name}={path}:{name}" for name in arrays]
    for name, context in (("memory.h5", nullcontext()), ("disk.h5", keep_features_on_disk())):
        run_cli("index", "create", tmp_path / name, "--method", method)
        with context:
            run_cli("index", "add", tmp_path / name, *options)
    expected, index = Index.open(tmp_path / "memory.h5"), Index.open(tmp_path / "disk.h5")
    assert index.method.rounds_ == 2
    np.testing.assert_equal(index.codes(), expected.codes())
    np.testing.assert_equal(index.search(IMAGE, "image"), expected.search(IMAGE, "image"))

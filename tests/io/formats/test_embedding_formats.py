"""The formats that embeddings are distributed in, and reading a range of rows."""

import json
import pickle
import struct
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from oscmfh import InputError, load_dataset
from oscmfh.data.features import to_dense
from oscmfh.io.formats import detection, lazy_array
from oscmfh.io.layout.references import open_files
from oscmfh.io.loading import read_items
from tests.io.writers import list_classes_by_row, write_arrays

FEATURES = np.random.default_rng(0).normal(size=(24, 16)).astype(np.float32)
IDS = [f"photo_{index}.jpg" for index in range(24)]
CLASSES = np.arange(24) % 3


def write_safetensors(path, content, dtype="F32"):
    """Write one tensor by the format's specification, without the library."""
    tensor = {"dtype": dtype, "shape": FEATURES.shape, "data_offsets": [0, len(content)]}
    header = json.dumps({"embeddings": tensor}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + content)
    return path


def write_shards(directory, name, values, shard_size=2):
    (directory / name).mkdir(parents=True)
    for index, start in enumerate(range(0, len(values), shard_size)):
        np.save(directory / name / f"{name}_{index}.npy", values[start : start + shard_size])
    return directory / name / "*.npy"


def write_features(directory, file_format):
    """Write FEATURES, and return the reference to them."""
    if file_format in ("v5", "v7.3", "hdf5", "npz"):
        return write_arrays(directory, {"values": FEATURES}, file_format)
    if file_format == "sparse":
        return write_arrays(directory, {"values": sparse.csr_array(FEATURES)}, "hdf5")
    if file_format == "shards":
        return write_shards(directory / "run [1]", "emb", FEATURES)
    path = directory / f"features.{file_format}"
    if file_format == "safetensors":
        pytest.importorskip("safetensors")
        return write_safetensors(path, FEATURES.tobytes())
    if file_format.endswith("parquet"):
        pytest.importorskip("pyarrow")
        is_wide = file_format.startswith("wide")
        table = pd.DataFrame(FEATURES).add_prefix("f") if is_wide else pd.DataFrame({"e": list(FEATURES)})
        table.assign(id=IDS).to_parquet(path, row_group_size=5)
        return path if is_wide else f"{path}:e"
    if file_format == "json":
        path.write_text(json.dumps(FEATURES.tolist()))
    else:
        pd.DataFrame(FEATURES.astype(float)).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    "file_format",
    "v5 v7.3 hdf5 npz sparse shards safetensors parquet wide.parquet json csv.gz csv.bz2 csv.xz".split(),  # noqa: SIM905
)
def test_features_are_read_in_blocks(tmp_path, monkeypatch, file_format):
    monkeypatch.setattr(lazy_array, "BLOCK_BYTES", 500)
    reference = write_features(tmp_path, file_format)
    np.testing.assert_allclose(read_items(image=reference).features["image"], FEATURES, rtol=1e-12)
    with open_files() as files:
        interpretations = files.resolve(reference, "image").interpretations
        for array, expected in zip(interpretations, (FEATURES, FEATURES.T), strict=True):
            blocks = [to_dense(block) for _, block in array.iter_blocks()]
            np.testing.assert_allclose(np.vstack(blocks), expected, rtol=1e-12)


def test_bfloat16_is_read_from_safetensors_and_named_in_npy(tmp_path):
    bits = (FEATURES.view(np.uint32) >> 16).astype("<u2")
    np.save(tmp_path / "features.npy", bits.view("V2"))
    with pytest.raises(InputError, match="bfloat16"):
        read_items(image=tmp_path / "features.npy")
    pytest.importorskip("safetensors")
    path = write_safetensors(tmp_path / "features.safetensors", bits.tobytes(), "BF16")
    np.testing.assert_allclose(read_items(image=path).features["image"], FEATURES, rtol=2**-7)


@pytest.mark.parametrize("file_format", ["json", "parquet"])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["sea", None, "sky"], [{"sea"}, set(), {"sky"}]),
        ([3, 1, 3], [{3}, {1}, {3}]),
        ([["sea", "sky"], [], ["sea"]], [{"sea", "sky"}, set(), {"sea"}]),
        ([[3, 7], [], [3]], [{3, 7}, set(), {3}]),
        ([[0, 1], [1, 1], [1, 0]], [{1}, {0, 1}, {0}]),
    ],
)
def test_ids_and_labels_are_read_from_lists(tmp_path, file_format, labels, expected):
    columns = {"ids": ["007", "a, b.jpg", "café"], "labels": labels}
    if file_format == "json":
        references = {name: tmp_path / f"{name}.json" for name in columns}
        for name, path in references.items():
            path.write_text(json.dumps(columns[name], indent=2))
    else:
        pytest.importorskip("pyarrow")
        pd.DataFrame(columns).to_parquet(tmp_path / "metadata.parquet")
        references = {name: f"{tmp_path}/metadata.parquet:{name}" for name in columns}
    items = read_items(**references)
    assert (items.ids, list_classes_by_row(items.labels)) == (columns["ids"], expected)


def test_clip_retrieval_directory_needs_only_labels_key(tmp_path):
    pytest.importorskip("pyarrow")
    write_shards(tmp_path, "img_emb", FEATURES.astype(np.float16))
    write_shards(tmp_path, "text_emb", -FEATURES.astype(np.float16))
    (tmp_path / "metadata").mkdir()
    metadata = pd.DataFrame({"image_path": IDS, "topic": CLASSES})
    for index in range(12):
        metadata[2 * index : 2 * index + 2].to_parquet(tmp_path / f"metadata/metadata_{index}.parquet")
    dataset = load_dataset(tmp_path, keys={"labels": "metadata/*.parquet:topic", "query_rows": "last 4"})
    np.testing.assert_array_equal(dataset.train.image, FEATURES[:20].astype(np.float16))
    np.testing.assert_array_equal(dataset.train.text, -dataset.train.image)
    np.testing.assert_array_equal(dataset.train.labels.argmax(axis=1), CLASSES[:20])
    assert read_items(f"{tmp_path}/metadata/*.parquet:image_path").ids == IDS


def test_shards_with_different_column_counts_are_rejected(tmp_path):
    pattern = write_shards(tmp_path, "emb", FEATURES)
    np.save(tmp_path / "emb/emb_3.npy", FEATURES[:2, :5])
    with pytest.raises(InputError, match=r"shards differ.*emb_3\.npy is 2 × 5"):
        read_items(image=pattern)


def test_printed_arrays_in_csv_cells_are_named(tmp_path):
    pd.DataFrame({"id": IDS, "embedding": list(FEATURES)}).to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match="line 2 has a printed array"):
        read_items(image=f"{tmp_path}/table.csv:embedding")


def test_pickle_is_rejected_with_working_conversion(tmp_path):
    (tmp_path / "it's.pkl").write_bytes(pickle.dumps(FEATURES))
    with pytest.raises(InputError, match="is a pickle") as error_info:
        read_items(image=tmp_path / "it's.pkl")
    with pytest.warns(ResourceWarning):
        exec(str(error_info.value).split("Python: ")[1])
    np.testing.assert_array_equal(read_items(image=tmp_path / "it's.npy").features["image"], FEATURES)


def test_torch_file_is_rejected_with_conversion(tmp_path):
    with zipfile.ZipFile(tmp_path / "features.bin", "w") as archive:
        archive.writestr("features/data.pkl", b"")
    with pytest.raises(InputError, match=r"is a pickle.*torch\.load"):
        read_items(image=tmp_path / "features.bin")


def test_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"oscmfh\[safetensors\]"):
        read_items(image=write_safetensors(tmp_path / "features.safetensors", FEATURES.tobytes()))


@pytest.mark.parametrize("ids", ["image_id", "named index", "range index"])
def test_parquet_tables_are_joined_by_any_id(tmp_path, ids):
    pytest.importorskip("pyarrow")
    table = pd.DataFrame(FEATURES).add_prefix("f").assign(label=1.0)
    if ids == "range index":
        table = table.rename_axis("sku")
    else:
        table = (
            table.assign(image_id=IDS) if ids == "image_id" else table.set_index(pd.Index(IDS, name="sku"))
        )
    table.to_parquet(tmp_path / "image.parquet")
    table.iloc[::-1].to_parquet(tmp_path / "text.parquet")
    features = read_items(image=tmp_path / "image.parquet", text=tmp_path / "text.parquet").features
    for values in features.values():  # The label column is not a feature.
        np.testing.assert_array_equal(values, FEATURES)


def test_globs_with_different_missing_shards_are_rejected(tmp_path):
    for name, numbers in (("image", (0, 1, 3)), ("text", (0, 2, 3))):
        for number in numbers:
            np.save(tmp_path / f"{name}_{number}.npy", FEATURES)
    image, text = tmp_path / "image_*.npy", tmp_path / "text_*.npy"
    with pytest.raises(InputError, match=r"image_1\.npy .* would be paired with .*text_2\.npy"):
        read_items(image=image, text=text)
    assert len(read_items(image=image, text=f"{text}:join=no").features["text"]) == 3 * len(FEATURES)

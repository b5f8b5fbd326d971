"""A random dataset, written in any layout, format, orientation, type and label format, reads back equal."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from oscmfh import load_dataset
from oscmfh.data.dataset import split_query_rows
from tests.io.writers import SUFFIXES, assert_pairs_equal, write_arrays

SPLIT_LAYOUTS = {
    "tr-te": {"train": "I_tr T_tr L_tr", "query": "I_te T_te L_te"},
    "tr-te-db": {"train": "I_tr T_tr L_tr", "query": "I_te T_te L_te", "database": "I_db T_db L_db"},
    "train-test": {"train": "XTrain YTrain LTrain", "query": "XTest YTest LTest"},
    "database-test": {"train": "XDatabase YDatabase databaseL", "query": "XTest YTest testL"},
}
UNSPLIT_LAYOUTS = {
    "all": "XAll YAll LAll",
    "one-a-file": "XAll YAll LAll",
    "feat": "image_feat text_feat labels",
}
CASES = [
    (layout, file_format)
    for layout in [*SPLIT_LAYOUTS, *UNSPLIT_LAYOUTS, "struct", "cell"]
    for file_format in SUFFIXES
    if layout != "cell" or file_format.startswith("v")
]
LABEL_FORMATS = {
    "ids from 0": lambda matrix: matrix.argmax(axis=1),
    "ids from 1 with gaps": lambda matrix: 1.0 + 3 * matrix.argmax(axis=1)[:, None],
    "0/1": lambda matrix: matrix,
    "±1": lambda matrix: 2.0 * matrix - 1,
    "logical": lambda matrix: matrix.astype(bool),
    "sparse": lambda matrix: sparse.csr_array(matrix.astype(float)),
}
TYPES = ["float64", "float32", "float16", "uint8", "int16", "int64", "sparse"]


@pytest.mark.parametrize(("layout", "file_format"), CASES)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    features_first=st.booleans(),
    dtype=st.sampled_from(TYPES),
    label_format=st.sampled_from(list(LABEL_FORMATS)),
    case=st.sampled_from([str, str.lower, str.upper]),
    block_bytes=st.sampled_from([500, 1 << 22]),
)
def test_dataset_round_trips(
    tmp_path_factory,
    monkeypatch,
    layout,
    file_format,
    seed,
    features_first,
    dtype,
    label_format,
    case,
    block_bytes,
):
    monkeypatch.setattr("oscmfh.io.formats.lazy_array.BLOCK_BYTES", block_bytes)
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(41, 60))
    image = rng.integers(0, 256, (row_count, rng.integers(5, 20))).astype(float)
    text = rng.integers(1, 256, (row_count, 40)) * (
        rng.random((row_count, 40)) < rng.choice([0.02, 0.1, 0.6])
    )
    labels = np.eye(4, dtype=np.uint8)[rng.permutation(row_count) % 4]
    if not label_format.startswith("ids"):
        labels |= rng.random(labels.shape) < 0.3

    def make_arrays(indices):
        def cast(values):
            return sparse.csr_array(values * 1.0) if dtype == "sparse" else values.astype(dtype)

        values = cast(image[indices]), cast(text[indices]), LABEL_FORMATS[label_format](labels[indices])
        return [value.T if features_first else value for value in values]

    order = rng.permutation(row_count)
    indices_by_split, query_count = {"train": order[:23], "query": order[23:32]}, None
    if layout in SPLIT_LAYOUTS:
        indices_by_split |= {"database": order[32:]} if "database" in SPLIT_LAYOUTS[layout] else {}
        content = {
            case(name): value
            for split, names in SPLIT_LAYOUTS[layout].items()
            for name, value in zip(names.split(), make_arrays(indices_by_split[split]), strict=True)
        }
    elif layout == "struct":
        indices_by_split["database"] = order[32:]
        fields = dict(zip(["image", "text", "label"], make_arrays(slice(None)), strict=True))
        fields |= {f"{split}Idx": indices + 1.0 for split, indices in indices_by_split.items()}
        content = {"data": {case(name): value for name, value in fields.items()}}
    else:
        query_count = 9
        indices_by_split["query"], indices_by_split["train"] = split_query_rows(row_count, query_count)
        *views, ids = arrays = make_arrays(slice(None))
        if layout == "cell":
            content = {case("X"): views, case("y"): ids}
        else:
            content = dict(zip(case(UNSPLIT_LAYOUTS[layout]).split(), arrays, strict=True))
    directory = tmp_path_factory.mktemp("data")
    if layout == "one-a-file":
        source = [
            write_arrays(directory, {name: value}, file_format, f"set-{name}")
            for name, value in content.items()
        ]
    else:
        source = write_arrays(directory, content, file_format)

    data = load_dataset(source, queries=query_count)

    assert len(data.parts) == len(indices_by_split)
    for pairs, indices in zip(data.parts, indices_by_split.values(), strict=True):
        assert_pairs_equal(pairs, image[indices], text[indices], labels[indices])
        assert pairs.image.dtype in (np.float32, np.float64)
        assert pairs.image.flags.c_contiguous
    density_rows = text[indices_by_split["train"]] if layout in SPLIT_LAYOUTS else text
    assert sparse.issparse(data.train.text) == (np.count_nonzero(density_rows) < 0.1 * density_rows.size)

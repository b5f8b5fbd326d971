"""The `Method` base class: input validation, feature conversion, modality masks and memory checks."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from oscmfh import InputError, load_method, make_method, save_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.features import to_dense
from oscmfh.methods.base import About, Basis, Method
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.utils import memory
from tests.support import make_small_dataset

DATA = make_small_dataset()
CHUNKS = [DATA.train.take(slice(start, start + 60)) for start in range(0, 240, 60)]


def fit_chunks(method, chunks):
    for pairs in chunks:
        method.partial_fit(pairs.image, pairs.text, pairs.labels)
    return method


def compute_codes(method):
    return np.vstack([method.encode(DATA.queries.text, "text"), method.database_codes()])


class Recorder(Method):
    """Records the type and dtype of every input matrix, and then overwrites the dense ones."""

    about = About("Recorder", "A test", Basis.OWN)

    def _start(self, chunk):
        self.input_types = set()

    def _learn(self, chunk):
        for view in chunk.views:
            self.record_input(view.rows)

    def record_input(self, rows):
        self.input_types.add((type(rows).__name__, rows.dtype.name))
        if not self.takes_sparse:
            rows[:] = 0
        return np.ones((rows.shape[0], self.bits))

    def _hash_functions(self):
        return [self.record_input, self.record_input]

    def _database_codes(self, modality):
        raise NotImplementedError


class SparseRecorder(Recorder):
    takes_sparse = True


@pytest.mark.parametrize(
    ("cls", "input_types"),
    [
        (Recorder, {("ndarray", "float64")}),
        (SparseRecorder, {("ndarray", "float32"), ("csr_array", "float64")}),
    ],
)
def test_features_are_dense_float64_copies_by_default(cls, input_types):
    pairs, method, features = make_small_dataset(rows=2100).train, cls(), np.ones((3, 12))
    method.learn(Chunk(pairs))
    for rows in (slice(3), slice(None)):
        method.encode(pairs.image[rows], "image")
        method.encode_items(pairs.text[rows], "text")
    assert method.input_types == input_types
    method.encode(features, "image")
    assert features.all()


@pytest.mark.parametrize("convert", [np.ndarray.tolist, pd.DataFrame, sparse.coo_matrix, np.asfortranarray])
def test_array_types_give_equal_codes(convert):
    method = make_method("oash")
    for pairs in CHUNKS:
        method.partial_fit(*(convert(to_dense(matrix)) for matrix in (pairs.image, pairs.text, pairs.labels)))
    assert_array_equal(compute_codes(method), compute_codes(fit_chunks(make_method("oash"), CHUNKS)))
    assert method.encode(np.zeros((0, 12)), "image").shape == (0, 4)


def test_invalid_input_raises_and_preserves_state():
    method, pairs = make_method("oash"), CHUNKS[1]
    with pytest.raises(InputError, match="not trained yet"):
        method.encode(pairs.image, "image")
    fit_chunks(method, CHUNKS[:1])
    invalid_image = pairs.image.copy()
    invalid_image[4, 2] = np.nan
    for arguments, message in [
        ((invalid_image, pairs.text, pairs.labels), "NaN in row 5"),
        ((pairs.image[:, 1:], pairs.text, pairs.labels), "11 features"),
        ((pairs.image[1:], pairs.text, pairs.labels), "59 image rows"),
        ((pairs.image, pairs.text, pairs.labels[:, 1:]), "4 columns"),
        ((pairs.image, pairs.text, ["cat"] * 60), "same form"),
    ]:
        with pytest.raises(InputError, match=message):
            method.partial_fit(*arguments)
    assert_array_equal(
        compute_codes(fit_chunks(method, CHUNKS[1:])), compute_codes(fit_chunks(make_method("oash"), CHUNKS))
    )


@pytest.mark.parametrize("name", ["oash", "cmfh"])
def test_insufficient_memory_raises_and_preserves_state(name, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 4 * 10**9)
    method = make_method(name)
    with pytest.raises(InputError, match=r"on 20,000 image features and 3 text features needs \d+\.\d GB"):
        method.partial_fit(np.ones((2, 20_000)), np.ones((2, 3)), ["cat", "dog"])
    assert fit_chunks(method, CHUNKS).classes_.names == list(range(5))


def test_oversized_dense_copy_is_rejected(monkeypatch):
    method = Recorder().partial_fit(np.ones((1, 2)), np.ones((1, 20_000)), [0])
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**8)
    with pytest.raises(InputError, match="a dense copy of 1,000 rows"):
        method.partial_fit(np.ones((1000, 2)), sparse.eye_array(1000, 20_000), [1] * 1000)
    assert method.classes_.names == [0]


def test_oscmfh_rejects_20000_features_before_allocation(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 8 * 10**9)
    with pytest.raises(InputError, match=r"OSCMFH on .* 20,000 text features needs 9\.6 GB"):
        make_method("oscmfh").fit(np.ones((2, 3)), sparse.eye_array(2, 20_000), [0, 1])


def test_nan_hash_values_raise():
    method = fit_chunks(make_method("oash"), CHUNKS)
    method.hash_functions()[1].weights[0, 3] = np.nan
    with pytest.raises(FloatingPointError, match="OASH's text hash function returned NaN"):
        method.encode(np.ones(60), "text")


def test_data_frames_are_joined_by_id_and_heading(tmp_path):
    first, second = (
        [
            pd.DataFrame(to_dense(matrix)).add_prefix("f").rename(index=str)
            for matrix in (pairs.image, pairs.text)
        ]
        for pairs in CHUNKS[:2]
    )
    first_labels, second_labels = (pd.DataFrame(pairs.labels).rename(index=str) for pairs in CHUNKS[:2])
    method = make_method("oash").partial_fit(first[0], first[1][::-1], first_labels[::-1])
    save_method(method, tmp_path / "method.h5")
    method = load_method(tmp_path / "method.h5")
    method.partial_fit(second[0].iloc[:, ::-1], second[1], second_labels)
    expected = fit_chunks(make_method("oash"), CHUNKS[:2])
    assert_array_equal(compute_codes(method), compute_codes(expected))
    assert_array_equal(method.encode(first[0].iloc[:, ::-1], "image"), expected.encode(first[0], "image"))


def test_merge_keeps_and_checks_headings():
    pairs = CHUNKS[0]
    image = pd.DataFrame(to_dense(pairs.image)).add_prefix("f")
    model, reordered = (
        make_method("mesh", kernel=False).fit(frame, pairs.text, pairs.labels)
        for frame in (image, image.iloc[:, ::-1])
    )
    shard = model.shard().partial_fit(image.iloc[:, ::-1], pairs.text, pairs.labels)
    for other in (shard, make_method("mesh", kernel=False).merge(model)):
        assert_array_equal(other.encode(image.iloc[:, ::-1], "image"), model.encode(image, "image"))
    with pytest.raises(InputError, match="image columns in different orders"):
        model.merge(reordered)


def test_headings_come_from_first_data_frame():
    pairs = CHUNKS[1]
    image = pd.DataFrame(to_dense(pairs.image)).add_prefix("f")
    method = fit_chunks(make_method("oash"), CHUNKS[:1]).partial_fit(image, pairs.text, pairs.labels)
    assert_array_equal(method.encode(image.iloc[:, ::-1], "image"), method.encode(pairs.image, "image"))


@pytest.mark.parametrize("name", ["oash", "cmfh"])
def test_incomplete_rows_are_rejected_unless_declared(name):
    method, pairs, has_text = make_method(name), CHUNKS[0], np.arange(60) >= 3
    with pytest.raises(InputError, match=r"requires both modalities .* False in 3 rows"):
        method.partial_fit(pairs.image, pairs.text, pairs.labels, has_text=has_text)
    with pytest.raises(InputError, match="requires both modalities"):
        method.learn(Chunk(dataclasses.replace(pairs, has_text=has_text)))
    assert (method.rounds_, method.classes_.names) == (0, [])
    assert method.fit(pairs.image, pairs.text, pairs.labels, has_text=[True] * 60).rounds_ == 1


class BatchMaskRecorder(BatchMethod):
    about = About("BatchMaskRecorder", "A test", Basis.OWN)
    accepts_incomplete_rows = True

    def _train(self, chunk, rng):
        self.masks = chunk.masks
        return Trained([], [])


def test_masks_reach_batch_method_after_save_and_load(tmp_path):
    method, pairs, has_image = fit_chunks(BatchMaskRecorder(), CHUNKS[:1]), CHUNKS[1], np.arange(60) % 2 == 0
    method.partial_fit(pairs.image, pairs.text, pairs.labels, has_image=has_image.tolist())
    save_method(fit_chunks(method, CHUNKS[2:3]), tmp_path / "method.h5")
    method = load_method(tmp_path / "method.h5", BatchMaskRecorder)
    method.hash_functions()
    assert_array_equal(method.masks, [np.r_[np.ones(60), has_image, np.ones(60)], np.ones(180)])

"""Format 2: declared keys, separate caches, migrations, and loading without code execution."""

import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal, assert_equal

from oscmfh import InputError, load_method, make_method, save_method
from oscmfh.methods.state import Schema, State
from oscmfh.persistence import saving
from oscmfh.persistence.migrations import MIGRATIONS
from oscmfh.persistence.stored import Stored
from tests.methods.examples import get_tutorial_source
from tests.support import fit_stream, make_small_dataset

DATA = make_small_dataset()


def train_method(name):
    method = fit_stream(make_method(name, bits=16), DATA.train, 120)
    method.hash_functions()
    return method


def compute_codes(method):
    return np.vstack([method.encode(DATA.queries.text, "text"), method.database_codes()])


def read_tree(path, group="state"):
    with h5py.File(path) as file:
        return json.loads(file[f"{group}/tree"][()].tobytes())


def edit_tree(path, group, old, new):
    with h5py.File(path, "r+") as file:
        text = file[f"{group}/tree"][()].tobytes().decode()
        assert old in text
        del file[f"{group}/tree"]
        file[f"{group}/tree"] = np.frombuffer(text.replace(old, new).encode(), np.uint8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "method.h5"


def test_file_is_readable_with_h5py(path):
    save_method(train_method("oash"), path)
    method = read_tree(path)["method"]
    assert (method["kind"], method["version"], method["keys"]["rounds"]) == ("oash", 1, 2)
    with h5py.File(path) as file:
        assert file.attrs["version"] == 2
        labels = DATA.train.labels.astype(float)
        assert_array_equal(file["state/method.label_gram"][()].reshape(5, 5), labels.T @ labels)
        assert not [name for name in file["state"] if "hash_functions" in name]
        assert "method.hash_functions.0.weights" in file["cache"]


def delete_cache(path):
    with h5py.File(path, "r+") as file:
        del file["cache"]


def damage_cache(path):
    with h5py.File(path) as file:
        offset = file["cache/method.hash_functions.0.weights"].id.get_chunk_info(0).byte_offset
    stored = bytearray(path.read_bytes())
    stored[offset + 7] ^= 0x80
    path.write_bytes(stored)


def change_cache_version(path):
    edit_tree(path, "cache", '"version": 1', '"version": 99')


def rename_cache_key(path):
    edit_tree(path, "cache", '"weights":', '"coefficients":')


@pytest.mark.parametrize("invalidate", [delete_cache, damage_cache, change_cache_version, rename_cache_key])
@pytest.mark.parametrize("name", ["oash", "lcmfh"])
def test_invalid_cache_is_recomputed(path, name, invalidate):
    method = train_method(name)
    save_method(method, path)
    invalidate(path)
    assert_array_equal(compute_codes(load_method(path)), compute_codes(method))


def test_valid_cache_is_reused(path):
    method = train_method("oash")
    method.hash_functions()[1].weights[:] = 7
    save_method(method, path)
    assert (load_method(path).hash_functions()[1].weights == 7).all()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_load_while_file_is_open(path, mode):
    method = train_method("oash")
    save_method(method, path)
    with h5py.File(path, mode):
        assert_array_equal(compute_codes(load_method(path)), compute_codes(method))


def test_newer_schema_version_raises_version_error(path):
    save_method(train_method("oash"), path)
    edit_tree(path, "state", '"oash", "version": 1', '"oash", "version": 2')
    with pytest.raises(InputError, match=r"method\.h5: the file contains version 2 of oash"):
        load_method(path)


def test_io_error_is_not_reported_as_damage(path, monkeypatch):
    class FailingStream(io.BytesIO):
        def readinto(self, buffer):
            raise OSError(errno.EIO, "Input/output error")

    save_method(train_method("oash"), path)
    data = path.read_bytes()
    monkeypatch.setattr(Path, "open", lambda path, mode: FailingStream(data))
    with pytest.raises(OSError, match="Input/output error"):
        load_method(path)


class Accumulator(State):
    saved_as = Schema("test.accumulator", {"mean": "_mean"}, version=3)


def test_migrations_are_chained(path, monkeypatch):
    saving.write_saved_file(
        path, "method", make_method("oash"), Stored("test.accumulator", 1, {"values": [1, 2, 6]})
    )
    steps = {
        1: lambda old: Stored("test.accumulator", 2, {"sum": sum(old.state["values"]), "count": 3}),
        2: lambda old: Stored("test.accumulator", 3, {"mean": old.state["sum"] / old.state["count"]}),
    }
    for version, step in steps.items():
        monkeypatch.setitem(MIGRATIONS, ("test.accumulator", version), step)
    assert vars(saving.read_saved_file(path, "method")[1]) == {"_mean": 3}


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"_mean": 1, "_count": 2}, "does not declare _count"), ({"_mean": [{1}]}, r"extras\.mean\.0 is a set")],
)
def test_unserializable_state_raises_and_writes_no_file(path, attributes, message):
    accumulator = Accumulator()
    vars(accumulator).update(attributes)
    with pytest.raises(TypeError, match=message):
        saving.write_saved_file(path, "method", make_method("oash"), accumulator)
    assert not list(path.parent.iterdir())


KEYS = st.integers() | st.text(max_size=3) | st.sampled_from(["tree", "a/b", ".", "0", "a.0", "a"])
LEAVES = st.none() | st.booleans() | st.floats() | KEYS
ARRAYS = arrays.arrays(
    st.sampled_from(["?", "u1", "i8", "f2", "f8"]), arrays.array_shapes(min_dims=0, min_side=0)
)
VALUES = st.recursive(
    LEAVES | ARRAYS | ARRAYS.map(np.transpose),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(VALUES)
def test_supported_values_round_trip(tmp_path_factory, value):
    path, shared = tmp_path_factory.getbasetemp() / "values.h5", np.ones(2)
    saving.write_saved_file(path, "method", make_method("oash"), [value, shared, shared])
    loaded, first, second = saving.read_saved_file(path, "method")[1]
    assert_equal(loaded, value)
    assert type(loaded) is type(value)
    assert first is second


def run_python(code, directory, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, cwd=directory, env=os.environ | environment, capture_output=True, text=True
    )


def test_load_does_not_execute_user_file(path, tmp_path):
    source = tmp_path / "codewords.py"
    source.write_text(get_tutorial_source() + "\nprint('the file ran')\n")
    method = train_method(f"{source}:CodeWords")
    save_method(method, path)
    edit_tree(path, "state", '"name": null', f'"name": {json.dumps(f"{source}:CodeWords")}')
    assert_array_equal(compute_codes(load_method(path, type(method))), compute_codes(method))

    without_import = run_python("import oscmfh; oscmfh.load_method('method.h5')", tmp_path)
    assert "codewords.CodeWords, which is not defined" in without_import.stderr
    assert not without_import.stdout
    with_import = run_python(
        "import oscmfh, codewords; print(oscmfh.load_method('method.h5').rounds_)", tmp_path
    )
    assert with_import.stdout == "the file ran\n2\n"


def test_load_rejects_mismatched_class(path):
    save_method(train_method("oash"), path)
    with pytest.raises(InputError, match="contains OASH, not OLSH"):
        load_method(path, type(make_method("olsh")))

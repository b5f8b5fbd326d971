"""Valid files on which a library fails: each is read, or rejected with the actual cause."""

import errno
import os
import struct
import subprocess
import sys
import zlib

import h5py
import numpy as np
import pytest
from scipy import io, sparse

from oscmfh import InputError, load_dataset
from oscmfh.io.loading import read_items
from tests.io.writers import make_random_arrays, write_arrays

IMAGE, TEXT, IDS = make_random_arrays().values()


def encode_element(data_type, content):
    """Return a data element of MathWorks' "MAT-File Format"."""
    return struct.pack("<II", data_type, len(content)) + content + b"\0" * (-len(content) % 8)


def encode_variable(matlab_class, *elements):
    return encode_element(14, encode_element(6, struct.pack("<II", matlab_class, 0)) + b"".join(elements))


def encode_matlab_object(name):
    numbers = encode_variable(
        13, encode_element(5, struct.pack("<ii", 1, 1)), encode_element(1, b""), encode_element(6, b"\0" * 4)
    )
    return encode_variable(
        17, encode_element(1, name), encode_element(1, b"MCOS"), encode_element(1, b"string"), numbers
    )


def encode_emoji(name):
    """Return a string that has two characters in MATLAB and one in scipy."""
    return encode_variable(
        4,
        encode_element(5, struct.pack("<ii", 1, 2)),
        encode_element(1, name),
        encode_element(17, "🙂".encode("utf-16-le")),
    )


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("encode", "cause"), [(encode_matlab_object, "MATLAB objects"), (encode_emoji, "cannot be read")]
)
def test_unused_unreadable_variable_is_ignored(tmp_path, encode, cause, compressed):
    path = write_arrays(tmp_path, make_random_arrays(), "v5")
    expected, content, extra = load_dataset(path), path.read_bytes(), encode(b"remarks")
    if compressed:
        extra = struct.pack("<II", 15, len(zlib.compress(extra))) + zlib.compress(extra)
    path.write_bytes(content[:128] + extra + content[128:])
    assert load_dataset(path).content_hash == expected.content_hash
    with pytest.raises(InputError, match=f"remarks .*{cause}"):
        load_dataset(path, keys={"labels": "remarks"})


def test_matlab_version_4_is_read(tmp_path):
    io.savemat(tmp_path / "old.mat", make_random_arrays(), format="4")
    np.testing.assert_array_equal(
        read_items(image=tmp_path / "old.mat", row_count=30).features["image"], IMAGE
    )


def test_logical_sparse_matrix_uses_sparse_memory_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr("oscmfh.utils.memory.get_available_memory", lambda: 10**7)
    tags = sparse.eye_array(20_000, 5_000, dtype=bool, format="csc")
    assert read_items(text=write_arrays(tmp_path, {"tags": tags}, "v5")).features["text"].nnz == 5_000


@pytest.mark.parametrize("size", [512, 1024, 8192])
def test_hdf5_user_block_is_skipped(tmp_path, size):
    with h5py.File(tmp_path / "data.h5", "w", userblock_size=size) as file:
        file.update(make_random_arrays())
    with (tmp_path / "data.h5").open("r+b") as file:
        file.write(b"<?xml version='1.0'?>")
    assert len(load_dataset(tmp_path / "data.h5").train) == 27


def test_missing_hdf5_filter_is_named(tmp_path):
    path = write_arrays(tmp_path, make_random_arrays(), "hdf5")
    with h5py.File(path, "r+") as file:
        options = {"chunks": (30, 4), "compression": 32015, "allow_unknown_filter": True}
        file.create_dataset("compressed_text", (30, 4), "f8", **options).id.write_direct_chunk(
            (0, 0), b"bytes"
        )
    assert len(load_dataset(path).train) == 27
    with pytest.raises(
        InputError, match=r"compressed_text is compressed with HDF5 filter 32015.*not installed"
    ):
        load_dataset(path, keys={"text": "compressed_text"})


def test_virtual_dataset_with_missing_source_is_rejected(tmp_path):
    source = write_arrays(tmp_path, {"values": TEXT}, "hdf5", "source")
    path = write_arrays(tmp_path, {"image": IMAGE, "labels": IDS}, "hdf5")
    layout = h5py.VirtualLayout(TEXT.shape, TEXT.dtype)
    layout[:] = h5py.VirtualSource(source.name, "values", TEXT.shape)
    with h5py.File(path, "r+") as file:
        file.create_virtual_dataset("text", layout)
    np.testing.assert_array_equal(read_items(text=path).features["text"], TEXT)
    for break_source in (lambda: write_arrays(tmp_path, {"other": TEXT}, "hdf5", "source"), source.unlink):
        break_source()
        with pytest.raises(InputError, match=r"source\.h5:values, which is missing"):
            load_dataset(path)
    command = subprocess.run(
        [sys.executable, "-m", "oscmfh", "inspect", path], capture_output=True, check=False
    )
    assert command.returncode == 2


def test_invalid_sparse_group_is_ignored(tmp_path):
    invalid_group = {"data": {"a": IDS}, "indices": {"a": IDS}, "indptr": {"a": IDS}}
    assert (
        len(
            load_dataset(
                write_arrays(tmp_path, make_random_arrays() | {"invalid_group": invalid_group}, "hdf5")
            ).train
        )
        == 27
    )


def test_write_locked_file_is_not_reported_as_damaged(tmp_path):
    path = write_arrays(tmp_path, make_random_arrays(), "hdf5")
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", script, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(InputError, match="open for writing in another program"):
            load_dataset(path)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_hdf5_is_read_where_flock_is_unsupported(tmp_path, monkeypatch, code):
    path = write_arrays(tmp_path, make_random_arrays(), "hdf5")
    expected, open_file = load_dataset(path).content_hash, h5py.File.__init__

    def open_without_flock(file, name, *arguments, **options):
        if isinstance(name, str | os.PathLike) and options.get("locking") is not False:
            raise OSError(code, "Unable to synchronously open file (unable to lock file)")
        open_file(file, name, *arguments, **options)

    monkeypatch.setattr(h5py.File, "__init__", open_without_flock)
    assert load_dataset(path).content_hash == expected


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")
def test_npy_beyond_memory_limit_is_not_reported_as_damaged(tmp_path):
    # A sparse file. A column-major array is mapped whole.
    np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.float32, (250_000, 1_000), fortran_order=True)
    script = (
        "import psutil, resource, sys; from oscmfh.io.loading import read_items;"
        "limit = psutil.Process().memory_info().vms + 2**28;"
        "resource.setrlimit(resource.RLIMIT_AS, (limit, limit)); read_items(image=sys.argv[1])"
    )
    command = [sys.executable, "-c", script, tmp_path / "large.npy"]
    message = subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()[-1]
    assert "large.npy does not fit in memory" in message


def test_operating_system_error_is_not_reported_as_damaged(tmp_path, monkeypatch):
    def raise_stale_handle(*arguments, **options):
        raise OSError(errno.ESTALE, "")

    np.save(tmp_path / "image.npy", IMAGE)
    monkeypatch.setattr("mmap.mmap", raise_stale_handle)
    with pytest.raises(InputError, match=f"operating system error: {os.strerror(errno.ESTALE)}$"):
        read_items(image=tmp_path / "image.npy")


@pytest.mark.parametrize("file_format", ["v5", "v7.3", "hdf5", "npz", "npy"])
@pytest.mark.parametrize("axes", [0, 1, 2, (2, 3)])
def test_singleton_axes_are_removed(tmp_path, monkeypatch, file_format, axes):
    monkeypatch.setattr("oscmfh.io.formats.lazy_array.BLOCK_BYTES", 200)
    arrays = {"image": IMAGE, "text": TEXT.T, "labels": np.eye(3)[IDS]}
    expected = load_dataset(write_arrays(tmp_path, arrays, name="expected"))
    expanded = {name: np.expand_dims(values, axes) for name, values in arrays.items()}
    assert load_dataset(write_arrays(tmp_path, expanded, file_format)).content_hash == expected.content_hash

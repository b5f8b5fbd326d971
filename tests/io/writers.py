"""Writers of arrays in every format. A dict becomes a struct or a group, and a list a cell array."""

import h5py
import numpy as np
from scipy import io, sparse

from oscmfh.data.features import to_dense

SUFFIXES = {"v5": ".mat", "v7.3": ".mat", "hdf5": ".h5", "npz": ".npz", "npy": ""}


def write_arrays(directory, arrays, file_format="npz", name="data"):
    path = directory / f"{name}{SUFFIXES[file_format]}"
    {"v5": _write_v5, "v7.3": _write_v73, "hdf5": _write_hdf5, "npz": _write_npz, "npy": _write_npy}[
        file_format
    ](path, arrays)
    return path


def make_random_arrays(row_count=30, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "image": rng.random((row_count, 5)),
        "text": rng.random((row_count, 4)),
        "labels": np.arange(row_count) % 3,
    }


def assert_pairs_equal(pairs, image, text, labels):
    np.testing.assert_array_equal(to_dense(pairs.image), image)
    np.testing.assert_array_equal(to_dense(pairs.text), text)
    np.testing.assert_array_equal(pairs.labels, labels)


def list_classes_by_row(labels):
    names = labels.names or range(labels.shape[1])
    return [{names[column] for column in np.flatnonzero(row)} for row in labels.matrix]


def _write_v5(path, arrays):
    def convert(value):
        if isinstance(value, dict):
            return {name: convert(field) for name, field in value.items()}
        return np.fromiter(map(convert, value), dtype=object) if isinstance(value, list) else value

    io.savemat(path, convert(arrays), do_compression=True)


def _write_v73(path, arrays):
    def store(group, name, value):
        if isinstance(value, dict):
            node, matlab_class = group.create_group(name), "struct"
            for field in value:
                store(node, field, value[field])
        elif isinstance(value, list):
            refs = group.file.require_group("#refs#")
            elements = [store(refs, f"{name}{index}", item).ref for index, item in enumerate(value)]
            node, matlab_class = group.create_dataset(name, data=[elements], dtype=h5py.ref_dtype), "cell"
        elif sparse.issparse(value):
            node, matlab_class, value = group.create_group(name), "double", value.tocsc()
            node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
            node["jc"] = value.indptr.astype(np.uint64)
            if value.nnz:
                node["data"], node["ir"] = value.data, value.indices.astype(np.uint64)
        elif isinstance(value, str):
            units = np.frombuffer(value.encode("utf-16-le"), np.uint16)
            node, matlab_class = group.create_dataset(name, data=units[:, None]), "char"
        else:
            value = np.atleast_2d(value)
            names = {"bool": "logical", "float32": "single", "float64": "double"}
            matlab_class = names.get(value.dtype.name, value.dtype.name)
            values = value.astype(np.uint8) if value.dtype == bool else value
            node = group.create_dataset(name, data=values.T, compression="gzip")
        node.attrs["MATLAB_class"] = np.bytes_(matlab_class)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in arrays.items():
            store(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def _flatten(arrays, prefix=""):
    for name, value in arrays.items():
        yield from (
            _flatten(value, f"{prefix}{name}/") if isinstance(value, dict) else [(prefix + name, value)]
        )


def _write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, value in _flatten(arrays):
            if sparse.issparse(value):
                group = file.create_group(name)
                group.update(data=value.data, indices=value.indices, indptr=value.indptr)
                group.attrs.update(shape=value.shape, format=value.format)
            else:
                file[name] = value


def _write_npz(path, arrays):
    np.savez(path, **{name: to_dense(value) for name, value in _flatten(arrays)})


def _write_npy(path, arrays):
    path.mkdir()
    for name, value in _flatten(arrays):
        save = sparse.save_npz if sparse.issparse(value) else np.save
        save(path / (name.replace("/", ".") + (".npz" if sparse.issparse(value) else ".npy")), value)

"""HDF5 files, including MATLAB version 7.3, which stores dense arrays transposed."""

import atexit
import errno
import gc
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from scipy import sparse

from oscmfh.io.formats.lazy_array import (
    MAX_NAMED_ELEMENTS,
    LazyArray,
    defer_errors,
    get_type_name,
    to_item_vector,
    validate_sparse,
)
from oscmfh.io.formats.mapped_files import FileSegment, FileVersion
from oscmfh.utils.errors import InputError
from oscmfh.utils.memory import check_available_memory


def open_hdf5(path: Path) -> h5py.File:
    """Open `path` for reading, without a lock if its file system does not support `flock`."""
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
    return h5py.File(path, "r", locking=False)


def list_arrays(path: Path, stack: ExitStack) -> Iterator[LazyArray]:
    return _walk_node(path, "", stack.enter_context(open_hdf5(path)), ())


def _walk_node(path: Path, name: str, node: object, ancestors: tuple[object, ...]) -> Iterator[LazyArray]:
    if not isinstance(node, h5py.Group | h5py.Dataset) or node in ancestors:
        return  # A broken or circular link, or a named type.
    ancestors = (*ancestors, node)
    if isinstance(node, h5py.Dataset):
        yield _describe_dataset(path, name, node)
        if h5py.check_ref_dtype(node.dtype) and node.size <= MAX_NAMED_ELEMENTS:
            elements = _dereference_elements(node)
            if any(_get_attribute(element, "MATLAB_class") != "char" for element in elements):
                for index, element in enumerate(elements, 1):
                    yield from _walk_node(path, _format_element_name(name, node, index), element, ancestors)
    elif "MATLAB_sparse" in node.attrs:
        shape = (int(node.attrs["MATLAB_sparse"]), node["jc"].size - 1)
        load = partial(_load_sparse, node, sparse.csc_array, shape, "ir", "jc")
        yield LazyArray(path, name, shape, "sparse", load, is_matlab=True)
    elif all(member in node for member in ("data", "indices", "indptr")):
        yield _describe_sparse_group(path, name, node)
    else:
        for member in node:
            if not member.startswith("#"):  # MATLAB's internal groups for cell elements and objects.
                child = f"{name}.{member}" if name else member
                yield from defer_errors(path, child, _walk_node(path, child, node.get(member), ancestors))


def _format_element_name(name: str, node: h5py.Dataset, index: int) -> str:
    """Return `cell{2}` or `struct(2).field`. A struct array's fields are stored as cells without a class."""
    if _get_attribute(node.parent, "MATLAB_class") == "struct" and "MATLAB_class" not in node.attrs:
        struct, _, field = name.rpartition(".")
        return f"{struct}({index}).{field}"
    return f"{name}{{{index}}}"


def _describe_dataset(path: Path, name: str, node: h5py.Dataset) -> LazyArray:
    matlab_class, shape = _get_attribute(node, "MATLAB_class"), node.shape
    make_array = partial(LazyArray, path, name, is_matlab=bool(matlab_class))
    if shape is None or node.attrs.get("MATLAB_empty"):
        return make_array((0, 0), "float64", lambda: np.empty((0, 0)))
    if h5py.check_ref_dtype(node.dtype):
        return make_array((node.size,), "cell", partial(_load_matlab_value, node))
    if matlab_class == "char":
        return make_array(shape[-1:], "text", partial(_load_matlab_value, node))
    if h5py.check_string_dtype(node.dtype):
        return make_array(shape, "text", lambda: np.asarray(node.asstr("utf-8")[()], dtype=object))
    if h5py.check_vlen_dtype(node.dtype):
        return make_array((node.size,), "cell", lambda: to_item_vector(node[()].flat))
    type_name = "object" if "MATLAB_object_decode" in node.attrs else get_type_name(node.dtype)
    load = partial(_validate_dataset, node)
    make_array = partial(make_array, segment=_find_segment(node), list_files=partial(_list_files, node))
    if matlab_class:
        return make_array(shape[::-1], type_name, load, is_load_transposed=True)
    has_names = name == "labels" and "recipe" in node.file.attrs and "class_names" in node.file
    names = tuple(node.file["class_names"].asstr()) if has_names else ()
    return make_array(shape, type_name, load, class_names=names if shape[1:] == (len(names),) else ())


def _find_segment(node: h5py.Dataset) -> FileSegment | None:
    """Return the location of a numeric matrix that is stored contiguously, in a type that numpy shares."""
    if node.ndim < 2 or node.dtype.kind not in "biuf" or node.id.get_type() != h5py.h5t.py_create(node.dtype):
        return None
    if node.is_virtual or not node.id.get_storage_size() or (offset := node.id.get_offset()) is None:
        return None
    return FileSegment(FileVersion.from_path(Path(node.file.filename)), offset, node.shape, node.dtype)


def _list_files(node: h5py.Dataset) -> list[FileVersion]:
    """Return the files that hold the values of `node`: its own, external raw files, and virtual sources.

    Raises:
        InputError: If a source is missing, for which HDF5 silently returns zeros.
    """
    path = Path(node.file.filename)
    versions = [FileVersion.from_path(Path(name)) for name, *_ in [(path,), *(node.external or [])]]
    for source in node.virtual_sources() if node.is_virtual else []:
        name = path.absolute() if source.file_name == "." else Path(source.file_name)
        found = _list_source_files(path.parent / name, source.dset_name) or _list_source_files(
            name, source.dset_name
        )
        if not found:
            location = f"{path}:{node.name[1:]} is a view of {path.parent / name}:{source.dset_name}"
            raise InputError(f"{location}, which is missing; restore it")
        versions += found
    return versions


def _list_source_files(path: Path, name: str) -> list[FileVersion]:
    if not path.is_file():
        return []
    with open_hdf5(path) as file:
        return _list_files(_validate_dataset(file[name])) if name in file else []


def _validate_dataset(node: h5py.Dataset) -> h5py.Dataset:
    """Return `node`, after checking that its values exist and can be decoded."""
    location, properties = f"{node.file.filename}:{node.name[1:]}", node.id.get_create_plist()
    for filter_id, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(filter_id):
            raise InputError(
                f"{location} is compressed with HDF5 filter {filter_id} {name.decode(errors='replace')}, "
                "which is not installed; set HDF5_PLUGIN_PATH to its directory, or save the file with gzip"
            )
    if node.is_virtual:
        # HDF5 crashes at exit if a virtual dataset is still uncollected, as in an exception's traceback.
        atexit.register(gc.collect)
        _list_files(node)
    elif not node.id.get_storage_size():
        check_available_memory(node.nbytes, location)  # A few bytes can declare terabytes of zeros.
    return node


def _load_matlab_value(node: h5py.Dataset) -> np.ndarray:
    """Return a small MATLAB value: numbers, rows of characters, or a cell array of them."""
    if node.attrs.get("MATLAB_empty"):
        return np.empty(0)
    if h5py.check_ref_dtype(node.dtype):
        return to_item_vector(map(_load_matlab_value, _dereference_elements(node)))
    if _get_attribute(node, "MATLAB_class") == "char":
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le").rstrip() for row in node[()].T])
    return np.asarray(node[()])


def _dereference_elements(cell: h5py.Dataset) -> list[h5py.HLObject]:
    file = cell.file
    return [file[reference] for reference in np.ravel(cell[()])]


def _describe_sparse_group(path: Path, name: str, group: h5py.Group) -> LazyArray:
    """Return the scipy matrix whose components anndata, h5sparse or plain h5py wrote to `group`."""
    shapes = [group.attrs.get("shape"), group.attrs.get("h5sparse_shape"), group.get("shape")]
    shape = next((tuple(map(int, shape)) for shape in shapes if shape is not None), None)
    major_length = group["indptr"].size - 1
    if shape is None:
        shape = (major_length, int(group["indices"][()].max(initial=0)) + 1)
    encoding = "".join(_get_attribute(group, key) for key in ("format", "encoding-type", "h5sparse_format"))
    cls = sparse.csc_array if "csc" in encoding or major_length != shape[0] else sparse.csr_array
    return LazyArray(
        path, name, shape, "sparse", partial(_load_sparse, group, cls, shape, "indices", "indptr")
    )


def _load_sparse(
    group: h5py.Group, cls: type[sparse.sparray], shape: tuple[int, ...], indices_key: str, indptr_key: str
) -> sparse.sparray:
    if "data" not in group:  # MATLAB writes no values for a matrix of zeros.
        return cls(shape)
    value_count = group["data"].size
    check_available_memory(2 * 16 * value_count, f"{group.file.filename}:{group.name[1:]}")
    index_dtype = sparse.get_index_dtype(maxval=max(value_count, *shape))
    dtypes = {"data": np.float64, indices_key: index_dtype, indptr_key: index_dtype}
    buffers = (_validate_dataset(group[key])[()].astype(dtype, copy=False) for key, dtype in dtypes.items())
    return validate_sparse(cls(tuple(buffers), shape=shape))


def _get_attribute(node: h5py.HLObject, name: str) -> str:
    value = node.attrs.get(name, "")
    return value.decode() if isinstance(value, bytes) else str(value)

"""Encoding of serialised data as JSON trees and named arrays, as specified in docs/formats.md."""

import json
from typing import Any

import h5py
import numpy as np
from scipy import sparse

from oscmfh.persistence.stored import Stored


class TreeWriter:
    """Encodes `root` into `datasets`, by HDF5 path: the state under `state/`, the caches under `cache/`."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.datasets: dict[str, np.ndarray] = {}
        self._paths_by_id: dict[int, tuple[Any, str]] = {}
        self._cache_owners: list[tuple[str, Stored]] = []
        self._add_tree("state", {key: self._encode(value, f"state/{key}") for key, value in root.items()})
        caches = {}
        # The list grows during iteration if a cached object itself has a cache.
        for path, owner in self._cache_owners:
            caches[path] = self._encode_keys(owner.cache, f"cache/{path.partition('/')[2]}")
        self._add_tree("cache", caches)

    def _add_tree(self, group: str, tree: Any) -> None:
        self.datasets[f"{group}/tree"] = np.frombuffer(json.dumps(tree).encode(), np.uint8)

    def _encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            items = [self._encode(item, f"{path}.{index}") for index, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        if isinstance(value, dict):
            return {
                "dict": [self._encode_entry(*entry, index, path) for index, entry in enumerate(value.items())]
            }
        # An object with several references is stored once, which preserves its identity on loading.
        if id(value) in self._paths_by_id:
            return {"same": self._paths_by_id[id(value)][1]}
        self._paths_by_id[id(value)] = value, path
        return {"at": path, **self._encode_object(value, path)}

    def _encode_entry(self, key: Any, value: Any, index: int, path: str) -> list[Any]:
        name = key if isinstance(key, str) and key.isidentifier() else index
        return [self._encode(key, f"{path}.{index}-key"), self._encode(value, f"{path}.{name}")]

    def _encode_keys(self, values: dict[str, Any], path: str) -> dict[str, Any]:
        return {key: self._encode(value, f"{path}.{key}") for key, value in values.items()}

    def _encode_object(self, value: Any, path: str) -> dict[str, Any]:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            # The memory order is preserved because BLAS rounding depends on it.
            is_fortran_order = value.flags.f_contiguous and not value.flags.c_contiguous
            self.datasets[path] = value.ravel("F" if is_fortran_order else "C")
            return {"array": value.shape, "order": "F" if is_fortran_order else "C"}
        if isinstance(value, sparse.csr_array):
            buffers = value.data, value.indices, value.indptr
            return {"csr": self._encode(buffers, path), "shape": value.shape}
        if isinstance(value, np.random.Generator) and isinstance(value.bit_generator, np.random.PCG64):
            return {"rng": value.bit_generator.state}
        if isinstance(value, Stored):
            if value.cache:
                self._cache_owners.append((path, value))
            return {
                "kind": value.kind,
                "version": value.version,
                "keys": self._encode_keys(value.state, path),
                "attributes": self._encode_keys(value.attributes, f"{path}.attributes"),
            }
        raise TypeError(
            f"{path.partition('/')[2]} is a {type(value).__name__}, which cannot be saved; use numbers, "
            "strings, numpy arrays, lists, tuples, dicts and State objects"
        )


class TreeReader:
    """Decodes the trees of a file into containers, arrays and `Stored` objects."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._objects: dict[str, Any] = {}

    def read_tree(self, dataset: str) -> dict[str, Any]:
        """Decode the JSON tree in `dataset`, including the arrays that it references."""
        return self._decode_keys(self._load_json(dataset))

    def read_caches(self) -> None:
        """Attach the caches to the objects read so far. If decoding fails, no cache is attached."""
        caches = {path: self._decode_keys(keys) for path, keys in self._load_json("cache/tree").items()}
        for path, cache in caches.items():
            self._objects[path].cache = cache

    def _load_json(self, dataset: str) -> dict[str, Any]:
        tree: dict[str, Any] = json.loads(self._file[dataset][()].tobytes())
        return tree

    def _decode_keys(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {key: self._decode(node) for key, node in nodes.items()}

    def _decode(self, node: Any) -> Any:
        match node:
            case {"list": items}:
                return [self._decode(item) for item in items]
            case {"tuple": items}:
                return tuple(self._decode(item) for item in items)
            case {"dict": entries}:
                return {self._decode(key): self._decode(item) for key, item in entries}
            case {"same": path}:
                return self._objects[path]
            case {"at": path}:
                self._objects[path] = self._decode_object(node, path)
                return self._objects[path]
        return node

    def _decode_object(self, node: dict[str, Any], path: str) -> Any:
        match node:
            case {"array": shape, "order": order}:
                return self._file[path][()].reshape(shape, order=order)
            case {"csr": buffers, "shape": shape}:
                matrix = sparse.csr_array(self._decode(buffers), shape=tuple(shape))
                matrix.check_format()
                return matrix
            case {"rng": state}:
                rng = np.random.default_rng(0)
                rng.bit_generator.state = state
                return rng
        state, attributes = self._decode_keys(node["keys"]), self._decode_keys(node["attributes"])
        return Stored(node["kind"], node["version"], state, attributes=attributes)

"""Reading a format-1 file into the root structure of format 2, to which `MIGRATIONS` then applies."""

from typing import Any

import h5py

from oscmfh.persistence.stored import Stored
from oscmfh.persistence.tree import TreeReader

_METHOD_ATTRIBUTES = {
    "classes": "classes_",
    "widths": "widths_",
    "rounds": "rounds_",
    "objective": "objective_",
    "generator": "_rng",
}


class _Format1Reader(TreeReader):
    """Format 1 identified objects by number instead of path, and stored them without schemas."""

    def _decode(self, node: Any) -> Any:
        match node:
            case {"number": object_id}:
                node = node | {"at": str(object_id)}
            case {"same": object_id}:
                node = {"same": str(object_id)}
        return super()._decode(node)

    def _decode_object(self, node: dict[str, Any], path: str) -> Any:
        if "state" in node:
            return Stored(node["state"], 0, attributes=self._decode(node["attributes"]))
        return super()._decode_object(node, path)


def read_root(file: h5py.File, content_type: str) -> dict[str, Any]:
    """Return the name, the method and the extras. An index's extras become one `Stored` object."""
    root = _Format1Reader(file).read_tree("tree")
    method, extras = _migrate_base_attributes(root["method"]), root["extras"]
    if content_type == "index":
        extras = Stored("oscmfh.Index", 0, state={"method": method}, attributes=extras)
    return {"name": root["name"], "method": method, "extras": extras}


def _migrate_base_attributes(old: Stored) -> Stored:
    """Move the attributes that `Method` defines to their format-2 keys."""
    attributes, names = dict(old.attributes), list(old.attributes)
    # Attributes are in order of assignment: the parameters, then `classes_`.
    parameters = {name: attributes.pop(name) for name in names[: names.index("classes_")]}
    state = {key: attributes.pop(name) for key, name in _METHOD_ATTRIBUTES.items()}
    cache = {"hash_functions": attributes.pop("_functions")}
    return Stored(old.kind, 0, {"parameters": parameters} | state, cache, attributes)

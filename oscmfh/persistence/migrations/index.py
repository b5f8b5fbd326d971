"""Migrations of the state that an index file stores in addition to its method."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from oscmfh.persistence.migrations.parts import migrate_label_sets
from oscmfh.persistence.stored import Migration, Stored

# The flags of format 2. Format 1 omitted an untrained item's modalities, which only sketches need.
_TRAINED_PAIR, _UNTRAINED = 7, 0


def _migrate_format_1(old: Stored) -> Stored:
    """Convert a format-1 index, whose `attributes` are the extras and whose `state` holds the method.

    The result has no sketches: they cannot be computed without the features, and new items with sketches
    would outrank the old items in every search.
    """
    extras, method = old.attributes, old.state["method"]
    # An item's source is its training row in the method, or negative for an untrained item.
    sources = extras["items"]["sources"]
    untrained_labels, score_classes, scores = extras["untrained"]
    items = {
        "ids": extras["items"]["ids"],
        "flags": np.where(sources >= 0, _TRAINED_PAIR, _UNTRAINED).astype(np.uint8),
        "photos": np.frombuffer(b"{}", np.uint8),
    }
    row_has_item = np.isin(np.arange(len(extras["fingerprints"])), sources)
    has_anchors = method.kind == "oscmfh.MESH" and bool(method.attributes["_sums"])
    # A MESH that was still collecting anchors stored all its rows, and its migration discards them.
    discarded_count = len(row_has_item) if method.kind == "oscmfh.MESH" and not has_anchors else 0
    model = {
        "method": method,
        "scaling": {"mode": "as-is"},
        "classes": extras["classes"],
        "rows_by_class": extras["taught"],
        "row_is_held": _wrap_rows(row_has_item),
        "old_fingerprints": np.where(row_has_item[:, None], extras["fingerprints"], 0)[
            : None if has_anchors else 0
        ],
    }
    names, model_names = extras["classes"].attributes["names"], method.state["classes"].attributes["names"]
    column_by_name = {name: column for column, name in enumerate(names)}
    columns = np.array([column_by_name[name] for name in model_names], np.int64)
    if len(columns):  # Format 1 indexed the scores by the method's columns.
        score_classes = columns[score_classes].astype(np.uint16)
    state = {
        "learner": Stored("index_learner", 1, model, attributes={"discarded_row_count": discarded_count}),
        "items": Stored("items", 1, items),
        "labels": _merge_labels(method, untrained_labels, sources, columns, len(names)),
        "widths": dict(enumerate(method.state["widths"])),
        "likeness": None,
        "kept_scores": Stored(
            "kept_scores", 1, {"classes": _wrap_rows(score_classes), "scores": _wrap_rows(scores)}
        ),
        "encoder": None,
    }
    return Stored("index", 1, state)


def _merge_labels(
    method: Stored, untrained: Stored, sources: np.ndarray, columns: np.ndarray, class_count: int
) -> Stored:
    """Merge the `untrained` labels with the method's, whose classes are the index's `columns`."""
    sets, set_indices = _convert_label_sets(untrained, np.arange(class_count), class_count)
    set_of_item = np.empty(len(sources), np.int64)
    set_of_item[sources < 0] = set_indices
    if (sources >= 0).any():
        trained_sets, set_indices = _convert_label_sets(method.attributes["_sets"], columns, class_count)
        set_of_item[sources >= 0] = sets.shape[0] + set_indices[sources[sources >= 0]].astype(np.int64)
        sets = sparse.vstack([sets, trained_sets], format="csr")
    # Delete unused and duplicate label sets.
    used, set_of_item = np.unique(set_of_item, return_inverse=True)
    rows = [tuple(row) for row in sets[used].tolil().rows]
    index_by_set: dict[tuple[int, ...], int] = {}
    renumbered = np.array([index_by_set.setdefault(row, len(index_by_set)) for row in rows], np.int64)
    distinct = sets[used[np.unique(renumbered, return_index=True)[1]]]
    return Stored("labelling", 1, {"sets": distinct, "set_of_row": renumbered[set_of_item]})


def _convert_label_sets(
    old: Stored, columns: np.ndarray, class_count: int
) -> tuple[sparse.csr_array, np.ndarray]:
    state = migrate_label_sets(old).state
    rows, old_columns = state["sets"].nonzero()
    ones = np.ones(len(rows), np.uint8), (rows, columns[old_columns])
    return sparse.csr_array(ones, shape=(len(state["sets"]), class_count)), state["set_of_row"]


def _wrap_rows(array: np.ndarray) -> Stored:
    return Stored("growing_rows", 1, {"rows": array})


def _add_headings(old: Stored) -> Stored:
    cache = old.cache | {"class_evidence": None, "label_change_counts": None}
    return replace(old, version=2, state=old.state | {"headings": {}}, cache=cache)


def _add_label_changes(old: Stored) -> Stored:
    shape = len(old.state["row_is_held"].state["rows"]), len(old.state["rows_by_class"])
    added = {"label_changes": sparse.csr_array(shape, dtype=np.int8), "is_refit_deferred": False}
    return replace(old, version=2, state=old.state | added)


def _add_vectors(old: Stored) -> Stored:
    return replace(old, version=2, state=old.state | {"vectors": None})


MIGRATIONS: dict[tuple[str, int], Migration] = {
    ("oscmfh.Index", 0): _migrate_format_1,
    ("index", 1): _add_headings,
    ("index_learner", 1): _add_label_changes,
    ("likeness", 1): _add_vectors,
}

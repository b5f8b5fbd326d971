"""Migrations from format 1 of the components that methods share."""

import numpy as np

from oscmfh.methods.arrays import stack_with_padding
from oscmfh.persistence.stored import Migration, Stored, make_rename_migration
from oscmfh.retrieval.codes import group_labels


def migrate_row_buffer(old: Stored) -> Stored:
    """Drop the unused capacity that some format-1 files store after the rows."""
    return Stored("growing_rows", 1, {"rows": old.attributes["_buffer"][: old.attributes["count"]]})


def migrate_label_sets(old: Stored) -> Stored:
    """Merge the pending labels, which format 1 stored separately, into the distinct label sets."""
    sets, pending = old.attributes["_matrix"], old.attributes["_waiting"]
    rows = migrate_row_buffer(old.attributes["_rows"]).state["rows"]
    if pending:
        stacked = stack_with_padding([sets, *pending])
        first_rows, set_indices = group_labels(stacked)
        sets, rows = stacked[first_rows], np.concatenate([rows, set_indices[len(sets) :].astype(rows.dtype)])
    return Stored("label_sets", 1, {"sets": sets, "set_of_row": rows})


MIGRATIONS: dict[tuple[str, int], Migration] = {
    ("oscmfh.Linear", 0): make_rename_migration("linear", {"weights": "weights", "offset": "offset"}),
    ("oscmfh.RunningMean", 0): make_rename_migration("running_mean", {"count": "count", "mean": "value"}),
    ("oscmfh.FrozenScale", 0): make_rename_migration("frozen_scale", {"mean": "mean", "spread": "spread"}),
    ("oscmfh.Classes", 0): make_rename_migration("classes", {"names": "names", "are_named": "are_named"}),
    ("oscmfh.Anchors", 0): make_rename_migration(
        "anchors",
        {"centre": "centre", "squared_lengths": "squared_lengths", "cross_weights": "_cross_weights"},
    ),
    ("oscmfh.GaussianFeatures", 0): make_rename_migration(
        "gaussian_features", {"anchors": "anchors", "sigma": "sigma"}
    ),
    ("oscmfh.Mapped", 0): make_rename_migration("mapped", {"feature_map": "feature_map", "linear": "linear"}),
    ("oscmfh.Regression", 0): make_rename_migration("regression", {"gram": "gram", "cross": "cross"}),
    ("oscmfh.UnitLength", 0): make_rename_migration("unit_length", {}),
    ("oscmfh.GrowingRows", 0): migrate_row_buffer,
    ("oscmfh.LabelSets", 0): migrate_label_sets,
}

"""Migrations from format 1 of the methods whose attributes only need renaming."""

from oscmfh.persistence.stored import Migration, make_rename_migration

MIGRATIONS: dict[tuple[str, int], Migration] = {
    ("oscmfh.OCMHSide", 0): make_rename_migration(
        "ocmh_side",
        {
            "weight": "theta",
            "scale": "scale",
            "regression": "sums",
            "basis": "u",
            "projection": "w",
            "transfer": "v",
        },
    ),
    ("oscmfh.OCMH", 0): make_rename_migration(
        "ocmh", {"sides": "_sides", "latent_gram": "_c", "latent_rows": "_h"}
    ),
    ("oscmfh.LatentHistory", 0): make_rename_migration(
        "ocmfh_history", {"mean": "mean", "rows": "_rows", "moves": "_moves"}
    ),
    ("oscmfh.OCMFH", 0): make_rename_migration(
        "ocmfh",
        {
            "weights": "_lambdas",
            "means": "_means",
            "regressions": "_regressions",
            "bases": "_u",
            "basis_grams": "_utu",
            "projections": "_p",
            "latent_gram": "_c",
            "latent_crosses": "_e",
            "history": "_h",
        },
    ),
    ("oscmfh.OLSHSums", 0): make_rename_migration(
        "olsh_sums", {"latent_by_label": "vy", "latent_gram": "vv", "code_by_latent": "bv", "code_gram": "bb"}
    ),
    ("oscmfh.OLSH", 0): make_rename_migration(
        "olsh",
        {
            "scales": "_scales",
            "regressions": "_regressions",
            "projections": "_w",
            "label_basis": "_c",
            "code_basis": "_p",
            "sums": "_sums",
            "class_counts": "_class_counts",
            "codes": "_codes",
        },
    ),
    ("oscmfh.OASH", 0): make_rename_migration(
        "oash",
        {
            "means": "_means",
            "regressions": "_regressions",
            "label_gram": "_ll",
            "label_by_code": "_lb",
            "class_codes": "_w",
            "label_sets": "_sets",
            "newest_codes": "_newest_codes",
        },
    ),
    ("oscmfh.FOMHSide", 0): make_rename_migration(
        "fomh_side",
        {
            "kernel": "kernel",
            "centre": "centre",
            "regression": "sums",
            "projection": "w",
            "error_share": "mu",
        },
    ),
    ("oscmfh.FOMH", 0): make_rename_migration(
        "fomh",
        {
            "sides": "_sides",
            "last_codes": "_b",
            "last_copies": "_z",
            "last_relaxed_codes": "_d",
            "last_multipliers": "_g",
            "codes": "_codes",
        },
    ),
    ("oscmfh.DOCH", 0): make_rename_migration(
        "doch",
        {
            "regressions": "_regressions",
            "code_gram": "_bb",
            "code_by_label": "_bl",
            "codes": "_codes",
            "label_sets": "_sets",
            "chunk_bounds": "_bounds",
        },
    ),
    ("oscmfh.LEMONSums", 0): make_rename_migration(
        "lemon_sums",
        {
            "latent_gram": "vv",
            "code_by_latent": "bv",
            "label_by_latent": "lv",
            "unit_label_by_code": "gb",
            "unit_label_by_latent": "gv",
        },
    ),
    ("oscmfh.LEMON", 0): make_rename_migration(
        "lemon", {"regressions": "_regressions", "sums": "_sums", "codes": "_codes"}
    ),
    ("oscmfh.Latent", 0): make_rename_migration(
        "oscmfh_representation",
        {
            "weights": "weights",
            "span": "span",
            "label_map": "z",
            "old_label_map": "old_z",
            "gram": "c",
            "crosses": "e",
            "bases": "u",
        },
    ),
    ("oscmfh.OSCMFH", 0): make_rename_migration(
        "oscmfh",
        {
            "representations": "_latents",
            "coupling": "_w",
            "coupling_cross": "_f",
            "means": "_means",
            "grams": "_grams",
            "class_sums": "_class_sums",
            "targets": "_targets",
            "energy": "_energy",
            "old_label_gram": "_old_label_gram",
            "last_label_gram": "_last_label_gram",
            "label_sets": "_sets",
            "runs": "_runs",
        },
    ),
    **{
        (f"oscmfh.{class_name}", 0): make_rename_migration(
            class_name.lower(), {"features": "_features", "labels": "_labels"}, cache={"codes": "_codes"}
        )
        for class_name in ("CMFH", "SCM", "FSH", "SDMFH", "GSFH", "LCMFH", "DSMFH")
    },
}

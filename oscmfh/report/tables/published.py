"""The tables of the papers, as published, for `oscmfh published`."""

import pandas as pd

from oscmfh.io.datasets.registry import DATASET_REGISTRY
from oscmfh.methods.registry import find_variant
from oscmfh.report.published import PAPER_TITLES, load_published_table
from oscmfh.report.tables.model import Table
from oscmfh.report.titles import DIRECTION_TITLES, format_list
from oscmfh.utils.errors import InputError, make_unknown_name_error

_POSTER = "poster"
_QUOTATION_NOTE = "These figures are quoted from the source, not measured here."
_NOTES_BY_TABLE = {
    "7": "The last two rows are printed as image→image and text→text; we take them for OSCMFH's two tasks.",
    _POSTER: "Its SCM and FSH rows on Wiki match image→image and text→text retrieval, not the tasks named.",
}


def select_published_values(names: list[str]) -> pd.DataFrame:
    """Return the published values of the tables and datasets in `names`, such as "3", "poster" or "wiki".

    If `names` has no table, all tables are selected, and likewise for datasets.
    """
    times = load_published_table("time").assign(method="oscmfh").astype({"chunk": "Int64"})
    values = pd.concat([load_published_table("map"), times], ignore_index=True)
    values = values.sort_values(["paper", "table"], ascending=[False, True], kind="stable")
    table_names, requested = _get_table_names(values), [name.lower() for name in names]
    known = [*table_names.unique(), *values.dataset.unique()]
    if unknown := [name for name in requested if name not in known]:
        raise make_unknown_name_error("table or dataset", unknown[0], known)
    for column in (table_names, values.dataset):
        if column.isin(requested).any():
            values = values[column.isin(requested)[values.index]]
    if values.empty:
        raise InputError(
            f"no published table matches all of {format_list(names)}; name only the table or the dataset"
        )
    return values


def build_published_tables(values: pd.DataFrame) -> list[Table]:
    """Build one table for each published table in the output of `select_published_values`."""
    return [_build_table(name, rows) for name, rows in values.groupby(_get_table_names(values), sort=False)]


def _get_table_names(values: pd.DataFrame) -> pd.Series:
    return values.table.astype(str).where(values.paper == "oscmfh", _POSTER)


def _build_table(name: str, values: pd.DataFrame) -> Table:
    if values.seconds.notna().any():
        quantity, section_header, row_header = "OSCMFH's training seconds", "Mode", "Chunk"
        values = values.assign(
            section=values["mode"], label=values.chunk.astype(str), text=values.seconds.astype(str)
        )
    else:
        quantity, section_header, row_header = "mAP" if name == _POSTER else "mAP@100", "Task", "Method"
        values = values.assign(
            section=values.direction.map(DIRECTION_TITLES),
            label=[find_variant(method).title for method in values.method],
            text=values["map"].map("{:.4f}".format),
        )
    columns = list(dict.fromkeys(zip(values.dataset, values.bits, strict=True)))
    texts = values.set_index(["section", "label", "dataset", "bits"])["text"].to_dict()
    sections = {
        section: [
            [label, *(texts.get((section, label, *column), "") for column in columns)]
            for label in rows.label.unique()
        ]
        for section, rows in values.groupby("section", sort=False)
    }
    datasets, first = [DATASET_REGISTRY[dataset].title for dataset, _ in columns], values.iloc[0]
    citation = f"Table {first.table} of {PAPER_TITLES[first.paper]}"
    return Table(
        f"{citation}, as printed: {quantity} on {format_list(datasets)}",
        [row_header, *(f"{bits} bits" for _, bits in columns)],
        list(sections.values()),
        [_QUOTATION_NOTE, _NOTES_BY_TABLE[name]] if name in _NOTES_BY_TABLE else [_QUOTATION_NOTE],
        list(sections),
        section_header,
        ["", *datasets] if len(set(datasets)) > 1 else [],
        name=f"published-{name}",
    )

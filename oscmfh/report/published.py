"""The scores and times that the papers report, and the conditions for showing them beside measured ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

import pandas as pd

from oscmfh.experiment.result_set import ResultSource
from oscmfh.experiment.specs import MethodSpec

PAPER_TITLES = {"oscmfh": "the OSCMFH paper (Shu et al., 2022)", "dsmfh": "the DSMFH poster (ICPR 2020)"}
TIME_TABLE_NUMBER = 6
_PAPER_BY_METRIC = {"map@100": "oscmfh", "map": "dsmfh"}

# The poster states no protocol. These settings are inferred; see docs/reproduction.md.
_SAME_MODALITY_METHODS = {"scm", "fsh"}
_PUBLISHED_PARAMETERS = {("wiki", "gsfh"): {"anchors": 50}}
_PUBLISHED_NAMES = {"dsmfh-kernel": "dsmfh"}


@dataclass(frozen=True)
class PublishedReference:
    """Selects the published values of a report.

    By default these are from any table whose data and protocol equal those of the results.

    Attributes:
        table: The number of the only table of the OSCMFH paper to quote.
        approximations: The name of the paper's dataset that each substitute dataset approximates.
    """

    table: int | None = None
    approximations: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PublishedValues:
    """The values of one published table, with a sentence that cites it.

    The keys of `values` are (method label, mode, bits, direction) for scores, and (method label, mode, bits,
    round) for times.
    """

    citation: str = ""
    values: Mapping[tuple[str, str, int, str | int], float] = field(default_factory=dict)


@cache
def load_published_table(name: str) -> pd.DataFrame:
    """Load papers/NAME.csv, where `name` is "map", "time" or "splits"."""
    with (files("oscmfh.report") / "papers" / f"{name}.csv").open() as file:
        return pd.read_csv(file)


def find_published_scores(
    source: ResultSource, metric: str, reference: PublishedReference
) -> PublishedValues:
    """Return the published scores that correspond to `source`. They are empty if the protocols differ."""
    paper = _PAPER_BY_METRIC.get(metric)
    if paper is None or source.config.ties != "order":
        return PublishedValues()
    rows, specs = _match_published_rows(load_published_table("map"), paper, source, reference)
    candidates = [
        PublishedValues(
            f"Published figures are from Table {number} of {PAPER_TITLES[paper]}"
            f"{_describe_caveat(paper, source, reference)}.",
            {
                (spec.label, "online", row.bits, row.direction): row.map
                for spec in specs
                for row in table[table.method == _PUBLISHED_NAMES.get(spec.name, spec.name)].itertuples()
            },
        )
        for number, table in rows.groupby("table")
    ]
    # Tables 3 and 7 both have OSCMFH on MIRFlickr, so select the table that matches the most methods.
    return max(candidates, key=lambda published: len(published.values), default=PublishedValues())


def find_published_times(source: ResultSource, reference: PublishedReference) -> PublishedValues:
    """Return the published training times that correspond to `source`."""
    rows, specs = _match_published_rows(load_published_table("time"), "oscmfh", source, reference)
    return PublishedValues(
        f"Published times are from Table {TIME_TABLE_NUMBER} of the OSCMFH paper: MATLAB, on another machine"
        f"{_describe_caveat('oscmfh', source, reference)}.",
        {
            (spec.label, row.mode, row.bits, row.chunk): row.seconds
            for spec in specs
            if spec.name == "oscmfh"
            for row in rows.itertuples()
        },
    )


def _match_published_rows(
    rows: pd.DataFrame, paper: str, source: ResultSource, reference: PublishedReference
) -> tuple[pd.DataFrame, list[MethodSpec]]:
    """Return the `rows` of `paper` that apply to `source`, and its methods that have published settings."""
    dataset = reference.approximations.get(source.data.name, source.data.name)
    is_match = (rows.paper == paper) & (rows.dataset == dataset) & rows.bits.isin(source.config.bits)
    if reference.table:
        is_match &= (rows.paper == "oscmfh") & (rows.table == reference.table)
    is_match &= _has_published_protocol(source, paper, source.data.name in reference.approximations)
    return rows[is_match], [spec for spec in source.manifest.rows if _has_published_settings(spec, dataset)]


def _has_published_protocol(source: ResultSource, paper: str, is_approximation: bool) -> bool:
    data, order = source.data, source.config.order
    if not source.scenario.is_default or data.has_seen_labels or source.rounds[-1] != source.chunk_count:
        return False
    if is_approximation:
        return order == "shuffled"
    if not data.is_papers or data.scaling:
        return False
    return order != "by-class" if paper == "dsmfh" else order == "shuffled" and data.has_papers_chunks


def _has_published_settings(spec: MethodSpec, dataset: str) -> bool:
    if spec.is_users or spec.tuned or spec.frozen_codes:
        return False
    database = "same-modality" if spec.name in _SAME_MODALITY_METHODS else "learned"
    return spec.database == database and spec.changed == _PUBLISHED_PARAMETERS.get((dataset, spec.name), {})


def _describe_caveat(paper: str, source: ResultSource, reference: PublishedReference) -> str:
    if source.data.name in reference.approximations:
        return ". They were measured on other features, so this is an approximation, not a reproduction"
    if paper != "dsmfh":
        return ""
    unknown = ", and whose features and split for this dataset are not known"
    return f", whose protocol we inferred{'' if source.data.name == 'wiki' else unknown}"

"""The models of suite.yaml, and the jobs that it defines."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from oscmfh.experiment.config.bundled import list_bundled_configs
from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.loading import load_config
from oscmfh.io.datasets.registry import DATASET_REGISTRY, get_data_directory
from oscmfh.utils.errors import InputError, make_unknown_name_error


class SuiteDataset(BaseModel):
    """A dataset of the suite.

    Attributes:
        source: The `dataset` key of a config. Paths are relative to the data directory.
        hint: How to obtain the data.
        has_reduced_tags: Whether to apply `reduce_tags` after loading.
        approximates: The name of the paper's dataset for which it substitutes other features.
    """

    name: str
    source: str | dict[str, Any]
    hint: str
    has_reduced_tags: bool = False
    approximates: str | None = None

    @property
    def title(self) -> str:
        return DATASET_REGISTRY[self.source].title if isinstance(self.source, str) else self.source["title"]


class Section(BaseModel):
    """One experiment, on one or more datasets.

    Attributes:
        runs: The dataset names for each bundled config.
        overrides: Config keys to override, as with `--set`.
        published_table: The number of the paper's table that its pages quote, also beside approximations.
        are_figures_first: Whether its pages have the figures before the tables.
    """

    name: str
    title: str
    runs: dict[str, list[str]]
    overrides: dict[str, Any] = {}
    published_table: int | None = None
    are_figures_first: bool = False

    @property
    def directory(self) -> Path:
        """The path within results/, separate from the default output directories of `oscmfh run`."""
        return Path("suite", self.name)


class Exhibit(BaseModel):
    """A table or figure of a paper, as an entry of the front page.

    Attributes:
        datasets: The names of the paper's datasets that it covers.
        sections: The sections that reproduce or approximate it, in order of preference.
        table: Its name for `oscmfh published`, if it has published values.
        figure: The file name stem of the corresponding plot.
        summary: What the paper's figure shows, since its values are not published.
    """

    title: str
    datasets: list[str]
    sections: list[str]
    table: str | None = None
    figure: str | None = None
    summary: str = ""


@dataclass(frozen=True)
class SuiteJob:
    """One section on one dataset."""

    section: Section
    dataset: SuiteDataset
    config_name: str

    @property
    def directory(self) -> Path:
        return self.section.directory / self.dataset.name

    def load_config(self) -> Config:
        source = self.dataset.source
        dataset = source if isinstance(source, str) else source | {"name": self.dataset.name}
        overrides = {"dataset": dataset, "title": self.section.title, **self.section.overrides}
        config = load_config(list_bundled_configs()[self.config_name], overrides)
        return config.with_origin(
            name=self.section.name, data_directory=get_data_directory(), has_other_data=True
        )


class Suite(BaseModel):
    datasets: list[SuiteDataset]
    sections: list[Section]
    exhibits: list[Exhibit]

    def get_dataset(self, name: str) -> SuiteDataset:
        return next(dataset for dataset in self.datasets if dataset.name == name)

    def select_jobs(self, sections: Sequence[str] = (), datasets: Sequence[str] = ()) -> list[SuiteJob]:
        """Return the jobs of `sections` on `datasets`. An empty sequence selects all."""
        sections = _parse_names("section", sections, [section.name for section in self.sections])
        datasets = _parse_names("dataset", datasets, [dataset.name for dataset in self.datasets])
        jobs = [
            SuiteJob(section, self.get_dataset(name), config_name)
            for section in self.sections
            for config_name, names in section.runs.items()
            for name in names
            if section.name in sections and name in datasets
        ]
        if not jobs:
            raise InputError(
                f"no section of {', '.join(sections)} runs on {', '.join(datasets)}; "
                "`oscmfh tables --list` shows the datasets of each section"
            )
        return jobs


def load_suite() -> Suite:
    return Suite.model_validate(yaml.safe_load((files("oscmfh.suite") / "suite.yaml").read_bytes()))


def _parse_names(category: str, values: Sequence[str], known: list[str]) -> list[str]:
    """Split the comma-separated `values` and validate them against `known`, which is the default."""
    names = [name.strip().lower() for value in values for name in value.split(",")]
    for name in names:
        if name not in known:
            raise make_unknown_name_error(category, name, known)
    return names or known

"""`load_dataset`: loading a config's dataset, and keeping different datasets in different directories."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from oscmfh.data.dataset import Dataset
from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.config.sections import DataSource
from oscmfh.experiment.storage.manifest import MANIFEST_NAME, DamagedManifestError, Manifest, read_manifest
from oscmfh.io import loading
from oscmfh.io.datasets.registry import (
    DATASET_REGISTRY,
    DatasetEntry,
    get_pending_download_shape,
    list_dataset_names,
)
from oscmfh.retrieval.evaluation import TieRule, choose_tie_rule
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error
from oscmfh.utils.escaping import slugify
from oscmfh.utils.progress import ProgressCallback


def load_dataset(config: Config, progress: ProgressCallback | None = None) -> Dataset:
    """Load `config.dataset`, with the name, description and training sample that the config specifies."""
    source = config.source
    with add_error_context(f"{config.origin.location}: dataset"):
        if source.path or source.data:
            dataset = source.data or _read_files(source, config.origin.data_directory, progress)
            name, description = source.name or dataset.name, source.description or dataset.description
            if (name, description) != (
                dataset.name,
                dataset.description,
            ):  # A copy recomputes `content_hash`.
                dataset = replace(dataset, name=name, description=description)
        else:
            dataset = loading.load_dataset(
                str(source.name), queries=source.queries, keys=source.keys, progress=progress
            )
        return dataset.with_training_sample(source.train) if source.train else dataset


def is_download_required(config: Config) -> bool:
    """Return whether `load_dataset(config)` would access the network."""
    source = config.source
    return not (source.path or source.data) and get_pending_download_shape(str(source.name)) is not None


def split_by_dataset(config: Config) -> list[Config]:
    """Return one config per item of `datasets`, each with its own subdirectory, or else `[config]`."""
    if not config.datasets:
        return [config]
    configs = [
        config.model_copy(update={"dataset": source, "datasets": None}).with_origin(
            subdirectory=_make_slug(source, config.origin.data_directory) or f"dataset-{number}"
        )
        for number, source in enumerate(config.datasets, 1)
    ]
    for name, count in Counter(each.origin.subdirectory for each in configs).items():
        if count > 1:
            raise InputError(
                f"{config.origin.location}: datasets: two are called {name!r}; set a distinct `name` for each"
            )
    return configs


def resolve_tie_rule(config: Config, dataset: Dataset) -> TieRule:
    """Return `config.ties`, or "expected" if it is a default and the database is scored in class order."""
    is_in_file_order = dataset.database is not None or config.order == "file"
    if "ties" in config.model_fields_set or config.ties == "expected" or not is_in_file_order:
        return config.ties
    ties = choose_tie_rule((dataset.database or dataset.train).labels)
    if ties != config.ties and config.origin.subdirectory:
        raise InputError(
            f"the database of {dataset.name} is sorted by class, so its order would bias the scores, and all "
            "`datasets` need one tie rule; set `ties: expected`, or `ties: order` to accept the bias"
        )
    return ties


def get_dataset_title(source: DataSource, dataset: Dataset) -> str:
    """Return the name in tables of `dataset`, loaded from `source`, or "" to use `dataset.name`."""
    entry = _find_registry_entry(source)
    if source.title or entry is None:
        return source.title or ""
    # Any file may be at the registered path. A training sample never has `is_papers`.
    return entry.title if dataset.is_papers or source.train else f"{entry.title} (not the paper's data)"


def hash_source(source: DataSource, directory: Path) -> str:
    """Hash the data's location and the options for reading it. Editing a file does not change the hash."""
    entry = _find_registry_entry(source)
    paths = [str(path.resolve()) for path in ([entry.path] if entry else _list_paths(source, directory))]
    location = source.data.content_hash if source.data else paths or str(source.name).lower()
    keys = sorted((source.keys or {}).items())
    return hashlib.sha256(repr((location, source.queries, source.train, keys)).encode()).hexdigest()[:16]


def get_default_output_directory(config: Config) -> Path:
    """Return results/NAME, or results/NAME-on-DATA for other data, with a hash for a user's files."""
    origin = config.origin
    if not origin.has_other_data:
        return Path("results", origin.name)
    sources = config.datasets or [config.source]
    segments = [origin.name, "on", *(_make_slug(source, origin.data_directory) for source in sources)]
    if any(source.path or source.data or source.queries or source.train or source.keys for source in sources):
        segments += [hash_source(source, origin.data_directory)[:6] for source in sources]
    return Path("results", "-".join(filter(None, segments)))


def check_same_dataset(directory: Path, configs: Sequence[Config], content_hash: str | None = None) -> None:
    """Reject a `directory` whose results have neither `content_hash` nor the data source of a config."""
    content = _read_manifest_if_valid(directory)
    contents = [content]
    # A dataset that already has its subdirectory is checked there, by its content.
    if (
        isinstance(content, list)
        and configs
        and all(directory / each.origin.subdirectory not in content for each in configs)
    ):
        contents = [_read_manifest_if_valid(source) for source in content]
    manifests = [manifest for manifest in contents if isinstance(manifest, Manifest)]
    if manifests and not any(
        manifest.data.hash == content_hash or any(_has_same_source(manifest, config) for config in configs)
        for manifest in manifests
    ):
        datasets = "; ".join(f"{manifest.data.name}: {manifest.data.description}" for manifest in manifests)
        raise InputError(
            f"{directory}: it holds results on other data ({datasets}); "
            "choose another --out, or delete the directory"
        )


def _read_manifest_if_valid(directory: Path) -> Manifest | list[Path] | None:
    if (directory / MANIFEST_NAME).is_file():
        with suppress(DamagedManifestError):
            return read_manifest(directory)
    return None


def _has_same_source(manifest: Manifest, config: Config) -> bool:
    if not manifest.data.source:
        return manifest.config.dataset == config.source
    return manifest.data.source == hash_source(config.source, config.origin.data_directory)


def _make_slug(source: DataSource, directory: Path) -> str:
    """Return the dataset's name as a file name, without loading the dataset."""
    if source.name:
        return slugify(source.name)
    path = _list_paths(source, directory)[0]
    return slugify(path.resolve().name if path.is_dir() else path.stem)


def _find_registry_entry(source: DataSource) -> DatasetEntry | None:
    return None if source.path or source.data else DATASET_REGISTRY.get(str(source.name).lower())


def _read_files(source: DataSource, directory: Path, progress: ProgressCallback | None) -> Dataset:
    first, *others = paths = _list_paths(source, directory)
    if source.path == first.stem and not first.exists():
        raise make_unknown_name_error("dataset", first.stem, list_dataset_names())
    return loading.load_dataset(
        paths if others else first, queries=source.queries, keys=source.keys, progress=progress
    )


def _list_paths(source: DataSource, directory: Path) -> list[Path]:
    return [directory / Path(path).expanduser() for path in source.paths]

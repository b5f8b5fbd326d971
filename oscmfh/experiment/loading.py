"""`load_config`: finding a config, applying overrides, and validating it."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from oscmfh.experiment.config.bundled import list_bundled_configs
from oscmfh.experiment.config.schema import Config, validate_config
from oscmfh.experiment.config.sections import DataSource
from oscmfh.experiment.config.yaml_parser import normalize_key, read_yaml
from oscmfh.experiment.datasets import hash_source
from oscmfh.experiment.method_specs import build_method_specs
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error

_DATA_KEYS = ("dataset", "datasets")
# The keys of `dataset` that affect only its description in tables.
_NAMING_KEYS = ("name", "title", "description")
_PROTOCOL_KEYS = {
    "scenario",
    "validation",
    "select",
    "features",
    "chunk_size",
    "order",
    "database",
    "frozen_codes",
    "ties",
}


def load_config(
    source: str | PathLike[str] | Mapping[str, object], overrides: Mapping[str, object] | None = None
) -> Config:
    """Load a config from a YAML file, a bundled config's name, or a dict. Override keys may be dotted."""
    if isinstance(source, Mapping):
        name, location, directory, settings = "experiment", "config", Path(), dict(source)
    else:
        path = _find_config_file(Path(source).expanduser())
        name, location, directory = path.stem, str(source), path.parent
        with add_error_context(location):
            settings = read_yaml(path)
            if not isinstance(settings, dict):
                raise InputError("a config is YAML with `key: value` lines; start with `dataset: wiki`")
    changes = {tuple(map(normalize_key, key.split("."))): value for key, value in (overrides or {}).items()}
    # Paths in overrides are relative to the working directory.
    data_directory = (
        Path() if changes.keys() & {("dataset",), ("datasets",), ("dataset", "path")} else directory
    )
    with add_error_context(f"{location} as overridden" if overrides else location):
        config = validate_config(_apply_overrides(settings, changes))
        is_data_overridden = bool(changes) and _hash_sources(
            config, data_directory
        ) != _hash_original_sources(settings, directory)
        changed_keys = {keys[0] for keys in changes}
        # The title describes the config's original data and protocol.
        if (is_data_overridden or changed_keys & _PROTOCOL_KEYS) and "title" not in changed_keys:
            config = config.model_copy(update={"title": None})
        config = config.with_origin(
            name=name,
            location=location,
            data_directory=data_directory,
            method_directory=Path() if ("methods",) in changes else directory,
            has_other_data=is_data_overridden or isinstance(source, Mapping),
        )
        build_method_specs(config)  # Rejects invalid methods before any dataset is loaded.
    return config


def _find_config_file(path: Path) -> Path:
    if path.is_file():
        return path
    bundled = list_bundled_configs()
    if path.parent != Path():
        hint = (
            f"the bundled one runs as `oscmfh run {path.stem}`" if path.stem in bundled else "check the path"
        )
        raise InputError(f"{path}: there is no such config file; {hint}")
    if path.name.lower() not in bundled:
        raise make_unknown_name_error("config file or name", path.name, bundled)
    return bundled[path.name.lower()]


def _apply_overrides(settings: dict[str, Any], changes: Mapping[tuple[str, ...], object]) -> dict[str, Any]:
    for keys, new_value in changes.items():
        if len(keys) == 1 and keys[0] in _DATA_KEYS:
            settings = {key: value for key, value in settings.items() if key not in _DATA_KEYS}
        elif keys[0] == "dataset":
            dataset = DataSource.expand_shorthand(settings.get("dataset") or {})
            if keys[1] == "path" and isinstance(dataset, Mapping):
                # The old dataset's name and description do not apply to the new path.
                stale_keys = [key for key in _NAMING_KEYS if ("dataset", key) not in changes]
                dataset = {key: value for key, value in dataset.items() if key not in stale_keys}
            settings = settings | {"dataset": dataset}
        settings = _set_nested_value(settings, keys, new_value)
    return settings


def _set_nested_value(settings: object, keys: tuple[str, ...], value: object) -> dict[str, Any]:
    if not isinstance(settings, Mapping):
        raise InputError(f"{keys[0]!r} cannot be set inside a list or a scalar; set the whole value")
    key, nested_keys = keys[0], keys[1:]
    return {
        **settings,
        key: _set_nested_value(settings.get(key) or {}, nested_keys, value) if nested_keys else value,
    }


def _hash_sources(config: Config, directory: Path) -> list[str]:
    return [hash_source(source, directory) for source in config.datasets or [config.source]]


def _hash_original_sources(settings: Mapping[str, object], directory: Path) -> list[str]:
    """Return `_hash_sources` before overrides, or [] if only the overrides give a valid dataset."""
    try:
        return _hash_sources(validate_config({key: settings.get(key) for key in _DATA_KEYS}), directory)
    except InputError:
        return []

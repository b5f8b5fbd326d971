"""Expanding a config's `methods` into one MethodSpec per table row."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from oscmfh.experiment.config.schema import MAX_RUN_COUNT, Config
from oscmfh.experiment.config.sections import MethodEntry
from oscmfh.experiment.config.yaml_parser import normalize_key
from oscmfh.experiment.specs import EXTERNAL_BASIS, MethodSpec, format_settings
from oscmfh.methods.base import Method
from oscmfh.methods.builtin import BUILT_IN
from oscmfh.methods.from_file import is_file_reference, load_class_from_file
from oscmfh.methods.parameters import get_public_name
from oscmfh.methods.registry import find_installed_name, find_variant, make_method
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error


def build_method_specs(config: Config) -> list[MethodSpec]:
    """Return the specs of `config.methods`, with sweeps expanded and with unique labels."""
    _check_run_count(config)
    specs: list[MethodSpec] = []
    for number, entry in enumerate(config.methods, 1):
        with add_error_context(f"methods: item {number}"):
            spec = _make_base_spec(entry, config)
            if entry.latex_label:
                spec = replace(spec, latex_label=(spec.title, entry.latex_label))
            specs += _expand_sweep(spec, spec.method, bool(config.select)) if spec.method else [spec]
    specs = _disambiguate_titles(specs)
    label_counts = Counter(spec.label for spec in specs)
    specs = [_append_settings(spec, config) if label_counts[spec.label] > 1 else spec for spec in specs]
    for label, count in Counter(spec.label for spec in specs).items():
        if count > 1:
            raise InputError(
                f"methods: {label!r} is listed twice; remove one, or set a distinct `label` for each"
            )
    check_report_ours(config, specs)
    return specs


def check_report_ours(config: Config, specs: Iterable[MethodSpec]) -> None:
    """Reject a `report.ours` that matches none of `specs`."""
    names = [name for spec in specs for name in (spec.label, spec.family, spec.title)]
    if config.report.ours and config.report.ours.lower() not in map(str.lower, names):
        with add_error_context("report: ours"):
            raise make_unknown_name_error("row", config.report.ours, names)


def _check_run_count(config: Config) -> None:
    setting_count = sum(math.prod(map(len, entry.parameters.values())) for entry in config.methods)
    scenario_count = math.prod(len(values) for _, values in config.scenario)
    run_count = setting_count * scenario_count * len(config.bits) * len(config.seeds) * len(config.modes)
    if run_count > MAX_RUN_COUNT:
        raise InputError(f"the grid has {run_count:,} runs, above the limit of {MAX_RUN_COUNT:,}; split it")


def _resolve_file_reference(name: str | type[Method], directory: Path) -> str | type[Method]:
    """Load the class of `file.py:Class`, and return any other `name` unchanged."""
    if isinstance(name, str) and is_file_reference(name):
        return load_class_from_file(str(directory / Path(name).expanduser()))
    return name


def _make_base_spec(entry: MethodEntry, config: Config) -> MethodSpec:
    """Return the spec of `entry` without its parameters."""
    label = str(entry.label)
    external_spec = MethodSpec(
        label=label,
        title=label,
        family=label,
        name="codes",
        changed={},
        swept={},
        database=entry.database or config.database or "learned",
        group=entry.group,
        basis=EXTERNAL_BASIS,
        codes=entry.codes,
        is_users=True,
        frozen_codes=config.frozen_codes if entry.frozen_codes is None else entry.frozen_codes,
        entry=entry,
    )
    if entry.name is None:
        return external_spec
    method = _resolve_file_reference(entry.name, config.origin.method_directory)
    instance = make_method(method)
    if isinstance(method, str):
        variant = find_variant(method)
        name, title = variant.name, variant.title
    else:
        name = find_installed_name(method) or method.__name__
        # An inherited `about` has the title of another method.
        title = instance.about.title if "about" in vars(method) else name
    return replace(
        external_spec,
        label=entry.label or name,
        title=entry.label or title,
        family=entry.label or title,
        name=name,
        basis=instance.about.basis.name,
        is_users=find_installed_name(type(instance)) not in BUILT_IN,
        input_scale=instance.input_scale if config.features == "auto" else None,
        method=method,
    )


def _expand_sweep(base: MethodSpec, method: str | type[Method], is_selecting: bool) -> list[MethodSpec]:
    """Return one spec per combination of parameter values, or one spec with them as `select` candidates."""
    sweep, defaults = _normalize_parameters(base.entry), _get_public_parameters(make_method(method))
    specs = []
    for values in itertools.product(*sweep.values()):
        instance = make_method(method, **dict(zip(sweep, values, strict=True)))
        parameters = _get_public_parameters(instance)
        swept = {key: parameters[key] for key in sweep if len(sweep[key]) > 1}
        changed = {key: value for key, value in parameters.items() if value != defaults[key]}
        label, title = (f"{name} {format_settings(swept)}".strip() for name in (base.label, base.title))
        spec = replace(base, label=label, title=title, changed=changed, swept=swept)
        specs.append(replace(spec, refreshes_codes=instance.refreshes_codes))
    if is_selecting and (tuned := list(specs[0].swept)):
        fixed = {key: value for key, value in specs[0].changed.items() if key not in tuned}
        candidates = list({spec.label: spec.swept for spec in specs}.values())
        refreshes_codes = any(spec.refreshes_codes for spec in specs) or specs[0].refreshes_codes
        return [
            replace(base, changed=fixed, tuned=tuned, candidates=candidates, refreshes_codes=refreshes_codes)
        ]
    return specs


def _normalize_parameters(entry: MethodEntry) -> dict[str, list[Any]]:
    parameters = {}
    for name, values in entry.parameters.items():
        key = normalize_key(get_public_name(name))
        if key in ("bits", "seed", "seeds"):
            raise InputError(f"{key} is set for all methods at once; move it to the top level of the config")
        if key in parameters:
            raise InputError(f"{key} is given twice; keep one")
        if not values:
            raise InputError(f"{key} is an empty list; specify at least one value")
        parameters[key] = values
    return parameters


def _get_public_parameters(method: Method) -> dict[str, Any]:
    return {get_public_name(name).lower(): value for name, value in method.get_params().items()}


def _disambiguate_titles(specs: list[MethodSpec]) -> list[MethodSpec]:
    """Use the class name as the title of a user-defined method whose title another method also has."""
    ambiguous = _find_ambiguous_titles(specs)
    specs = [
        replace(spec, title=spec.label, family=spec.name)
        if spec.family in ambiguous and spec.is_users and not spec.entry.label
        else spec
        for spec in specs
    ]
    if ambiguous := _find_ambiguous_titles(specs):
        raise InputError(
            f"methods: different methods are called {min(ambiguous)!r}; set a distinct `label` for each"
        )
    return specs


def _find_ambiguous_titles(specs: list[MethodSpec]) -> set[str]:
    methods = {(spec.family, (spec.codes or spec.method) if spec.is_users else spec.name) for spec in specs}
    return {title for title, count in Counter(title for title, _ in methods).items() if count > 1}


def _append_settings(spec: MethodSpec, config: Config) -> MethodSpec:
    """Append the non-default settings to the names of `spec`, to make its label unique."""
    settings = {key: value for key, value in spec.changed.items() if key not in spec.swept}
    settings |= dict.fromkeys(spec.tuned, "tuned")
    if spec.database != (config.database or "learned"):
        settings["database"] = spec.database
    if spec.frozen_codes != config.frozen_codes:
        settings["frozen_codes"] = spec.frozen_codes
    label, title, family = (
        f"{name} {format_settings(settings)}".strip() for name in (spec.label, spec.title, spec.family)
    )
    return replace(spec, label=label, title=title, family=family)

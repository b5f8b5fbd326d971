"""`build_plan`: resolving a config against its dataset, and enumerating its runs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from oscmfh.data.dataset import Dataset
from oscmfh.data.stream import DataStream
from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.datasets import get_dataset_title, hash_source, resolve_tie_rule
from oscmfh.experiment.environment import get_hardware, get_versions
from oscmfh.experiment.failure import Failure
from oscmfh.experiment.method_specs import build_method_specs
from oscmfh.experiment.scoring import build_score_requests
from oscmfh.experiment.specs import Cell, Choice, MethodSpec, RunSpec, StreamSpec
from oscmfh.experiment.storage.cache_key import compute_code_hash, compute_run_key, compute_timed_keys
from oscmfh.experiment.storage.manifest import DatasetMetadata, Manifest
from oscmfh.methods.from_file import is_file_reference
from oscmfh.methods.registry import make_method
from oscmfh.retrieval.evaluation import check_labels_in_common
from oscmfh.utils.errors import InputError, add_error_context

_DEFAULT_CHUNK_SIZES = (5000, 2000, 1000, 500, 200, 100, 50)
_MIN_CHUNK_COUNT = 7
_MAX_DEFAULT_VALIDATION_ROWS = 2000


@dataclass(frozen=True)
class ExperimentPlan:
    """The runs of a config on one dataset.

    Attributes:
        config: The config, with the default `chunk_size`, `validation` and `ties` filled in.
        loaded_dataset: The dataset as it was loaded.
        dataset: The dataset that is scored. With `validation` but no `select`, its queries are held-out rows.
        choices: The outcome of `select`, once the validation runs have been scored.
        streams: One per scenario and seed.
        cells: The cells of all methods but external codes. A cell that awaits a choice has an empty key.
        runs: The distinct runs, by cache key.
    """

    config: Config
    loaded_dataset: Dataset
    dataset: Dataset
    methods: list[MethodSpec]
    choices: list[Choice]
    streams: list[StreamSpec]
    cells: list[Cell]
    runs: dict[str, RunSpec]


def build_plan(
    config: Config,
    dataset: Dataset,
    methods: Sequence[MethodSpec] | None = None,
    choices: Sequence[Choice] = (),
) -> ExperimentPlan:
    """Check `config` against `dataset`, and list the runs of `methods`, which default to the config's."""
    with add_error_context(config.origin.location):
        with add_error_context(dataset.name):
            check_labels_in_common(dataset.queries.labels, (dataset.database or dataset.train).labels)
        scored_dataset = dataset
        if config.validation and not config.select:
            with add_error_context("validation"):
                scored_dataset = dataset.for_validation(config.validation)
        chunk_size, ties = _resolve_chunk_size(config, scored_dataset), resolve_tie_rule(config, dataset)
        config = config.model_copy(
            update={
                "chunk_size": chunk_size,
                "validation": _resolve_validation(config, dataset),
                "ties": ties,
            }
        )
        specs = [
            _resolve_database(spec, config, dataset, scored_dataset)
            for spec in (build_method_specs(config) if methods is None else methods)
        ]
        requests = {}
        for scenario in config.scenario.scenarios:
            with add_error_context("scenario"):
                scenario.check(scored_dataset)
            requests[scenario] = build_score_requests(
                config, scenario.count_chunks(len(scored_dataset.train), chunk_size)
            )
        features = "as-is" if config.features == "auto" and dataset.is_papers else config.features
        streams = {
            (scenario, seed): StreamSpec(chunk_size, seed, config.order, scenario, features)
            for scenario, seed in itertools.product(requests, config.seeds)
        }

        settings = {(each.label, each.scenario, each.bits): each.setting for each in choices if each.chosen}
        get_code_hash = cache(compute_code_hash)
        cells: list[Cell] = []
        runs: dict[str, RunSpec] = {}
        for cell, spec in iter_grid(config, specs):
            setting = settings.get((spec.label, cell.scenario, cell.bits)) if spec.tuned else {}
            if setting is not None:
                run = _make_run_spec(config, spec, cell, setting, streams[cell.scenario, cell.seed])
                run = replace(run, score_requests=requests[cell.scenario])
                is_file = isinstance(spec.entry.name, str) and is_file_reference(spec.entry.name)
                # The content hash does not cover the class names, to which `task_classes` refers.
                class_names = repr(scored_dataset.class_names) if cell.scenario.task_classes else ""
                dataset_hash = scored_dataset.content_hash + class_names
                key = compute_run_key(run, spec.label, dataset_hash, get_code_hash(run.method, is_file))
                runs[key] = runs[key].merge(run) if key in runs else run
                cell = replace(cell, key=key)
            cells.append(cell)
    if config.is_timed:
        timed_keys = compute_timed_keys(runs)
        runs = {timed_keys[key]: run for key, run in runs.items()}
        cells = [replace(cell, key=timed_keys.get(cell.key, "")) for cell in cells]
    return ExperimentPlan(
        config, dataset, scored_dataset, specs, list(choices), list(streams.values()), cells, runs
    )


def iter_grid(config: Config, methods: Sequence[MethodSpec]) -> Iterator[tuple[Cell, MethodSpec]]:
    """Yield a cell without a key for each scenario, seed, trainable method, mode and code length."""
    trainable = [spec for spec in methods if spec.method]
    axes = itertools.product(config.scenario.scenarios, config.seeds, trainable, config.modes, config.bits)
    for scenario, seed, spec, mode, bits in axes:
        yield Cell(spec.label, mode, bits, seed, "", scenario), spec


def build_manifest(plan: ExperimentPlan, failures: Mapping[Cell, Failure]) -> Manifest:
    """Describe the executed `plan` and its `failures`."""
    config, origin = plan.config, plan.config.origin
    tracebacks = defaultdict(list)
    for cell, failure in failures.items():
        if failure.traceback:
            tracebacks[failure.traceback].append(str(cell))
    return Manifest(
        name=origin.name,
        is_one_of_many=bool(origin.subdirectory) or origin.has_other_data,
        config=config.model_copy(update={"dataset": config.source.model_copy(update={"data": None})}),
        data=_describe_dataset(plan),
        versions=get_versions(),
        hardware=get_hardware(),
        threads=config.threads,
        rows=plan.methods,
        cells=plan.cells,
        choices=plan.choices,
        failures={cell.key: failure.reason for cell, failure in failures.items()},
        tracebacks=tracebacks,
    )


def _make_run_spec(
    config: Config, spec: MethodSpec, cell: Cell, setting: Mapping[str, object], stream: StreamSpec
) -> RunSpec:
    assert spec.method is not None
    with add_error_context(spec.label):
        method = make_method(spec.method, bits=cell.bits, seed=cell.seed, **spec.changed, **setting)
    # A deterministic run serves all seeds. A user's subclass may be random where its base class is not, and
    # each timed run is a separate measurement.
    is_random = method.is_random or spec.is_users or config.order != "file" or not cell.scenario.is_default
    seed = cell.seed if is_random or config.is_timed else 0
    if spec.input_scale:  # Applies to the paper's features too, which `auto` otherwise leaves unchanged.
        stream = stream._replace(features="auto", input_scale=spec.input_scale)
    return RunSpec(
        method=type(method),
        parameters=method.get_params() | {"seed": seed},
        stream=stream._replace(seed=seed),
        mode=cell.mode,
        database=spec.database,
        frozen_codes=spec.frozen_codes,
        is_timed=config.is_timed,
        threads=config.threads,
        is_user_defined=spec.is_users,
        is_cacheable=not spec.is_users if spec.entry.cache is None else spec.entry.cache,
        score_requests={},
    )


def _resolve_chunk_size(config: Config, dataset: Dataset) -> int:
    """By default, return the largest standard size that gives 7 chunks, as for every dataset of Table 1."""
    row_count = len(dataset.train)
    if config.chunk_size == "all":
        return row_count
    sizes = (size for size in _DEFAULT_CHUNK_SIZES if _MIN_CHUNK_COUNT * size <= row_count)
    return min(row_count, config.chunk_size or dataset.chunk_size or next(sizes, _DEFAULT_CHUNK_SIZES[-1]))


def _resolve_validation(config: Config, dataset: Dataset) -> int | None:
    if config.select and not config.validation:
        return max(1, min(len(dataset.train) // 5, _MAX_DEFAULT_VALIDATION_ROWS))
    return config.validation


def _resolve_database(spec: MethodSpec, config: Config, loaded: Dataset, scored: Dataset) -> MethodSpec:
    """Default to `database: encoded` for a database that is separate from the training rows."""
    if loaded.database and spec.database == "learned":
        if not (spec.entry.database or config.database):
            spec = replace(spec, database="encoded")
        elif scored.database:  # Validation searches the training rows, which do have learned codes.
            raise InputError(
                f"database: {scored.name} has a database separate from its training rows, and no method "
                "learns codes for it; write `database: encoded`, or omit the key"
            )
    # Only the external program knows how it coded the training rows, and learned codes score far higher.
    if spec.codes and spec.database != "learned" and not (spec.entry.database or scored.database):
        raise InputError(
            f"{spec.label}: the config's database is {spec.database}, and these codes may not be; "
            f"write `database: learned` or `database: {spec.database}` beside `codes`"
        )
    if spec.codes and spec.frozen_codes and spec.entry.frozen_codes is None:
        raise InputError(
            f"{spec.label}: the config has `frozen_codes: true`, and these codes may not be frozen; "
            "write `frozen_codes: true` or `frozen_codes: false` beside `codes`"
        )
    if spec.frozen_codes and scored.database:
        raise InputError(
            f"frozen_codes: {scored.name} has a database separate from its training rows, which does not "
            "arrive in rounds; omit the key"
        )
    return spec


def _describe_dataset(plan: ExperimentPlan) -> DatasetMetadata:
    config, dataset, chunk_size = plan.config, plan.dataset, plan.streams[0].chunk_size
    return DatasetMetadata(
        name=dataset.name,
        title=get_dataset_title(config.source, plan.loaded_dataset),
        description=dataset.description,
        hash=dataset.content_hash,
        source=hash_source(config.source, config.origin.data_directory),
        is_papers=dataset.is_papers,
        train=len(dataset.train),
        queries=len(dataset.queries),
        database=len(dataset.database) if dataset.database else None,
        image_width=dataset.widths[0],
        text_width=dataset.widths[1],
        classes=dataset.train.labels.shape[1],
        chunk_size=chunk_size,
        has_papers_chunks=chunk_size == dataset.chunk_size,
        has_seen_labels=dataset.seen_labels is not None,
        has_incomplete_rows=not all(split.is_complete for split in dataset.parts),
        scaling=_describe_scaling(plan),
    )


def _describe_scaling(plan: ExperimentPlan) -> str:
    """Describe the scaler of every stream. Each is fitted on its stream's first chunk, so they may differ."""
    scalers = [
        DataStream(plan.dataset, *stream).scaler for stream in plan.streams if stream.features != "as-is"
    ]
    if all(scaler.is_identity for scaler in scalers):
        return ""
    return " or, for other seeds, ".join(dict.fromkeys(scaler.describe() for scaler in scalers))

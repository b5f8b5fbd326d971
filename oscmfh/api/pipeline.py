"""The experiment pipeline, from a config to a written report.

load_config → load_dataset → build_plan → execute_runs → score_runs → load_results → write_report
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from os import PathLike
from pathlib import Path

from oscmfh.api.reporting import write_report
from oscmfh.data.dataset import Dataset
from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.datasets import (
    check_same_dataset,
    get_default_output_directory,
    load_dataset,
    split_by_dataset,
)
from oscmfh.experiment.loading import load_config
from oscmfh.experiment.planning import ExperimentPlan, build_manifest, build_plan
from oscmfh.experiment.result_set import ResultSet
from oscmfh.experiment.results import load_results
from oscmfh.experiment.runner import ExecutionOptions, execute_plan, execute_runs, find_pending_runs
from oscmfh.experiment.scoring import score_runs
from oscmfh.experiment.specs import RunSpec
from oscmfh.experiment.storage.manifest import MANIFEST_NAME
from oscmfh.experiment.storage.output_directory import lock_output_directory, mark_incomplete
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.report.document import REPORT_FILE_NAMES, Report
from oscmfh.utils.escaping import replace_control_characters
from oscmfh.utils.progress import ProgressCallback

_REPORT_IMPORTS = ("matplotlib.backends.backend_pdf", "fontTools.subset", "scipy.special")


def run_experiment(
    config: str | PathLike[str] | Mapping[str, object],
    out: str | PathLike[str] | None = None,
    *,
    overrides: Mapping[str, object] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    resume: bool = False,
    debug: bool = False,
    progress: ProgressCallback | None = None,
) -> Report:
    """Run an experiment and write its report, as `oscmfh run` does, but without printing.

    Args:
        config: A YAML file, a bundled config's name, or a dict, which may hold `Method` subclasses and a
            `Dataset`.
        out: The output directory, which becomes the report's `folder`. The default is under `results/`.
        overrides: Config values by dotted key, as for `--set`.
        jobs: The number of worker processes, as for `--jobs`.
        scheduler: The address of a Dask scheduler to run on.
        force: Whether to retrain stored runs.
        resume: Whether to reuse the stored runs of user-defined methods too.
        debug: Whether to run in this process and propagate a run's exception. Otherwise the report's
            `failures` lists it.
        progress: A function of the finished and the total run count. Each dataset, and each phase of
            `select`, counts from 0.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as out:
    ...     report = run_experiment({"dataset": "demo", "bits": 16, "seeds": 1, "metrics": "map"}, out)
    >>> report.scores[["method", "direction", "metric"]].to_numpy().tolist()
    [['oscmfh', 'i2t', 'map'], ['oscmfh', 't2i', 'map']]
    """
    loaded = load_config(config, overrides)
    directory = get_default_output_directory(loaded) if out is None else Path(out).expanduser()
    return run_config(loaded, directory, ExecutionOptions(force, resume, jobs, scheduler, debug, progress))


def run_config(
    config: Config,
    directory: Path,
    options: ExecutionOptions,
    load: Callable[[Config], Dataset] = load_dataset,
) -> Report:
    """Run `config` on its dataset, or on each of its `datasets` in turn, each in a subdirectory."""
    if not config.datasets:
        return run_plan(build_plan(config, load(config)), directory, options)
    configs, reports = split_by_dataset(config), []
    with lock_output_directory(directory, REPORT_FILE_NAMES):
        check_same_dataset(directory, configs)
        for each in configs:
            reports.append(
                run_plan(build_plan(each, load(each)), directory / each.origin.subdirectory, options)
            )
            mark_incomplete(directory)  # The combined tables no longer match this subdirectory.
        report = write_report(ResultSet.concat(each.results for each in reports), directory)
    report.failures[:] = [f"{each.folder.name}: {failure}" for each in reports for failure in each.failures]
    return report


def run_plan(
    plan: ExperimentPlan, directory: Path, options: ExecutionOptions, shared_store: RunStore | None = None
) -> Report:
    """Execute, score and report `plan` in `directory`, taking any runs that it lacks from `shared_store`."""
    store = RunStore(directory)
    with lock_output_directory(directory, [*REPORT_FILE_NAMES, MANIFEST_NAME]):
        check_same_dataset(directory, [plan.config], plan.dataset.content_hash)
        if shared_store:
            for key in find_pending_runs(plan.runs, store, options):
                store.link_run(key, shared_store)
        plan, failures = execute_plan(plan, store, _preload_report_imports(options))
        manifest = build_manifest(plan, failures)
        scores = score_runs(manifest, store, include_query_scores=bool(plan.config.report.ours))
        report = write_report(load_results(directory, manifest, scores), directory)
    # The tables do not show a failed validation run, nor a forced run whose earlier result they still use.
    failed_in_tables = set(manifest.cells) - scores.keys()
    report.failures += [
        replace_control_characters(f"{cell}: {failure.reason}")
        for cell, failure in failures.items()
        if cell not in failed_in_tables
    ]
    return report


def run_combined(
    experiments: Sequence[tuple[Config, Path]],
    dataset: Dataset,
    shared_directory: Path,
    options: ExecutionOptions,
) -> Iterator[Report]:
    """Run several configs on `dataset`, each in its own directory, and yield each report once it is written.

    Their plans are merged, so a run that several need is trained once, in the store of `shared_directory`.
    A run that fails there is retried in each directory that needs it, which records its traceback.
    """
    plans = [(build_plan(config, dataset), directory) for config, directory in experiments]
    runs: dict[str, RunSpec] = {}
    for plan, directory in plans:
        check_same_dataset(directory, [plan.config], plan.dataset.content_hash)
        if plan.dataset is dataset:
            for key, run in find_pending_runs(plan.runs, RunStore(directory), options).items():
                runs[key] = runs[key].merge(run) if key in runs else run
    runs = {key: run for key, run in runs.items() if run.is_cacheable}
    store = RunStore(shared_directory)
    with lock_output_directory(shared_directory):
        execute_runs(find_pending_runs(runs, store, options), dataset, store, options)
    for plan, directory in plans:
        yield run_plan(plan, directory, ExecutionOptions(jobs=options.jobs, log_reuse=False), store)


def _preload_report_imports(options: ExecutionOptions) -> ExecutionOptions:
    """Return options that import the report's slow modules after the first run, while workers are busy."""

    def report_progress(done: int, total: int | None) -> None:
        if options.progress:
            options.progress(done, total)
        if done == 1:
            for module in _REPORT_IMPORTS:
                import_module(module)

    return replace(options, progress=report_progress)

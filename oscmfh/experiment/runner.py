"""`execute_runs`: training the runs of a plan that cannot be reused from the store."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from oscmfh.data.dataset import Dataset
from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.execution.local import RunStatus, execute_locally
from oscmfh.experiment.execution.scheduling import check_memory
from oscmfh.experiment.execution.serialization import is_picklable
from oscmfh.experiment.external_codes import import_external_codes
from oscmfh.experiment.failure import Failure
from oscmfh.experiment.method_specs import build_method_specs
from oscmfh.experiment.planning import ExperimentPlan, build_manifest, build_plan, iter_grid
from oscmfh.experiment.scoring import score_runs
from oscmfh.experiment.selection import (
    build_validation_plan,
    choose_settings,
    list_candidates,
    make_validation_config,
)
from oscmfh.experiment.specs import Cell, RunSpec
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.utils.errors import InputError
from oscmfh.utils.progress import ProgressCallback

_NO_CHOICE_FAILURE = Failure(
    "`select` found no setting to choose: each failed or collapsed on the validation rows; "
    "try other values, or set only one"
)

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExecutionOptions:
    """How and where runs are executed. `run_experiment` describes the attributes.

    `log_reuse` says whether to log how many stored runs were reused.
    """

    force: bool = False
    resume: bool = False
    jobs: int | None = None
    scheduler: str | None = None
    debug: bool = False
    progress: ProgressCallback | None = None
    log_reuse: bool = True


def execute_plan(
    plan: ExperimentPlan, store: RunStore, options: ExecutionOptions
) -> tuple[ExperimentPlan, dict[Cell, Failure]]:
    """Import the external codes, execute the validation runs of `select`, and then execute the final runs.

    Return the plan with its choices and all its cells, and this call's failures.
    """
    if plan.config.is_timed and options.scheduler:
        raise InputError("timed runs execute one at a time on this machine; omit --scheduler")
    external_cells = import_external_codes(plan, store)
    failures: dict[Cell, Failure] = {}
    runs: dict[str, RunSpec] = {}
    pending: dict[str, RunSpec] = {}
    if plan.config.select:
        if not options.scheduler:  # Fails before the validation runs instead of after them.
            check_memory(find_pending_runs(plan.runs, store, options).values(), plan.dataset)
        validation = build_validation_plan(plan)
        runs, pending = validation.runs, find_pending_runs(validation.runs, store, options)
        failures = _map_to_cells(execute_runs(pending, validation.dataset, store, options), validation)
        plan = _apply_selection(plan, validation, store, save=True)
    final_pending = find_pending_runs(plan.runs, store, options)
    failures |= _map_to_cells(execute_runs(final_pending, plan.dataset, store, options), plan)
    failures |= {cell: _NO_CHOICE_FAILURE for cell in plan.cells if not cell.key}
    if options.log_reuse:
        _logger.info("%s", _describe_reuse(runs | plan.runs, pending | final_pending, options))
    return replace(plan, cells=[*plan.cells, *external_cells]), failures


def execute_runs(
    runs: dict[str, RunSpec], dataset: Dataset, store: RunStore, options: ExecutionOptions
) -> dict[str, Failure]:
    """Train `runs`, save their results and scores in `store`, and return the failures by cache key."""
    in_process = _find_in_process_runs(runs, options)
    parallel = {key: run for key, run in runs.items() if key not in in_process}
    if not options.scheduler:  # The workers of a cluster check their own memory.
        check_memory(runs.values(), dataset)
    report_progress = options.progress or (lambda done, total: None)
    failures = {}
    with ExitStack() as stack:  # Closing a generator, as Ctrl-C does, stops its workers.
        statuses: list[Iterator[RunStatus]] = []
        if parallel and options.scheduler:
            from oscmfh.experiment.execution.distributed import connect_to_cluster, execute_on_cluster

            client = stack.enter_context(connect_to_cluster(options.scheduler))
            statuses.append(
                stack.enter_context(closing(execute_on_cluster(parallel, dataset, store, client)))
            )
        elif parallel:
            statuses.append(
                stack.enter_context(closing(execute_locally(parallel, dataset, store, options.jobs)))
            )
        if in_process:  # Last, so that the workers are idle while a run is timed.
            statuses.append(
                stack.enter_context(closing(execute_locally(in_process, dataset, store, 1, options.debug)))
            )
        # These results may be stale, so neither a failure nor a later --resume may fall back on them.
        for key, run in runs.items():
            if run.is_user_defined or run.is_timed:
                store.remove_run(key)
        report_progress(0, len(runs))
        for done, (key, failure) in enumerate(itertools.chain(*statuses), 1):
            if failure:
                failures[key] = failure
            report_progress(done, len(runs))
    return failures


def find_pending_runs(
    runs: dict[str, RunSpec], store: RunStore, options: ExecutionOptions
) -> dict[str, RunSpec]:
    """Return those of `runs` that may not be reused, or whose stored result lacks a requested round.

    A pending run also encodes the rounds of its stored result, so that replacing it loses none. Timed runs
    are reused only all together, since times from different invocations are not comparable.
    """
    pending = {}
    for key, run in runs.items():
        stored_rounds = result.rounds if (result := store.load_result(key)) else set()
        may_reuse = (run.is_cacheable or options.resume) and not options.force
        if not (may_reuse and stored_rounds >= run.rounds):
            extra_rounds = stored_rounds - run.rounds if run.is_cacheable or options.resume else set()
            pending[key] = run.merge(
                replace(run, score_requests={("order", round_): [] for round_ in extra_rounds})
            )
    if any(run.is_timed for run in pending.values()):
        pending |= {key: run for key, run in runs.items() if run.is_timed and key not in pending}
    return pending


def list_pending_cells(
    plan: ExperimentPlan, store: RunStore, options: ExecutionOptions
) -> tuple[list[Cell], int]:
    """Return the cells that `execute_plan` would train, and the total number of cells. Write nothing."""
    stages = [plan]
    if plan.config.select:
        validation = build_validation_plan(plan)
        if find_pending_runs(validation.runs, store, options):
            stages = [validation, plan]
        else:
            selected = _apply_selection(plan, validation, store, save=False)
            stages = [validation, replace(selected, cells=[cell for cell in selected.cells if cell.key])]
    cells = []
    for stage in stages:
        pending = find_pending_runs(stage.runs, store, options)
        cells += [cell for cell in stage.cells if cell.key in pending or not cell.key]
    return cells, sum(len(stage.cells) for stage in stages)


def list_all_cells(config: Config) -> list[Cell]:
    """Return the cells that `execute_plan` would train with an empty store. No dataset is needed."""
    methods = build_method_specs(config)
    validation_grid = iter_grid(make_validation_config(config), list_candidates(methods))
    return [cell for cell, _ in itertools.chain(validation_grid, iter_grid(config, methods))]


def _apply_selection(
    plan: ExperimentPlan, validation: ExperimentPlan, store: RunStore, save: bool
) -> ExperimentPlan:
    choices = choose_settings(plan, score_runs(build_manifest(validation, {}), store, save=save))
    return build_plan(plan.config, plan.loaded_dataset, plan.methods, choices)


def _find_in_process_runs(runs: dict[str, RunSpec], options: ExecutionOptions) -> dict[str, RunSpec]:
    """Return those of `runs` that must not be sent to workers."""
    if options.debug or (options.jobs == 1 and not options.scheduler):
        return runs
    examples = {run.method: run for run in runs.values()}
    unpicklable = [method for method, run in examples.items() if not is_picklable({"": run})]
    if options.scheduler and unpicklable:
        raise InputError(
            f"{unpicklable[0].__name__} refers to an object that cannot be pickled for a cluster, such as an "
            "open file; create that object inside the class, or omit --scheduler"
        )
    return {key: run for key, run in runs.items() if run.is_timed or run.method in unpicklable}


def _map_to_cells(failures: dict[str, Failure], plan: ExperimentPlan) -> dict[Cell, Failure]:
    return {cell: failures[cell.key] for cell in plan.cells if cell.key in failures}


def _describe_reuse(runs: dict[str, RunSpec], pending: dict[str, RunSpec], options: ExecutionOptions) -> str:
    reused = [run for key, run in runs.items() if key not in pending]
    message = f"Reused {len(reused):,} of {len(runs):,} runs"
    if user_defined_count := sum(run.is_user_defined for run in reused):
        message += f", {user_defined_count:,} of them of user-defined methods"
    if not (options.resume or options.force) and any(
        run.is_user_defined and not run.is_cacheable for run in pending.values()
    ):
        message += "; user-defined methods are reused only with `cache: true` or --resume"
    return f"{message}."

"""`write_report`, and rebuilding reports from stored runs without training."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from oscmfh.experiment.config.schema import validate_config
from oscmfh.experiment.datasets import check_same_dataset
from oscmfh.experiment.method_specs import check_report_ours
from oscmfh.experiment.result_set import ResultSet
from oscmfh.experiment.results import MISSING_RESULT_REASON, load_results
from oscmfh.experiment.scoring import score_runs
from oscmfh.experiment.storage.manifest import (
    Manifest,
    open_store,
    read_manifests,
    serialize_combined_manifest,
    serialize_manifest,
)
from oscmfh.experiment.storage.output_directory import lock_output_directory, write_outputs
from oscmfh.report.document import REPORT_FILE_NAMES, Report
from oscmfh.retrieval.evaluation import TieRule
from oscmfh.retrieval.metrics import Metric
from oscmfh.utils.errors import InputError, add_error_context

_logger = logging.getLogger(__name__)


def write_report(results: ResultSet, directory: Path) -> Report:
    """Write the report and the manifest of `results` into `directory`, whose lock the caller holds."""
    report = Report(results, directory)
    sources = list(dict.fromkeys(source.directory for source in results.sources))
    if sources == [directory]:
        manifest_files = serialize_manifest(results.sources[0].manifest)
    else:
        manifest_files = serialize_combined_manifest(sources, directory)
    write_outputs(directory, report.render_files() | manifest_files)
    return report


def write_combined_report(results: ResultSet, directory: Path) -> Report:
    """Lock `directory`, and write into it a report of `results` from other directories."""
    with lock_output_directory(directory, REPORT_FILE_NAMES):
        check_same_dataset(directory, [])
        return write_report(results, directory)


def rebuild_report(
    directories: Sequence[Path],
    extra_metrics: Sequence[Metric] = (),
    ties: TieRule | None = None,
    out: Path | None = None,
    settings: Mapping[str, object] | None = None,
) -> Report:
    """Build one report from the stored codes of output directories.

    Args:
        directories: Directories that `oscmfh run` wrote.
        extra_metrics: Metrics to add to those of their configs.
        ties: A tie rule that replaces that of their configs.
        out: Where to write the report. Without it, one directory is rewritten, and several are only read.
        settings: Keys of the configs' `report` section to replace.
    """
    root = directories[0]
    is_in_place = len(directories) == 1 and (out is None or out.resolve() == root.resolve())
    if is_in_place:
        out = None
        if root.is_dir() and not os.access(root, os.W_OK):
            _logger.info("%s is read-only, so its files are left unchanged.", root)
            is_in_place = False
    with ExitStack() as locks:
        # The subdirectories of `datasets` belong to `root`, but directories that --out combined do not.
        sources = read_manifests(root) if is_in_place else {}
        writable = [source for source in sources if source.resolve().is_relative_to(root.resolve())]
        for directory in dict.fromkeys([root, *writable] if is_in_place else []):
            locks.enter_context(lock_output_directory(directory))
        manifests = {
            source: manifest for each in directories for source, manifest in read_manifests(each).items()
        }
        manifests = _override_configs(manifests, extra_metrics, ties, settings or {})
        needs_query_scores = any(manifest.config.report.ours for manifest in manifests.values())
        result_sets = {
            source: _rescore_directory(source, manifest, source in writable, needs_query_scores)
            for source, manifest in manifests.items()
        }
        results = ResultSet.concat(result_sets.values())
        if out is not None:
            return write_combined_report(results, out)
        if not is_in_place:
            return Report(results, root)
        for source in writable:
            if source != root:
                write_report(result_sets[source], source)
        return write_report(results, root)


def _override_configs(
    manifests: dict[Path, Manifest],
    extra_metrics: Sequence[Metric],
    ties: TieRule | None,
    settings: Mapping[str, object],
) -> dict[Path, Manifest]:
    # A metric of one directory is scored for all, so that no table omits a method.
    metric_names = [name for manifest in manifests.values() for name in manifest.config.metrics]
    metric_names += [metric.name for metric in extra_metrics]
    overridden = {}
    for directory, manifest in manifests.items():
        values = manifest.config.model_dump()
        values["metrics"] += metric_names
        values["ties"] = ties or values["ties"]
        values["report"] |= settings
        with add_error_context(manifest.name):
            config = validate_config(values)
        if settings.get("ours"):
            check_report_ours(config, [spec for each in manifests.values() for spec in each.rows])
        overridden[directory] = manifest.model_copy(update={"config": config})
    return overridden


def _rescore_directory(
    directory: Path, manifest: Manifest, save: bool, include_query_scores: bool
) -> ResultSet:
    scores = score_runs(
        manifest, open_store(directory, manifest), save=save, include_query_scores=include_query_scores
    )
    for cell in manifest.cells:
        # A new report would drop this run's scores, which the directory's tables still have.
        if cell not in scores and cell.key not in manifest.failures:
            raise InputError(f"{directory}: {cell}: {MISSING_RESULT_REASON}")
    return load_results(directory, manifest, scores)

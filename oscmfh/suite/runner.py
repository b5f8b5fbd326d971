"""Execution of the suite's jobs, with one dataset in memory at a time."""

import logging
from pathlib import Path

from oscmfh.api.pipeline import run_combined
from oscmfh.data.dataset import Dataset
from oscmfh.data.tags import reduce_tags
from oscmfh.experiment.datasets import load_dataset
from oscmfh.experiment.runner import ExecutionOptions
from oscmfh.io.datasets.registry import DatasetNotFoundError, get_data_directory
from oscmfh.suite.definition import SuiteJob
from oscmfh.suite.score_cache import SavedScores, save_scores
from oscmfh.utils.progress import ProgressCallback


def run_jobs(
    jobs: list[SuiteJob],
    output_directory: Path,
    options: ExecutionOptions,
    download_progress: ProgressCallback | None = None,
) -> list[str]:
    """Execute `jobs`, which must all have the same dataset, as one combined plan, and save their scores.

    Return one message for each failed run. If the dataset is not available, log that and run nothing.
    """
    try:
        dataset = _load_dataset(jobs[0], download_progress)
    except DatasetNotFoundError as error:
        has_results = any((output_directory / job.directory).exists() for job in jobs)
        suffix = " Its earlier results are kept." if has_results else ""
        logging.getLogger(__name__).info("Not run: %s.%s", str(error).removesuffix("."), suffix)
        return []
    configs = [(job.load_config(), output_directory / job.directory) for job in jobs]
    failures = []
    for report in run_combined(configs, dataset, output_directory, options):
        save_scores(report.folder, SavedScores(report.results, report.comparisons))
        failures += [f"{report.folder.relative_to(output_directory)}: {each}" for each in report.failures]
    return failures


def _load_dataset(job: SuiteJob, progress: ProgressCallback | None) -> Dataset:
    source, data_directory = job.dataset.source, get_data_directory()
    if isinstance(source, dict) and not (data_directory / source["path"]).exists():
        raise DatasetNotFoundError(f"{source['path']} is not in {data_directory}. {job.dataset.hint}")
    dataset = load_dataset(job.load_config(), progress)
    return reduce_tags(dataset) if job.dataset.has_reduced_tags else dataset

"""Rendering of the suite's pages from saved scores."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from oscmfh.experiment.result_set import ResultSet
from oscmfh.experiment.storage.manifest import serialize_combined_manifest, serialize_manifest
from oscmfh.experiment.storage.output_directory import lock_output_directory, write_outputs
from oscmfh.report.document import Report, ReportOptions
from oscmfh.report.published import PublishedReference
from oscmfh.suite.definition import Section, Suite, SuiteJob
from oscmfh.suite.overview import render_front_page
from oscmfh.suite.score_cache import SavedScores, load_scores
from oscmfh.suite.views import override_presentation
from oscmfh.utils.errors import InputError


def check_output_directory(directory: Path) -> None:
    """Raise InputError if the front page cannot be written to `directory`, so that no training is wasted."""
    with lock_output_directory(directory, ["README.md"]):
        pass


def write_pages(suite: Suite, jobs: list[SuiteJob], output_directory: Path) -> None:
    """Write the pages of `jobs`, those of their sections, and the front page, from saved scores."""
    saved = {
        job.directory: scores
        for job in suite.select_jobs()
        if (scores := load_scores(output_directory / job.directory))
    }
    for job in jobs:
        if job.directory in saved:
            _write_job_page(suite, job, saved[job.directory], output_directory)
    for section in {job.section.name: job.section for job in jobs}.values():
        directories = [job.directory for job in suite.select_jobs([section.name]) if job.directory in saved]
        if len(directories) > 1:
            _write_section_page(
                suite, section, [saved[each].results for each in directories], output_directory
            )
    results = {directory: scores.results for directory, scores in saved.items()}
    _write_files(output_directory, {"README.md": render_front_page(suite, results).encode()})


def _write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    with lock_output_directory(directory, files):
        write_outputs(directory, files)


def _write_job_page(suite: Suite, job: SuiteJob, scores: SavedScores, output_directory: Path) -> None:
    results = override_presentation(scores.results, job.section.title)
    options = replace(_make_options(suite, job.section, job.directory), comparisons=scores.comparisons)
    report = Report(results, output_directory / job.directory, options)
    _write_files(report.folder, report.render_files() | serialize_manifest(results.sources[0].manifest))


def _write_section_page(
    suite: Suite, section: Section, job_results: list[ResultSet], output_directory: Path
) -> None:
    # Holm's correction covers one table, so the tests of `ours` appear only on the page of their job.
    results, *others = (override_presentation(each, section.title, ours=None) for each in job_results)
    for other in others:
        try:
            results = ResultSet.concat([results, other])
        except InputError as error:  # An earlier version of the config had a different protocol.
            logging.getLogger(__name__).warning(
                "%s is excluded from its section's page: %s", other.sources[0].directory, error
            )
    directory = output_directory / section.directory
    report = Report(results, directory, _make_options(suite, section, section.directory))
    sources = dict.fromkeys(source.directory for source in results.sources)
    _write_files(directory, report.render_files() | serialize_combined_manifest(sources, directory))


def _make_options(suite: Suite, section: Section, page_directory: Path) -> ReportOptions:
    approximations = {each.name: each.approximates for each in suite.datasets if each.approximates}
    reference = PublishedReference(section.published_table, approximations if section.published_table else {})
    # Git tracks only the README and the PNG files, so the page must not link to the others.
    introduction = (
        f"`oscmfh tables --render-only --section {section.name}` writes this page as CSV, LaTeX and PDF "
        f"files too. [All results]({'../' * len(page_directory.parts)}README.md)"
    )
    return ReportOptions(reference, introduction=introduction, are_figures_first=section.are_figures_first)

"""The front page of results/: the papers' tables and figures in order, then the project's own experiments."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from oscmfh.experiment.result_set import ResultSet
from oscmfh.report.captions import describe_dataset
from oscmfh.report.document import Report, ReportOptions
from oscmfh.report.published import TIME_TABLE_NUMBER, PublishedReference, load_published_table
from oscmfh.report.tables.markdown import render_markdown_grid, render_markdown_notes
from oscmfh.report.tables.published import build_published_tables, select_published_values
from oscmfh.report.tables.streams import build_dataset_table
from oscmfh.suite.definition import Exhibit, Suite, SuiteJob
from oscmfh.suite.views import exclude_grouped_methods, override_presentation
from oscmfh.utils.escaping import escape_markdown

_INTRODUCTION = """\
# Results

Written by `oscmfh tables`, from real data only. The OSCMFH paper's tables and figures come first, then the
DSMFH poster, then [the project's own experiments](#the-projects-own-experiments). Each linked page has every
metric with its standard deviation, and the protocol. docs/reproduction.md gives a verdict on each claim.

| Label | Meaning |
| --- | --- |
| reproduced | Run on the paper's data, with its protocol. The numbers show how closely the results agree. |
| approximated | Run with the paper's protocol on our own features. The printed values are only a reference. |
| not run | The data was not available. The command that runs it is given. |"""
_SPLITS_TABLE = "1"
_AGREEMENT_TOLERANCE = 0.03

# The results of each job that has saved scores, by the job's directory.
type JobResults = Mapping[Path, ResultSet]


@dataclass(frozen=True)
class _Evidence:
    """The job that best covers one of the paper's datasets in an exhibit."""

    paper_dataset: str
    job: SuiteJob
    results: ResultSet

    @property
    def is_reproduction(self) -> bool:
        return self.results.sources[0].data.is_papers and not self.job.dataset.approximates

    @property
    def label(self) -> str:
        return "reproduced" if self.is_reproduction else "approximated"


def render_front_page(suite: Suite, results: JobResults) -> str:
    paragraphs = [_INTRODUCTION]
    for exhibit in suite.exhibits:
        paragraphs += _render_exhibit(suite, exhibit, results)
    paper_sections = {name for exhibit in suite.exhibits for name in exhibit.sections}
    for heading, is_paper in (("All pages on the papers", True), ("The project's own experiments", False)):
        names = [each.name for each in suite.sections if (each.name in paper_sections) == is_paper]
        if rows := [row for name in names if (row := _list_section_links(suite, name, results))]:
            paragraphs += [f"## {heading}", _render_grid([["Page", "Each dataset alone"], *rows])]
    if sources := [source for each in results.values() for source in each.sources]:
        # Each dataset is described by its first job, because a later one can score validation rows.
        descriptions: dict[str, str] = {}
        for source in sources:
            descriptions.setdefault(source.data.name, describe_dataset(source.data))
        table = render_markdown_grid(build_dataset_table(sources))
        paragraphs += ["## The data", table, render_markdown_notes(list(descriptions.values()))]
    return "\n\n".join(paragraphs) + "\n"


def _render_exhibit(suite: Suite, exhibit: Exhibit, results: JobResults) -> list[str]:
    jobs = [job for name in exhibit.sections for job in suite.select_jobs([name])]
    evidence = {name: found for name in exhibit.datasets if (found := _find_evidence(name, jobs, results))}
    statuses = [_render_status(name, jobs, evidence.get(name)) for name in exhibit.datasets]
    paragraphs = [f"## {exhibit.title}", "\n".join(statuses)]
    if exhibit.table == _SPLITS_TABLE:
        paragraphs.append(_render_splits(suite, evidence))
    elif exhibit.table:
        for each in evidence.values():
            paragraphs += _render_comparison(exhibit.table, each)
        if missing := [name for name in exhibit.datasets if name not in evidence]:
            [table] = build_published_tables(select_published_values([exhibit.table, *missing]))
            paragraphs += [f"{escape_markdown(table.title)}.", render_markdown_grid(table)]
    if exhibit.summary:
        paragraphs.append(f"The paper reports that {exhibit.summary}")
    if exhibit.figure and evidence:
        headers = [f"Ours, on {each.job.dataset.title}" for each in evidence.values()]
        paths = [f"{each.job.directory.as_posix()}/{exhibit.figure}.png" for each in evidence.values()]
        images = [f"![{header}]({path})" for header, path in zip(headers, paths, strict=True)]
        paragraphs.append(_render_grid([headers, images]))
    return paragraphs


def _find_evidence(paper_dataset: str, jobs: list[SuiteJob], results: JobResults) -> _Evidence | None:
    """Return the first job with results on `paper_dataset`, or else the first on an approximation of it."""
    exact = [job for job in jobs if job.dataset.name == paper_dataset]
    approximate = [job for job in jobs if job.dataset.approximates == paper_dataset]
    job = next((job for job in exact + approximate if job.directory in results), None)
    return _Evidence(paper_dataset, job, results[job.directory]) if job else None


def _render_status(paper_dataset: str, jobs: list[SuiteJob], evidence: _Evidence | None) -> str:
    job = next(job for job in jobs if job.dataset.name == paper_dataset)
    command = (
        f"{job.dataset.hint} Then run `oscmfh tables --section {job.section.name} --dataset {paper_dataset}`."
    )
    if evidence is None:
        return f"- {job.dataset.title}: **not run**. {command}"
    if evidence.job is job:
        return f"- {_render_link(job)}: **{evidence.label}**."
    title = job.dataset.title
    return (
        f"- {title}: **approximated** on {_render_link(evidence.job)}. {title} itself is not run. {command}"
    )


def _render_comparison(table_name: str, evidence: _Evidence) -> list[str]:
    """Render the measured values of the paper's methods, each row followed by the published values."""
    results = exclude_grouped_methods(override_presentation(evidence.results, "", spread=False, ours=None))
    number = int(table_name) if table_name.isdigit() else None
    approximations = {} if evidence.is_reproduction else {evidence.job.dataset.name: evidence.paper_dataset}
    report = Report(results, Path(), ReportOptions(PublishedReference(number, approximations)))
    table = report.build_tables()[0]
    sentences = [f"{table.title}: means of {len(results.config.seeds)} seeds."]
    differences = report.summary.difference.dropna().abs()
    if number != TIME_TABLE_NUMBER and len(differences):
        close_count = (differences <= _AGREEMENT_TOLERANCE).sum()
        sentences.append(
            f"{close_count} of {len(differences)} cells are within {_AGREEMENT_TOLERANCE} of the print."
        )
    return [
        escape_markdown(" ".join(sentences)),
        render_markdown_grid(table),
        escape_markdown(" ".join(table.notes)),
    ]


def _render_splits(suite: Suite, evidence: dict[str, _Evidence]) -> str:
    rows = [["Dataset", "Label", "Training pairs", "Chunks", "Chunk size", "Last chunk"]]
    for row in load_published_table("splits").itertuples():
        counts = row.train, row.chunks, row.chunk_size, row.last_chunk_size
        rows.append([suite.get_dataset(row.dataset).title, "printed", *(f"{count:,}" for count in counts)])
        if found := evidence.get(row.dataset):
            source = found.results.sources[0]
            train, chunks, chunk_size = source.data.train, source.chunk_count, source.data.chunk_size
            counts = train, chunks, chunk_size, train - (chunks - 1) * chunk_size
            rows.append(
                [f"ours: {_render_link(found.job)}", f"**{found.label}**", *(f"{n:,}" for n in counts)]
            )
        else:
            rows.append(["ours", "**not run**", *[""] * len(counts)])
    return _render_grid(rows)


def _list_section_links(suite: Suite, section_name: str, results: JobResults) -> list[str]:
    """Return the links to a section's page and to its jobs' pages, or an empty list if it has no results."""
    jobs = [job for job in suite.select_jobs([section_name]) if job.directory in results]
    if not jobs:
        return []
    section = jobs[0].section
    directory = section.directory if len(jobs) > 1 else jobs[0].directory
    return [f"[{section.title}]({directory.as_posix()}/)", ", ".join(map(_render_link, jobs))]


def _render_link(job: SuiteJob) -> str:
    return f"[{job.dataset.title}]({job.directory.as_posix()}/)"


def _render_grid(rows: list[list[str]]) -> str:
    """Render a Markdown table without padding, which long links would make unreadable."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])

"""`oscmfh tables`: run the benchmark suite and write its result pages."""

from pathlib import Path

import click

from oscmfh.cli.progress import progress_bar
from oscmfh.cli.run import handle_interrupt, jobs_option, print_outcome


@click.command("tables")
@click.option(
    "--out",
    "output_directory",
    type=click.Path(path_type=Path),
    default="results",
    show_default=True,
    help="The output directory.",
)
@click.option("--section", "sections", multiple=True, metavar="NAME", help="Run only these sections.")
@click.option("--dataset", "datasets", multiple=True, metavar="NAME", help="Run only on these datasets.")
@click.option("--list", "is_listing", is_flag=True, help="List the sections and their datasets, and exit.")
@click.option(
    "--render-only", is_flag=True, help="Write the pages from saved scores, with no data or training."
)
@jobs_option
def command(
    output_directory: Path,
    sections: tuple[str, ...],
    datasets: tuple[str, ...],
    is_listing: bool,
    render_only: bool,
    jobs: int | None,
) -> None:
    """Rebuild every table and figure of the paper, the poster and this project.

    It uses the datasets that are on disk or can be downloaded, and keeps the results on the others.
    """
    from oscmfh.experiment.runner import ExecutionOptions
    from oscmfh.suite.definition import load_suite
    from oscmfh.suite.pages import check_output_directory, write_pages
    from oscmfh.suite.runner import run_jobs

    suite = load_suite()
    selected = suite.select_jobs(sections, datasets)
    if is_listing:
        for section in suite.sections:
            if names := [job.dataset.name for job in selected if job.section is section]:
                click.echo(f"{section.name}: {section.title}\n  on {', '.join(names)}")
        return
    check_output_directory(output_directory)
    failures = []
    for dataset in [] if render_only else suite.datasets:
        if dataset_jobs := [job for job in selected if job.dataset is dataset]:
            with (
                handle_interrupt(),
                progress_bar("Downloading", unit="B", unit_scale=True) as download_progress,
                progress_bar(dataset.title, unit="run") as progress,
            ):
                options = ExecutionOptions(jobs=jobs, progress=progress)
                failures += run_jobs(dataset_jobs, output_directory, options, download_progress)
    write_pages(suite, selected, output_directory)
    print_outcome(output_directory, failures)

"""`oscmfh run`: execute an experiment config, print its tables and write its report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from oscmfh.cli.progress import progress_bar
from oscmfh.utils.escaping import replace_control_characters
from oscmfh.utils.shutdown import unwrap_interrupt

if TYPE_CHECKING:
    from oscmfh.data.dataset import Dataset
    from oscmfh.experiment.config.schema import Config
    from oscmfh.experiment.runner import ExecutionOptions

set_option = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a key of the config."
)
jobs_option = click.option(
    "--jobs",
    "-j",
    type=click.IntRange(min=1),
    help="Worker processes. [default: the usable cores, limited by available memory]",
)


@click.command("run")
@click.argument("config_name", metavar="CONFIG")
@click.option(
    "--out", type=click.Path(path_type=Path), help="The output directory. [default: results/<config>]"
)
@jobs_option
@set_option
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
@click.option("--dry-run", is_flag=True, help="List the pending runs, without writing or downloading.")
@click.option("--resume", is_flag=True, help="Also reuse the stored runs of user-defined methods.")
@click.option("--force", is_flag=True, help="Train again even the runs that are stored.")
@click.option("--debug", is_flag=True, help="Run in one process, and propagate a run's exception.")
def command(
    config_name: str,
    out: Path | None,
    jobs: int | None,
    assignments: tuple[str, ...],
    scheduler: str | None,
    dry_run: bool,
    resume: bool,
    force: bool,
    debug: bool,
) -> None:
    """Run an experiment, print its tables, and write its results.

    CONFIG is a YAML file, or a name from `oscmfh configs`. The stored runs of built-in methods are reused.
    """
    click.get_current_context().meta["debug"] = debug
    with handle_interrupt("the same command again, with --resume for user-defined methods,"):
        from oscmfh.api.pipeline import run_config
        from oscmfh.experiment.config.yaml_parser import parse_overrides
        from oscmfh.experiment.datasets import get_default_output_directory, split_by_dataset
        from oscmfh.experiment.loading import load_config
        from oscmfh.experiment.runner import ExecutionOptions

        config = load_config(config_name, parse_overrides(assignments))
        directory = get_default_output_directory(config) if out is None else out.expanduser()
        if dry_run:
            for each in split_by_dataset(config):
                _print_pending_runs(
                    each, directory / each.origin.subdirectory, ExecutionOptions(force, resume)
                )
            return
        with progress_bar(config.origin.name, unit="run") as progress:
            options = ExecutionOptions(force, resume, jobs, scheduler, debug, progress)
            report = run_config(config, directory, options, load_dataset_verbosely)
    click.echo(report)
    print_outcome(report.folder, report.failures)


def load_dataset_verbosely(config: Config) -> Dataset:
    """Load the config's dataset with a progress bar, and print the role of each array."""
    from oscmfh.experiment.datasets import load_dataset

    with progress_bar("Loading", unit="B", unit_scale=True) as progress:
        dataset = load_dataset(config, progress)
    if dataset.arrays:
        click.echo(replace_control_characters(dataset.arrays), err=True)
    return dataset


@contextmanager
def handle_interrupt(next_step: str = "the same command again") -> Iterator[None]:
    """Convert Ctrl-C to a message and exit status 130."""
    try:
        with unwrap_interrupt():
            yield
    except KeyboardInterrupt:
        click.echo(f"\nInterrupted. Finished runs are stored: run {next_step} to continue.", err=True)
        raise click.exceptions.Exit(130) from None


def print_outcome(directory: Path, failures: list[str]) -> None:
    """Print the path of the results and any `failures`, and exit with status 1 if there are failures."""
    click.echo(f"\nResults: {directory / 'README.md'}", err=True)
    for failure in failures:
        click.echo(f"Failed: {failure}", err=True)
    if failures:
        for path in sorted([*directory.glob("failures.txt"), *directory.glob("*/failures.txt")]):
            click.echo(f"Tracebacks: {path}", err=True)
        raise click.exceptions.Exit(1)


def _print_pending_runs(config: Config, directory: Path, options: ExecutionOptions) -> None:
    from oscmfh.experiment.datasets import check_same_dataset, is_download_required
    from oscmfh.experiment.planning import build_plan
    from oscmfh.experiment.runner import list_all_cells, list_pending_cells
    from oscmfh.experiment.storage.run_store import RunStore

    if is_download_required(config):
        click.echo(f"{config.source.name} is not downloaded yet, so every run is listed.", err=True)
        check_same_dataset(directory, [config])
        cells = list_all_cells(config)
        total = len(cells)
    else:
        plan = build_plan(config, load_dataset_verbosely(config))
        check_same_dataset(directory, [config], plan.dataset.content_hash)
        cells, total = list_pending_cells(plan, RunStore(directory), options)
    for cell in cells:
        click.echo(replace_control_characters(str(cell)))
    click.echo(f"{len(cells)} of {total} runs to do in {directory}", err=True)

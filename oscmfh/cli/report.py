"""`oscmfh report`: rebuild or combine reports from stored runs."""

from pathlib import Path
from typing import Literal

import click

from oscmfh.cli.run import print_outcome

format_option = click.option(
    "--format",
    type=click.Choice(["terminal", "csv", "markdown", "latex"], case_sensitive=False),
    default="terminal",
    show_default=True,
    help="The table format.",
)


@click.command("report")
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), help="Write the combined report to this directory.")
@click.option(
    "--metric", "metric_names", multiple=True, help="Add this metric, such as ndcg@50, and print only it."
)
@click.option("--ties", type=click.Choice(["order", "expected"]), help="How equal distances are ranked.")
@click.option("--ours", metavar="LABEL", help="Highlight this method, and test it against every other.")
@click.option("--spread/--no-spread", default=None, help="Show the standard deviation over seeds.")
@click.option(
    "--published/--no-published", default=None, help="Show the published scores beside the measured ones."
)
@format_option
def command(
    directories: tuple[Path, ...],
    out: Path | None,
    metric_names: tuple[str, ...],
    ties: Literal["order", "expected"] | None,
    format: str,
    **report_settings: str | bool | None,
) -> None:
    """Rebuild tables and figures from stored runs, without training.

    One directory is rewritten in place. Several are combined into one report, written only with --out.
    """
    from oscmfh.api.reporting import rebuild_report
    from oscmfh.retrieval.metrics import parse_metrics

    metrics = parse_metrics(metric_names) if metric_names else []
    settings = {key: value for key, value in report_settings.items() if value is not None}
    report = rebuild_report(list(directories), metrics, ties, out, settings)
    click.echo(report.text(format, metrics))
    if out or len(directories) == 1:
        print_outcome(report.folder, report.failures)
    elif report.failures:
        raise click.ClickException(f"{len(report.failures)} runs failed; the first: {report.failures[0]}")

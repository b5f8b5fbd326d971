"""oscmfh published"""

import click

from oscmfh.cli.report import format_option


@click.command("published")
@click.argument("names", nargs=-1)
@format_option
def command(names: tuple[str, ...], format: str) -> None:
    """Print the tables of the papers as published. This needs no data and runs nothing.

    NAMES select among them: a table number of the OSCMFH paper (2 to 7), `poster`, or a dataset.
    """
    from oscmfh.report.tables.formats import render_tables
    from oscmfh.report.tables.published import build_published_tables, select_published_values

    values = select_published_values(list(names))
    if format == "csv":
        click.echo(values.dropna(axis=1, how="all").to_csv(index=False, lineterminator="\n"), nl=False)
    else:
        click.echo(render_tables(build_published_tables(values), format, [], "oscmfh"))

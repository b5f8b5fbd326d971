"""`oscmfh methods`: list the installed methods."""

import click


@click.command("methods")
@click.argument("names", nargs=-1)
@click.option("--format", type=click.Choice(["terminal", "markdown"]), default="terminal", show_default=True)
def command(names: tuple[str, ...], format: str) -> None:
    """List the methods with their parameters and provenance.

    NAMES restricts the list to those methods.
    """
    from oscmfh.report.tables.methods import render_method_tables

    click.echo(render_method_tables(list(names), format))

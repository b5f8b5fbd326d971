"""`oscmfh inspect`: the arrays of data files, their roles, and warnings about their contents."""

import click

from oscmfh.cli.progress import progress_bar
from oscmfh.utils.escaping import replace_control_characters

_MAX_TABLE_ROWS = 100


@click.command("inspect")
@click.argument("sources", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--key",
    "keys",
    multiple=True,
    metavar="ROLE=ARRAY",
    help="An entry of `keys:`, such as image=XAll or labels=classes.csv:3. Repeatable.",
)
@click.option("--queries", "query_count", type=int, help="The number of queries, if the file has no split.")
def command(sources: tuple[str, ...], keys: tuple[str, ...], query_count: int | None) -> None:
    """Show a data file's arrays and how each will be read.

    FILE is one or more data files, a directory, or the name of a downloaded dataset. The exit status is 2
    if it cannot be read as a dataset.
    """
    from oscmfh.io.inspection import inspect_data
    from oscmfh.io.layout.references import AmbiguousLayoutError

    if malformed := [key for key in keys if "=" not in key]:
        raise click.BadParameter(f"expected ROLE=ARRAY, but got {malformed[0]!r}", param_hint="--key")
    with progress_bar("Loading", unit="B", unit_scale=True) as progress:
        inspection = inspect_data(sources, dict(key.split("=", 1) for key in keys), query_count, progress)
    if inspection.error:
        if inspection.arrays and not isinstance(inspection.error, AmbiguousLayoutError):
            _print_table(inspection.arrays)
        raise inspection.error
    _print_table(inspection.arrays)
    click.echo(f"Read with {replace_control_characters(inspection.split_description)}.\n")
    _print_table(inspection.splits)
    _print_table(inspection.classes, alignment="right")
    warnings = [f"Check: {replace_control_characters(warning)}." for warning in inspection.warnings]
    click.echo("\n".join(warnings) or "Nothing looks suspicious.")


def _print_table(rows: list[dict[str, str]], alignment: str = "left") -> None:
    from tabulate import tabulate

    escaped_rows = [
        {heading: replace_control_characters(cell) for heading, cell in row.items()}
        for row in rows[:_MAX_TABLE_ROWS]
    ]
    click.echo(tabulate(escaped_rows, headers="keys", disable_numparse=True, stralign=alignment))
    click.echo(f"and {len(rows) - _MAX_TABLE_ROWS:,} more\n" if len(rows) > _MAX_TABLE_ROWS else "")

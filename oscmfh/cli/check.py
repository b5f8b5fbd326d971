"""`oscmfh check`: run the conformance checks on a method."""

from pathlib import Path

import click


@click.command("check")
@click.argument("method")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a method parameter.")
@click.pass_context
def command(context: click.Context, method: str, overrides: tuple[str, ...]) -> None:
    """Check that METHOD satisfies the method contract, on small generated data.

    METHOD is an installed method's name, or file.py:Class, which executes that file.
    The exit status is 1 if a check fails.
    """
    from oscmfh.experiment.config.yaml_parser import parse_overrides
    from oscmfh.methods.from_file import find_error_line
    from oscmfh.testing import CHECKS, describe_failure, run_checks
    from oscmfh.utils.escaping import replace_control_characters

    source_path = Path(method.rpartition(":")[0]).expanduser().resolve()
    failure_count = 0
    for name, error in run_checks(method, **parse_overrides(overrides)):
        click.echo(f"{'FAIL' if error else 'ok':4}  {name}")
        if error:
            failure_count += 1
            message = describe_failure(error)
            if line_number := find_error_line(error, source_path):
                message += f" ({source_path.name}, line {line_number})"
            click.echo("      " + replace_control_characters(message))
    click.echo(f"{len(CHECKS) - failure_count} of {len(CHECKS)} checks passed.")
    context.exit(1 if failure_count else 0)

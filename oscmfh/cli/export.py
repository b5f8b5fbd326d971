"""`oscmfh export`: a config's training streams as MATLAB files, for external methods."""

from pathlib import Path

import click

from oscmfh.cli.progress import progress_bar
from oscmfh.cli.run import load_dataset_verbosely, set_option


@click.command("export")
@click.argument("config_name", metavar="CONFIG")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@set_option
@click.option(
    "--template", is_flag=True, help="Add oscmfh_template.m, a MATLAB or Octave script to start from."
)
def command(config_name: str, directory: Path, assignments: tuple[str, ...], template: bool) -> None:
    """Write each seed's chunks and queries for an external program.

    DIR gets one seed-N.mat per seed. A `codes:` entry in the config then imports that program's codes.
    """
    from oscmfh.experiment.config.yaml_parser import parse_overrides
    from oscmfh.experiment.datasets import split_by_dataset
    from oscmfh.experiment.export import export_streams, write_template
    from oscmfh.experiment.loading import load_config
    from oscmfh.experiment.planning import build_plan

    for config in split_by_dataset(load_config(config_name, parse_overrides(assignments))):
        plan = build_plan(config, load_dataset_verbosely(config), methods=[])
        with progress_bar("Writing", unit="B", unit_scale=True) as progress:
            for path in export_streams(plan, directory / config.origin.subdirectory, progress):
                click.echo(path)
    if template:
        write_template(directory)

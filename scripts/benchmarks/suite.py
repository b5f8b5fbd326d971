"""Time `oscmfh tables` on the four shapes of the paper's data, with each interpreter in PYTHONS.

Wiki is the real data. The others are generated in the datasets' shapes, NUS-WIDE and MSCOCO for their real
labels, which must be under $OSCMFH_DATA; their scores are meaningless. Generation is not timed, and data
files that already exist in DIRECTORY are reused. The default interpreter is the current one.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import click
from tabulate import tabulate

from oscmfh.io.datasets.registry import DATASET_REGISTRY
from scripts.benchmarks.inputs import get_generated_dataset, write_hdf5


def write_data_file(name: str, directory: Path) -> None:
    entry = DATASET_REGISTRY[name]
    path = directory / name / entry.path.name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if name == "wiki":
            shutil.copyfile(entry.fetch(), path)
        else:
            write_hdf5(path.with_suffix(".part"), get_generated_dataset(name)).rename(path)


def measure_tables(python: str, name: str, directory: Path, job_count: int) -> float:
    """Return the wall-clock seconds of every section for the dataset `name`, without cached runs."""
    with tempfile.TemporaryDirectory(dir=directory) as working_directory:
        command = [python, "-m", "oscmfh", "tables", "--dataset", name, "--jobs", str(job_count)]
        environment = os.environ | {"OSCMFH_DATA": str(directory.resolve())}
        start = perf_counter()
        subprocess.run(command, cwd=working_directory, env=environment, stdout=subprocess.DEVNULL, check=True)
        return perf_counter() - start


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.argument("pythons", nargs=-1)
@click.option(
    "--dataset", "names", multiple=True, type=click.Choice(DATASET_REGISTRY), default=list(DATASET_REGISTRY)
)
@click.option("--jobs", "job_count", type=click.IntRange(1), default=2, show_default=True)
def main(directory: Path, pythons: tuple[str, ...], names: tuple[str, ...], job_count: int) -> None:
    for name in names:
        write_data_file(name, directory)
    rows = [
        [python, *(measure_tables(python, name, directory, job_count) for name in names)]
        for python in pythons or [sys.executable]
    ]
    print(tabulate(rows, ["wall-clock seconds", *names], floatfmt=".0f"))

"""Time the paper's nine online methods against an earlier release, whose interpreter is OLD_PYTHON.

Both run `oscmfh run` on the same file, with one seed, four lengths, one job and one thread. The features are
generated in the shapes of MSCOCO and NUS-WIDE, for their real labels, which $OSCMFH_DATA must hold.
Times are CPU seconds. A measurement that DIRECTORY holds already is used again. It needs Linux or macOS.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import click
import pandas as pd
from tabulate import tabulate

from oscmfh.data.synthetic import SHAPES
from scripts.benchmarks.inputs import REAL_LABELS, generate_with_real_labels, write_config, write_hdf5

METHODS = ["ocmh", "ocmfh", "olsh", "fomh", "oash", "doch", "oscmfh", "lemon", "mesh"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def write_shape_config(shape: str, directory: Path) -> Path:
    data = directory / f"{shape}.h5"
    if not data.exists():
        write_hdf5(data, generate_with_real_labels(shape))
    return write_config(
        directory / f"{shape}.yaml",
        dataset=data.name,
        chunk_size=SHAPES[shape].chunk_size,
        methods=METHODS,
        bits=[16, 32, 64, 128],
        seeds=1,
        metrics=["map@100", "map", "ndcg@100"],
    )


def measure_run(python: str, config: Path, out: Path) -> dict[str, float]:
    """Return the CPU seconds and peak resident bytes of one command."""
    cost = out.with_suffix(".json")
    if not cost.exists():
        if out.exists():
            raise click.ClickException(f"{out} holds an unfinished measurement; delete it")
        command = [python, "-m", "oscmfh", "run", config.name, "--jobs", "1", "--out", out.name]
        process = subprocess.Popen(
            command, cwd=config.parent, env=os.environ | ONE_THREAD, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise click.ClickException(f"{python} failed on {config}")
        peak = usage.ru_maxrss if sys.platform == "darwin" else usage.ru_maxrss * 1024
        cost.write_text(json.dumps({"seconds": usage.ru_utime + usage.ru_stime, "peak": peak}))
    return json.loads(cost.read_text())


def compute_score_changes(old: Path, new: Path) -> pd.DataFrame:
    """Return the minimum and maximum change of any score, for each method."""
    keys = ["method", "bits", "direction", "metric"]
    before, after = (pd.read_csv(out / "runs.csv").set_index(keys)["value"] for out in (old, new))
    return (after - before).groupby("method").agg(["min", "max"])


@click.command(help=__doc__)
@click.argument("old_python")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--shape", "shapes", multiple=True, type=click.Choice(list(REAL_LABELS)), default=list(REAL_LABELS)
)
def main(old_python: str, directory: Path, shapes: tuple[str, ...]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for shape in shapes:
        config, output_directories = (
            write_shape_config(shape, directory),
            [directory / f"{shape}-{side}" for side in ("old", "new")],
        )
        old, new = map(
            measure_run, (old_python, sys.executable), (config, config), output_directories, strict=True
        )
        print(f"\n{shape}'s shape: {old['seconds'] / new['seconds']:.2f} times as fast")
        rows = [[side, cost["seconds"], cost["peak"] / 1e9] for side, cost in (("old", old), ("new", new))]
        print(tabulate(rows, ["", "CPU seconds", "peak GB"], floatfmt=".1f"))
        print(
            tabulate(
                compute_score_changes(*output_directories),
                ["score, new − old", "least", "greatest"],
                floatfmt="+.4f",
            )
        )

"""`oscmfh codes`: export the codes of one stored run to an .npz file."""

from pathlib import Path
from typing import Any

import click


@click.command("codes")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--method", metavar="LABEL", help="The method, as in the `method` column of runs.csv.")
@click.option("--bits", type=int, help="The code length.")
@click.option("--seed", type=int, help="The seed.")
@click.option("--scenario", help="The scenario, as in runs.csv, or `clean`.")
@click.option("--round", type=int, help="A scored round. The default is the last.")
@click.option("--direction", type=click.Choice(["i2t", "t2i"]), help="Write only this direction's arrays.")
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), required=True, help="An .npz file.")
def command(directory: Path, out: Path, **selection: Any) -> None:
    """Write one stored run's codes, labels and row indices to a file that `score` reads.

    --method, --bits, --seed and --scenario may each be omitted if DIR has only one value for it.
    """
    import numpy as np

    from oscmfh.api.codes import load_codes
    from oscmfh.utils.errors import InputError
    from oscmfh.utils.filesystem import atomic_write

    if out.suffix.lower() != ".npz":
        raise InputError(f"--out {out}: the file name must end in .npz")
    arrays: dict[str, Any] = load_codes(directory, **selection)
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **arrays)
    click.echo(f"{out}: {', '.join(arrays)}")

"""The `oscmfh embed` command."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from oscmfh.cli.progress import progress_bar
from oscmfh.encoders.constants import DEFAULT_MODEL, PRECISIONS

if TYPE_CHECKING:
    from oscmfh.encoders.embedding import EncoderPair
    from oscmfh.io.items import RawItems
    from oscmfh.io.provenance import Provenance


def make_model_options(image_default: str, text_default: str) -> Callable[[Any], Any]:
    """Return a decorator with the options of `embed` and `data prepare`. `--help` shows the two defaults."""
    image = click.option(
        "--image-model", metavar="M", help=f"A hub name or a directory.  [default: {image_default}]"
    )
    text = click.option(
        "--text-model",
        metavar="M",
        help=f"A hub name, a directory, or `bow` or `bow:N` for a bag of words.  [default: {text_default}]",
    )
    precision = click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        default="auto",
        show_default=True,
        help="The models' dtype; auto is bfloat16 if the hardware supports it.",
    )
    skip = click.option("--skip-unreadable", is_flag=True, help="Skip the rows whose photos cannot be read.")
    return lambda function: image(text(precision(skip(function))))


@click.command("embed")
@click.argument("table", metavar="ITEMS.csv", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--out",
    "output_path",
    required=True,
    metavar="FILE.h5",
    type=click.Path(path_type=Path),
    help="The dataset.",
)
@make_model_options(DEFAULT_MODEL, f"the image model if it accepts texts, else {DEFAULT_MODEL}")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
def command(
    table: Path,
    output_path: Path,
    image_model: str | None,
    text_model: str | None,
    precision: str,
    skip_unreadable: bool,
    force: bool,
) -> None:
    """Compute a dataset of features from a table of photos and texts.

    ITEMS.csv has the columns `image` (a path relative to the table) and `text`, and optionally
    `id` and `labels`. If the command is interrupted, run it again to resume. It needs the `embed` extra.
    """
    from oscmfh.encoders.embedding import open_encoder_pair
    from oscmfh.io.items import read_item_table
    from oscmfh.io.provenance import Provenance
    from oscmfh.io.writing import check_output_path

    check_output_path(output_path, replace=force)
    items = read_item_table(table)
    encoders = open_encoder_pair(image_model, text_model, precision)
    run_embedding(items, encoders, output_path, Provenance("made by oscmfh embed"), skip_unreadable)
    if items.labels is None:
        click.echo("The table has no `labels` column, or an empty one, so `oscmfh run` cannot use the file.")


def run_embedding(
    items: RawItems, encoders: EncoderPair, output_path: Path, provenance: Provenance, skip_unreadable: bool
) -> None:
    """Run `embed_items` with progress bars, and print a summary."""
    from oscmfh.encoders.embedding import embed_items
    from oscmfh.utils.escaping import replace_control_characters

    with (
        progress_bar("Photos", unit=" photos") as image_bar,
        progress_bar("Texts", unit=" texts") as text_bar,
    ):
        row_count, provenance = embed_items(
            items,
            encoders,
            output_path,
            provenance,
            skip_unreadable=skip_unreadable,
            image_progress=image_bar,
            text_progress=text_bar,
        )
    click.echo(
        replace_control_characters(f"Wrote {row_count:,} rows to {output_path} ({provenance.description}).")
    )

"""The `oscmfh data` commands."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from oscmfh.cli.embed import make_model_options, run_embedding
from oscmfh.cli.progress import progress_bar
from oscmfh.encoders.constants import BAG_OF_WORDS, VGG
from oscmfh.utils.errors import InputError

if TYPE_CHECKING:
    from oscmfh.io.distribution import RawDistribution


@click.group("data")
def command() -> None:
    """List, download and prepare the paper's datasets.

    They are stored under $OSCMFH_DATA, or else in your cache directory.
    """


@command.command("list")
def list_datasets() -> None:
    """Show each dataset's size in the paper, whether it is on disk, and where to get it."""
    from tabulate import tabulate

    from oscmfh.data.synthetic import SHAPES
    from oscmfh.io.datasets.registry import DATASET_REGISTRY, SYNTHETIC_DATASETS, get_data_directory

    rows = []
    for name, entry in DATASET_REGISTRY.items():
        shape = SHAPES[name]
        sizes = [
            shape.train_count,
            shape.query_count,
            shape.image_feature_count,
            shape.text_feature_count,
            shape.class_count,
        ]
        subcommand = "data fetch" if entry.remote else "data prepare"
        state = "on disk" if entry.path.exists() else f"missing: {subcommand}"
        rows.append([name, *sizes, entry.path.relative_to(get_data_directory()), state])
    headers = ["name", "train", "queries", "image", "text", "classes", "file", "state"]
    click.echo(f"Data directory: {get_data_directory()} (set OSCMFH_DATA to change it)\n")
    click.echo(tabulate(rows, headers, intfmt=","))
    for name, entry in DATASET_REGISTRY.items():
        click.echo(f"\n{entry.title}")
        if entry.remote:
            click.echo(f"  oscmfh data fetch {name}: downloads {entry.remote.url}")
        if entry.distribution_source:
            click.echo(f"  oscmfh data prepare {name} DIR: needs in DIR {entry.distribution_source}")
    click.echo(f"\nGenerated, with no file: {', '.join(SYNTHETIC_DATASETS)}")


@command.command("cache")
@click.option("--clear", is_flag=True, help="Delete the converted arrays.")
def manage_cache(clear: bool) -> None:
    """List or clear the conversion cache of large arrays."""
    from tabulate import tabulate

    from oscmfh.io.array_cache import clear_cache, get_cache_directory, list_cache_entries
    from oscmfh.utils.escaping import replace_control_characters

    if clear:
        click.echo(f"Freed {clear_cache() / 1e9:,.2f} GB in {get_cache_directory()}.")
        return
    entries = list_cache_entries()
    rows = [
        [replace_control_characters(source), f"{byte_count / 1e9:,.2f}", f"{created:%Y-%m-%d %H:%M}"]
        for source, byte_count, created in entries
    ]
    if rows:
        click.echo(tabulate(rows, ["source", "GB", "converted"], disable_numparse=True) + "\n")
    gigabytes = sum(entry.byte_count for entry in entries) / 1e9
    click.echo(f"{gigabytes:,.2f} GB in {get_cache_directory()} (set OSCMFH_CACHE to change it)")


@command.command("fetch")
@click.argument("name")
def fetch_dataset(name: str) -> None:
    """Download wiki or mirflickr, and verify its checksum. An existing file is never replaced."""
    from oscmfh.io.datasets.registry import get_dataset_entry

    entry = get_dataset_entry(name)
    with progress_bar(entry.title, unit="B", unit_scale=True) as progress:
        path = entry.fetch(progress)
    if entry.remote is None:
        click.echo(f"{entry.title} is at {path}.")
    elif entry.remote.matches_checksum(path):
        click.echo(f"{entry.title} is at {path}, and its checksum is correct.")
    else:
        click.echo(f"{path} differs from the published file and was kept; remove it to download again.")


@command.command("prepare")
@click.argument("name", type=click.Choice(["nuswide", "mscoco", "mirflickr"], case_sensitive=False))
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--out",
    "output_path",
    metavar="FILE.h5",
    type=click.Path(path_type=Path),
    help="[default: in the data directory]",
)
@make_model_options(VGG, BAG_OF_WORDS)
def prepare_dataset(
    name: str,
    directory: Path,
    output_path: Path | None,
    image_model: str | None,
    text_model: str | None,
    precision: str,
    skip_unreadable: bool,
) -> None:
    """Build a dataset from its raw distribution in DIR, zipped or extracted.

    \b
    nuswide    the authors' features, in the ten most frequent concepts
    mscoco     25,762 labelled images drawn at random, as the paper describes
    mirflickr  the 20,015 images that have a label and a common tag

    `oscmfh data list` lists the archives. mscoco and mirflickr need the `embed` extra, and can be resumed.
    """
    from oscmfh.io.datasets.registry import get_dataset_entry
    from oscmfh.io.distribution import open_distribution
    from oscmfh.io.writing import check_output_path

    entry = get_dataset_entry(name)
    output_path = output_path or entry.prepared_path
    check_output_path(output_path)
    if name == "nuswide" and (image_model or text_model):
        raise InputError("nuswide is distributed as features; remove --image-model and --text-model")
    with open_distribution(entry.distribution_source, directory) as distribution:
        if name == "nuswide":
            _convert_nuswide(distribution, output_path)
        else:
            _embed_distribution(
                name, distribution, output_path, image_model, text_model, precision, skip_unreadable
            )
    override = "" if output_path == entry.path else f" --set {shlex.quote(f'dataset={output_path}')}"
    click.echo(f"To run the methods on it: oscmfh run {name}{override}")


@command.command("reduce-tags")
@click.argument("source", metavar="FILE")
@click.option(
    "--out",
    "output_path",
    required=True,
    metavar="FILE.h5",
    type=click.Path(path_type=Path),
    help="The dataset.",
)
@click.option(
    "--min-tags", type=click.IntRange(0), default=2, show_default=True, help="Minimum tags per row."
)
@click.option(
    "--components", type=click.IntRange(1), default=500, show_default=True, help="Principal components."
)
@click.option("--queries", type=click.IntRange(1), default=836, show_default=True, help="Rows to hold out.")
def reduce_tags(source: str, output_path: Path, min_tags: int, components: int, queries: int) -> None:
    """Apply the paper's preprocessing of MIRFlickr's text to a dataset of tags.

    Rows with too few tags are dropped, queries are redrawn, and the tags are replaced by their principal
    components, which are fitted on the training rows.
    """
    from oscmfh.data import tags
    from oscmfh.io.loading import load_dataset
    from oscmfh.io.writing import check_output_path, write_split_dataset
    from oscmfh.utils.errors import add_error_context

    check_output_path(output_path)
    dataset = load_dataset(source)
    with add_error_context(source):
        reduced = tags.reduce_tags(dataset, min_tags, components, queries)
    write_split_dataset(output_path, reduced)
    click.echo(f"Wrote {len(reduced.train):,} training rows and {queries:,} queries to {output_path}.")


def _convert_nuswide(distribution: RawDistribution, output_path: Path) -> None:
    from oscmfh.data.synthetic import SHAPES
    from oscmfh.io.datasets.nuswide import prepare_nuswide

    expected_count = SHAPES["nuswide"].train_count + SHAPES["nuswide"].query_count
    with progress_bar("NUS-WIDE", unit=" lines", unit_scale=True) as progress:
        row_count = prepare_nuswide(distribution, output_path, progress)
    comparison = (
        "as in the paper"
        if row_count == expected_count
        else f"the paper has {expected_count:,}, so this is not its data"
    )
    click.echo(f"Wrote {row_count:,} rows to {output_path} ({comparison}).")


def _embed_distribution(
    name: str,
    distribution: RawDistribution,
    output_path: Path,
    image_model: str | None,
    text_model: str | None,
    precision: str,
    skip_unreadable: bool,
) -> None:
    from oscmfh.encoders.embedding import open_encoder_pair
    from oscmfh.encoders.opening import check_embed_extra
    from oscmfh.io.datasets.mirflickr import read_mirflickr
    from oscmfh.io.datasets.mscoco import read_mscoco

    check_embed_extra()
    items, provenance = read_mscoco(distribution) if name == "mscoco" else read_mirflickr(distribution)
    model_names = (image_model or VGG, text_model or BAG_OF_WORDS)
    if model_names != (VGG, BAG_OF_WORDS):
        provenance = replace(provenance, follows=None)
    run_embedding(items, open_encoder_pair(*model_names, precision), output_path, provenance, skip_unreadable)

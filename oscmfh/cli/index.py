"""The `oscmfh index` commands."""

import csv
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from oscmfh.encoders.constants import DEFAULT_MODEL
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error
from oscmfh.utils.escaping import escape_csv, replace_control_characters

if TYPE_CHECKING:
    from oscmfh import Index
    from oscmfh.index.items import Id
    from oscmfh.index.sync import SyncResult
    from oscmfh.io.loading import ItemArrays

# An id, its distance, and the path of its photo.
type _Hit = tuple[Id, float, Path | None]

_FILE = click.Path(dir_okay=False, path_type=Path)
_MAX_LISTED = 20


def _make_file_option[F: Callable[..., Any]](*names: str, **attributes: Any) -> Callable[[F], F]:
    """Return an option that rejects a second file. By default, click would ignore all but the last."""

    def get_single_value(
        _context: click.Context, _option: click.Parameter, values: tuple[object, ...]
    ) -> object:
        if len(values) > 1:
            raise click.BadParameter(f"it was given {len(values)} times, but takes one file")
        return values[0] if values else None

    attributes.setdefault("metavar", "FILE[:ARRAY]")
    return click.option(*names, multiple=True, callback=get_single_value, **attributes)


_path_argument = click.argument("path", metavar="INDEX", type=click.Path(path_type=Path))
_ids_option = _make_file_option("--ids", help="Ids: a vector, or a text file with one per line.")
_image_option = _make_file_option("--image", help="Image features, one row per item.")
_text_option = _make_file_option("--text", help="Text features, one row per item.")
_photos_option = click.option(
    "--photos",
    "directories",
    metavar="DIR",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A directory of photos, which is searched recursively. Repeatable.",
)
_items_option = _make_file_option(
    "--items",
    "table",
    metavar="ITEMS.csv",
    type=_FILE,
    help="A table: image, and optionally text, id, labels.",
)


@click.group("index")
def command() -> None:
    """Maintain and search a persistent index that trains as items are added.

    It takes features from any file that `oscmfh run` reads or, if created with --model, photos and sentences.
    """


@command.command("create")
@_path_argument
@click.option("--model", help=f"A pretrained encoder: a directory, or a hub name such as {DEFAULT_MODEL}.")
@click.option("--shared-space", is_flag=True, help="Image and text features come from one joint encoder.")
@click.option("--no-sketches", is_flag=True, help="Store no sketches, and search only by hash code.")
@click.option("--store-vectors", is_flag=True, help="Store the features too, to rerank results exactly.")
@click.option("--method", default="mesh", show_default=True, help="mesh or oscmfh.")
@click.option("--bits", default=64, show_default=True, help="The code length.")
@click.option("--seed", default=0, show_default=True)
@click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Set `features` or a method's parameter."
)
def create_index(path: Path, no_sketches: bool, assignments: tuple[str, ...], **options: Any) -> None:
    """Create an empty index."""
    from oscmfh import Index
    from oscmfh.experiment.config.yaml_parser import parse_overrides

    options |= {"sketches": not no_sketches, **parse_overrides(assignments)}
    Index.create(path, **options)
    click.echo(f"Created {path}")


@command.command("add")
@_path_argument
@_photos_option
@_items_option
@_ids_option
@_image_option
@_text_option
@_make_file_option("--labels", help="Class ids or names, or a binary matrix.")
def add_items(
    path: Path, directories: tuple[Path, ...], table: Path | None, **references: str | None
) -> None:
    """Add a directory of photos, a table of photos and captions, or --ids with their features.

    Labelled pairs also train the model. Photos that are already indexed are skipped, and no item is removed.
    """
    from oscmfh import Index

    source_count = sum(map(bool, (directories, table, any(references.values()))))
    if source_count != 1 or not (directories or table or references["ids"]):
        raise InputError("pass one of --photos DIR, --items ITEMS.csv, or --ids FILE with --image or --text")
    if directories or table:
        _run_sync(path, directories, table, mirror=False)
        return
    index = Index.open(path)
    arrays = _read_arrays(index, **references)
    assert arrays.ids is not None
    click.echo(replace_control_characters(arrays.array_summary))
    with index, add_error_context(path):
        index.add(arrays.ids, arrays.features.get("image"), arrays.features.get("text"), arrays.labels)
    click.echo(f"Added {len(arrays.ids):,}; {path} now has {len(index):,} items")


@command.command("sync")
@_path_argument
@_photos_option
@_items_option
@click.option("--remove-others", is_flag=True, help="Also remove the items of all other sources.")
def sync_index(path: Path, directories: tuple[Path, ...], table: Path | None, remove_others: bool) -> None:
    """Add, replace, rename and remove items, so that the index matches the directories or the table.

    Only new and changed photos are encoded.
    """
    if bool(directories) == bool(table):
        raise InputError("pass one of --photos DIR or --items ITEMS.csv")
    _run_sync(path, directories, table, mirror=True, remove_others=remove_others)


@command.command("remove")
@_path_argument
@click.argument("id_arguments", metavar="[ID]...", nargs=-1)
@_ids_option
@_image_option
@_text_option
def remove_items(
    path: Path, id_arguments: tuple[str, ...], ids: str | None, image: str | None, text: str | None
) -> None:
    """Remove items, their sketches and stored vectors, and any class that no other item has.

    mesh also unlearns pairs if the index stores vectors, or if --image and --text are their features.
    """
    from oscmfh import Index

    index = Index.open(path)
    removed_ids = [*id_arguments, *_read_ids(index, ids)]
    if not removed_ids:
        raise InputError("pass the ids to remove as arguments, or with --ids FILE")
    features = {}
    if image or text:
        features = _read_arrays(index, image=image, text=text, row_count=len(removed_ids)).features
    with index, add_error_context(path):
        index.remove(removed_ids, features.get("image"), features.get("text"))
    action = "Removed and unlearned" if features else "Removed"
    click.echo(f"{action} {len(removed_ids):,}; {path} now has {len(index):,} items")


@command.command("search")
@_path_argument
@click.option("--words", "sentences", multiple=True, help="A query sentence. Repeatable.")
@click.option("--photo", "photos", multiple=True, type=_FILE, help="A query photo. Repeatable.")
@_make_file_option("--image", help="Image features, one row per query.")
@_make_file_option("--text", help="Text features, one row per query.")
@click.option("-k", "--k", default=10, show_default=True, help="The number of results per query.")
@click.option("--likeness", type=float, help="From 0 (hash codes only) to 1 (sketches only).  [default: 0.5]")
@click.option("--label", "labels", multiple=True, help="Search only items with this label. Repeatable.")
@_make_file_option("--ids", help="Search only the items with these ids.")
@click.option(
    "--against",
    type=click.Choice(["image", "text"]),
    default="image",
    show_default=True,
    help="The modality by which an item with both is compared.",
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "json"], case_sensitive=False),
    default="table",
)
@click.option("--html", metavar="FILE", type=_FILE, help="Also write the results as a page of thumbnails.")
def search_index(
    path: Path,
    sentences: tuple[str, ...],
    photos: tuple[Path, ...],
    image: str | None,
    text: str | None,
    labels: tuple[str, ...],
    ids: str | None,
    output_format: str,
    html: Path | None,
    **options: Any,
) -> None:
    """Print the nearest items to each query. Queries and ranks count from 1."""
    from oscmfh import Index
    from oscmfh.index.html_results import ResultEntry, check_replaceable, write_results_page

    if sum(map(bool, (sentences, photos, image, text))) != 1:
        raise InputError("pass the queries as one of --words TEXT, --photo FILE, --image FILE or --text FILE")
    if not all(sentence.strip() for sentence in sentences):
        raise InputError("--words is blank; pass a query sentence")
    if html:
        check_replaceable(html)
    index = Index.open(path)
    if sentences:
        features = index.encoder.encode_texts(sentences)
        queries = [ResultEntry(sentence) for sentence in sentences]
    elif photos:
        features = index.encoder.encode_photos(photos)
        queries = [ResultEntry(str(photo), photo) for photo in photos]
    else:
        [features] = _read_arrays(index, image=image, text=text).features.values()
        queries = [ResultEntry(f"Query {row + 1}") for row in range(features.shape[0])]
    options |= {"labels": labels or None, "ids": _read_ids(index, ids) if ids else None}
    with add_error_context(path):
        distances, hit_ids = index.search(features, "text" if sentences or text else "image", **options)
    _report_unknown_labels(labels, index)
    hits = [
        [(id_, distance, index.photo(id_)) for id_, distance in zip(*row, strict=True)]
        for row in zip(hit_ids.tolist(), distances.tolist(), strict=True)
    ]
    _print_hits(hits, output_format)
    if html:
        entries = [[ResultEntry(str(id_), photo, distance) for id_, distance, photo in row] for row in hits]
        write_results_page(html, f"Results in {path.name}", list(zip(queries, entries, strict=True)))
        click.echo(f"Wrote {html}", err=True)


@command.command("info")
@_path_argument
@click.option(
    "--format", "output_format", type=click.Choice(["table", "json"], case_sensitive=False), default="table"
)
def print_info(path: Path, output_format: str) -> None:
    """Print the index's settings and counts."""
    from oscmfh import Index
    from oscmfh.methods.parameters import get_public_name

    info = Index.open(path).info()
    if output_format == "json":
        click.echo(json.dumps(info))
        return
    info["parameters"] = [f"{get_public_name(name)}={value}" for name, value in info["parameters"].items()]
    for name, value in info.items():
        click.echo(f"{name:<25}{replace_control_characters(_format_value(value))}")
    if "rows kept as anchors" in info:
        click.echo("The anchors disclose those rows' features. To erase them, add the items to a new index.")


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list) and value:
        return ", ".join(map(_format_value, value))
    return "none yet" if value in (None, []) else str(value)


def _read_arrays(index: Index, **references: Any) -> ItemArrays:
    """Read the referenced arrays. The index's feature counts determine their orientation."""
    from oscmfh.cli.progress import progress_bar
    from oscmfh.io.loading import read_items

    with progress_bar("Loading", unit="B", unit_scale=True) as progress:
        return read_items(**references, feature_counts=index.widths, progress=progress)


def _read_ids(index: Index, reference: str | None) -> list[Id]:
    return (_read_arrays(index, ids=reference).ids or []) if reference else []


def _run_sync(
    path: Path, directories: Sequence[Path], table: Path | None, mirror: bool, remove_others: bool = False
) -> None:
    """Update the index from `directories` or `table`, and report skipped files, conflicts and errors."""
    from oscmfh import Index
    from oscmfh.cli.progress import progress_bar
    from oscmfh.index.sync import read_directory_source, read_table_source, sync_photos

    index = Index.open(path)
    source = read_table_source(table, index) if table else read_directory_source(directories, index)
    with progress_bar("Encoding", unit=" photos") as progress:
        result = sync_photos(index, source, mirror, progress, remove_others)
    click.echo(f"{_summarize_sync(result)}; {path} now has {len(index):,} items")
    if count := result.plan.other_count:
        click.echo(f"Kept {count:,} from other sources; --remove-others removes them")
    if files := source.unsupported_files:
        heading = f"Skipped {len(files):,} in an unsupported format; convert them to JPEG or PNG to add them"
        click.echo(_format_list(heading, files), err=True)
    errors = []
    if conflicts := result.plan.conflicts:
        heading = (
            f"{len(conflicts):,} of the items differ from the source in their photo or text, and were not "
            "replaced; run `index sync --items` with a text column, remove them first, or use other ids"
        )
        errors.append(_format_list(heading, conflicts))
    if result.errors:
        heading = f"{len(result.errors):,} of the photos cannot be indexed; fix them, and repeat the command"
        errors.append(_format_list(heading, result.errors))
    if result.unavailable_directories:
        heading = (
            "these directories are empty or dangling links, so their items were not removed; mount them, or "
            "delete them to remove the items"
        )
        errors.append(_format_list(heading, sorted(result.unavailable_directories)))
    if errors:
        raise InputError("\n".join(errors))


def _summarize_sync(result: SyncResult) -> str:
    counts = {
        "replaced": result.replaced_count,
        "relabelled": len(result.plan.to_relabel),
        "renamed": result.plan.renamed_count,
        "removed": result.removed_count,
        "unchanged": result.plan.unchanged_count,
    }
    summary = f"Added {result.added_count:,}"
    summary += "".join(f", {action} {count:,}" for action, count in counts.items() if count)
    if result.text_count or result.labelled_count:
        summary += f" (encoded {result.text_count:,} with a text and {result.labelled_count:,} with a label)"
    return summary


def _format_list(heading: str, values: Sequence[object]) -> str:
    lines = [heading, *(f"  {replace_control_characters(str(value))}" for value in values[:_MAX_LISTED])]
    if len(values) > _MAX_LISTED:
        lines.append(f"  and {len(values) - _MAX_LISTED:,} more")
    return "\n".join(lines)


def _report_unknown_labels(labels: Sequence[str], index: Index) -> None:
    from oscmfh.index.validation import validate_label_filter

    for label in labels:
        if not validate_label_filter(label, classes := index.classes):
            note = (
                make_unknown_name_error("label", label, map(str, classes))
                if classes
                else "no item has a label"
            )
            click.echo(replace_control_characters(f"Note: {note}"), err=True)


def _escape_id(id_: Id, output_format: str) -> Id:
    if isinstance(id_, int) or output_format == "json":
        return id_
    # A file name that is not valid UTF-8 has surrogates, which stdout cannot encode.
    text = id_.encode(errors="backslashreplace").decode()
    return escape_csv(text) if output_format == "csv" else replace_control_characters(text)


def _print_hits(hits: list[list[_Hit]], output_format: str) -> None:
    """Print one row per hit. If any hit's photo does not exist, add the column `missing`."""
    rows = [
        (
            query,
            rank,
            _escape_id(id_, output_format),
            distance if isinstance(distance, int) else float(f"{distance:.6g}"),
            photo is not None and not photo.exists(),
        )
        for query, query_hits in enumerate(hits, 1)
        for rank, (id_, distance, photo) in enumerate(query_hits, 1)
    ]
    missing_count = sum(row[-1] for row in rows)
    headers = ["query", "rank", "id", "distance", *(["missing"] if missing_count else [])]
    table = [row[: len(headers)] for row in rows]
    if output_format == "json":
        click.echo(json.dumps([dict(zip(headers, row, strict=True)) for row in table]))
    elif output_format == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows([headers, *table])
    else:
        from tabulate import tabulate

        click.echo(tabulate(table, headers, disable_numparse=True))
    if missing_count:
        click.echo(
            f"The photos of {missing_count:,} of the results are missing; run `oscmfh index sync`", err=True
        )

"""Updating an index that has a pretrained model from directories or a table of photos."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import batched, pairwise
from pathlib import Path

import numpy as np

from oscmfh.data.labels import ClassName
from oscmfh.encoders.images import UnreadableImagesError, is_image_file, is_unsupported_image_file
from oscmfh.index.index import Index, ItemInfo, list_items, lock_index
from oscmfh.index.sync_plan import PhotoSource, SourcePhoto, SyncPlan, plan_sync
from oscmfh.io.directories import walk_files
from oscmfh.utils.errors import InputError
from oscmfh.utils.progress import ProgressCallback

# The index is saved after this many photos, which bounds the work that a kill can lose.
_PHOTOS_PER_SAVE = 2000


@dataclass
class SyncResult:
    """The executed `plan`, and the counts of its changes.

    Attributes:
        errors: One message per photo that could not be indexed.
        unavailable_directories: Empty directories and dangling links, whose items were not removed.
    """

    plan: SyncPlan
    added_count: int = 0
    replaced_count: int = 0
    removed_count: int = 0
    text_count: int = 0
    labelled_count: int = 0
    errors: list[str] = field(default_factory=list)
    unavailable_directories: set[Path] = field(default_factory=set)


def read_directory_source(directories: Sequence[Path], index: Index) -> PhotoSource:
    """List the photos under `directories`, which may overlap. Raise InputError if one has no photo."""
    source = PhotoSource([])
    file_by_path: dict[str, Path] = {}
    for directory in directories:
        all_files = list(walk_files(directory))
        files = list(filter(is_image_file, all_files))
        unsupported = list(filter(is_unsupported_image_file, all_files))
        if not files:
            note = f", only unsupported formats such as {unsupported[0].name}" if unsupported else ""
            raise InputError(
                f"{directory} contains no .jpg, .png or other supported photo{note}; the index is unchanged"
            )
        file_by_path |= dict(zip(_make_stored_paths(files, index), files, strict=True))
        source.unsupported_files += unsupported
        source.directories.append(index.path.parent / _make_stored_prefix(directory, index))
    source.photos = [SourcePhoto(file, stored_path) for stored_path, file in file_by_path.items()]
    return source


def read_table_source(table: Path, index: Index) -> PhotoSource:
    """Read a table with the column `image`, and optionally `id`, `text` and `labels`."""
    from oscmfh.io.items import read_item_table

    items = read_item_table(table, required=("image",))
    if not len(items):
        raise InputError(f"{table}: the table has no rows; the index is unchanged")
    files = [Path(str(photo)) for photo in items.photos]
    label_sets: list[set[ClassName]] = [set() for _ in files]
    if items.labels is not None:
        names, matrix = items.labels.names or range(items.labels.shape[1]), items.labels.sparse
        label_sets = [
            {names[column] for column in matrix.indices[start:stop]}
            for start, stop in pairwise(matrix.indptr)
        ]
    [stored_table] = _make_stored_paths([table], index)
    return PhotoSource(
        [
            SourcePhoto(
                files[row],
                stored_path,
                items.ids[row] if "id" in items.columns else None,
                items.texts[row].strip() if "text" in items.columns else None,
                label_sets[row] if "labels" in items.columns else None,
                stored_table,
            )
            for row, stored_path in enumerate(_make_stored_paths(files, index))
        ]
    )


def sync_photos(
    index: Index,
    source: PhotoSource,
    mirror: bool,
    progress: ProgressCallback | None = None,
    remove_others: bool = False,
) -> SyncResult:
    """Apply and save the changes of `plan_sync`. The model is loaded only if a photo must be encoded."""
    with lock_index(index):
        plan = plan_sync(source, list_items(index), index.path.parent, mirror, remove_others)
        result = SyncResult(plan, errors=list(plan.errors))
        # Removal is deferred until some photo is usable, so that a bad source cannot empty the index.
        can_remove = bool(plan.unchanged_count or plan.to_update or plan.to_relabel)
        if can_remove:
            _remove_items(index, source, result)
        if plan.to_update:
            new_ids, records = zip(*plan.to_update.values(), strict=True)
            index.rename(list(plan.to_update), new_ids, records)
        if plan.to_relabel:
            index.set_labels(list(plan.to_relabel), list(plan.to_relabel.values()))
    for block_index, block in enumerate(batched(plan.to_encode, _PHOTOS_PER_SAVE, strict=False)):

        def report_progress(count: int, offset: int = block_index * _PHOTOS_PER_SAVE) -> None:
            if progress:
                progress(offset + count, len(plan.to_encode))

        _encode_photos(index, block, result, report_progress)
    if not can_remove and (result.added_count or result.replaced_count):
        with lock_index(index):
            _remove_items(index, source, result)
    return result


def _remove_items(index: Index, source: PhotoSource, result: SyncResult) -> None:
    """Remove the planned items, except those whose photos may be on an unmounted volume."""
    ids, find_unavailable = [], cache(_find_unavailable_directory)
    for id_ in result.plan.to_remove:
        directory = find_unavailable(photo.parent) if (photo := index.photo(id_)) else None
        if directory and any(map(directory.is_relative_to, source.directories)):
            result.unavailable_directories.add(directory)
        elif id_ in index:  # Another writer may have removed it during the encoding.
            ids.append(id_)
    if ids:
        index.remove(ids)
        result.removed_count = len(ids)


def _find_unavailable_directory(directory: Path) -> Path | None:
    """Return the nearest existing path at or above `directory`, if it is empty or a dangling link."""
    path = next(path for path in (directory, *directory.parents) if path.exists(follow_symlinks=False))
    return path if not path.exists() or (path.is_dir() and not any(path.iterdir())) else None


def _encode_photos(
    index: Index,
    pending: Sequence[tuple[SourcePhoto, ItemInfo | None]],
    result: SyncResult,
    report_progress: Callable[[int], None],
) -> None:
    """Encode, upsert and save the readable photos of `pending`."""
    photos, items = zip(*pending, strict=True)
    # The records precede the encoding, so that the next run detects a photo that changes in between.
    records = [photo.make_record(item) for photo, item in pending]
    ids = [item.id if item else photo.id for photo, item in pending]
    features: dict[int, np.ndarray] = {}
    try:
        for rows, batch in index.encoder.iter_image_batches([photo.file for photo in photos]):
            features.update(zip(rows, batch, strict=True))
            report_progress(rows[-1] + 1)
    except UnreadableImagesError as error:
        result.errors += error.reasons.values()
    pair_rows = [row for row in features if photos[row].text]
    image_rows = [row for row in features if not photos[row].text]
    text_features = index.encoder.encode_texts([photos[row].text for row in pair_rows]) if pair_rows else None
    with lock_index(index):
        # Another writer may have changed the labels during the encoding.
        stored_ids = [id_ for id_ in ids if id_ in index]
        stored_labels = dict(zip(stored_ids, index.get_labels(stored_ids), strict=True))
        labels = [
            stored_labels.get(id_, set()) if photo.labels is None else photo.labels
            for id_, photo in zip(ids, photos, strict=True)
        ]
        # Pairs are first, because an index without sketches needs a trained model for the other items.
        for rows, text in ((pair_rows, text_features), (image_rows, None)):
            if rows:
                index.upsert(
                    [ids[row] for row in rows],
                    image=np.array([features[row] for row in rows]),
                    text=text,
                    labels=[labels[row] for row in rows],
                    photos=[records[row] for row in rows],
                )
    replaced_count = sum(items[row] is not None for row in features)
    result.replaced_count += replaced_count
    result.added_count += len(features) - replaced_count
    result.text_count += len(pair_rows)
    result.labelled_count += sum(bool(labels[row]) for row in features)


def _make_stored_paths(files: Sequence[Path], index: Index) -> list[str]:
    """Return paths relative to the index's directory where possible, so that both can be moved together."""
    make_prefix = cache(_make_stored_prefix)
    return [make_prefix(directory, index) + name for directory, name in map(os.path.split, files)]


def _make_stored_prefix(directory: str | Path, index: Index) -> str:
    absolute = Path(os.path.abspath(directory))  # noqa: PTH100  (`resolve` would rename a linked album)
    for candidate in (absolute, absolute.resolve()):
        if candidate.is_relative_to(index.path.parent):
            return "".join(f"{name}/" for name in candidate.relative_to(index.path.parent).parts)
    return absolute.as_posix().removesuffix("/") + "/"

"""Comparing a directory or table of photos with an index's items, without encoding anything."""

import json
import os
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path

from oscmfh.data.labels import ClassName
from oscmfh.index.index import ItemInfo
from oscmfh.index.items import Id, PhotoRecord

_READ_BYTES = 1 << 20


@dataclass(eq=False)
class SourcePhoto:
    """One photo of a source. A `text` or `labels` of None means that the source does not specify it.

    Attributes:
        stored_path: The path as a `PhotoRecord` holds it.
        explicit_id: The id in the source's `id` column, if it has one.
        table: The path of the table that lists the photo, as a `PhotoRecord` holds it.
    """

    file: Path
    stored_path: str
    explicit_id: Id | None = None
    text: str | None = None
    labels: set[ClassName] | None = None
    table: str | None = None

    @property
    def id(self) -> Id:
        return self.stored_path if self.explicit_id is None else self.explicit_id

    @cached_property
    def stamp(self) -> str | None:
        """The size and modification time, or None if the file is missing."""
        with suppress(OSError):
            status = self.file.stat()
            return f"{status.st_size} {status.st_mtime_ns}"
        return None

    @cached_property
    def checksum(self) -> int | None:
        with suppress(OSError):  # The encoder reports why the file is unreadable.
            if self.file.is_file():
                checksum = 0
                with self.file.open("rb") as file:
                    for block in iter(partial(file.read, _READ_BYTES), b""):
                        checksum = zlib.crc32(block, checksum)
                return checksum
        return None

    def make_record(self, item: ItemInfo | None) -> PhotoRecord:
        """Return the record of the photo, which replaces `item` if there is one."""
        table = self.table or (item.photo.table if item and item.photo else None)
        return PhotoRecord(self.stored_path, self.stamp, self.checksum, _hash_text(self.text or ""), table)


@dataclass
class PhotoSource:
    """The photos of some directories or of a table.

    Attributes:
        unsupported_files: Image files in formats that cannot be decoded, such as camera RAW.
        directories: The absolute directories that were searched.
    """

    photos: list[SourcePhoto]
    unsupported_files: list[Path] = field(default_factory=list)
    directories: list[Path] = field(default_factory=list)


@dataclass
class SyncPlan:
    """The changes that bring an index up to date with a source.

    Attributes:
        to_encode: The new and changed photos, each with the item that it replaces or None.
        to_update: By current id, the new id and photo record of the items that need no encoding.
        to_relabel: By new id, the new labels of those items.
        to_remove: The ids of the source's items that it no longer has.
        conflicts: The ids of the items that differ from the source and must not be replaced.
        errors: One message per photo that does not exist or whose id is not unique.
        other_count: The number of items that a sync retains because they belong to other sources.
    """

    to_encode: list[tuple[SourcePhoto, ItemInfo | None]] = field(default_factory=list)
    to_update: dict[Id, tuple[Id, PhotoRecord]] = field(default_factory=dict)
    to_relabel: dict[Id, set[ClassName]] = field(default_factory=dict)
    to_remove: list[Id] = field(default_factory=list)
    conflicts: list[Id] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    renamed_count: int = 0
    unchanged_count: int = 0
    other_count: int = 0


def plan_sync(
    source: PhotoSource, items: Sequence[ItemInfo], directory: Path, mirror: bool, remove_others: bool
) -> SyncPlan:
    """Compare `source` with the `items` of an index in `directory`.

    With `mirror`, the source is authoritative: it replaces any item that it lists, and its items that it no
    longer lists are removed. With `remove_others` too, every item counts as one of its items. Without
    `mirror`, no item is removed, and none loses its text.
    """
    plan = SyncPlan()
    matches = _match_by_location(_select_unique_ids(source.photos, items, plan.errors), items, directory)
    owned_ids: set[Id] = set()
    if mirror:
        owned_items = items if remove_others else _list_owned_items(source, matches, items, directory)
        owned_ids = {item.id for item in owned_items}
    _match_by_content(matches, items, directory, mirror, owned_ids)
    for photo, item in matches.items():
        if photo.stamp is None:
            plan.errors.append(f"{photo.file}: there is no such file")
        elif item is None:
            plan.to_encode.append((photo, None))
        else:
            _plan_item(plan, photo, item, mirror)
    if mirror:
        matched_ids = {item.id for item in matches.values() if item}
        unmatched_ids = [item.id for item in items if item.id not in matched_ids]
        plan.to_remove = [id_ for id_ in unmatched_ids if id_ in owned_ids]
        plan.other_count = len(unmatched_ids) - len(plan.to_remove)
    return plan


def _list_owned_items(
    source: PhotoSource,
    matches: dict[SourcePhoto, ItemInfo | None],
    items: Sequence[ItemInfo],
    directory: Path,
) -> list[ItemInfo]:
    """Return the items that belong to `source`, including those that it no longer lists."""
    if source.directories:
        roots = {*source.directories, *(root.resolve() for root in source.directories)}

        @cache
        def is_searched(parent: str) -> bool:
            paths = directory / parent, (directory / parent).resolve()
            return any(path.is_relative_to(root) for path in paths for root in roots)

        return [item for item in items if item.photo and is_searched(os.path.split(item.photo.path)[0])]
    # A table supersedes one whose items it mostly lists, since each export may have a new file name.
    item_counts, listed_counts = (
        Counter(item.photo.table for item in group if item and item.photo and item.photo.table)
        for group in (items, matches.values())
    )
    tables = {photo.table for photo in matches}
    tables.update(table for table, count in listed_counts.items() if 2 * count > item_counts[table])
    return [item for item in items if item.photo and item.photo.table in tables]


def _select_unique_ids(
    photos: Sequence[SourcePhoto], items: Sequence[ItemInfo], errors: list[str]
) -> list[SourcePhoto]:
    """Return one photo per id, preferring an indexed path, and append an error for each of the others."""
    indexed_paths = {item.photo.path for item in items if item.photo}
    photo_by_id: dict[str, SourcePhoto] = {}
    for photo in sorted(photos, key=lambda photo: photo.stored_path not in indexed_paths):
        if (first := photo_by_id.setdefault(_normalize_key(photo.id), photo)) is not photo:
            errors.append(
                f"{photo.file}: its id equals that of {first.file} after path and Unicode normalisation"
            )
    selected = set(photo_by_id.values())
    return [photo for photo in photos if photo in selected]


def _match_by_location(
    photos: Sequence[SourcePhoto], items: Sequence[ItemInfo], directory: Path
) -> dict[SourcePhoto, ItemInfo | None]:
    """Match photos to items by id or, without explicit ids, by real path. Omit further links to one file."""
    item_by_id = {_normalize_key(item.id): item for item in items}
    matches = {photo: item_by_id.get(_normalize_key(photo.id)) for photo in photos}
    unmatched = [photo for photo, item in matches.items() if item is None and photo.explicit_id is None]
    if not unmatched:
        return matches
    resolve_directory = cache(os.path.realpath)

    def resolve_path(path: Path) -> tuple[str, str]:
        parent, name = os.path.split(os.path.realpath(path) if path.is_symlink() else path)
        return resolve_directory(parent), name

    matched_ids = {item.id for item in matches.values() if item}
    item_by_path = {
        resolve_path(directory / item.photo.path): item
        for item in items
        if item.photo and item.id not in matched_ids
    }
    seen_paths = {resolve_path(photo.file) for photo, item in matches.items() if item}
    for photo in sorted(unmatched, key=lambda photo: photo.file.is_symlink()):
        if (path := resolve_path(photo.file)) in seen_paths:
            del matches[photo]
            continue
        seen_paths.add(path)
        if (item := item_by_path.get(path)) and item.photo:
            matches[photo], photo.stored_path = item, item.photo.path
    return matches


def _match_by_content(
    matches: dict[SourcePhoto, ItemInfo | None],
    items: Sequence[ItemInfo],
    directory: Path,
    mirror: bool,
    owned_ids: set[Id],
) -> None:
    """Update `matches` for renamed files, by size and checksum."""
    # If ids are paths, a file may also have been renamed over another one.
    candidates = [
        photo
        for photo, item in matches.items()
        if photo.stamp
        and (
            item is None or (mirror and photo.explicit_id is None and not _is_same_content(photo, item.photo))
        )
    ]
    if not candidates:
        return
    fixed_photos = matches.keys() - candidates
    fixed_ids = {item.id for photo in fixed_photos if (item := matches[photo])}
    orphans = [
        (item.photo, item)
        for item in items
        if item.photo
        and item.id not in fixed_ids
        and (item.id in owned_ids or not (directory / item.photo.path).exists())
    ]
    moved = _pair_by_checksum([photo for photo in candidates if mirror or photo.explicit_id is None], orphans)
    moved_ids = {item.id for item in moved.values()}
    for photo in candidates:
        item = matches[photo]
        matches[photo] = moved.get(photo) or (item if item and item.id not in moved_ids else None)


def _pair_by_checksum(
    photos: list[SourcePhoto], orphans: list[tuple[PhotoRecord, ItemInfo]]
) -> dict[SourcePhoto, ItemInfo]:
    """Pair photos with items of equal size and checksum. Copies pair by file name, and then in path order."""
    pairs: dict[SourcePhoto, ItemInfo] = {}
    for get_name in (lambda path: path.rpartition("/")[2], lambda _: ""):
        paired_ids = {item.id for item in pairs.values()}
        stacks: dict[tuple[str, str], dict[int | None, list[ItemInfo]]] = {}
        for record, item in sorted(orphans, key=lambda orphan: orphan[0].path, reverse=True):
            if record.stamp and item.id not in paired_ids:
                key = get_name(record.path), record.stamp.split()[0]
                stacks.setdefault(key, {}).setdefault(record.checksum, []).append(item)
        for photo in sorted(photos, key=lambda photo: photo.stored_path):
            # The size is compared first, so that most new files are not read.
            same_size = stacks.get((get_name(photo.stored_path), str(photo.stamp).split()[0]))
            if photo not in pairs and same_size and (copies := same_size.get(photo.checksum)):
                pairs[photo] = copies.pop()
    return pairs


def _plan_item(plan: SyncPlan, photo: SourcePhoto, item: ItemInfo, mirror: bool) -> None:
    record = item.photo
    if record is None:  # The item was added from features.
        if mirror:
            _plan_replacement(plan, photo, item, is_allowed=True)
        else:
            plan.unchanged_count += 1
        return
    # An id that was the path follows the file. Any other id stays, unless the source has its own.
    follows_path = photo.explicit_id is None and item.id == record.path
    new_id = photo.id if follows_path or photo.explicit_id is not None else item.id
    is_same_content, is_moved = _is_same_content(photo, record), photo.stored_path != record.path
    is_renamed = is_same_content and (is_moved or _normalize_key(new_id) != _normalize_key(item.id))
    is_same_text = _is_same_text(photo, item)
    labels = item.labels if photo.labels is None else photo.labels
    is_relabelled = set(map(_normalize_key, labels)) != set(map(_normalize_key, item.labels))

    if is_same_content:
        checksum = photo.checksum if record.checksum is None else record.checksum
        description = _hash_text(photo.text) if photo.text and is_same_text else record.description
        table = (photo.table or record.table) if mirror else (record.table or photo.table)
        new_record = PhotoRecord(photo.stored_path, photo.stamp, checksum, description, table)
        if is_renamed or new_record != record:
            plan.to_update[item.id] = (new_id if is_renamed else item.id), new_record
    if is_renamed:
        plan.renamed_count += 1
        item = item._replace(id=new_id)

    if not (is_same_content and is_same_text):
        is_allowed = mirror or (not item.has_text and (is_same_content or not is_moved))
        _plan_replacement(plan, photo, item, is_allowed)
    elif is_relabelled and photo.text and labels and not item.is_trained:
        plan.to_encode.append((photo, item))  # Training needs the features.
    elif is_relabelled:
        plan.to_relabel[item.id] = labels
    elif not is_renamed:
        plan.unchanged_count += 1


def _plan_replacement(plan: SyncPlan, photo: SourcePhoto, item: ItemInfo, is_allowed: bool) -> None:
    # The index does not store texts, so it can replace a pair only if the source supplies the text.
    if is_allowed and not (item.has_text and photo.text is None):
        plan.to_encode.append((photo, item))
    else:
        plan.conflicts.append(item.id)


def _is_same_content(photo: SourcePhoto, record: PhotoRecord | None) -> bool:
    if record is None:
        return False
    is_same_path = photo.stored_path == record.path
    if record.checksum is None:  # The index never read the file, and knows only its path.
        return is_same_path
    return (is_same_path and photo.stamp == record.stamp) or photo.checksum == record.checksum


def _is_same_text(photo: SourcePhoto, item: ItemInfo) -> bool:
    if not photo.text:
        return photo.text is None or not item.has_text
    if not (item.has_text and item.photo):
        return False
    return item.photo.description in (None, _hash_text(photo.text), _hash_text(photo.text, item.labels))


def _hash_text(text: str, labels: Iterable[ClassName] = ()) -> int | None:
    return zlib.crc32(json.dumps([text, *sorted(map(str, labels))]).encode()) if text else None


def _normalize_key(value: Id) -> str:
    return unicodedata.normalize("NFC", str(value))

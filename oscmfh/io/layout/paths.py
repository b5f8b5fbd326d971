"""The data files that a user's paths stand for."""

import os
from collections.abc import Sequence
from pathlib import Path

from oscmfh.io.formats.delimited import COMPRESSION_MODULES, TEXT_SUFFIXES
from oscmfh.io.formats.detection import ARRAY_SUFFIXES, PICKLE_SUFFIXES, TABLE_SUFFIXES
from oscmfh.io.formats.shards import is_shard_pattern
from oscmfh.io.layout.names import parse_role

type Location = str | os.PathLike[str]

_CLIP_RETRIEVAL_SHARDS = ("img_emb/img_emb_*.npy", "text_emb/text_emb_*.npy")


def to_paths(source: Location | Sequence[Location]) -> list[Path]:
    return [expand_user(path) for path in ([source] if isinstance(source, str | os.PathLike) else source)]


def expand_user(path: Location) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's raises for an unknown `~user`)


def get_stem(path: Path) -> str:
    """Return `I_tr` for both I_tr.csv and I_tr.csv.gz."""
    return _strip_compression_suffix(path).stem


def has_data_suffix(path: Path) -> bool:
    return _get_suffix(path) in (*ARRAY_SUFFIXES, *TABLE_SUFFIXES, *TEXT_SUFFIXES)


def list_data_files(directory: Path) -> list[Path]:
    """Return the array files and clip-retrieval shards in `directory`, and other files that name a role.

    Beside array files, the others count only if they are text files of labels or of a split, since a file
    such as `images.txt` usually lists file names.
    """
    paths = _list_visible_files(directory)
    array_paths = [path for path in paths if path.suffix.lower() in ARRAY_SUFFIXES]
    array_paths += filter(is_shard_pattern, (directory / pattern for pattern in _CLIP_RETRIEVAL_SHARDS))
    suffixes = TEXT_SUFFIXES if array_paths else (*TEXT_SUFFIXES, *TABLE_SUFFIXES)
    roles = {path: parse_role(get_stem(path)) for path in paths if _get_suffix(path) in suffixes}
    return array_paths + [
        path
        for path, role in roles.items()
        if role and (not array_paths or role.content in ("labels", "rows"))
    ]


def list_fallback_files(directory: Path) -> list[Path]:
    """Return the tables, text files and pickles in `directory` that `list_data_files` omits."""
    data_files = set(list_data_files(directory))
    return [
        path
        for path in _list_visible_files(directory)
        if path not in data_files and (has_data_suffix(path) or path.suffix.lower() in PICKLE_SUFFIXES)
    ]


def _list_visible_files(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.glob("[!.]*")) if path.is_file()]


def _get_suffix(path: Path) -> str:
    return _strip_compression_suffix(path).suffix.lower()


def _strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_MODULES else path

"""Search results as a self-contained HTML page with embedded thumbnails."""

import base64
from collections.abc import Sequence
from html import escape
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from oscmfh.utils.errors import InputError
from oscmfh.utils.escaping import replace_control_characters
from oscmfh.utils.filesystem import atomic_write

_THUMBNAIL_SIZE = 320
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="oscmfh">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 80rem; margin: 2rem auto; padding: 0 1rem }
h2 { display: flex; gap: 1rem; align-items: center; margin-top: 2rem; overflow-wrap: anywhere }
h2 img { height: 6rem }
ol { padding: 0; gap: 1.2rem 1rem }
ol { display: grid; grid-template-columns: repeat(auto-fill, minmax(14rem, 1fr)) }
li { list-style: none; overflow-wrap: anywhere }
li img, .absent { width: 100%; aspect-ratio: 4 / 3; object-fit: contain; background: #8882 }
.absent { display: grid; place-items: center }
small { display: block; opacity: .7 }
</style>
"""


class ResultEntry(NamedTuple):
    """A query's text or a hit's id, with its photo and, for a hit, its distance."""

    text: str
    photo: Path | None = None
    distance: float = 0.0


def check_replaceable(path: Path) -> None:
    """Raise InputError unless `path` is absent, empty, or a page that `write_results_page` wrote."""
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: there is no such directory; create it first")
    if path.exists():
        signature = _HEAD[: _HEAD.index('<meta name="viewport"')].encode()
        with path.open("rb") as file:
            if file.read(len(signature)) not in (signature, b""):
                raise InputError(f"{path}: the file exists and is not a results page; choose another name")


def write_results_page(
    path: Path, title: str, results: Sequence[tuple[ResultEntry, list[ResultEntry]]]
) -> None:
    """Write `results`, a list of (query, hits), to `path` atomically."""
    fragments = [_HEAD, f"<title>{_escape_text(title)}</title>\n<h1>{_escape_text(title)}</h1>\n"]
    for query, hits in results:
        fragments.append(f"<h2>{_render_thumbnail(query.photo) or ''}{_escape_text(query.text)}</h2>\n<ol>\n")
        for rank, hit in enumerate(hits, 1):
            placeholder = "The photo cannot be read" if hit.photo else "No photo"
            thumbnail = _render_thumbnail(hit.photo) or f'<div class="absent">{placeholder}</div>'
            fragments.append(
                f"<li>{thumbnail}{rank}. {_escape_text(hit.text)}<small>distance {hit.distance:.3g}</small>\n"
            )
        fragments.append("</ol>\n")
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes("".join(fragments).encode(errors="replace"))


def _escape_text(text: str) -> str:
    return escape(replace_control_characters(text))


def _render_thumbnail(photo: Path | None) -> str | None:
    if photo is None:
        return None
    from oscmfh.encoders.images import UnreadableImageError, load_image

    try:
        image = load_image(photo, _THUMBNAIL_SIZE)
    except UnreadableImageError:
        return None
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image.info.clear()  # The page may be shared, so it omits the photo's metadata.
    jpeg = BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'

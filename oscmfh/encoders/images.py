"""Recognising image files, and decoding them to upright RGB images as a viewer would display them."""

import io
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from oscmfh.io.distribution import DistributionFile
from oscmfh.utils.errors import InputError
from oscmfh.utils.escaping import replace_control_characters

if TYPE_CHECKING:
    from PIL.Image import Image

# A file, or a member of a zip archive.
type ImageFile = DistributionFile

# Above the largest phone cameras' 200 megapixels.
MAX_PIXELS = 250_000_000
# Pillow supports more formats, but passes some (EPS) to external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM")
_HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
_SUFFIXES = _HEIC_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".gif", ".bmp", ".tif"),
    *(".tiff", ".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".ppm", ".pgm", ".pbm", ".pnm"),
}
_RAW_SUFFIXES = {
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf", ".rw2"),
    *(".pef", ".srw", ".x3f", ".3fr", ".iiq", ".raw"),
}
_UNSUPPORTED_SUFFIXES = _RAW_SUFFIXES | {".jxl", ".psd", ".xcf", ".svg", ".eps", ".ico", ".tga", ".exr"}
# Bytes 4 to 12 of a HEIF file: the box type and the major brand.
_HEIF_SIGNATURES = {b"ftyp" + brand for brand in (b"heic", b"heix", b"hevc", b"hevx", b"mif1", b"msf1")}
_JPEG_END_MARKER = b"\xff\xd9"
_MAX_PNG_METADATA_BYTES = 16 << 20
_MAX_LISTED_ERRORS = 50
_ORIENTATION_TAG, _BITS_PER_SAMPLE_TAG = 0x0112, 0x0102
# The member of Pillow's `Transpose` that corrects each EXIF orientation.
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class UnreadableImageError(InputError):
    """One image file cannot be decoded."""

    def __init__(self, image_file: ImageFile, reason: str) -> None:
        super().__init__(replace_control_characters(f"{image_file}: {reason}"))


class UnreadableImagesError(InputError):
    """Several image files cannot be decoded. `reasons` maps each one's index to its error message."""

    def __init__(self, reasons: dict[int, str], hint: str = "Fix or remove them") -> None:
        self.reasons = reasons
        count = "1 photo" if len(reasons) == 1 else f"{len(reasons):,} photos"
        lines = [f"{count} cannot be read. {hint}."]
        lines += [f"  {reason}" for reason in list(reasons.values())[:_MAX_LISTED_ERRORS]]
        if len(reasons) > _MAX_LISTED_ERRORS:
            lines.append(f"  and {len(reasons) - _MAX_LISTED_ERRORS:,} more")
        super().__init__("\n".join(lines))


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported format. HEIC counts even without its extra."""
    return path.suffix.lower() in _SUFFIXES


def is_unsupported_image_file(path: Path) -> bool:
    """Return whether `path` has the suffix of an image format that cannot be decoded, such as camera raw."""
    return path.suffix.lower() in _UNSUPPORTED_SUFFIXES


def load_image(image_file: ImageFile, min_side: int | None = None) -> Image:
    """Decode `image_file` to RGB by its content, and apply its EXIF orientation.

    Args:
        image_file: A `Path` or a `zipfile.Path`.
        min_side: If given, a JPEG may be decoded at 1/2, 1/4 or 1/8 scale, which is faster, provided that
            both sides keep at least this many pixels.

    Raises:
        UnreadableImageError: If the file is missing, corrupt or in an unsupported format.
    """
    from PIL import Image, UnidentifiedImageError

    signature = b""
    try:
        with image_file.open("rb") as file:
            signature = file.read(12)
            if image_file.suffix.lower() in _RAW_SUFFIXES:  # Pillow would decode only the thumbnail.
                raise ValueError("camera raw files are not supported; export it as JPEG")
            decode = _decode_jpeg if signature.startswith(b"\xff\xd8") else _decode_image
            return decode(file, min_side)
    except FileNotFoundError:
        reason = "there is no such file"
    except UnidentifiedImageError:
        reason = "it is not an image in a supported format, such as JPEG or PNG"
        if signature[4:] in _HEIF_SIGNATURES and "HEIF" not in _configure_pillow():
            reason = (
                "HEIC needs the `heic` extra (GPLv2); run `pip install pillow-heif`, or convert it to JPEG"
            )
    except OSError as error:
        reason = error.strerror or str(error)
    except Image.DecompressionBombError:
        reason = f"it exceeds the limit of {MAX_PIXELS // 10**6} megapixels"
    except Exception as error:  # Each decoder raises its own exception types for a corrupt file.
        reason = f"it cannot be decoded ({error})"
    raise UnreadableImageError(image_file, reason)


@cache
def _configure_pillow() -> tuple[str, ...]:
    """Raise Pillow's process-wide size limits, register HEIF if available, and return the formats to try."""
    from PIL import Image, PngImagePlugin

    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PNG_METADATA_BYTES)
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return _FORMATS
    register_heif_opener()
    return (*_FORMATS, "HEIF")


def _decode_jpeg(file: IO[bytes], min_side: int | None) -> Image:
    """Decode a JPEG, also if it lacks only the end marker."""
    try:
        return _decode_image(file, min_side)
    except OSError:
        file.seek(0)
        content = file.read()
        # The pixel data is complete only if the bytes that follow it have no effect.
        first, second = (
            _decode_image(io.BytesIO(content + padding + _JPEG_END_MARKER), min_side)
            for padding in (b"", bytes(range(1, 255)))
        )
        if first != second:
            raise
        return first


def _decode_image(file: IO[bytes], min_side: int | None) -> Image:
    from PIL import Image

    with Image.open(file, formats=_configure_pillow()) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            raise ValueError("signed, 32-bit and floating-point pixels have no standard range")
        if min_side:
            image.draft(None, (min_side, min_side))
        image.load()  # This transposes a TIFF and removes its orientation tag.
        # `ImageOps.exif_transpose` also rewrites the tags, and so fails if any other tag is malformed.
        transposition = _TRANSPOSITIONS.get(image.getexif().get(_ORIENTATION_TAG, 1))
        rgb_image = _convert_to_rgb(_reduce_bit_depth(image) if image.mode.startswith("I") else image)
    return rgb_image.transpose(Image.Transpose[transposition]) if transposition else rgb_image


def _reduce_bit_depth(image: Image) -> Image:
    """Rescale 12-bit or 16-bit greyscale to 8 bits, with transparent pixels white. Pillow would clip it."""
    from PIL import Image

    bit_depth = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, (16,))[0]
    lookup_table = np.rint(np.linspace(0, 255, 2**bit_depth)).astype(np.uint8)
    if (transparent_value := image.info.get("transparency")) is not None:
        lookup_table[transparent_value] = 255
    return Image.fromarray(lookup_table[np.asarray(image)])


def _convert_to_rgb(image: Image) -> Image:
    from PIL import Image

    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

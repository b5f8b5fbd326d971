import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from oscmfh import InputError
from oscmfh.encoders import images
from oscmfh.encoders.images import is_image_file, is_unsupported_image_file, load_image
from tests.encoders.models import require_embed_extra

UPRIGHT = np.zeros((32, 48, 3), np.uint8)
UPRIGHT[:16, :16] = (255, 0, 0)
UPRIGHT[16:, 32:] = (0, 0, 255)
# How a camera stores an upright scene under each EXIF orientation.
STORED = {
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


@pytest.fixture(autouse=True)
def embed_extra():
    require_embed_extra()


def assert_pixels_close(path, expected):
    pixels = np.asarray(load_image(path), int)
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected).mean() < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(STORED[orientation]).save(
        path, exif=exif, quality=100, subsampling="4:4:4", lossless=True
    )
    assert_pixels_close(path, UPRIGHT)


def test_orientation_is_applied_despite_malformed_tag(tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x013B: "Ann"})
    # The artist's name is stored under the tag for the vertical resolution, which must be a number.
    malformed = exif.tobytes().replace(b"\x01\x3b", b"\x01\x1b")
    Image.fromarray(STORED[6]).save(tmp_path / "a.jpg", exif=malformed, quality=100, subsampling=0)
    assert_pixels_close(tmp_path / "a.jpg", UPRIGHT)


def test_heic_is_decoded_upright():
    pytest.importorskip("pillow_heif", reason="needs the heic extra")
    image = load_image(Path(__file__).with_name("turned.heic"))
    assert image.size == (32, 64)
    assert image.getpixel((16, 5))[0] > 240 and image.getpixel((16, 58))[2] > 240


@pytest.mark.parametrize(("mode", "true_format"), [("CMYK", "JPEG"), ("P", "GIF"), ("RGB", "PNG")])
def test_format_is_detected_by_content(tmp_path, mode, true_format):
    Image.fromarray(UPRIGHT).convert(mode).save(tmp_path / "a.jpg", true_format, quality=100)
    assert_pixels_close(tmp_path / "a.jpg", UPRIGHT)


@pytest.mark.parametrize(("dtype", "factor"), [(np.uint8, 1), (np.uint16, 257)])
@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_greyscale_levels_are_preserved(tmp_path, dtype, factor, suffix):
    levels = np.arange(256).reshape(16, 16)
    Image.fromarray((levels * factor).astype(dtype)).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(load_image(tmp_path / f"a.{suffix}"), np.dstack([levels] * 3))


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_transparent_pixels_become_white(tmp_path, suffix):
    is_opaque = UPRIGHT.any(axis=2, keepdims=True)
    Image.fromarray(np.dstack([UPRIGHT, is_opaque * np.uint8(255)])).save(tmp_path / f"a.{suffix}")
    assert_pixels_close(tmp_path / f"a.{suffix}", np.where(is_opaque, UPRIGHT, 255))


def test_jpeg_is_downscaled_to_at_least_min_side(tmp_path):
    Image.new("RGB", (1600, 1200)).save(tmp_path / "a.jpg")
    assert load_image(tmp_path / "a.jpg", min_side=300).size == (400, 300)
    assert load_image(tmp_path / "a.jpg", min_side=301).size == (800, 600)


def test_unreadable_files_report_their_cause(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99), np.uint8)).save(tmp_path / "a.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:2000])
    (tmp_path / "page.jpg").write_text("<html>")
    (tmp_path / "huge.pgm").write_text("P5 60000 60000 255 ")
    Image.fromarray(UPRIGHT).save(tmp_path / "drawing.jpg", "EPS")
    Image.fromarray(UPRIGHT).save(tmp_path / "a.avif")
    (tmp_path / "cut.avif").write_bytes((tmp_path / "a.avif").read_bytes()[:-30] + bytes(30))
    Image.new("I", (9, 9), 1 << 20).save(tmp_path / "wide.tif")
    Image.new("F", (9, 9), 0.5).save(tmp_path / "real.tif")
    reasons = {"cut.jpg": "truncated", "page.jpg": "not an image", "drawing.jpg": "not an image"}
    reasons |= {"absent.jpg": "no such file", "huge.pgm": "exceeds the limit"}
    reasons |= {
        "cut.avif": "cannot be decoded",
        "wide.tif": "no standard range",
        "real.tif": "no standard range",
    }
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=f"{name}: .*{reason}"):
            load_image(tmp_path / name)


def test_without_heic_extra_only_heic_fails_and_names_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(images, "_configure_pillow", images._configure_pillow.__wrapped__)
    (tmp_path / "a.heic").write_bytes(Path(__file__).with_name("turned.heic").read_bytes())
    Image.fromarray(UPRIGHT).save(tmp_path / "b.png")
    heic_path, png_path = sorted(filter(is_image_file, tmp_path.iterdir()))
    assert_pixels_close(png_path, UPRIGHT)
    with pytest.raises(InputError, match=r"a\.heic: HEIC needs the `heic` extra"):
        load_image(heic_path)


@pytest.mark.parametrize("suffix", ["pnm", "pbm", "j2k"])
def test_uncommon_suffixes_are_found_and_decoded(tmp_path, suffix):
    Image.new("1" if suffix == "pbm" else "L", (8, 8), 255).save(tmp_path / f"a.{suffix}")
    assert_pixels_close(*filter(is_image_file, tmp_path.iterdir()), np.full((8, 8, 3), 255))


def test_camera_raw_is_unsupported(tmp_path):
    Image.fromarray(UPRIGHT).save(tmp_path / "a.DNG", "TIFF")
    assert is_unsupported_image_file(tmp_path / "a.DNG") and not is_image_file(tmp_path / "a.DNG")
    with pytest.raises(InputError, match="camera raw"):
        load_image(tmp_path / "a.DNG")


def test_png_with_large_colour_profile_is_decoded(tmp_path):
    Image.fromarray(UPRIGHT).save(tmp_path / "a.png", icc_profile=bytes(1_500_000))
    assert_pixels_close(tmp_path / "a.png", UPRIGHT)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_may_lack_end_marker_but_not_pixel_data(tmp_path, progressive):
    pixels = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.jpg", progressive=progressive)
    content = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "b.jpg").write_bytes(content[:-2])
    assert np.array_equal(load_image(tmp_path / "b.jpg"), load_image(tmp_path / "a.jpg"))
    (tmp_path / "b.jpg").write_bytes(content[:-40])
    with pytest.raises(InputError, match="truncated"):
        load_image(tmp_path / "b.jpg")


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_is_decoded_without_warning(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    assert load_image(tmp_path / "a.jpg", min_side=224).getpixel((0, 0)) == (90, 90, 90)


def test_12_bit_tiff_uses_full_range(tmp_path):
    # Width, height, bits per sample, compression, photometric interpretation, strip offset and strip size.
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    pixels = bytes.fromhex("fff80000")
    content = b"II*\0" + struct.pack("<I", 12) + pixels + struct.pack("<H", len(tags)) + entries + bytes(4)
    (tmp_path / "a.tif").write_bytes(content)
    assert np.asarray(load_image(tmp_path / "a.tif"))[0, :, 0].tolist() == [255, 128]


def test_16_bit_png_keeps_transparency(tmp_path):
    Image.fromarray(np.array([[1000, 1001]], np.uint16)).save(tmp_path / "a.png", transparency=1000)
    assert np.asarray(load_image(tmp_path / "a.png"))[0, :, 0].tolist() == [255, 4]

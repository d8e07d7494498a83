import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dist_msml.core.errors import UserError
from dist_msml.data.images import find_images, load_image, store
from tests.data import layouts
from tests.data.layouts import all_rows, encoded, plain_classes, put

RGB = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
GREY = RGB[..., :1].repeat(3, axis=2)


def ordinary_files():
    """{file name: (content, the pixels that it shows)}"""
    turned = Image.Exif()
    turned[0x0112] = 6
    alpha = np.where(RGB[..., :1] > 127, 255, 0).astype(np.uint8)
    palette = Image.fromarray(RGB).quantize(16)
    colours = np.asarray(palette.convert("RGB"))
    holes = np.where(np.asarray(palette)[..., None] == 0, 255, colours)
    wide = GREY[..., 0].astype(np.uint16)
    return {
        "grey.png": (encoded(GREY[..., 0]), GREY),
        "one bit.png": (encoded(alpha[..., 0] > 0), alpha.repeat(3, axis=2)),
        "palette.gif": (encoded(palette, "GIF"), colours),
        "palette with holes.png": (encoded(palette, transparency=0), holes),
        "alpha.png": (encoded(np.dstack([RGB, alpha])), np.where(alpha, RGB, 255)),
        "grey alpha.png": (encoded(np.dstack([GREY[..., 0], alpha])), np.where(alpha, GREY, 255)),
        "cmyk.tif": (encoded(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
        "16 bit.png": (encoded(wide * 257), GREY),
        "16 bit.pgm": (encoded(wide * 257, "PPM"), GREY),
        "16 bit.tif": (encoded(wide * 257, "TIFF"), GREY),
        "float.tif": (encoded(wide.astype(np.float32) / 255, "TIFF"), GREY),
        "turned.PNG": (encoded(np.rot90(RGB), exif=turned), RGB),
        "turned.tif": (encoded(np.rot90(RGB), "TIFF", exif=turned), RGB),
        "lossless.webp": (encoded(RGB, "WEBP", lossless=True), RGB),
        "really a png.JPEG": (encoded(RGB), RGB),
        "wide.png": (encoded(np.pad(RGB, ((0, 0), (5, 5), (0, 0)))), RGB),
        "tall.png": (encoded(np.pad(RGB, ((3, 3), (0, 0), (0, 0)))), RGB),
    }


@pytest.mark.parametrize("name", ordinary_files())
def test_ordinary_files_show_what_a_viewer_shows(name, tmp_path):
    content, expected = ordinary_files()[name]
    assert np.array_equal(load_image(put(tmp_path / name, content), size=12, channels=3), expected)


def test_a_turned_cmyk_jpeg(tmp_path):
    halves = np.zeros((32, 32, 3), np.uint8)
    halves[:16, :, 0] = halves[16:, :, 2] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(Image.fromarray(np.rot90(halves)).convert("CMYK"), "JPEG", exif=exif, quality=100)
    image = load_image(put(tmp_path / "a.jpg", content), size=32, channels=3)
    assert np.abs(image.astype(int) - halves).max() <= 2


@pytest.mark.parametrize(("channels", "interpolation"), [(3, "bilinear"), (1, "bicubic")])
def test_predict_sees_the_pixels_that_training_sees(channels, interpolation, tmp_path, prepare):
    big = Image.fromarray(RGB).resize((700, 600))
    files = {name: content for name, (content, _) in ordinary_files().items()}
    files |= {"big.jpg": encoded(big, "JPEG"), "small.jpg": encoded(RGB, "JPEG")}
    paths = [put(tmp_path / "source" / "mixed" / name, content) for name, content in files.items()]
    put(tmp_path / "source" / "other" / "0.png", encoded(RGB))
    dataset = prepare(tmp_path / "source", "--fractions", 0, 0, 1)
    assert "shorter side of 512 pixels: 1." in dataset.printed
    settings = {"size": 7, "channels": channels, "interpolation": interpolation}
    loaded = [load_image(path, **settings) for path in [*paths, tmp_path / "source/other/0.png"]]
    # Several of the files hold one picture, which a class keeps once.
    assert {x.tobytes() for x in loaded} == {x.tobytes() for x in all_rows(dataset, "test", **settings)}


def test_plain_files_keep_their_bytes_and_big_ones_shrink():
    jpeg = encoded(Image.fromarray(RGB).resize((90, 60)), "JPEG")
    assert store(jpeg, "a", 60).content == jpeg
    shrunk = store(jpeg, "a", 20)
    assert shrunk.image.size == (30, 20)
    assert store(encoded(Image.open(io.BytesIO(jpeg))), "a", 20).content == shrunk.content


def test_unreadable_images_are_named(tmp_path, prepare, refused, two_workers):
    source = layouts.class_folders(tmp_path / "source", plain_classes(6))
    clean = prepare(source)
    put(source / "tr0/cut.jpg", encoded(Image.fromarray(RGB).resize((99, 99)), "JPEG")[:-300])
    put(source / "tr1/empty.png", b"")
    put(source / "tr2/page.jpg", "<html>")
    (source / "tr3/link.png").symlink_to(tmp_path / "gone")
    message, skipping = refused(source), prepare(source, "--skip-unreadable")
    for name in ("tr0/cut.jpg", "tr1/empty.png", "tr2/page.jpg", "tr3/link.png"):
        assert name in message and name in skipping.printed
    assert skipping.data_hash == clean.data_hash


def test_a_vast_image_is_refused_from_its_header(tmp_path):
    png = encoded(RGB)
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    path = put(tmp_path / "vast.png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(UserError, match=r"vast\.png is past the limit of 250 megapixels"):
        load_image(path, size=8, channels=3)


def test_find_images(tmp_path):
    for name in ("b/2.JPG", "b/._2.JPG", "a/x/1.png", "__MACOSX/3.png", "a/notes.txt", "0.webp"):
        put(tmp_path / name, b"")
    assert find_images(tmp_path) == [tmp_path / name for name in ("0.webp", "a/x/1.png", "b/2.JPG")]
    (tmp_path / "a/loop").symlink_to(tmp_path)
    with pytest.raises(UserError, match="loop is a link"):
        find_images(tmp_path)

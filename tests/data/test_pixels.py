"""The picture that the user sees reaches the network."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from dist_msml.core.errors import UserError, reported_errors
from dist_msml.data.images import decode_stored, store
from tests.data.layouts import encoded

RGB = np.random.default_rng(0).integers(0, 256, (12, 14, 3), np.uint8)
GREY = RGB[..., 0].copy()
MARK = np.pad(np.ones((6, 8), bool), 3)
TURNED = Image.Exif()
TURNED[0x0112] = 6


def seen(content):
    """As training gets it from a shard."""
    stored = store(content, "a", 512)
    assert decode_stored(stored.content, "a").tobytes() == stored.image.tobytes()
    return np.asarray(stored.image).astype(int)


def widened(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16 if bits <= 16 else np.uint32)


def netpbm(samples, top=65535):
    return b"P%d 14 12 %d\n" % (3 + samples.ndim, top) + samples.astype(">u2").tobytes()


def chunk(kind, body, crc=None):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", crc or zlib.crc32(kind + body))


def with_chunk(png, extra, at=33):
    return png[:at] + extra + png[at:]


WRITERS = {
    "png": imagecodecs.png_encode,
    "tiff": imagecodecs.tiff_encode,
    "lzw": lambda samples: imagecodecs.tiff_encode(samples, compression="lzw"),
    "jp2": lambda samples: imagecodecs.jpeg2k_encode(samples, reversible=True),
    "netpbm": netpbm,
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
def test_any_depth_in_16_bits_keeps_its_levels_and_its_brightness(kind, pixels):
    for bits in (8, 10, 12, 14, 16):
        for exposed in (pixels, pixels // 3):
            assert np.array_equal(seen(bytes(WRITERS[kind](widened(exposed, bits)))), exposed), bits


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
def test_32_bit_and_float_files(pixels):
    forms = [widened(pixels, bits).astype(np.uint32) for bits in (8, 12, 24, 32)]
    forms += [(pixels / 255).astype(kind) for kind in (np.float16, np.float32, np.float64)]
    forms += [pixels.astype(np.float32), pixels + 0.25, pixels / 255 / 1024, pixels / 127.5 - 1]
    forms += [(widened(pixels, 12) * 2.0 - 4095).astype(np.int16)]
    for place, samples in enumerate(forms):
        content = imagecodecs.tiff_encode(samples, photometric="rgb" if pixels.ndim == 3 else "minisblack")
        assert np.array_equal(seen(content), pixels), place


def test_colour_planes_and_white_as_zero():
    planes = np.moveaxis(widened(RGB, 12), -1, 0).copy()
    assert np.array_equal(
        seen(imagecodecs.tiff_encode(planes, photometric="rgb", planarconfig="separate")), RGB
    )
    assert np.array_equal(
        seen(imagecodecs.tiff_encode(widened(GREY, 12), photometric="miniswhite")), 255 - GREY
    )


def test_a_dark_image_stays_dark_where_its_depth_is_known():
    dark = GREY // 32
    for content in (netpbm(widened(dark, 12), 4095), encoded(widened(dark, 16))):
        assert np.array_equal(seen(content), dark)


def test_a_hot_or_missing_pixel_spoils_no_other():
    hot, missing = widened(GREY, 12), (GREY / 255).astype(np.float32)
    hot[0, 0], missing[0, 0] = 65535, np.nan
    for samples in (hot, missing):
        assert np.array_equal(seen(encoded(samples, "TIFF"))[1:], GREY[1:])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_deep_image_is_turned_once(kind):
    assert np.array_equal(seen(encoded(np.rot90(widened(GREY, 12)), kind, exif=TURNED)), GREY)


@pytest.mark.parametrize(
    ("colour", "ground"),
    [((255, 255, 255), 0), ((235, 235, 235), 0), ((255, 255, 0), 0), ((0, 0, 0), 255), ((200, 0, 0), 255)],
)
def test_marks_of_any_colour_show_on_a_transparent_ground(colour, ground):
    expected = np.where(MARK[..., None], colour, ground)
    for solid in (255, 1):
        pixels = np.dstack([np.full((12, 14, 3), colour), MARK * solid]).astype(np.uint8)
        assert np.array_equal(seen(encoded(pixels)), expected)
    deep = np.dstack([widened(pixels[..., :3], 16), MARK * np.uint16(65535)])
    assert np.array_equal(seen(bytes(imagecodecs.png_encode(deep))), expected)
    palette = Image.fromarray(MARK.astype(np.uint8))
    palette.putpalette([9, 9, 9, *colour])
    assert np.array_equal(seen(encoded(palette, "GIF", transparency=0)), expected)


def test_black_and_white_marks_together_get_a_grey_ground():
    halves = np.tile(np.repeat([0, 255], 7), (12, 1))
    content = encoded(np.dstack([halves, MARK * 255]).astype(np.uint8))
    assert np.array_equal(seen(content), np.where(MARK, halves, 128))


def test_an_unused_alpha_channel_hides_nothing():
    assert np.array_equal(seen(encoded(np.dstack([RGB, 0 * GREY]))), RGB)


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after"])
def test_a_flawed_png_chunk_costs_neither_the_picture_nor_its_orientation(at):
    for flawed in (
        chunk(b"tEXt", b"a\0b", crc=1),
        chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))),
        chunk(b"iCCP", b"a\0\7nonsense"),
        chunk(b"iCCP", b"a\0\0" + zlib.compress(b"nonsense")),
        chunk(b"pHYs", b"\0"),
        chunk(b"gAMA", b""),
    ):
        assert np.array_equal(seen(with_chunk(encoded(np.rot90(RGB), exif=TURNED), flawed, at)), RGB)
    assert np.array_equal(seen(with_chunk(encoded(RGB), chunk(b"eXIf", b"nonsense"), at)), RGB)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_flawed_jpeg_segment_costs_neither_the_picture_nor_its_orientation():
    jpeg = encoded(RGB, "JPEG", exif=TURNED)
    for marker, body in [(0xE2, b"ICC_PROFILE\0"), (0xE0, b"JFIF"), (0xED, b"Photoshop 3.0\08BIM\4\4")]:
        segment = struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body
        assert np.array_equal(seen(with_chunk(jpeg, segment, 2)), seen(jpeg))
    assert np.array_equal(seen(encoded(RGB, "JPEG", exif=b"Exif\0\0nonsense")), seen(encoded(RGB, "JPEG")))


def test_a_profile_is_applied_unless_it_is_srgb():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    plain = encoded(RGB, "JPEG", icc_profile=srgb)
    assert store(plain, "a", 512).content is plain
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    content = encoded(RGB, icc_profile=swapped)
    assert np.abs(seen(content) - RGB[..., ::-1]).max() <= 1
    big = store(encoded(Image.new("RGB", (40, 40), "red"), icc_profile=swapped), "a", 8)
    assert np.abs(np.asarray(big.image, int) - [0, 0, 255]).max() <= 2
    assert np.array_equal(seen(encoded(GREY, icc_profile=swapped)), GREY)  # It is no profile for grey.
    assert np.array_equal(decode_stored(content, "a"), RGB)


def test_a_shard_with_deep_colour_decodes_to_the_pixels_that_were_hashed():
    content = bytes(imagecodecs.png_encode(widened(RGB, 12)))
    assert np.array_equal(decode_stored(content, "a"), Image.open(io.BytesIO(content)))


def test_cut_files_are_still_refused():
    for content in (
        encoded(RGB, exif=TURNED),
        encoded(widened(GREY, 12)),
        encoded(widened(GREY, 12), "TIFF"),
    ):
        with pytest.raises(UserError, match="a cannot be read"):
            store(content[:-100], "a", 512)


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_a_lack_of_memory_is_not_the_fault_of_the_image(error, monkeypatch):
    def load(_):
        raise error

    content = encoded(RGB)
    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    with pytest.raises(SystemExit, match=r"out of memory \(while reading a.png\)"), reported_errors():
        store(content, "a.png", 512)

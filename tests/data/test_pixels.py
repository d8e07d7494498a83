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
    for exposed in (pixels, pixels // 3):
        assert np.array_equal(seen(bytes(WRITERS[kind](widened(exposed, 16)))), exposed)
    pixels = pixels.copy()
    pixels[0] = 255
    for bits, brightest in {8: 161, 10: 180, 12: 202, 14: 227}.items():
        image = seen(bytes(WRITERS[kind](widened(pixels, bits))))
        assert image.max() == brightest
        assert np.abs(image - pixels * (brightest / 255)).max() < 1.1, bits  # Three roundings.


@pytest.mark.parametrize("kind", [np.uint16, np.int16, np.int32])
def test_a_longer_exposure_in_integers_is_nowhere_darker(kind):
    levels = {100: 63, 255: 161, 260: 161, 1000: 180, 1100: 181, 4095: 202, 4100: 202, 32765: 241}
    fifths = np.where(MARK, 5, GREY % 5).astype(int)
    images = np.stack([seen(imagecodecs.tiff_encode((fifths * peak // 5).astype(kind))) for peak in levels])
    assert images.max((1, 2)).tolist() == list(levels.values())
    assert np.diff(images, axis=0).min() == 0


def test_a_longer_exposure_in_floats_is_nowhere_darker():
    peaks = (0.01, 0.05, 0.07, 0.3, 1, 1.2, 1.3, 4.9, 5.1, 70, 90, 300, 400, 1e6)
    scene = np.where(MARK, 1, 0.37 * GREY / 256)
    images = np.stack([seen(encoded((scene * peak).astype(np.float32), "TIFF")) for peak in peaks])
    assert images.max((1, 2)).tolist() == [3, 13, 18, 76, *[255] * 10]
    assert np.diff(images, axis=0).min() == 0


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
def test_32_bit_and_float_files(pixels):
    def tiff(samples):
        return seen(imagecodecs.tiff_encode(samples, photometric="rgb" if pixels.ndim == 3 else "minisblack"))

    pixels = pixels.copy()
    pixels[0], pixels[1] = 0, 255
    forms = [(pixels / 255).astype(kind) for kind in (np.float16, np.float32, np.float64)]
    forms += [pixels.astype(np.float32), pixels * 1.001, pixels * 16.0, pixels / 127.5 - 1]
    for place, samples in enumerate(forms):
        assert np.array_equal(tiff(samples), pixels), place
    counts = widened(pixels, 12)
    assert np.array_equal(tiff(counts.astype(np.uint32)), tiff(counts))
    for samples in (widened(pixels, 24), widened(pixels, 32)):
        assert np.array_equal(tiff(samples), pixels)
    signed = tiff(counts.astype(np.int16) - 1024)
    assert (signed[0].max(), signed[1].min()) == (0, 209)


def test_colour_planes_and_white_as_zero():
    planes = np.moveaxis(widened(RGB, 16), -1, 0).copy()
    assert np.array_equal(
        seen(imagecodecs.tiff_encode(planes, photometric="rgb", planarconfig="separate")), RGB
    )
    assert np.array_equal(
        seen(imagecodecs.tiff_encode(widened(GREY, 16), photometric="miniswhite")), 255 - GREY
    )


def test_a_dark_image_stays_dark_where_its_depth_is_known():
    dark = GREY // 32
    for content in (netpbm(widened(dark, 12), 4095), encoded(widened(dark, 16))):
        assert np.array_equal(seen(content), dark)


def test_a_hot_or_missing_pixel_spoils_no_other():
    for sound, flaws in ((widened(GREY, 12), [65535]), ((GREY / 255).astype(np.float32), [65535, np.nan])):
        sound[0] = sound.max()
        for flaw in flaws:
            flawed = sound.copy()
            flawed[0, 0] = flaw
            assert np.array_equal(seen(encoded(flawed, "TIFF"))[1:], seen(encoded(sound, "TIFF"))[1:])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_deep_image_is_turned_once(kind):
    assert np.array_equal(seen(encoded(np.rot90(widened(GREY, 16)), kind, exif=TURNED)), GREY)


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

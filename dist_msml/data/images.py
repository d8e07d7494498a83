"""From an image file to pixels. Import, training and prediction all pass through here."""

import hashlib
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dist_msml.core.errors import UserError, say, some
from dist_msml.core.folders import suffix, walk
from dist_msml.data import SHORTER_SIDE
from dist_msml.data.blobs import Blob

MAX_PIXELS = 250_000_000
FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "JPEG2000", "AVIF")
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".ppm", ".pgm", ".pbm", ".pnm", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".jp2", ".avif"),
    # Pillow reads none of these. They count as images so that they are named, not passed over.
    *(".heic", ".heif", ".jxl"),
}
INTERPOLATIONS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


class Stored(NamedTuple):
    """An image as it goes into a shard."""

    content: bytes
    extension: str
    image: Image.Image
    """What `content` decodes to."""
    shrunk: bool = False


def find_images(folder: str | Path) -> list[Path]:
    """The image files under `folder`, at any depth, sorted. Other files, litter aside, are named."""
    paths = list(walk(folder))
    for note in other_files_note(paths):
        say(note)
    return [Path(path) for path in paths if suffix(path) in IMAGE_SUFFIXES]


def other_files_note(names: list[str]) -> list[str]:
    """A line that names those which are not images, if there are any."""
    others = [name for name in names if suffix(name) not in IMAGE_SUFFIXES]
    return [f"Other files, not used ({len(others):,}): {some(others)}"] if others else []


def load_image(path: str | Path, *, size: int, channels: int, interpolation: str = "bilinear") -> np.ndarray:
    """The pixels that training would see for this file: uint8 [size, size, channels]."""
    stored = store(Blob(str(path), str(path)).read(), str(path), SHORTER_SIDE)
    return square(stored.image, size, channels, interpolation).copy()


def store(content: bytes, name: str, shorter_side: int) -> Stored:
    """Keep a plain, small JPEG or PNG as it is. Shrink a big image to a JPEG; make any other a PNG."""
    image, extension = decode(content, name)
    if min(image.size) > shorter_side:
        scale = shorter_side / min(image.size)
        size = (round(image.width * scale), round(image.height * scale))
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2.0).convert("RGB")
        content = _encode(image, format="JPEG", quality=95, subsampling=0)
        return Stored(content, "jpg", decode(content, name)[0], shrunk=True)
    if extension is None:
        # A small image decodes twice as fast uncompressed, and takes little room either way.
        level = 0 if image.width * image.height <= 128 * 128 else 1
        return Stored(_encode(image, format="PNG", compress_level=level), "png", image)
    return Stored(content, extension, image)


def decode(content: bytes, name: str) -> tuple[Image.Image, str | None]:
    """An upright, opaque, 8-bit grey or RGB image, and the file's extension if it was already so."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)  # Pillow's is below a phone's photo.
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        extension = {"JPEG": "jpg", "PNG": "png"}.get(image.format or "")
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image, extension = ImageOps.exif_transpose(image), None
        if image.mode not in ("1", "L", "RGB") or image.has_transparency_data:
            return _eight_bit(image), None
        return image.convert("L") if image.mode == "1" else image, extension
    except Image.DecompressionBombError:
        raise UserError(f"{name} is past the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        cause = "is empty" if not content else "is not an image in a format that can be read"
        raise UserError(f"{name} {cause}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds on damaged files.
        raise UserError(f"{name} cannot be read: {error}") from None


def square(image: Image.Image, size: int, channels: int, interpolation: str) -> np.ndarray:
    """The centre square of `image`, resized: uint8 [size, size, channels], read-only."""
    check_settings(size, channels, interpolation)
    if channels == 1 and image.mode != "L":
        image = image.convert("L")
    side = min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    image = image.resize((size, size), INTERPOLATIONS[interpolation], (left, top, left + side, top + side))
    if channels == 3 and image.mode != "RGB":
        image = image.convert("RGB")
    return np.frombuffer(image.tobytes(), np.uint8).reshape(size, size, channels)


def check_settings(size: int, channels: int, interpolation: str) -> None:
    if size < 1 or channels not in (1, 3) or interpolation not in INTERPOLATIONS:
        raise UserError(
            f"images need a positive size, 1 or 3 channels and {' or '.join(INTERPOLATIONS)} interpolation, "
            f"not {size}, {channels} and {interpolation}"
        )


def hash_pixels(image: Image.Image) -> bytes:
    """The same for the same picture in any lossless form, grey or RGB."""
    pixels = (image if image.mode == "RGB" else image.convert("RGB")).tobytes()
    return hashlib.sha256(b"%d %d " % image.size + pixels).digest()


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        top = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, outside 0 to {top}")
        return Image.fromarray((np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "L" else image.convert("RGB")


def _encode(image: Image.Image, **options: object) -> bytes:
    buffer = io.BytesIO()
    bare = image.copy()
    bare.info = {}
    bare.save(buffer, **options)  # type: ignore[arg-type]
    return buffer.getvalue()

"""From an image file to pixels. Import, training and prediction all pass through here."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ImageCms import ImageCmsTransform

from dist_msml.core.borrowed import borrowed
from dist_msml.core.errors import UserError, out_of_memory, say, some
from dist_msml.core.folders import suffix, walk
from dist_msml.data import SHORTER_SIDE
from dist_msml.data.appearance import opaque, to_srgb, transposition
from dist_msml.data.blobs import Blob
from dist_msml.data.depth import from_samples, read_deep
from dist_msml.data.metadata import with_less_metadata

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


class _Picture(NamedTuple):
    """Upright, opaque and of 8 bits. Colours are corrected last, which costs less once it is shrunk."""

    image: Image.Image
    colours: ImageCmsTransform | None
    extension: str | None
    """That of its file, if the file needed no change."""

    def corrected(self) -> Image.Image:
        return self.colours.apply(self.image) if self.colours else self.image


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


def store(source: bytes | Image.Image, name: str, shorter_side: int) -> Stored:
    """Keep a plain, small JPEG or PNG as it is. Shrink a big image to a JPEG; make any other a PNG."""
    with _blamed(name):
        picture = _read(source) if isinstance(source, bytes) else _as_seen(source)
    image = picture.image
    if min(image.size) > shorter_side:
        scale = shorter_side / min(image.size)
        size = (round(image.width * scale), round(image.height * scale))
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2.0)
        image = picture._replace(image=image).corrected().convert("RGB")
        content = _encode(image, format="JPEG", quality=95, subsampling=0)
        return Stored(content, "jpg", decode_stored(content, name), shrunk=True)
    if picture.extension and isinstance(source, bytes):
        return Stored(source, picture.extension, image)
    image = picture.corrected()
    # A small image decodes twice as fast uncompressed, and takes little room either way.
    level = 0 if image.width * image.height <= 128 * 128 else 1
    return Stored(_encode(image, format="PNG", compress_level=level), "png", image)


def as_seen(source: bytes | Image.Image, name: str) -> Image.Image:
    """A file or an open image as an upright, opaque, 8-bit grey or sRGB image."""
    with _blamed(name):
        return (_read(source) if isinstance(source, bytes) else _as_seen(source)).corrected()


def decode_stored(content: bytes, name: str) -> Image.Image:
    """A shard's image: the very pixels that were hashed, whatever its metadata says."""
    with _blamed(name):
        image = _open(content)
        image.load()
        return image.convert("L") if image.mode == "1" else image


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


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    limit = Image.MAX_IMAGE_PIXELS  # Pillow's own is below a phone's photo
    try:
        with borrowed(Image, "MAX_IMAGE_PIXELS", limit and max(limit, MAX_PIXELS)):
            yield
    except Image.DecompressionBombError:
        raise UserError(f"{name} is past the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError as error:
        raise UserError(f"{name} {error}") from None
    except Exception as error:  # Decoders raise errors of many kinds on damaged files.
        if out_of_memory(error):
            raise MemoryError(f"while reading {name}") from None
        raise UserError(f"{name} cannot be read: {error}") from None


def _open(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        cause = "is not an image in a format that can be read" if content else "is empty"
        raise UnidentifiedImageError(cause) from None
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _read(content: bytes) -> _Picture:
    try:
        return _read_strictly(content)
    except Exception as error:
        if not out_of_memory(error):
            for copy in with_less_metadata(content):
                with suppress(UserError), _blamed("a copy"):
                    return _read_strictly(copy)._replace(extension=None)
        raise


def _read_strictly(content: bytes) -> _Picture:
    try:
        image = _open(content)
    except UnidentifiedImageError:
        if deep := read_deep(content, None):
            return _as_seen(deep)
        raise
    if deep := read_deep(content, image):
        return _as_seen(deep, image)
    return _as_seen(image)


def _as_seen(pixels: Image.Image, header: Image.Image | None = None) -> _Picture:
    """`header` has the metadata, if `pixels` were decoded apart from it."""
    pixels.load()
    image, header = pixels, header or pixels
    if image.mode[0] in "IF":
        image = from_samples(np.asarray(image))
    if (upright := transposition(header)) is not None:
        image = image.transpose(upright)
    if image.has_transparency_data:
        image = opaque(image).convert("L" if image.mode in ("L", "LA") else "RGB")
    plain = image is pixels is header and image.mode in ("1", "L", "RGB")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    profile = header.info.get("icc_profile")
    if isinstance(profile, bytes) and (colours := to_srgb(profile, image.mode)):
        return _Picture(image, colours, None)
    extension = {"JPEG": "jpg", "PNG": "png"}.get(pixels.format or "") if plain else None
    return _Picture(image.convert("RGB") if image.mode == "CMYK" else image, None, extension)


def _encode(image: Image.Image, **options: object) -> bytes:
    buffer = io.BytesIO()
    bare = image.copy()
    bare.info = {}
    bare.save(buffer, **options)  # type: ignore[arg-type]
    return buffer.getvalue()

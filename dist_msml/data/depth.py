"""Samples of more than 8 bits: reading them whole, and scaling them to 8.

A file seldom says how many of its bits are in use, and a prediction must not depend on other images, so the
range is judged from each image alone. It is one of a few fixed ranges, each four times the last. Stretching
each image to its own extremes would erase the differences in brightness between the images of a set.
"""

import math

import numpy as np
from PIL import ExifTags, Image

OVERSHOOT = 0.25  # how far past its range a filter or a subtracted dark frame may push a value
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
CODESTREAM = b"\xff\x4f\xff\x51"  # JPEG 2000 has its depth, less one, 42 bytes after this


def read_deep(content: bytes, header: Image.Image | None) -> Image.Image | None:
    """A file of deep samples as an 8-bit image, or None for any other file.

    `header` is the file as Pillow opens it, if it does. Pillow would drop the low byte of each colour.
    """
    if header is None:
        return from_samples(_decode("tiff", content)) if content.startswith(TIFF) else None
    if header.format == "PNG" and content[24] == 16:
        return from_samples(_decode("png", content))
    if header.format == "JPEG2000" and content[content.find(CODESTREAM) + 42] == 15:
        return from_samples(_decode("jpeg2k", content))
    if header.format == "TIFF" and header.mode[0] in "IFR":
        tags = header.getexif()
        bits = int(np.max(tags.get(ExifTags.Base.BitsPerSample, 1)))
        if bits == 12:
            return from_samples(np.asarray(header), 4095)
        if bits > 8:
            samples = _decode("tiff", content)
            image = from_samples(
                samples[..., :3] if header.mode == "RGB" and samples.shape[-1] == 4 else samples
            )
            white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
            return image.point(range(255, -1, -1)) if white_is_zero else image
    if header.format == "PPM":
        [(codec, _, offset, arguments)] = header.tile  # type: ignore[attr-defined]
        stated = arguments[-1] if codec != "raw" else None
        if header.mode == "RGB" and codec == "ppm" and stated == 65535:
            shape = (header.height, header.width, 3)
            return from_samples(np.frombuffer(content, ">u2", math.prod(shape), offset).reshape(shape))
        if header.mode == "I" and stated not in (None, 65535):
            return from_samples(np.asarray(header), 65535)  # Pillow has scaled from the stated maximum.
    return None


def from_samples(samples: np.ndarray, top: float | None = None) -> Image.Image:
    """[height, width] or [height, width, 1 to 4] of any real type. `top` is white, where that is known."""
    samples = np.atleast_3d(samples)
    if samples.shape[2] > 4:
        raise ValueError(f"it has {samples.shape[2]} channels, and a picture has at most 4")
    colours = 3 if samples.shape[2] >= 3 else 1
    parts = [_to_bytes(part, top) for part in np.split(samples, [colours], 2) if part.size]  # alpha apart
    pixels = np.concatenate(parts, 2)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def channels_last(samples: np.ndarray) -> np.ndarray:
    first = samples.ndim == 3 and samples.shape[0] <= 4 < samples.shape[2]
    return np.moveaxis(samples, 0, -1) if first else samples


def _decode(codec: str, content: bytes) -> np.ndarray:
    import imagecodecs  # Training on prepared shards runs without it.

    return channels_last(getattr(imagecodecs, f"{codec}_decode")(content))


def _to_bytes(samples: np.ndarray, top: float | None) -> np.ndarray:
    if samples.dtype == np.uint8:
        return samples
    values = np.nan_to_num(samples.astype(np.float32), copy=False, nan=0, posinf=0, neginf=0)
    top = top or _white(values)
    values[np.isposinf(samples)] = top
    bottom = -top if values.min() < -OVERSHOOT * min(top, max(float(values.max()), 0)) else 0
    values -= bottom
    values *= 255 / (top - bottom)
    return np.rint(values.clip(0, 255, out=values)).astype(np.uint8)


def _white(values: np.ndarray) -> float:
    """The top of the narrowest range that holds these values."""
    sizes = np.abs(values).max(2).ravel()
    largest = float(sizes.max())
    if largest == 0 or 1 / 16 <= largest <= 1 or (1 / 256 < largest < 1 and _multiples(values * 255, 1)):
        return 1
    if 257 <= largest <= 65535 and _multiples(values, 257):
        return 65535  # 8 bits that were widened to 16, however dark
    hot = min(1 + sizes.size // 100_000, sizes.size - 1)  # A few hot pixels must not darken the rest.
    peak = float(np.partition(sizes, -1 - hot)[-1 - hot]) or largest
    if peak > 1 and _multiples(values, 1):
        bits = math.log2(peak + (peak < 2**24))  # Past 24 bits, float32 has rounded up already.
        return max(4.0 ** math.ceil(bits / 2) - 1, 255)
    top = 4.0 ** math.ceil(math.log2(peak / (1 + OVERSHOOT)) / 2)
    return top - 1 if top >= 256 else top


def _multiples(values: np.ndarray, step: int) -> bool:
    steps = values / step
    return bool(np.abs(steps - np.rint(steps)).max() < 1e-3)

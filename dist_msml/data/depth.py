"""Samples of more than 8 bits: reading them whole, and scaling them to 8.

A file seldom says how many of its bits are in use, and a prediction must not depend on other images, so the
range is judged from each image alone. White rises smoothly with the image's peak, and never faster than it:
so a longer exposure is nowhere darker. One fixed curve for all depths would leave each too little contrast.
"""

import math

import numpy as np
from PIL import ExifTags, Image

ROOT = 12  # A camera's peak comes out at this root of its share of 16 bits: 180 for 10 bits, 202 for 12.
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
    colour, alpha = np.split(samples, [colours], 2)
    pixels = _to_bytes(colour, top)
    if alpha.size:
        pixels = np.concatenate([pixels, _to_bytes(alpha, top or float(np.nanmax(alpha)))], 2)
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
    black, white = (0, top) if top else _range(values, samples.dtype)
    values[np.isposinf(samples)] = white
    values -= black
    values *= 255 / (white - black)
    return np.rint(values.clip(0, 255, out=values)).astype(np.uint8)


def _range(values: np.ndarray, dtype: np.dtype) -> tuple[float, float]:
    """Black and white."""
    least, largest, integers = float(values.min()), float(values.max()), dtype.kind in "iu"
    if least >= 0 and largest <= 1:  # also a mask
        return 0, 1
    if integers and least >= 0 and largest <= 65535 and not (values % 257).any():
        return 0, 65535  # 8 bits that were widened to 16, however dark
    pixels = values.shape[0] * values.shape[1]
    hot = min(1 + pixels // 100_000, (pixels - 1) // 2)  # A few hot pixels must not darken the rest.
    black = min(0, float(np.partition(values.min(2), hot, None)[hot]))
    peak = float(np.partition(values.max(2), -1 - hot, None)[-1 - hot])
    white = max(255 if least >= 0 and (values == np.rint(values)).all() else 1, peak)
    # No file has 64-bit integers: they are what NumPy and PyTorch make of 8-bit pixels.
    if integers and (dtype.itemsize in (2, 4) or peak > 255):
        white = max(255, peak)
        white *= max(1, 65535 / white) ** (1 / ROOT)
    return black, white

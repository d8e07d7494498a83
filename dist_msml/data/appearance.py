"""What a viewer does to pixels: it rotates them upright, puts a background behind, and corrects colours."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageCms

#: What each EXIF orientation asks for.
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
GROUNDS = (255, 0, 128)  # in order of preference
UNSEEN, FAINT = 8, 40  # grey levels between a mark and its ground
LIKE_SRGB = 4  # A profile that moves no colour by more levels than this is one of the many copies of sRGB.


def transposition(image: Image.Image) -> Image.Transpose | None:
    """What makes the image upright. A flawed EXIF block asks for nothing."""
    try:
        return TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # Pillow's parser raises errors of many kinds.
        return None


def opaque(image: Image.Image) -> Image.Image:
    """The image on white, or on black or grey where white would hide its outline."""
    image = image.convert("RGBA")
    alpha = np.asarray(image.getchannel("A"))
    most = int(alpha.max())
    if alpha.min() == most:  # It outlines nothing. Some programs leave an unused alpha channel at 0.
        return image.convert("RGB")
    if most < FAINT:  # a mask of 0 and 1, or of small labels
        image.putalpha(Image.fromarray(alpha * np.uint8(255 // most)))
    clear = np.pad(alpha < most, 1)
    outline = clear[1:-1, 1:-1] | clear[:-2, 1:-1] | clear[2:, 1:-1] | clear[1:-1, :-2] | clear[1:-1, 2:]
    outline &= alpha > 0
    levels = np.bincount(np.asarray(image.convert("L"))[outline], alpha[outline], 256)
    gaps = abs(np.arange(256) - np.array(GROUNDS)[:, None])
    unseen, faint = ((gaps < gap) @ levels / levels.sum() for gap in (UNSEEN, FAINT))
    # The first ground that hides an eighth of the outline at most and leaves half of it clear, or the best.
    grey = GROUNDS[np.maximum(8 * unseen, 2 * faint).clip(1).argmin()]
    return Image.alpha_composite(Image.new("RGBA", image.size, (grey, grey, grey)), image).convert("RGB")


@lru_cache(64)
def to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From an ICC profile's colours to sRGB. None if they are the same, or if the profile is flawed."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")  # type: ignore[arg-type]
    except ImageCms.PyCMSError:
        return None
    bands = Image.getmodebands(mode)
    colours = bytes(level for colour in product(range(31, 256, 32), repeat=bands) for level in colour)
    chart = Image.frombytes(mode, (8**bands, 1), colours)
    moved = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(moved).max() > LIKE_SRGB else None

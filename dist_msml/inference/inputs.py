"""A user's images, as files, PIL images or arrays, turned into the pixels that training would see."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dist_msml.core.errors import UserError
from dist_msml.core.workers import usable_cores
from dist_msml.data import SHORTER_SIDE
from dist_msml.data.blobs import Blob
from dist_msml.data.images import square, store
from dist_msml.settings import DataSettings

#: A path, a Blob, a PIL image, or an array [height, width] or [height, width, channels].
Picture = Any
AHEAD = 256  # images decoded before they are asked for


def as_list(images: Picture | Iterable[Picture]) -> list[Picture]:
    """One path or PIL image stands for a list of one. An array with four dimensions is a list already."""
    if isinstance(images, str | os.PathLike | Blob | Image.Image):
        return [images]
    shape: tuple[int, ...] = getattr(images, "shape", ())
    if len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4):
        return [images]
    return list(images)


def read_pictures(
    pictures: Iterable[Picture], data: DataSettings, unreadable: Callable[[str], object]
) -> Iterator[tuple[int, np.ndarray]]:
    """Each picture's place and its uint8 [resize, resize, channels], in order. Threads decode ahead."""
    threads = ThreadPoolExecutor(usable_cores())
    jobs = ((place, threads.submit(_pixels, picture, place, data)) for place, picture in enumerate(pictures))
    try:
        waiting: deque[tuple[int, Future[np.ndarray]]] = deque(islice(jobs, AHEAD))
        while waiting:
            place, job = waiting.popleft()
            waiting.extend(islice(jobs, 1))
            try:
                pixels = job.result()
            except UserError as error:
                unreadable(str(error))
            else:
                yield place, pixels
    finally:
        threads.shutdown(cancel_futures=True)


def _pixels(picture: Picture, place: int, data: DataSettings) -> np.ndarray:
    assert data.resize and data.interpolation
    size, channels, interpolation = data.resize, data.channels, data.interpolation
    if isinstance(picture, str | os.PathLike):
        picture = Blob(os.fspath(picture), os.fspath(picture))
    name = picture.name if isinstance(picture, Blob) else f"image {place}"
    try:
        if isinstance(picture, Blob):
            content = picture.read()
        else:
            content = _as_file(picture if isinstance(picture, Image.Image) else _from_array(picture, name))
    except (OSError, ValueError) as error:
        raise UserError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return square(store(content, name, SHORTER_SIDE).image, size, channels, interpolation)


def _as_file(image: Image.Image) -> bytes:
    """Without loss, so that an image in memory takes the same road as the file it came from."""
    file, image = io.BytesIO(), ImageOps.exif_transpose(image)
    if image.mode in ("CMYK", "F", "I"):
        image.save(file, "TIFF", compression="raw")
    else:
        image.save(file, "PNG", compress_level=0)
    return file.getvalue()


def _from_array(picture: Picture, name: str) -> Image.Image:
    array = np.asarray(picture)
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise UserError(
            f"{name} ({type(picture).__name__} of shape {array.shape}) is not a path, a PIL image, "
            "or an array [height, width] or [height, width, 1, 3 or 4]"
        )
    if array.dtype == np.uint16 and array.ndim == 2:
        return Image.fromarray(array)
    top = 1 if array.dtype.kind in "fb" else 255
    if not 0 <= array.min() <= array.max() <= top:
        raise UserError(
            f"{name} has values from {array.min()} to {array.max()}; those of a {array.dtype} image "
            f"run from 0 to {top}. Give it as it is, without normalising."
        )
    pixels = np.rint(array * 255.0) if top == 1 else array
    return Image.fromarray((pixels[..., 0] if array.shape[2:] == (1,) else pixels).astype(np.uint8))

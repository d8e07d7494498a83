"""A user's images, as files, PIL images or arrays, turned into the pixels that training would see."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from dist_msml.core.errors import UserError
from dist_msml.core.workers import usable_cores
from dist_msml.data import SHORTER_SIDE
from dist_msml.data.blobs import Blob
from dist_msml.data.depth import channels_last, from_samples
from dist_msml.data.images import as_seen, square, store
from dist_msml.settings import DataSettings

#: A path, a Blob, a PIL image, or an array or tensor: [height, width], or with channels first or last.
Picture = Any
AHEAD = 256  # images decoded before they are asked for
OVERSHOOT = 0.25  # how far below zero a filter or a subtracted dark frame may push a value


def as_list(images: Picture | Iterable[Picture]) -> list[Picture]:
    """One path or PIL image stands for a list of one. An array with four dimensions is a list already."""
    if isinstance(images, str | os.PathLike | Blob | Image.Image):
        return [images]
    shape: tuple[int, ...] = getattr(images, "shape", ())
    if len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4):
        return [images]
    if len(shape) == 3 and shape[0] in (3, 4):
        if _is_tensor(images):  # PyTorch puts channels first. NumPy has no such custom.
            return [images]
        raise UserError(
            f"an array of shape {shape} is one image with its channels first, or {shape[0]} grey images. "
            "Pass [array] for the one, or list(array) for the others."
        )
    return list(images)


def read_pictures(
    pictures: Iterable[Picture], data: DataSettings, unreadable: Callable[[str], object], direct: bool = False
) -> Iterator[tuple[int, np.ndarray]]:
    """Each picture's place and its uint8 [resize, resize, channels], in order. Threads decode ahead.

    A large picture is first shrunk and compressed, as in a shard, unless `direct`.
    """
    threads = ThreadPoolExecutor(usable_cores())
    read = partial(_pixels, data=data, direct=direct)
    jobs = ((place, threads.submit(read, picture, place)) for place, picture in enumerate(pictures))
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


def name_of(picture: Picture, place: int, among: str = "") -> str:
    if _is_unread_file(picture):
        return str(picture.filename)
    if isinstance(picture, str | os.PathLike):
        return os.fspath(picture)
    return picture.name if isinstance(picture, Blob) else f"image {place}{among}"


def _pixels(picture: Picture, place: int, data: DataSettings, direct: bool) -> np.ndarray:
    assert data.resize and data.interpolation
    return square(whole_image(picture, place, direct), data.resize, data.channels, data.interpolation)


def whole_image(picture: Picture, place: int, direct: bool) -> Image.Image:
    name = name_of(picture, place)
    if _is_unread_file(picture) or isinstance(picture, str | os.PathLike):
        picture = Blob(name, name)
    try:
        if isinstance(picture, Blob):
            picture = picture.read()
        elif not isinstance(picture, Image.Image):
            picture = _from_array(picture, name)
    except (OSError, ValueError) as error:
        raise UserError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return as_seen(picture, name) if direct else store(picture, name, SHORTER_SIDE).image


def _is_unread_file(picture: Picture) -> bool:
    """Whether it is fresh from `Image.open`. Its file then has the low bits that Pillow would drop."""
    fresh = isinstance(picture, ImageFile.ImageFile) and picture.tile and not picture.tell()
    return bool(fresh) and isinstance(picture.filename, str) and os.path.isfile(picture.filename)


def _is_tensor(picture: Picture) -> bool:
    return hasattr(picture, "detach")


def _from_array(picture: Picture, name: str) -> Image.Image:
    values = picture
    if _is_tensor(picture):
        values = (picture.float() if picture.is_floating_point() else picture).detach().cpu()
    array = np.asarray(values)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    array = channels_last(array)
    shaped = array.ndim in (2, 3) and array.shape[2:] in ((), (1,), (2,), (3,), (4,))
    if not (shaped and array.size and array.dtype.kind in "buif"):
        raise UserError(
            f"{name} ({type(picture).__name__} of shape {array.shape}) is not a path, a PIL image, "
            "or an array [height, width] with up to 4 channels before or after"
        )
    if array.dtype.kind == "f" and not array.min() >= -OVERSHOOT * max(array.max(), 0):
        raise UserError(
            f"{name} has values from {array.min():g} to {array.max():g}; those of a float image "
            "run from 0 to 1, or to 255. Give it as it is, without normalising."
        )
    return from_samples(array)

"""Generated glyphs that look like handwriting, for a first run that needs no download."""

import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from dist_msml.core.errors import UserError
from dist_msml.core.files import cache_dir
from dist_msml.data.manifest import MANIFEST, parse_manifest
from dist_msml.data.shards import ShardStore
from dist_msml.data.writer import write_arrays

VERSION = 1
"""Raise this when the drawings change."""
CLASSES = {"train": 160, "val": 40, "test": 40}
DRAWINGS = 20
SIDE = 56


def synthetic_folder() -> Path:
    """The prepared glyphs. The first process to ask makes them, while the others wait."""
    folder = cache_dir() / f"synthetic-v{VERSION}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            splits = {
                split: {f"{split}-glyph{i:03d}": draw_class([number, i]) for i in range(count)}
                for number, (split, count) in enumerate(CLASSES.items())
            }
            write_arrays(folder, splits, name="synthetic", synthetic=True, shard_images=800)
    return folder


def draw_class(seed: list[int]) -> list[np.ndarray]:
    """Drawings of one glyph, each uint8 [SIDE, SIDE], black on white."""
    rng = np.random.default_rng(seed)
    controls = _invent_strokes(rng)
    # Each drawing has its own wobble, slips of whole strokes, slant, size and place on the page.
    controls = controls + rng.normal(0, 0.06, (DRAWINGS, *controls.shape))
    controls = controls + rng.normal(0, 0.04, (DRAWINGS, controls.shape[1], 1, 2))
    slant = np.eye(2) + rng.normal(0, 0.11, (DRAWINGS, 1, 2, 2))
    shift = rng.uniform(-0.1, 0.1, (DRAWINGS, 1, 1, 2))
    points = SIDE * (0.5 + 0.3 * _curves(controls) @ slant + shift)
    return [_ink(strokes) for strokes in points]


def _invent_strokes(rng: np.random.Generator) -> np.ndarray:
    """Control points [strokes, 4, 2] of two to four cubic curves, which together span -1 to 1."""
    controls = rng.uniform(-1, 1, (rng.integers(2, 5), 4, 2))
    controls[:, 1:3] *= 1.6
    for stroke in range(1, len(controls)):
        if rng.random() < 0.5:  # The pen stays down.
            controls[stroke, 0] = controls[stroke - 1, 3]
    points = _curves(controls).reshape(-1, 2)
    low, high = points.min(0), points.max(0)
    return (2 * controls - low - high) / (high - low).max()


def _curves(controls: np.ndarray) -> np.ndarray:
    """[..., 4, 2] control points -> [..., 14, 2] points along Bezier curves."""
    t = np.linspace(0, 1, 14)
    return np.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], axis=1) @ controls


def _ink(strokes: np.ndarray) -> np.ndarray:
    page = Image.new("L", (SIDE, SIDE), 255)
    pen = ImageDraw.Draw(page)
    for stroke in np.rint(strokes).astype(int):
        pen.line(stroke.ravel().tolist(), fill=0, width=2)
    return np.asarray(page)


def _is_whole(folder: Path) -> bool:
    store = ShardStore(str(folder))
    try:
        for shard in parse_manifest(store.read_manifest(), MANIFEST).shards:
            store.check_whole(shard)
    except (UserError, FileNotFoundError):
        return False
    return True

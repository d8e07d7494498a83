"""WebDataset shards: `<key>.jpg` with `<key>.cls`, in any order. A prepared data set is one such."""

import os
from contextlib import suppress

from dist_msml.core.errors import UserError, some
from dist_msml.data.manifest import MANIFEST, parse_manifest
from dist_msml.importers.found import Found, innermost_split, shared_depth
from dist_msml.importers.tree import Files, Tree


def read_web_shards(tree: Tree, images: Files, labels: Files) -> Found:
    found = Found("WebDataset shards")
    names = _prepared_names(tree, found, sum(map(len, images.values())))
    # A lone shard has only its own name to tell its split.
    depth = min(shared_depth(labels), min(map(len, labels)) - 1)
    unpaired = []
    for folder, label_files in labels.items():
        split = innermost_split(folder[depth:])
        by_key = {os.path.splitext(blob.name)[0]: blob for blob in label_files}
        for image in images.get(folder, []):
            label_file = by_key.pop(os.path.splitext(image.name)[0], None)
            label = label_file.read().decode("utf-8", "replace").strip() if label_file else ""
            if label:
                found.images(split, names.get(label, label)).append(image)
            else:
                unpaired.append(f"{image.name} has no label")
        unpaired += [f"{blob.name} has no image" for blob in by_key.values()]
        found.read += label_files
    if unpaired:
        raise UserError("each sample needs one image and one .cls file:\n  " + some(unpaired, 10, "\n  "))
    return found


def _prepared_names(tree: Tree, found: Found, count: int) -> dict[str, str]:
    """Where the shards are a prepared data set, take its class names, name and rotations too."""
    blobs = [b for blobs in tree.select({".json"}).values() for b in blobs if b.name.endswith(MANIFEST)]
    manifest = None
    with suppress(UserError):  # Another tool's manifest.
        manifest = parse_manifest(blobs[0].read(), blobs[0].name) if len(blobs) == 1 else None
    if manifest is None:
        return {}
    if count != (listed := sum(shard.count for shard in manifest.shards)):
        raise UserError(f"{blobs[0].name} lists {listed:,} images, and the shards hold {count:,}")
    found.name, found.rotations = manifest.name, manifest.rotations
    found.read += blobs
    classes = [c for split in manifest.splits.values() for c in split.classes]
    return {str(label): c.name for label, c in enumerate(classes)}

"""From source files to a prepared data set: find the classes, check the images, split, write, report."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dist_msml.core.errors import UserError, some
from dist_msml.data import SHORTER_SIDE, SPLITS
from dist_msml.data.blobs import Blob, SourceClass
from dist_msml.data.dataset import open_dataset
from dist_msml.data.fetch import is_url
from dist_msml.data.identity import identify, identities_of, same_classes
from dist_msml.data.inventory import Inventory, StoredClass, check_spellings, take_inventory
from dist_msml.data.manifest import Draw, Manifest
from dist_msml.data.uploading import check_writable, local_folder
from dist_msml.data.writer import existing_manifest, staging, write_dataset
from dist_msml.importers import splits
from dist_msml.importers.dealing import split_by_seed
from dist_msml.importers.detect import read_source
from dist_msml.importers.locating import dataset_name, locate
from dist_msml.importers.reading import Reading
from dist_msml.importers.tree import clean_name


@dataclass(frozen=True)
class Options:
    """The options of `prepare`; its --help describes them."""

    name: str | None = None
    seed: int = 0
    fractions: tuple[float, float, float] | None = None
    class_lists: dict[str, Path] = field(default_factory=dict)
    split_by_class: bool = False
    separate_labels: bool = False
    reading: Reading = field(default_factory=Reading)
    rotations: bool | None = None
    shorter_side: int = SHORTER_SIDE
    skip_unreadable: bool = False
    overwrite: bool = False


def prepare(sources: list[str], out: str | Path, options: Options) -> str:
    """Prepare `sources` into `out`, and return an account of what was found and done."""
    if is_url(str(out)):
        check_writable(str(out))
    folder = local_folder(out)
    old = existing_manifest(out, options.overwrite)
    notes: list[str] = []
    paths = list({p.resolve(): p for source in sources for p in locate(source, folder, notes)}.values())
    with staging(folder) as spool:
        found, class_lists = read_source(paths, spool, folder, options.reading)
        notes += found.notes
        told = options.separate_labels or options.reading.sets == "separate" or options.reading.benchmark
        any_level = found.by_folders and not told
        classes = _given_splits(list(found.classes.values()), class_lists, options, notes, any_level)
        inventory = take_inventory(
            classes, spool, options.shorter_side, skip_unreadable=options.skip_unreadable
        )
        _check_distinct(inventory.classes)
        earlier = _inherit(inventory.classes, old, out) if old else {}
        draw = Draw(seed=options.seed, fractions=options.fractions or splits.FRACTIONS)
        kept = earlier if _same_draw(old, draw) else {}
        drawn = _complete_splits(inventory.classes, draw, kept, notes, any_level)
        manifest = write_dataset(
            out,
            inventory.classes,
            spool.folder,
            name=options.name or found.name or dataset_name(paths[0], inventory.classes),
            rotations={None: found.rotations, True: 4, False: 1}[options.rotations],
            shorter_side=options.shorter_side,
            overwrite=options.overwrite,
            draw=draw if drawn else None,
        )
    notes += _image_notes(inventory, options)
    return clean_name("\n".join([f"Found {found.layout}.", *notes, *_summary(manifest, out)]))


def _given_splits(
    classes: list[SourceClass],
    class_lists: dict[str, Blob],
    options: Options,
    notes: list[str],
    any_level: bool,
) -> list[SourceClass]:
    """Apply the splits that the user or the source gives. Whatever is wrong shows before images are read."""
    if options.separate_labels:
        classes = [
            SourceClass(f"{c.split}/{c.name}" if c.split else c.name, c.split, c.images) for c in classes
        ]
    check_spellings(classes)
    if options.class_lists:
        if options.split_by_class:
            raise UserError("--split-by-class and your own lists of classes both decide the splits: give one")
        lists = {split: Blob(str(path), str(path)) for split, path in options.class_lists.items()}
        return splits.apply_lists(classes, lists, notes)
    if class_lists and not options.split_by_class:
        return splits.apply_lists(classes, class_lists, notes)
    if options.split_by_class or {c.split for c in classes} <= {None, "train"}:
        classes = splits.pooled(classes)
        splits.split_sizes(len(classes), options.fractions or splits.FRACTIONS)
        return classes
    splits.check_given_splits(classes)
    if not options.separate_labels:
        splits.check_related_names(classes, any_level)
    # With train and test given, --fractions only says how much of train becomes val.
    if options.fractions and (not options.fractions[0] or any(c.split == "val" for c in classes)):
        raise UserError(
            "the source has its own splits. To replace them by --fractions, add --split-by-class."
        )
    return classes


def _inherit(classes: list[StoredClass], old: Manifest, out: str | Path) -> dict[str, str]:
    """Find these classes in the set that they replace, give them its hashes, and return their old splits."""
    before = [(split, c) for split, members in old.splits.items() for c in members.classes]
    records = identify([c for _, c in before], [c.fingerprints for _, c in before])
    if old.format_version == 1:
        with suppress(UserError):  # With damaged shards, its names and hashes must do.
            dataset = open_dataset(out)
            records = [record for split in old.splits for record in identities_of(dataset, split)]
    now = identify([c.describe() for c in classes], [c.fingerprints for c in classes])
    earlier: dict[str, str] = {}
    for i, j in same_classes(records, now):
        split, ancestor = before[i]
        classes[j].earlier_hashes |= {ancestor.hash, *ancestor.earlier_hashes}
        earlier[classes[j].name] = min(split, earlier.get(classes[j].name, split), key=SPLITS.index)
    return earlier


def _same_draw(old: Manifest | None, draw: Draw) -> bool:
    """Another --seed or --fractions asks for new splits. Format version 1 does not record them."""
    if old and old.format_version == 1:
        return draw == Draw(seed=0, fractions=splits.FRACTIONS)
    return old is not None and old.draw == draw


def _complete_splits(
    classes: list[StoredClass], draw: Draw, earlier: dict[str, str], notes: list[str], any_level: bool
) -> bool:
    """Draw the splits that the source does not give, and say whether there were any."""
    train = [c for c in classes if c.split == "train"]
    if classes[0].split is None:
        notes.append(f"Split by class, with --seed {draw.seed}.")
        notes += split_by_seed(classes, draw.fractions, draw.seed, earlier, any_level)
    elif all(draw.fractions[:2]) and len(train) >= 4 and not any(c.split == "val" for c in classes):
        notes.append(
            f"No val split was given: it is drawn from the training classes, with --seed {draw.seed}."
        )
        notes += split_by_seed(train, (*draw.fractions[:2], 0), draw.seed, earlier)
    else:
        return False
    return True


def _check_distinct(classes: list[StoredClass]) -> None:
    first: dict[str, StoredClass] = {}
    for c in classes:
        if (twin := first.setdefault(c.describe().hash, c)) is not c:
            raise UserError(
                f"classes '{twin.name}' and '{c.name}' hold the same images, such as "
                f"{twin.images[0].blob.name} and {c.images[0].blob.name}. Remove one of them."
            )


def _image_notes(inventory: Inventory, options: Options) -> list[str]:
    notes = []
    if inventory.unreadable:
        notes.append(f"Unreadable images, left out ({len(inventory.unreadable):,}):")
        notes += [f"  {problem}" for problem in inventory.unreadable]
    if inventory.shrunk:
        notes.append(
            f"Images shrunk to a shorter side of {options.shorter_side} pixels: {inventory.shrunk:,}."
        )
    if inventory.repeated:
        notes.append(
            f"Exact copies within a class, left out ({len(inventory.repeated):,}): {some(inventory.repeated)}"
        )
    if pairs := [f"{first} = {second}" for first, second in inventory.shared_images()]:
        notes.append(f"Pairs of identical images in different splits, kept ({len(pairs):,}):")
        notes.append("  " + some(pairs, 20, "\n  "))
    return notes


def _summary(manifest: Manifest, out: str | Path) -> list[str]:
    lines = [f"Prepared {manifest.name} in {out}:"]
    for name, split in manifest.splits.items():
        counts = [c.count for c in split.classes]
        each = f"{min(counts):,}" if min(counts) == max(counts) else f"{min(counts):,} to {max(counts):,}"
        rotated = f"; {4 * len(counts):,} classes with rotations" if manifest.rotations == 4 else ""
        lines.append(
            f"  {name:<5} {len(counts):>6,} classes {sum(counts):>10,} images ({each} a class){rotated}"
        )
    lines.append(f"  data_hash {manifest.data_hash}")
    ways = manifest.rotations * min(len(split.classes) for split in manifest.splits.values())
    if ways < splits.USUAL_WAYS:
        lines.append(
            f"The smallest split has too few classes for {splits.USUAL_WAYS}-way episodes: "
            + (f"set episode.ways={ways}." if ways > 1 else "an episode needs at least 2.")
        )
    if absent := [split for split in SPLITS if split not in manifest.splits]:
        lines.append(
            f"There is no {' or '.join(absent)} split. --{absent[-1]}-classes gives it classes; "
            "--split-by-class splits all the classes anew."
        )
    return lines

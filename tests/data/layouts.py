"""One small set of pictures, written in each layout that users bring."""

import io
import json
import pickle
import tarfile

import numpy as np
from PIL import Image

SIDE = 8


def pictures(train=4, val=2, test=3, count=3, seed=0):
    """{split: {class: uint8 [count, SIDE, SIDE, 3]}}"""
    rng = np.random.default_rng(seed)
    return {
        split: {f"{split[:2]}{i}": rng.integers(0, 256, (count, SIDE, SIDE, 3), np.uint8) for i in range(n)}
        for split, n in {"train": train, "val": val, "test": test}.items()
        if n
    }


def plain_classes(count, images=2):
    return pictures(count, 0, 0, images)["train"]


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, format, **options)
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def samples(classes):
    return [(label, i, image) for label, images in classes.items() for i, image in enumerate(images)]


def numbers(splits):
    return {label: n for n, label in enumerate(dict.fromkeys(c for s in splits.values() for c in s))}


def class_folders(root, classes):
    for label, i, image in samples(classes):
        put(root / label / f"{i}.png", encoded(image))
    return root


def split_folders(root, splits):
    for split, classes in splits.items():
        class_folders(root / split, classes)
    return root


def untidy_split_folders(root, splits):
    for split, classes in splits.items():
        folder = root / "data v1.0" / {"train": "Training", "val": "validation", "test": "seg_test"}[split]
        put(root / "data v1.0" / f"{split}.csv", "filename,label\nstale.jpg,x\n")
        for label, i, image in samples(classes):
            ending, format = [("PNG", "PNG"), ("Bmp", "BMP"), ("TIFF", "TIFF")][i % 3]
            put(folder / f"猫 {label}.é" / f"фото {9 - i}.v2.{ending}", encoded(image, format))
            put(folder / f"猫 {label}.é" / f"._фото {9 - i}.v2.{ending}", b"resource fork")
        for litter in (".DS_Store", "Thumbs.db", "__MACOSX/x/0.png", ".ipynb_checkpoints/0.png"):
            put(folder / litter, b"litter")
    return root


def flat_with_lists(root, splits, header="filename,label", row="{file},{label}"):
    for split, classes in splits.items():
        lines = [header]
        for label, i, image in samples(classes):
            put(root / "images" / f"{label}_{i}.png", encoded(image))
            lines.append(row.format(file=f"{label}_{i}.png", stem=f"{label}_{i}", label=label))
        put(root / f"{split}.csv", "\n".join(lines) + "\n")
    return root


def one_list(root, splits):
    rows = [f"{label}\\{i}.png,{label},{s}" for s, cs in splits.items() for label, i, _ in samples(cs)]
    put(root / "metadata.csv", "\n".join(["path,class,split", *rows]))
    for classes in splits.values():
        class_folders(root / "images", classes)
    return root


def folders_with_class_lists(root, splits):
    for split, classes in splits.items():
        class_folders(root / "images", classes)
        put(root / "splits" / f"{split}.txt", "\n".join(classes))
    return root


def cache_pickles(root, splits, protocol=2):
    for split, classes in splits.items():
        rows = samples(classes)
        content = {
            b"image_data": np.stack([image for *_, image in rows]),
            b"class_dict": {c.encode(): [n for n, row in enumerate(rows) if row[0] == c] for c in classes},
        }
        name = split.replace("val", "validation")
        put(root / f"mini-imagenet-cache-{name}.pkl", pickle.dumps(content, protocol))
    return root


def category_pickles(root, splits):
    extra = {label: 255 - images for label, images in splits["train"].items()}
    parts = {**splits, "train_phase_val": extra, "train_phase_test": extra}
    parts["train_phase_train"] = parts.pop("train")
    for part, classes in parts.items():
        content = {
            "data": np.stack([image for *_, image in samples(classes)]),
            "labels": [np.int64(numbers(splits)[label]) for label, *_ in samples(classes)],
            "catname2label": {label: numbers(splits)[label] for label in classes},
        }
        put(root / f"miniImageNet_category_split_{part}.pickle", pickle.dumps(content, 5))
    return root


def parquet(root, splits):
    import pyarrow.parquet

    names = {"info": {"features": {"label": {"names": list(numbers(splits))}}}}
    (root / "data").mkdir(parents=True)
    for split, classes in splits.items():
        rows = [
            {"image": {"bytes": encoded(image), "path": f"{i}.png"}, "label": numbers(splits)[label]}
            for label, i, image in samples(classes)
        ]
        for part in range(2):
            table = pyarrow.Table.from_pylist(rows[part::2], metadata={"huggingface": json.dumps(names)})
            pyarrow.parquet.write_table(table, root / "data" / f"{split}-0000{part}-of-00002.parquet")
    return root


def web_shards(root, splits):
    for split, classes in splits.items():
        for part in range(2):
            members = [
                member
                for label, i, image in samples(classes)[part::2]
                for member in [
                    (f"{label}.{i}.png", encoded(image)),
                    (f"{label}.{i}.cls", b"%d\n" % numbers(splits)[label]),
                ]
            ]
            order = np.random.default_rng(0).permutation(len(members))
            put_tar(root / f"pets-{split}-{part:04d}.tar", [members[i] for i in order])
    return root


def all_rows(dataset, split, size=SIDE, channels=3, **options):
    decoded = dataset.decoded(split, size=size, channels=channels, **options)
    return decoded.read(np.arange(len(decoded)))


def members(dataset):
    return {split: {c.name for c in dataset.classes(split)} for split in dataset.splits}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def sizes(dataset):
    return {c.name: c.count for split in dataset.splits for c in dataset.classes(split)}


def uneven_classes(count=6, seed=0):
    """Each class has a size of its own, so that a wrong label shows in the counts."""
    classes = pictures(count, 0, 0, count + 1, seed)["train"]
    return {f"kind{k}": images[: 2 + k] for k, images in enumerate(classes.values())}


def flat_images(folder, classes):
    """Write `<n>.png`, and return each n with its label."""
    for n, (_, _, image) in enumerate(samples(classes)):
        put(folder / f"{n}.png", encoded(image))
    return [(n, label) for n, (label, *_) in enumerate(samples(classes))]

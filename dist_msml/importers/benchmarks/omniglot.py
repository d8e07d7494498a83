"""Omniglot (Lake et al.), under the split of Vinyals et al., with four rotations of each character."""

import os
import re

from dist_msml.importers.benchmarks.benchmark import Benchmark, Key, Placement, Protocol
from dist_msml.importers.found import Found
from dist_msml.importers.tree import Files

ADDRESS = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
VAL = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
TEST = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}


def read(images: Files) -> Found | None:
    """`<Alphabet>/characterNN/*.png`."""
    characters = [f for f in images if len(f) > 1 and re.fullmatch(r"character\d\d", f[-1])]
    if 2 * len(characters) < len(images) or all(split_of(*f[-2:]) == "train" for f in characters):
        return None
    found = Found("Omniglot, with the Vinyals split", name=BENCHMARK.name, rotations=BENCHMARK.rotations)
    for folder in characters:
        drawings = found.images(split_of(*folder[-2:]), "/".join(folder[-2:]))
        # The official "small" zips repeat drawings of images_background.
        known = {os.path.basename(blob.name) for blob in drawings}
        drawings.extend(blob for blob in images[folder] if os.path.basename(blob.name) not in known)
    if len(found.classes) != sum(BENCHMARK.sizes):
        found.notes.append(
            f"These are {len(found.classes):,} of Omniglot's {sum(BENCHMARK.sizes):,} characters. "
            "Published results use both images_background and images_evaluation."
        )
    return found


def place(classes: list[Key]) -> Placement:
    matches = {key: re.search(r"([^/]+)/(character\d\d)$", key[1]) for key in classes}
    return {key: (split_of(*match.groups()), match[0]) for key, match in matches.items() if match}


def split_of(alphabet: str, character: str) -> str:
    if alphabet in TEST or (alphabet == "Gurmukhi" and int(character[-2:]) >= 42):
        return "test"
    return "val" if alphabet in VAL else "train"


BENCHMARK: Benchmark = Benchmark(
    name="omniglot",
    terms="Omniglot is by Brenden Lake and others, under the MIT licence.",
    files={
        f"{ADDRESS}/images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
        f"{ADDRESS}/images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
    },
    sizes=(1028, 172, 423),
    images=32_460,
    expects="in folders such as Greek/character01",
    place=place,
    read=read,
    rotations=4,
    protocol=Protocol(image_size=28, ways=(5, 20)),
)

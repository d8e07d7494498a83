"""Splitting classes by a seed, so that related classes stay together, and stay put as the set grows."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from dist_msml.core.errors import UserError, some
from dist_msml.data.inventory import StoredClass, copied_classes
from dist_msml.data.names import Name, read_names
from dist_msml.importers.splits import class_levels, split_sizes

type Group = list[int]


def split_by_seed(
    classes: list[StoredClass],
    fractions: Sequence[float],
    seed: int,
    earlier: Mapping[str, str],
    any_level: bool = False,
) -> list[str]:
    """Give each class a split, and return notes for the user. `earlier` has the splits to keep, by name.

    A class's lot is drawn from its name, which new pictures do not change. Lots run from test through val to
    train, so new classes shift only those near a border, and seldom from train as far as test.
    `any_level`: the names are folders, and nothing says which of their levels is the class.
    """
    sizes = split_sizes(len(classes), fractions)
    names = read_names([c.name for c in classes])
    copies = copied_classes(classes)
    lots = [_lot(name, seed) for name in names]
    for links in _readings(classes, names, any_level):
        groups = sorted(_grouped(len(classes), [*links, *copies]), key=lambda g: min(lots[i] for i in g))
        groups.sort(key=lambda g: len(g) <= len(classes) / 2)  # Most of the classes belong in train.
        for kept in (earlier, {}):
            dealt = _deal(groups, sizes, [kept.get(c.name) for c in classes])
            if min(map(len, dealt.values())) >= 2:
                for split, members in dealt.items():
                    for i in members:
                        classes[i].split = split
                together = [f"({some((classes[i].name for i in g), 3)})" for g in groups if len(g) > 1]
                return _notes(together, sum(kept.get(c.name) == c.split for c in classes), dealt, sizes)
    raise UserError(
        f"{some(classes[i].name for i in max(groups, key=len))} may be one class, so they cannot go to "
        "different splits, and too few classes are left. If they are different classes, split them with "
        "--val-classes and --test-classes. If not, keep them all for testing with --fractions 0 0 1."
    )


def _lot(name: Name, seed: int) -> tuple[bytes, tuple[str, ...]]:
    """A numbered class goes by its number alone, which it keeps in a layout that has no names."""
    key = re.sub(r"^\D+ (?=\d+$)", "", name.parts[0])
    return hashlib.sha256(f"{seed} {key}".encode(errors="replace")).digest(), name.parts


def _readings(
    classes: list[StoredClass], names: list[Name], any_level: bool
) -> Iterator[list[tuple[int, int]]]:
    """Pairs that may be one class, for each way to read nested folders, the safest first.

    Both `<class>/<visit>` and `<place>/<class>` are common, and only the user can tell them apart.
    """
    depth = max(len(name.parts) for name in names)
    levels = [_equal(name.parts[:level] for name in names) for level in range(1, depth + 1)]
    alike = _equal(name.last or name.parts for name in names)
    first: dict[str, tuple[int, tuple[str, ...]]] = {}
    across = []  # One name in two outer folders.
    for i, name in enumerate(names):
        for level in range(1, len(name.parts) - name.is_character):
            j, outer = first.setdefault(name.parts[level], (i, name.parts[:level]))
            if outer != name.parts[:level]:
                across.append((j, i))
    yield levels[0] + alike + across
    if across and any_level:
        a, b = (classes[i].name for i in across[0])
        raise UserError(
            f"folders such as '{a}' and '{b}' can be read in several ways, and the wrong one would put "
            f"a class in two splits. {class_levels([c.name for c in classes])}"
        )
    for links in levels:
        yield links + alike
        if across:
            yield links


def _equal(keys: Iterable[Hashable]) -> list[tuple[int, int]]:
    first: dict[Hashable, int] = {}
    return [(first.setdefault(key, i), i) for i, key in enumerate(keys)]


def _grouped(count: int, links: list[tuple[int, int]]) -> list[Group]:
    leaders = list(range(count))

    def leader(i: int) -> int:
        while leaders[i] != i:
            leaders[i] = leaders[leaders[i]]
            i = leaders[i]
        return i

    for a, b in links:
        leaders[leader(b)] = leader(a)
    groups = defaultdict(list)
    for i in range(count):
        groups[leader(i)].append(i)
    return list(groups.values())


def _deal(groups: list[Group], sizes: dict[str, int], kept: list[str | None]) -> dict[str, Group]:
    dealt: dict[str, Group] = {split: [] for split in sizes}
    waiting = []
    for group in groups:
        # A group that was in several splits goes to the first: what was trained on is never tested on.
        split = next((s for s in sizes if any(kept[i] == s for i in group)), None)
        if split:
            dealt[split] += group
        else:
            waiting.append(group)
    first, *others = sizes
    for at, split in reversed(list(enumerate(others))):
        spare = sum(
            not dealt[s] for s in (first, *others[:at])
        )  # A group for each split that is still empty.
        while len(waiting) > spare and len(dealt[split]) < sizes[split]:
            dealt[split] += waiting.pop()
    dealt[first] += [i for group in waiting for i in group]
    return dealt


def _notes(together: list[str], kept: int, dealt: dict[str, Group], sizes: dict[str, int]) -> list[str]:
    notes = [f"Classes that keep the split they had in this folder: {kept:,}."] if kept else []
    if together:
        notes.append(f"Kept in one split, as they share a folder, a name or pictures: {some(together, 3)}.")
        got, asked = (" / ".join(map(str, n)) for n in (map(len, dealt.values()), sizes.values()))
        if got != asked:
            notes.append(
                f"So the splits have {got} classes, not {asked}. "
                "To choose them yourself, give --val-classes and --test-classes."
            )
    return notes

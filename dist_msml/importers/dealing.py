"""Splitting classes by a seed, so that related classes stay together, and stay put as the set grows."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from dist_msml.core.errors import UserError, some
from dist_msml.data.inventory import StoredClass, copied_classes
from dist_msml.data.names import Name, read_names
from dist_msml.importers.splits import split_sizes

type Group = list[int]


def split_by_seed(
    classes: list[StoredClass], fractions: Sequence[float], seed: int, earlier: Mapping[str, str]
) -> list[str]:
    """Give each class a split, and return notes for the user. `earlier` has the splits to keep, by name.

    A class's lot is drawn from its name, which new pictures do not change. Lots run from test through val to
    train, so new classes shift only those near a border, and seldom from train as far as test.
    """
    sizes = split_sizes(len(classes), fractions)
    names = read_names([c.name for c in classes])
    copies = copied_classes(classes)
    lots = [_lot(name, seed) for name in names]
    for links in _readings(names):
        groups = sorted(_grouped(len(classes), [*links, *copies]), key=lambda g: min(lots[i] for i in g))
        for kept in (earlier, {}):
            dealt = _deal(groups, sizes, [kept.get(c.name) for c in classes])
            if min(map(len, dealt.values())) >= 2:
                for split, members in dealt.items():
                    for i in members:
                        classes[i].split = split
                together = [f"({some((classes[i].name for i in g), 3)})" for g in groups if len(g) > 1]
                return _notes(together, sum(kept.get(c.name) == c.split for c in classes))
    raise UserError(
        f"{some(classes[i].name for i in max(groups, key=len))} may be one class, so they cannot go to "
        "different splits, and too few classes are left. If they are different classes, split them with "
        "--val-classes and --test-classes. If not, keep them all for testing with --fractions 0 0 1."
    )


def _lot(name: Name, seed: int) -> tuple[bytes, tuple[str, ...]]:
    """A numbered class goes by its number alone, which it keeps in a layout that has no names."""
    key = re.sub(r"^\D+ (?=\d+$)", "", name.parts[0])
    return hashlib.sha256(f"{seed} {key}".encode(errors="replace")).digest(), name.parts


def _readings(names: list[Name]) -> list[list[tuple[int, int]]]:
    """Pairs that may be one class, for each way to read nested folders, the safest first.

    Both `<class>/<visit>` and `<batch>/<class>` are common. Where heeding both leaves nothing to split, the
    level with more names is the class.
    """
    outer, inner = [name.parts[0] for name in names], [name.parts[-1] for name in names]
    both = _equal(outer) + _equal(name.last or name.parts for name in names)
    if len(set(outer)) >= len(set(inner)):
        return [both + _equal(inner), both, _equal(outer)]
    return [both + _equal(inner), _equal(inner)]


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
    for split in reversed(others):
        while waiting and len(dealt[split]) < sizes[split]:
            dealt[split] += waiting.pop()
    dealt[first] += [i for group in waiting for i in group]
    return dealt


def _notes(together: list[str], kept: int) -> list[str]:
    notes = [f"Classes that keep the split they had in this folder: {kept:,}."] if kept else []
    if together:
        notes.append(f"Kept in one split, as they share a folder, a name or pictures: {some(together, 3)}.")
    return notes

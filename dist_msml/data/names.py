"""What the name of a class says about it. `Snow_Owl` is `snow owl`; `class 7` could be anything."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# Words that any data set may use, for things that have nothing in common.
_GENERIC = re.compile(
    r"(class|label|category|group|type|kind|cluster|folder|set|item|object|sample|subject|person|image|img"
    r"|photo|picture|data|train|training|val|validation|test|base|novel|new|other|unknown|unlabell?ed|misc"
    r"|none|background|positive|negative|pos|neg|normal|abnormal|good|bad|defect|healthy|yes|true|false"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten)s?|classes|[ivx]+|[a-z]{1,2}"
)
# Folders that tell when or how pictures were taken, and not of what.
_OCCASION = re.compile(
    r"(visit|session|batch|day|week|month|year|take|shoot|run|scan|view|cam|camera|video|clip)"
    r" ?\d[\d ]*"
    r"|(19|20)\d\d( ?[01]?\d( ?[0-3]?\d)?)?|(19|20)\d{6} [t\d ]+|(19|20)\d\d \d\d? \d\d? [t\d ]+"
    r"|\d\d? \d\d? (19|20)\d\d|(left|right|front|back|side|top|bottom)( view)?"
)
_WORDNET_ID = re.compile(r"n\d{8}\b")


class Name(NamedTuple):
    """The folders of a class's name that may tell it from other classes, outermost first, as spelt alike."""

    parts: tuple[str, ...]
    whole: str
    """All of them, if any says what the class is. Otherwise empty."""
    last: str
    """The innermost, if it says what the class is. Otherwise empty."""

    @property
    def is_character(self) -> bool:
        """As in Omniglot, where neither the alphabet nor the number is the class, but both together."""
        return bool(re.fullmatch(r"character \d+", self.parts[-1]))


def spelling(name: str) -> str:
    """The same for names that differ only in case, accents, separators or leading zeros."""
    return "/".join(map(_spelling, name.split("/")))


def read_names(names: Sequence[str]) -> list[Name]:
    """Read the names of one data set's classes. Only together do they show that `bird3` is a number."""
    paths = [name.split("/") for name in names]
    everywhere = set.intersection(*map(set, paths))  # as in <class>/images
    paths = [[part for part in path if part not in everywhere] or path for path in paths]
    paths = [[p for p in path if not _OCCASION.fullmatch(" ".join(_words(p)))] or path for path in paths]
    stems = Counter(_stem(part) for part in {_spelling(part) for path in paths for part in path})
    read = []
    for path in paths:
        parts, meanings = tuple(map(_spelling, path)), [_meaning(part, stems) for part in path]
        whole = "/".join(meaning or part for meaning, part in zip(meanings, parts, strict=True))
        read.append(Name(parts, whole if any(meanings) else "", meanings[-1]))
    return read


def _words(part: str) -> list[str]:
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", part))
    return re.findall(r"\d+|[^\d\s_.,'\u2019()\u2010-\u2015-]+", plain.casefold())


def _spelling(part: str) -> str:
    part = unicodedata.normalize("NFC", part).strip()
    words = _words(part)
    if not words or (len(part) == 1 and not part.isdecimal()) or re.fullmatch(r"-\d+|-?\d+\.\d+", part):
        return part  # Letters such as A and a are two classes, and so are 1.5, 1.05 and -1.5.
    return "".join(f" {int(word)} " if word.isdecimal() else word for word in words).strip()


def _stem(spelt: str) -> str:
    return re.sub(r"[\d ]", "", spelt)


def _meaning(part: str, stems: Counter[str]) -> str:
    """A folder's name without a leading index, as in `017.Cardinal`. Empty if it only numbers its class."""
    if wordnet := _WORDNET_ID.match(part.lower().replace("_", " ")):
        return wordnet[0]
    spelt = _spelling(part)
    words = _words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part))
    telling = [word for word in words if re.search(r"[^\W\d]", word) and not _GENERIC.fullmatch(word)]
    numbered = re.search(r"\d", spelt) and stems[_stem(spelt)] > 1
    return re.sub(r"^\d+ ", "", spelt) if telling and not numbered else ""

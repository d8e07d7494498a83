"""Labels that only stand in for a missing one, in any layout."""

import re
import shlex

from dist_msml.core.errors import UserError
from dist_msml.importers.found import Found
from dist_msml.importers.reading import Reading
from dist_msml.importers.tree import clean_name

MISSING = re.compile(r"NA|<NA>|NaN|nan|\?+|(?i:#?n/a|n\.a\.?|null)")
DOUBTFUL = re.compile(r"None|(?i:_*unknown_*)")


def leave_out_unlabelled(found: Found, reading: Reading) -> None:
    """Leave out the classes that are none. Where one may be real, the user must say."""
    names = {name for _, name in found.classes}
    codes = 2 * sum(bool(re.fullmatch(r"[A-Z]{2}", name)) for name in names - {"NA"}) >= len(names)
    symbols = any(re.fullmatch(r"[^\w?]", name) for name in names)
    placeholder = _placeholder(found)
    for (split, name), c in list(found.classes.items()):
        label = name.rpartition("/")[2] if found.by_folders else name
        if label in reading.keep or (label == "?" and symbols):
            continue
        quoted = shlex.quote(label)
        doubtful = DOUBTFUL.fullmatch(label) or (label == "NA" and codes)
        if (split, name) != placeholder and label not in reading.ignore:
            if doubtful:
                raise UserError(
                    f"'{name}' ({c.images[0].name}) may be a class, or mark unlabelled images. "
                    f"Say which: --keep {quoted} for a class, or --ignore {quoted} to leave it out."
                )
            if not MISSING.fullmatch(label):
                continue
        found.leave_out(split, name)
        which = "Test images, all labelled" if (split, name) == placeholder else "Images labelled"
        found.notes.append(
            f"{which} '{name}', left out as unlabelled: {len(c.images):,}."
            + f" --keep {quoted} takes that label as a class." * (label not in reading.ignore)
        )


def _placeholder(found: Found) -> tuple[str | None, str] | None:
    """A competition gives its whole test part one label. That of a folder is meant."""
    tests = [key for key in found.classes if key[0] == "test"]
    if found.by_folders or len(tests) != 1 or len(found.classes) == 1:
        return None
    return None if f"/{tests[0][1]}/" in clean_name(found.classes[tests[0]].images[0].name) else tests[0]

"""Changes a library's global setting for a while, and gives it back as the caller had it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.Lock()
#: For each borrowed setting, the caller's value and then each borrower's.
_VALUES: dict[tuple[int, str], dict[object, object]] = {}


@contextmanager
def borrowed(owner: object, name: str, value: object) -> Iterator[None]:
    """Set `owner.name`. Threads may leave in any order: the last restores the caller's value."""
    key, borrower = (id(owner), name), object()

    def apply(wanted: object) -> None:
        if getattr(owner, name) != wanted:  # a write would pin a value that is only inherited
            setattr(owner, name, wanted)

    with _LOCK:
        values = _VALUES.setdefault(key, {None: getattr(owner, name)})
        apply(value)
        values[borrower] = value
    try:
        yield
    finally:
        with _LOCK:
            del values[borrower]
            apply(next(reversed(values.values())))
            if len(values) == 1:
                del _VALUES[key]

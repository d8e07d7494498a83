"""Speaking to the user. A mistake ends a command with a message, not a traceback."""

import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from dist_msml.core.process import launched_rank


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, where it can, the cure."""


@contextmanager
def reported_errors() -> Iterator[None]:
    """Turn a UserError, an OS error, a lack of memory or Ctrl-C into one message and a non-zero exit."""
    try:
        yield
    except Exception as error:
        if out_of_memory(error):
            detail = f" ({error})" if str(error) else ""
            error = UserError(f"out of memory{detail}. Free some, or give the job more, and run it again.")
        elif not isinstance(error, UserError | OSError):
            raise
        if launched_rank() > 0:
            # Most errors strike every rank. Rank 0 speaks first, and the launcher then ends the others.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(3)
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def out_of_memory(error: Exception) -> bool:
    """PyTorch, the image decoders and the system say so only in words."""
    words = r"out of memory|(can't|cannot) allocate memory|insufficient memory"
    text = getattr(error, "strerror", None) or str(error)
    said = isinstance(error, OSError | RuntimeError) and re.search(words, text, re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(said)


def say(message: str) -> None:
    """Tell the user something, on standard error, without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def some(names: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """The first few of `names`, for a message."""
    listed = [str(name) for name in names]
    rest = [f"and {len(listed) - limit:,} more"] if len(listed) > limit else []
    return separator.join(listed[:limit] + rest)

"""Speaking to the user. A mistake ends a command with a message, not a traceback."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, where it can, the cure."""


@contextmanager
def reported_errors() -> Iterator[None]:
    """Turn a UserError, an OS error or Ctrl-C into one message on standard error and a non-zero exit."""
    try:
        yield
    except (UserError, OSError) as error:
        if int(os.environ.get("RANK", 0)):
            # Most errors strike every rank. Rank 0 speaks first, and the launcher then ends the others.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(3)
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def say(message: str) -> None:
    """Tell the user something, on standard error, without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def some(names: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """The first few of `names`, for a message."""
    listed = [str(name) for name in names]
    rest = [f"and {len(listed) - limit:,} more"] if len(listed) > limit else []
    return separator.join(listed[:limit] + rest)

"""Stopping on a signal, at a point that all ranks agree on."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from dist_msml.errors import UserError
from dist_msml.training.world import World

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Stopped(UserError):
    """The job was asked to stop."""


class StopRequest:
    def __init__(self, world: World) -> None:
        self.world, self.received = world, False

    @contextmanager
    def listening(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._note) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def check(self) -> None:
        """Raise Stopped on every rank if any has had a signal. Every rank calls this at the same points."""
        if self.world.any(self.received):
            raise Stopped("stopped by a signal; the same command resumes the run")

    def _note(self, _number: int, _frame: object) -> None:
        self.received = True

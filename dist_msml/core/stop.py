"""Stopping on a signal: at once, or, while there are steps to save, at a point that all ranks agree on."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dist_msml.core.errors import UserError
from dist_msml.core.world import World

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Stopped(UserError):
    def __init__(self) -> None:
        super().__init__("stopped by a signal; the same command resumes the run")


class _Interrupt(BaseException):
    """Like Ctrl-C, it passes every `except Exception`."""


class StopRequest:
    def __init__(self, world: World) -> None:
        self.world, self.received = world, False
        self._deferring = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Raise Stopped as soon as a signal comes. Files are written atomically, so any moment will do.

        Signals go to the main thread, so on any other they are left to the program that started it.
        """
        ours = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note) for number in ours}
        try:
            yield
        except _Interrupt:
            raise Stopped from None
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)  # None: it was not set from Python

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Let a signal wait for `check`, so that the ranks can save one step together."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        self.check()

    def check(self) -> None:
        """Raise Stopped on every rank if any has had a signal. Every rank calls this at the same points."""
        if self.world.any(self.received):
            raise Stopped

    def _note(self, number: int, _frame: object) -> None:
        # Schedulers and launchers repeat a signal. Only a second Ctrl-C means "do not wait for the save".
        at_once = number == signal.SIGINT if self.received else not self._deferring
        self.received = True
        if at_once:
            raise _Interrupt

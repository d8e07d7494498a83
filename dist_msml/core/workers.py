"""Work on all cores. Decoding small images is bound by the interpreter, so this takes processes."""

__lazy_modules__ = ["joblib.externals.loky"]

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor
from tqdm import tqdm

from dist_msml.core.errors import UserError

WORTH_SECONDS = 1.5
"""Less work than this is done before new processes would have gained anything."""
MOST_STANDING = 16  # processes that stay for a whole run, at about 80 MB each


def usable_cores() -> int:
    """This process's share of the cores that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return -(-cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def parallel_map[Job, Result](function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
    """Yield `function(job)` in order. Jobs not yet started are dropped on an error.

    The first jobs run in this process, and their pace says whether the rest are worth starting workers for.
    """
    cores, spent = usable_cores(), 0.0
    for done, job in enumerate(jobs):
        left = len(jobs) - done
        if min(cores, left) > 1 and spent >= WORTH_SECONDS / 10 and spent * left >= WORTH_SECONDS * done:
            with _stop_signals_blocked():
                executor = _executor(min(cores, left))
            with executor:
                yield from _in_order(executor, function, jobs[done:], cores)
            return
        start = time.perf_counter()
        result = function(job)
        spent += time.perf_counter() - start
        yield result


def threaded_map[Job, Result](function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
    """The same for jobs that mostly read, hash and write, during which other threads can run."""
    with ThreadPoolExecutor(usable_cores()) as executor:
        yield from _in_order(executor, function, jobs, usable_cores())


class Workers:
    """For work that comes bit by bit, from several threads, with no end in sight.

    It is done in the calling thread until there has been enough to pay for processes, and they are up.
    Work that `waits` for a server is measured by the clock, as its requests take another thread's time.
    """

    def __init__(self, *, processes: bool = True, waits: bool = False) -> None:
        self._clock = time.perf_counter if waits else time.thread_time
        self._count = min(usable_cores(), MOST_STANDING) if processes else 1
        self._spent = 0.0
        self._started: tuple[Executor, Future[Any]] | None = None
        self._starting = threading.Lock()

    def run[Item, Result](
        self, function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], most: int
    ) -> list[Result]:
        """The joined results of `function` on slices of `items`, each of at most `most`."""
        results: list[Result] = []
        for start in range(0, len(items), most):
            if executor := self._ready(function):
                size = min(most, max(most // 16, -(-(len(items) - start) // self._count)))
                jobs = [items[at : at + size] for at in range(start, len(items), size)]
                return results + [
                    x for part in _in_order(executor, function, jobs, self._count) for x in part
                ]
            before = self._clock()
            results += function(items[start : start + most])
            self._spent += self._clock() - before
        return results

    def _ready(self, function: Callable[[Sequence[Any]], object]) -> Executor | None:
        if self._count == 1 or self._spent < WORTH_SECONDS:
            return None
        with self._starting, _stop_signals_blocked():
            if not self._started:
                executor = _executor(self._count)  # Its processes end when it is collected.
                self._started = executor, executor.submit(function, [])  # They import what they will need.
        executor, first = self._started
        return executor if first.done() else None


def progress(description: str, total: int | None, unit: str = " images") -> "tqdm[Any]":
    """A bar on standard error, from the first rank of each machine, for work that takes a while."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 5,
        disable=int(os.environ.get("LOCAL_RANK", 0)) > 0,
    )


def _in_order[Job, Result](
    executor: Executor, function: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> Iterator[Result]:
    running: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            with _stop_signals_blocked():  # Workers start with the first job.
                running.append(executor.submit(function, job))
            # Only so many jobs run ahead, so that results cannot pile up in memory behind a slow disk.
            if len(running) > 8 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenExecutor:
        raise UserError("a process that was reading images was killed; is memory short?") from None
    finally:
        for future in running:
            future.cancel()


def _executor(workers: int) -> Executor:
    if multiprocessing.current_process().daemon:  # such as a DataLoader's worker, which may have no children
        return ThreadPoolExecutor(workers)
    # Loky's new interpreters, unlike multiprocessing's, do not run the caller's script again.
    return ProcessPoolExecutor(workers, initializer=_follow_parent, initargs=(os.getpid(),))


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Processes started here inherit the mask, and so leave a signal to the whole group to their parent."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _follow_parent(parent: int) -> None:
    """End when the parent does, however it dies."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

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
            yield from _in_workers(function, jobs[done:], min(cores, left))
            return
        start = time.perf_counter()
        result = function(job)
        spent += time.perf_counter() - start
        yield result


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


def _in_workers[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> Iterator[Result]:
    with _stop_signals_blocked():
        executor = _executor(workers)
        running: deque[Future[Result]] = deque([executor.submit(function, jobs[0])])  # starts them all
    try:
        for job in jobs[1:]:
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
        executor.shutdown()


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

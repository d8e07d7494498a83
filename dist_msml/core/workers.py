"""Work on all cores. Decoding small images is bound by the interpreter, so this takes processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

from dist_msml.core.errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")


def usable_cores() -> int:
    """This process's share of the cores that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return -(-cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def parallel_map[Job, Result](function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
    """Yield `function(job)` in order. Jobs not yet started are dropped on an error."""
    workers = min(usable_cores(), len(jobs))
    if workers <= 1:
        yield from map(function, jobs)
        return
    executor = _executor(workers)
    try:
        # Only so many jobs run ahead, so that results cannot pile up in memory behind a slow disk.
        running: deque[Future[Result]] = deque()
        for job in jobs:
            running.append(executor.submit(function, job))
            if len(running) > 8 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenExecutor:
        raise UserError("a process that was reading images was killed; is memory short?") from None
    finally:
        executor.shutdown(cancel_futures=True)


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


def _executor(workers: int) -> Executor:
    # A spawned process would import the caller's script, and torch, again. Forking is safe on Linux only.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(workers)
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), initializer=_follow_parent)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, however it dies."""

    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The parent's handler is not meant for its workers.
    threading.Thread(target=wait, daemon=True).start()

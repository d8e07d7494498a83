"""What a launcher tells a process, and the settings that must be made before torch starts.

The settings affect the whole process, so the commands make them and the Python API does not.
"""

import argparse
import ctypes
import gc
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def launched_rank() -> int:
    """This process's rank, for code that runs outside a `World`. It is 0 without a launcher."""
    return int(os.environ.get("RANK", 0))


def accept_local_rank(parser: argparse.ArgumentParser) -> None:
    """Launchers add this option. The ranks read LOCAL_RANK instead."""
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)


def tune_process() -> None:
    """Call this before torch is imported."""
    # Threads that spin while they wait for each other make a step 15 times slower once another program
    # takes one of the cores. Spinning only briefly costs an idle machine a few percent.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Importing torch makes so many objects that the collector would walk them again and again.
    gc.set_threshold(50_000)
    keep_freed_memory()
    take_own_mig_instance()


def take_own_mig_instance() -> None:
    """CUDA shows a process one MIG instance however many are listed, so all ranks would take the same."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if "LOCAL_RANK" in os.environ and any(name.startswith("MIG-") for name in listed):
        os.environ["CUDA_VISIBLE_DEVICES"] = listed[int(os.environ["LOCAL_RANK"]) % len(listed)]


def keep_freed_memory() -> None:
    """Reuse the last step's memory. glibc would return it, and fault it in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)

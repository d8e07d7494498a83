"""A setting of the C library's allocator that makes tensor work on a CPU faster."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Reuse the last step's activations' memory. glibc would return it, and fault it in again page by page.

    This affects the whole process, so the commands call it and the Python API does not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)

"""Making glibc's allocator give back what large requests used."""

import ctypes
import os
import sys
import threading
import time

from gateway.settings import MB

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # as in malloc.h
_TRIM_INTERVAL_S = 1


def tune_allocator() -> None:
    """Left alone, it learns to keep blocks of up to 32 MB, and reserves 64 MB for each thread."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if sys.platform != "linux" or is_tuned or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        return
    libc.mallopt(_MMAP_THRESHOLD, 4 * MB)
    libc.mallopt(_TRIM_THRESHOLD, 16 * MB)
    libc.mallopt(_ARENA_MAX, 2)

    def keep_trimming() -> None:
        """By itself it frees only the end of the heap, where one small block can stand."""
        while True:
            time.sleep(_TRIM_INTERVAL_S)
            libc.malloc_trim(ctypes.c_size_t(4 * MB))

    threading.Thread(target=keep_trimming, name="trimming", daemon=True).start()

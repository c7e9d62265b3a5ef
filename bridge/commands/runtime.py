"""Settings of the interpreter and the process that suit a server with many open requests."""

import asyncio
import ctypes
import gc
import platform
import resource
from contextlib import suppress
from time import monotonic

_COLLECT_SECONDS = 1
_SHARE_FOR_FULL_COLLECTIONS = 0.005
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def raise_file_limit() -> None:
    """Each session, call and listener holds a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def tune_allocator() -> None:
    """Have glibc return the memory of huge messages at once, and reuse that of ordinary ones.

    Left alone it does the opposite: it keeps buffers of up to 32 MB, in a heap that it fragments,
    and gives back and faults in again the pages for each result of a megabyte.
    """
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


async def collect_garbage() -> None:
    """Collect by the clock, not by the count of objects.

    By count, a thousand calls in flight set off one futile collection after another, while a
    few failed calls, whose tracebacks hold large messages, set off none.
    """
    gc.freeze()
    gc.disable()
    full_collection_at = 0.0
    while True:
        await asyncio.sleep(_COLLECT_SECONDS)
        started = monotonic()
        if started < full_collection_at:
            gc.collect(1)
        else:
            gc.collect()
            if _GLIBC is not None:
                _GLIBC.malloc_trim(0)  # or the peak of a burst stays resident
            full_collection_at = started + (monotonic() - started) / _SHARE_FOR_FULL_COLLECTIONS

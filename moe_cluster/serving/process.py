"""Settings for a whole process that is about to serve."""

import ctypes
import gc
import platform
import sys

_SWITCH_SECONDS = 5e-4  # for which a thread that reads new weights may keep the GIL from those that serve
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in glibc's malloc.h


def tune_process() -> None:
    gc.freeze()  # A full collection of what has been imported would stop requests for tens of milliseconds.
    sys.setswitchinterval(_SWITCH_SECONDS)
    if platform.libc_ver()[0] == "glibc":  # It would return JAX's and gRPC's buffers, and fault them in again.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 << 20)

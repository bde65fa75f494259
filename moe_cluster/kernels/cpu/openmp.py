"""torch's own threads, where it has loaded GNU OpenMP for all to see. After their work they spin for milliseconds."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_Semaphore = ctypes.c_int64 * 8  # larger than any `sem_t`
_PAUSE_SOFT = 1  # as in omp.h


@functools.cache
def entry() -> int | None:
    """The address by which the CPU kernel runs on them, rather than against them."""
    return _runtime() and ctypes.cast(_runtime().GOMP_parallel, ctypes.c_void_p).value


@contextmanager
def asleep() -> Iterator[None]:
    """Meanwhile they wait on a semaphore, and leave their cores to a service on this machine."""
    if not (runtime := _runtime()):
        yield
        return
    semaphore = _Semaphore()
    runtime.sem_init(semaphore, 0, 0)
    runtime.GOMP_parallel_start(runtime.sem_wait, semaphore, 0)  # on every thread of the team but this one
    try:
        yield
    finally:
        for _ in range(runtime.omp_get_num_threads() - 1):
            runtime.sem_post(semaphore)
        runtime.GOMP_parallel_end()


def dismiss() -> None:
    """Ends this thread's team. While there are more such threads than cores, every operation has to wake its own."""
    if runtime := _runtime():
        runtime.omp_pause_resource_all(_PAUSE_SOFT)


@functools.cache
def _runtime() -> Any:
    with suppress(AttributeError, OSError):
        if (process := ctypes.CDLL(None)).GOMP_parallel_start and process.omp_pause_resource_all:
            return process
    return None

"""Reuses large buffers. The first touch of fresh memory costs more than copying rows into it."""

import mmap
import weakref
from collections import defaultdict
from functools import partial

import numpy as np

from moe_cluster.transport.frames import unzeroed

_LEAST_BYTES = 64 << 10  # Below this, malloc reuses memory by itself.


class BufferPool:
    """A buffer returns by itself once its last view has gone, so none is reused while a socket or device reads it.

    Any thread may use it. It takes no lock, since a buffer can return in the middle of any call.
    """

    def __init__(self, most_idle_bytes: int) -> None:
        self._most_idle_bytes = most_idle_bytes
        self._idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size
        self._idle_bytes = 0
        self._lent: dict[int, weakref.ref[np.ndarray]] = {}

    def take(self, size: int) -> memoryview:
        """`size` bytes, which may hold anything."""
        if size < _LEAST_BYTES:
            return unzeroed(size)
        granule = 1 << size.bit_length() - 3  # At most a quarter is wasted.
        capacity = -(-size // granule) * granule
        try:
            memory = self._idle[capacity].pop()
            self._idle_bytes -= capacity
        except IndexError:
            memory = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
        buffer = np.frombuffer(memory, np.uint8, size)
        self._lent[id(memory)] = weakref.ref(buffer, partial(self._give_back, memory))
        return buffer.data

    def _give_back(self, memory: mmap.mmap, _: object) -> None:
        del self._lent[id(memory)]
        size = len(memory)
        if self._idle_bytes + size > self._most_idle_bytes:
            self._idle = defaultdict(list, {size: self._idle[size]})  # Other sizes make way.
            self._idle_bytes = size * len(self._idle[size])
        if self._idle_bytes + size <= self._most_idle_bytes:
            self._idle[size].append(memory)
            self._idle_bytes += size

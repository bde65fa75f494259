"""The fastest that this machine's cores can read memory and multiply, measured when asked."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_cluster.planning.layout import usable_cores

_BYTES = 768 << 20  # far beyond any cache
_WAYS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 2048)]


class Limit(NamedTuple):
    bytes_per_second: float
    flops: float
    integer_ops: float  # a second, on bytes

    def seconds(self, size: float, operations: float, integers: bool = False) -> float:
        return max(size / self.bytes_per_second, operations / (self.integer_ops if integers else self.flops))

    def __str__(self) -> str:
        return "the machine reads {:.0f} GB/s, and does {:.0f} GFLOP/s or {:.0f} GOP/s in int8".format(
            *(r / 1e9 for r in self)
        )


class Gauge:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-o", f"{folder}/limits.so"]
            subprocess.run([os.environ.get("CXX", "c++"), *flags, Path(__file__).with_suffix(".cc")], check=True)
            self._library = ctypes.CDLL(f"{folder}/limits.so")
        self._library.multiply.restype = self._library.multiply_integers.restype = ctypes.c_double
        cores = sorted(os.sched_getaffinity(0))[: usable_cores()]
        self._threads = [ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {c})) for c in cores]
        self._parts = np.array_split(np.ones(_BYTES, np.uint8), usable_cores())
        self._way = max(_WAYS * 3, key=self._bandwidth)

    def measure(self) -> Limit:
        """The best of a few tries: a neighbour can only lower a reading, and a low limit would flatter us."""
        loops = self._library.multiply, self._library.multiply_integers
        rates = [max(self._rate(loop) for _ in range(3)) for loop in loops]
        return Limit(max(self._bandwidth(self._way) for _ in range(3)), *rates)

    def _rate(self, loop: Callable[[ctypes.c_int64], float]) -> float:
        seconds, operations = self._on_every_core(lambda _: loop(ctypes.c_int64(5_000_000)))
        return float(sum(operations) / seconds)

    def _bandwidth(self, way: tuple[int, int]) -> float:
        def read(part: np.ndarray) -> None:
            self._library.read_all(ctypes.c_void_p(part.ctypes.data), ctypes.c_int64(part.size), *way)

        return _BYTES / self._on_every_core(read)[0]

    def _on_every_core(self, work: Callable[[np.ndarray], Any]) -> tuple[float, list[Any]]:
        started = time.perf_counter()
        running = [thread.submit(work, part) for thread, part in zip(self._threads, self._parts, strict=True)]
        results = [future.result() for future in running]
        return time.perf_counter() - started, results

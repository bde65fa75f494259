"""The fastest that this machine's cores can read memory and multiply, measured when asked."""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from moe_cluster.planning.layout import usable_cores

_BYTES = 768 << 20  # far beyond any cache
_WAYS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 2048)]


Arithmetic = Literal["floats", "shorts", "bytes"]


class Limit(NamedTuple):
    bytes_per_second: float
    # Operations a second, on floats, on 16-bit integers and on 8-bit ones.
    floats: float
    shorts: float
    bytes: float

    @classmethod
    def median(cls, limits: Iterable["Limit"]) -> "Limit":
        return cls(*map(statistics.median, zip(*limits, strict=True)))

    def seconds(self, size: float, operations: float, arithmetic: Arithmetic = "floats") -> float:
        """Floats can always stand in for integers."""
        return max(size / self.bytes_per_second, operations / max(self.floats, getattr(self, arithmetic)))

    def with_best_bandwidth(self, limits: Iterable["Limit"]) -> "Limit":
        """A neighbour can lower the bandwidth for minutes, and a low limit would flatter us."""
        return self._replace(bytes_per_second=max(limit.bytes_per_second for limit in limits))

    def __str__(self) -> str:
        text = "the machine reads {:.0f} GB/s, and does {:.0f} GFLOP/s, {:.0f} GOP/s in int16 or {:.0f} in int8"
        return text.format(*(rate / 1e9 for rate in self))


class Gauge:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-o", f"{folder}/limits.so"]
            subprocess.run([os.environ.get("CXX", "c++"), *flags, Path(__file__).with_suffix(".cc")], check=True)
            self._library = ctypes.CDLL(f"{folder}/limits.so")
        self._loops = self._library.multiply, self._library.multiply_shorts, self._library.multiply_bytes
        for loop in self._loops:
            loop.restype = ctypes.c_double
        cores = sorted(os.sched_getaffinity(0))[: usable_cores()]
        self._threads = [ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {c})) for c in cores]
        self._parts = np.array_split(np.ones(_BYTES, np.uint8), usable_cores())
        self._way = max(_WAYS * 3, key=self._bandwidth)

    def measure(self) -> Limit:
        return Limit(max(self._bandwidth(self._way) for _ in range(3)), *map(self._rate, self._loops))

    def _rate(self, loop: Callable[[ctypes.c_int64], float]) -> float:
        """Each core times itself, while all are busy. The time to wake one would read as a lower rate."""

        def own_rate(_: np.ndarray) -> float:
            rates = []
            for _turn in range(15):
                started = time.perf_counter()
                rates.append(loop(ctypes.c_int64(1_000_000)) / (time.perf_counter() - started))
            return statistics.quantiles(rates)[-1]  # not the best, which may have had a core's twin to itself

        return float(sum(self._on_every_core(own_rate)[1]))

    def _bandwidth(self, way: tuple[int, int]) -> float:
        def read(part: np.ndarray) -> None:
            self._library.read_all(ctypes.c_void_p(part.ctypes.data), ctypes.c_int64(part.size), *way)

        return _BYTES / self._on_every_core(read)[0]

    def _on_every_core(self, work: Callable[[np.ndarray], Any]) -> tuple[float, list[Any]]:
        started = time.perf_counter()
        running = [thread.submit(work, part) for thread, part in zip(self._threads, self._parts, strict=True)]
        results = [future.result() for future in running]
        return time.perf_counter() - started, results

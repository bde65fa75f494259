"""The processor time of this process's Python threads, and how much of it they held the GIL for."""

import ctypes
import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

DEVICES = 4  # of a host


class Clocks:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-O2", "-shared", "-fPIC", "-o", f"{folder}/gil.so"]
            subprocess.run([os.environ.get("CXX", "c++"), *flags, Path(__file__).with_name("gil.cc")], check=True)
            self._sampler = ctypes.PyDLL(f"{folder}/gil.so")
        self._sampler.Start()

    def read(self) -> Any:
        threads = {
            f"{thread.name} {thread.ident}": time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
            for thread in threading.enumerate()
            if thread.ident and thread.daemon and not thread.name.startswith("Dummy")
        }
        free, held = map(self._sampler.Samples, (0, 1))
        return {"threads": threads, "process": time.process_time(), "free": free, "held": held}


class Usage(NamedTuple):
    """Counts, and processor seconds."""

    steps: float
    requests: float
    bytes: float  # one way
    busiest: float
    gil: float
    gathering: float  # the engine's own, and what it waits for one shard's copy
    total: float

    @classmethod
    def between(cls, before: Any, after: Any, steps: int, requests: int, size: int) -> "Usage":
        """Of two readings of `Clocks`."""
        threads = {name: used - before["threads"].get(name, 0) for name, used in after["threads"].items()}
        process, free, held = (after[key] - before[key] for key in ("process", "free", "held"))
        engine, helpers = (sum(s for n, s in threads.items() if n.startswith(k)) for k in ("moe-engine", "moe-gather"))
        gil = process * held / max(1, free + held)
        return cls(steps, requests, size, max(threads.values()), gil, engine + helpers / DEVICES, sum(threads.values()))

    @property
    def serial(self) -> float:
        return max(self.busiest, self.gil, self.gathering)

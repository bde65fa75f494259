"""The two ways in which `bench` loads a service, and what it measures."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from moe_cluster.errors import Error

Send = Callable[[], Awaitable[Any]]

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_PAUSE_AFTER_FAILURE = 0.01  # or a closed loop would spin on a service that is down


class Summary(TypedDict):
    """One loop's figures. One that was not measured is None."""

    seconds: float
    answered: int
    failed: dict[str, int]
    requests_per_second: float
    tokens_per_second: float
    latency_seconds: dict[str, float] | None
    sent_late_seconds: dict[str, float] | None


@dataclass
class Samples:
    latencies: list[float] = field(default_factory=list)  # of the requests that were answered
    failures: Counter[str] = field(default_factory=Counter)  # by status
    lateness: list[float] = field(default_factory=list)  # of each sending, in an open loop
    seconds: float = 0  # until the last answer

    async def measure(self, send: Send, due: float) -> bool:
        try:
            await send()
        except Error as error:
            self.failures[error.code] += 1
            return False
        self.latencies.append(time.perf_counter() - due)
        return True

    def summary(self, tokens: int) -> Summary:
        rate = len(self.latencies) / self.seconds
        return {
            "seconds": self.seconds,
            "answered": len(self.latencies),
            "failed": dict(self.failures),
            "requests_per_second": rate,
            "tokens_per_second": rate * tokens,
            "latency_seconds": _percentiles(self.latencies),
            "sent_late_seconds": _percentiles(self.lateness),
        }


async def closed_loop(send: Send, clients: int, seconds: float) -> Samples:
    """Each client sends its next request when its last is answered."""
    samples, start = Samples(), time.perf_counter()

    async def client() -> None:
        while (now := time.perf_counter()) < start + seconds:
            if not await samples.measure(send, now):
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    await asyncio.gather(*(client() for _ in range(clients)))
    samples.seconds = time.perf_counter() - start
    return samples


async def open_loop(send: Send, rate: float, seconds: float, seed: int = 0) -> Samples:
    """Poisson arrivals, whatever the service does.

    Latency counts from when a request was due, so a stall that also holds up this process is not hidden.
    """
    samples, rng, start = Samples(), np.random.default_rng(seed), time.perf_counter()

    async def arrive(due: float) -> None:
        samples.lateness.append(max(0, time.perf_counter() - due))
        await samples.measure(send, due)

    due = start
    async with asyncio.TaskGroup() as in_flight:
        while due < start + seconds:
            in_flight.create_task(arrive(due))
            due += rng.exponential(1 / rate)
            await asyncio.sleep(min(due, start + seconds) - time.perf_counter())
    samples.seconds = time.perf_counter() - start
    return samples


def _percentiles(values: list[float]) -> dict[str, float] | None:
    return {name: float(np.percentile(values, rank)) for name, rank in PERCENTILES.items()} if values else None

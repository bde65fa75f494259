"""Loads a service with closed and open loops, and reports each one's throughput and latency."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from moe_cluster.client import AsyncClient
from moe_cluster.monitoring.loops import Summary, closed_loop, open_loop
from moe_cluster.monitoring.workload import make_requests

VERSION = 1
_WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class BenchConfig:
    clients: Sequence[int]  # a closed loop for each
    rates: Sequence[float]  # an open loop for each
    tokens: int
    skew: float | None
    layers: Sequence[int] | None
    seconds: float
    seed: int


class BenchRun(Summary):
    loop: str  # "closed", with `clients`, or "open", with `rate`
    clients: NotRequired[int]
    rate: NotRequired[float]


class BenchReport(TypedDict):
    """What `bench --json` prints."""

    version: int
    model: str
    layers: list[int]
    runs: list[BenchRun]
    tokens: int
    skew: float | None
    seed: int


async def measure(client: AsyncClient, config: BenchConfig, on_progress: Callable[[BenchReport], None]) -> BenchReport:
    """`on_progress` is called before the first loop, and after each one."""
    served, tokens, seconds, seed = await client.describe(), config.tokens, config.seconds, config.seed
    layers = [served.layer(number) for number in config.layers] if config.layers else served.layers
    requests = itertools.cycle(make_requests(layers, tokens, config.skew, seed))

    async def send() -> None:
        await client.forward(**next(requests))

    await send()  # A request that can never work is an error, with its reason.
    numbers = [info.layer for info in layers]
    report = BenchReport(
        version=VERSION, model=served.model, layers=numbers, runs=[], tokens=tokens, skew=config.skew, seed=seed
    )
    on_progress(report)
    for clients in config.clients:
        await closed_loop(send, clients, seconds * _WARM_UP_SHARE)
        samples = await closed_loop(send, clients, seconds)
        report["runs"].append({"loop": "closed", "clients": clients, **samples.summary(tokens)})
        on_progress(report)
    for rate in config.rates:
        await open_loop(send, rate, seconds * _WARM_UP_SHARE, seed)
        samples = await open_loop(send, rate, seconds, seed)
        report["runs"].append({"loop": "open", "rate": rate, **samples.summary(tokens)})
        on_progress(report)
    return report

"""The service on a tiny layer, beside its peers. `python -m benchmarks.service.overhead`"""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import psutil

from benchmarks.service.peers import echo_server, grpc_stream, ray_actor
from benchmarks.service.rig import TOP_K, processes, resident_mib, rows, tiny_model, tiny_service
from benchmarks.timing import print_table
from moe_cluster import AsyncClient, Client

HIDDEN = 256
_ROUNDS = 7

Rival = Callable[[], Awaitable[Any]]


async def samples(rivals: Mapping[str, Rival], calls: int) -> dict[str, list[float]]:
    """They take turns."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _, (name, call) in itertools.product(range(_ROUNDS), rivals.items()):
        await call()
        for _ in range(calls):
            started = time.perf_counter()
            await call()
            seconds[name].append(time.perf_counter() - started)
    return seconds


def blocking(call: Callable[[], Any]) -> Rival:
    async def rival() -> Any:
        return call()

    return rival


async def one_token(address: str, two_hosts: str, echo: str, actor: Callable[[np.ndarray], np.ndarray]) -> None:
    x, stream = rows(1, HIDDEN), grpc_stream(echo)

    async def bare() -> None:
        await stream.write(x.tobytes())
        await stream.read()

    async with AsyncClient(address) as streamed:
        with Client(address) as plain, Client(address, transport="grpc") as by_grpc, Client(two_hosts) as on_two:
            if not (y := await streamed.forward(0, x)).any() or y.tobytes() != actor(x).tobytes():
                raise SystemExit("the service and the actor disagree")
            rivals = {
                "a bare `grpc.aio` stream echo": bare,
                "the step as a Ray actor call": blocking(lambda: actor(x)),
                "`AsyncClient.forward`": lambda: streamed.forward(0, x),
                "`Client.submit`": blocking(lambda: plain.submit(0, x).result()),
                "`Client.forward`": blocking(lambda: plain.forward(0, x)),
                "`Client.forward`, on two hosts": blocking(lambda: on_two.forward(0, x)),
                "`Client.forward` over gRPC": blocking(lambda: by_grpc.forward(0, x)),
            }
            seconds = await samples(rivals, 300)
    await stream.done_writing()
    echo_median, actor_median, *_ = medians = [statistics.median(values) for values in seconds.values()]
    table = [
        [
            name,
            f"{1e3 * median:.2f}",
            *(f"{r:.2f}" for r in (median / echo_median, median / actor_median, tail / median)),
        ]
        for name, median, tail in zip(seconds, medians, np.percentile([*seconds.values()], 99, axis=1), strict=True)
    ]
    print_table(["One token", "Median ms", "Echoes", "Actor calls", "p99 over median"], table)


async def large_requests(address: str, echo: str) -> None:
    """Four in flight. Every expert is skipped, so the rows are only carried."""
    x, stream = rows((2 << 20) // (2 * HIDDEN), HIDDEN), grpc_stream(echo)
    payload, count = x.tobytes(), 24
    skip = {"topk_ids": np.full((len(x), TOP_K), -1, np.int32), "topk_weights": np.ones((len(x), TOP_K), np.float32)}

    async def write() -> None:
        for _ in range(count):
            await stream.write(payload)

    async def read() -> None:
        for _ in range(count):
            await stream.read()

    async with AsyncClient(address) as client:

        async def lane() -> None:
            for _ in range(count // 4):
                await client.forward(0, x, **skip)  # type: ignore[arg-type]

        if (await client.forward(0, x, **skip)).any():  # type: ignore[arg-type]
            raise SystemExit("skipped experts gave an answer")
        rivals: dict[str, Rival] = {
            "a bare echo": lambda: asyncio.gather(write(), read()),
            "the service": lambda: asyncio.gather(*(lane() for _ in range(4))),
        }
        rates = {name: count * x.nbytes / statistics.median(s) for name, s in (await samples(rivals, 2)).items()}
    await stream.done_writing()
    table = [[name, f"{rate / 1e6:,.0f}", f"{rate / rates['a bare echo']:.2f}"] for name, rate in rates.items()]
    print_table(["2 MiB requests", "MB/s each way", "Of the echo's"], table)


def growth(address: str) -> None:
    """From the usual largest batch to ten times that."""
    table, both = [], processes(address)
    with Client(address) as client:
        for tokens in (2048, 4096, 10240, 20480):
            x, seconds, peak = rows(tokens, HIDDEN), [], 0.0
            for _ in range(15):
                started = time.perf_counter()
                client.forward(0, x)
                seconds.append(time.perf_counter() - started)
                peak = max(peak, sum(map(resident_mib, both)))
            median = statistics.median(seconds)
            table.append([f"{tokens:,}", f"{1e3 * median:.1f}", f"{1e6 * median / tokens:.2f}", f"{peak:.0f}"])
    print_table(["Tokens", "ms", "µs a token", "Front-end and host, resident MiB"], table)


def idleness(address: str, seconds: float = 20) -> None:
    front, host = processes(address)
    groups = {"front-end": [front], "host": [host], "Ray": [p for p in front.children(recursive=True) if p != host]}

    def used() -> np.ndarray:
        return np.array(
            [sum(sum(p.cpu_times()[:2]) for p in group if psutil.pid_exists(p.pid)) for group in groups.values()]
        )

    before = used()
    time.sleep(seconds)
    print_table(["Idle", *groups], [["Of one core", *(f"{share:.1%}" for share in (used() - before) / seconds)]])


def main() -> None:
    with tiny_service(HIDDEN, max_batch_tokens=4096) as address, echo_server() as echo:
        with ExitStack() as stack:
            two_hosts = stack.enter_context(tiny_service(HIDDEN, max_batch_tokens=16, hosts=2))
            actor = stack.enter_context(ray_actor(stack.enter_context(tiny_model(HIDDEN))))
            asyncio.run(one_token(address, two_hosts, echo, actor))
        growth(address)
        asyncio.run(large_requests(address, echo))
        idleness(address)


if __name__ == "__main__":
    main()

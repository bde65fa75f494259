"""Good throughput and memory under overload, and memory over many steps. `python -m benchmarks.service.overload`"""

import asyncio
import os

import numpy as np
import psutil

from benchmarks.service.rig import processes, resident_mib, rows, service, tiny_service
from benchmarks.timing import GRANITE, print_table
from moe_cluster import AsyncClient, Client
from moe_cluster.client.settings import Transport
from moe_cluster.monitoring.loops import closed_loop, open_loop

TOKENS, DEADLINE, SECONDS, STEPS = 64, 1.0, 10, 100_000


def pin(process: psutil.Process, cores: list[int]) -> None:
    for thread in process.threads():
        os.sched_setaffinity(thread.id, cores)


async def overload(address: str, transport: Transport) -> None:
    x, both = rows(TOKENS, 1024), processes(address)
    async with AsyncClient(address, timeout=DEADLINE, retries=False, transport=transport) as client:
        right = (await client.forward(0, x)).astype(np.float32)[0]

        async def send() -> None:
            if not np.allclose((await client.forward(0, x))[0].astype(np.float32), right, atol=0.02 * abs(right).max()):
                raise SystemExit("a wrong answer")

        peak = (await closed_loop(send, 12, SECONDS)).summary(TOKENS)["requests_per_second"]
        table = []
        for times in (0.5, 1, 2, 10, 10, 10):
            run = await open_loop(send, times * peak, SECONDS)
            good = sum(latency <= DEADLINE for latency in run.latencies) / run.seconds
            sent = (len(run.latencies) + run.failures.total()) / run.seconds
            figures = f"{sent:.0f}", f"{good:.0f}", f"{good / peak:.0%}", *(f"{resident_mib(p):.0f}" for p in both)
            table.append([f"{times}x", *figures])
    print(f"{transport}: a closed loop sustains {peak:.0f} requests a second")
    print_table(["Load", "Sent a second", "Answered in time", "Of the peak", "Front-end MiB", "Host MiB"], table)


def endurance(address: str) -> None:
    both, x, table = processes(address), rows(1, 256), []
    with Client(address) as client:
        while (steps := client.status()["traffic"]["steps"]) < STEPS:
            for _ in range(STEPS // 5 // 100):
                for future in [client.submit(0, x) for _ in range(90)]:
                    future.result()
                for _ in range(10):
                    client.forward(0, x)
            table.append([f"{steps + STEPS // 5:,}", *(f"{resident_mib(process):.1f}" for process in both)])
    print_table(["Steps", "Front-end MiB", "Host MiB"], table)


def main() -> None:
    # As on a pod, the host shares no core with the front-end or the clients.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    with service(GRANITE, layers=[0], max_batch_tokens=256) as address:
        for process in (processes(address)[0], psutil.Process()):
            pin(process, cores[1:])
        for transport in ("direct", "grpc"):
            asyncio.run(overload(address, transport))
    pin(psutil.Process(), cores)
    with tiny_service(256, batching=False, max_batch_tokens=8) as address:
        endurance(address)


if __name__ == "__main__":
    main()

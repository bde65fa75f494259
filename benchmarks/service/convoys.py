"""Engines that walk granite's layers from random places. `python -m benchmarks.service.convoys`

Each sends one token, and sleeps for its attention. Services with convoys, in order of arrival, and with no batching
take turns, and their answers are compared.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import time
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks.service.loops import fine_loop
from benchmarks.service.rig import rows, service
from benchmarks.timing import GRANITE, print_table
from moe_cluster import AsyncClient

LAYERS, _ROUNDS = 24, 3
WAYS: dict[str, dict[str, Any]] = {"convoys": {}, "arrival": {"convoys": False}, "no batching": {"batching": False}}


async def walk(clients: list[AsyncClient], attention: float, seconds: float, answers: dict[int, Any]) -> list[float]:
    """Returns calls a second, and calls in a step."""
    x, rng, calls = rows(LAYERS, 1024), random.Random(0), itertools.count()

    async def engine(client: AsyncClient, first: int) -> None:
        for layer in itertools.islice(itertools.cycle(range(LAYERS)), first, None):
            y = (await client.forward(layer, x[layer])).astype(np.float32)
            if np.linalg.norm(y - answers.setdefault(layer, y)) > 2e-2 * np.linalg.norm(y):
                raise SystemExit("sharing a step changed an answer")
            next(calls)
            if time.perf_counter() > end:
                return
            await asyncio.sleep(attention * rng.uniform(0.8, 1.2))

    before = (await clients[0].status())["traffic"]
    end = (started := time.perf_counter()) + seconds
    await asyncio.gather(*(engine(client, rng.randrange(LAYERS)) for client in clients))
    elapsed, after = time.perf_counter() - started, (await clients[0].status())["traffic"]
    return [(count := next(calls)) / elapsed, count / (after["steps"] - before["steps"])]


async def compare(addresses: dict[str, str], options: argparse.Namespace) -> None:
    clients = {way: [AsyncClient(address) for _ in range(max(options.engines))] for way, address in addresses.items()}
    for client in itertools.chain(*clients.values()):
        await client.forward(0, rows(1, 1024))
    table, answers = [], dict[int, Any]()
    for engines, attention in itertools.product(options.engines, options.attention_ms):
        runs = [
            [await walk(own[:engines], attention / 1e3, options.seconds, answers) for own in clients.values()]
            for _ in range(_ROUNDS)
        ]
        (rate, shared), (_, shared_in_order), _ = np.median(runs, axis=0)
        gains = (statistics.median(run[0][0] / run[other][0] for run in runs) for other in (1, 2))
        figures = f"{rate:,.0f}", *(f"{gain:.2f}" for gain in gains), f"{shared:.1f}", f"{shared_in_order:.1f}"
        table.append([str(engines), f"{attention:g}", *figures])
    for client in itertools.chain(*clients.values()):
        await client.close()
    heads = "Calls a second", "Over arrival", "Over no batching", "Calls in a step", "The same, by arrival"
    print_table(["Engines", "Attention, ms", *heads], table)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.service.convoys", description=__doc__)
    parser.add_argument("--engines", type=int, nargs="+", default=[1, 2, 4, 16, 64])
    parser.add_argument("--attention-ms", type=float, nargs="+", default=[0.3, 1, 3])
    parser.add_argument("--seconds", type=float, default=1.5, help="of each turn")
    options = parser.parse_args()
    with ExitStack() as stack, asyncio.Runner(loop_factory=fine_loop) as runner:
        addresses = {
            way: stack.enter_context(service(GRANITE, max_batch_tokens=128, **own)) for way, own in WAYS.items()
        }
        runner.run(compare(addresses, options))


if __name__ == "__main__":
    main()

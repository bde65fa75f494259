"""32 clients that send one granite token each, with batching and without. `python -m benchmarks.service.batching`"""

import asyncio
import statistics
import time
from contextlib import ExitStack

import numpy as np

from benchmarks.service.rig import rows, service
from benchmarks.timing import GRANITE, print_table
from moe_cluster import AsyncClient

CLIENTS, LAYERS, PASSES = 32, 24, 1


async def decode(clients: list[AsyncClient]) -> tuple[float, np.ndarray]:
    """Each client goes through the layers in order, as an engine does. Returns calls a second, and the answers."""
    x = rows(CLIENTS * LAYERS, 1024).reshape(CLIENTS, LAYERS, 1024)

    async def engine(client: AsyncClient, tokens: np.ndarray) -> list[np.ndarray]:
        return [await client.forward(layer, token) for _ in range(PASSES) for layer, token in enumerate(tokens)]

    started = time.perf_counter()
    answers = await asyncio.gather(*map(engine, clients, x))
    return CLIENTS * LAYERS * PASSES / (time.perf_counter() - started), np.array(answers, np.float32)


async def compare(addresses: dict[str, str]) -> None:
    clients = {name: [AsyncClient(address) for _ in range(CLIENTS)] for name, address in addresses.items()}
    rates: dict[str, list[float]] = {name: [] for name in clients}
    for _ in range(7):
        answers = []
        for name, own in clients.items():
            rate, y = await decode(own)
            rates[name].append(rate)
            answers.append(y)
        if not np.median(np.linalg.norm(answers[0] - answers[1], axis=-1) / np.linalg.norm(answers[0], axis=-1)) < 1e-2:
            raise SystemExit("batching changed the answers")
    table, off = [], statistics.median(rates["off"])
    for name, own in clients.items():
        traffic, rate = (await own[0].status())["traffic"], statistics.median(rates[name])
        table.append([name, f"{rate:,.0f}", f"{rate / off:.1f}x", f"{traffic['tokens'] / traffic['steps']:.1f}"])
        await asyncio.gather(*(client.close() for client in own))
    print_table(["Batching", "Calls a second", "Gain", "Tokens a step"], table)


def main() -> None:
    with ExitStack() as stack:
        ways = {"off": False, "on": True}
        asyncio.run(
            compare(
                {
                    name: stack.enter_context(service(GRANITE, max_batch_tokens=32, batching=own))
                    for name, own in ways.items()
                }
            )
        )


if __name__ == "__main__":
    main()

"""Two hosts under skewed routing, before and after a rebalance. `python -m benchmarks.balance_service`

Two services run side by side and take turns, so that a noisy machine slows both alike. Only the second is rebalanced.
"""

import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import ml_dtypes
import numpy as np

from benchmarks.balance_routing import recorded_routing
from benchmarks.service.rig import service
from benchmarks.timing import GRANITE, medians, print_table
from moe_cluster import Client
from moe_cluster.planning.shares import imbalance
from moe_cluster.planning.slots import EMPTY

LAYERS, TOKENS, EXPERTS, TOP_K = 2, 512, 32, 8
SETTINGS = {"hosts": 2, "layers": range(LAYERS), "max_batch_tokens": TOKENS, "exchange": "all_to_all"}
SETTINGS["rebalance_window"] = 2 * TOKENS
X = np.random.default_rng(0).normal(size=(TOKENS, 1024)).astype(ml_dtypes.bfloat16)


def skewed(hot: np.ndarray, tokens: int) -> np.ndarray:
    """Routes in which each `hot` expert is drawn 12 times as readily as each other."""
    merit = np.random.default_rng(1).gumbel(size=(tokens, EXPERTS)) + np.log(12) * np.isin(np.arange(EXPERTS), hot)
    return merit.argsort()[:, -TOP_K:]


def send(client: Client, routes: np.ndarray, number: int) -> None:
    """`routes[layers, tokens, top_k]`, a step of them at a time."""
    layer, steps = number % LAYERS, routes.shape[1] // TOKENS
    ids = np.split(routes[layer], steps)[number // LAYERS % steps]
    client.forward(layer, X, topk_ids=ids, topk_weights=np.full(ids.shape, 1 / TOP_K, np.float32))


def device_loads(client: Client) -> np.ndarray:
    return np.array([layer["device_load"] for layer in client.status()["layers"]])


def throughput(plain: Client, balanced: Client, routes: np.ndarray) -> list[str]:
    """Planned on the first half of the routes, and timed on the second."""
    seen, unseen = np.split(routes, 2, axis=1)
    for number in range(16):
        send(balanced, seen, number)
    balanced.rebalance()
    clients = {"before": plain, "after": balanced}
    loads = [device_loads(client) for client in clients.values()]
    before, after = medians({name: functools.partial(send, c, unseen) for name, c in clients.items()}, 8, 7).values()
    busiest = (
        np.mean([*map(imbalance, device_loads(c) - load)]) for c, load in zip(clients.values(), loads, strict=True)
    )
    return [
        "{:.2f} to {:.2f}".format(*busiest),
        f"{TOKENS / before:,.0f}",
        f"{TOKENS / after:,.0f}",
        f"{before / after:.2f}",
    ]


def pauses(client: Client) -> None:
    """A stream of single tokens runs throughout. Its waits are sorted by whether a rebalance was under way."""
    waits: list[tuple[float, float]] = []
    spans, moves, stop = [], 0, threading.Event()

    def stream() -> None:
        while not stop.is_set():
            started = time.perf_counter()
            client.forward(0, X[:1])
            waits.append((started, time.perf_counter()))

    placements = client.rebalance()["layers"]
    for _ in range(20):
        first_host = [np.setdiff1d(np.split(np.array(plan["placement"]), 2)[0], [EMPTY]) for plan in placements]
        for number in range(4 * LAYERS):
            send(client, np.stack([skewed(hot, TOKENS) for hot in first_host]), number)
        stop.clear()
        with ThreadPoolExecutor(1) as pool:
            streaming = pool.submit(stream)
            time.sleep(0.3)
            started, placements = time.perf_counter(), client.rebalance()["layers"]
            spans.append((started, time.perf_counter()))
            stop.set()
            streaming.result()
        moves += sum(len(plan["moves"]) for plan in placements)
    during = np.array([any(start < to and end > since for since, to in spans) for start, end in waits])
    milliseconds = 1e3 * np.diff(waits)[:, 0]
    print(f"\n20 rebalances of {LAYERS} layers: {moves} moves, {np.diff(spans).mean():.2f} s each")
    rows = [
        [name, f"{len(ms):,}", *(f"{value:.1f}" for value in np.percentile(ms, [50, 99, 100]))]
        for name, ms in (("Between them", milliseconds[~during]), ("During them", milliseconds[during]))
    ]
    print_table(["One token's wait", "Calls", "Median ms", "99th percentile", "Longest"], rows)


def main() -> None:
    routings = {
        "granite's own, on code": recorded_routing()["code"][:LAYERS],
        "Skewed to the first host": np.stack([skewed(np.arange(EXPERTS // 2), 4096)] * LAYERS),
    }
    with ExitStack() as stack:
        plain, balanced = (
            stack.enter_context(Client(stack.enter_context(service(GRANITE, spare_slots=spare, **SETTINGS))))
            for spare in (0, 1)
        )
        rows = [[name, *throughput(plain, balanced, routes)] for name, routes in routings.items()]
        print_table(["Routing", "Busiest over mean", "Tokens/s before", "After", "Ratio"], rows)
        pauses(balanced)


if __name__ == "__main__":
    main()

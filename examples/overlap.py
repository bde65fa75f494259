"""Two micro-batches in flight: while one is with the experts, the engine attends to the other.

python examples/overlap.py localhost:50051

Attention is played by a wait as long as the experts take, as if it ran on an accelerator of its own.
"""

import sys
import time

import numpy as np

import moe_cluster


def attend(x: np.ndarray, seconds: float) -> np.ndarray:
    time.sleep(seconds)
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True))


def in_turn(experts: moe_cluster.Client, layers: list[int], batches: list[np.ndarray], wait: float) -> list[np.ndarray]:
    for layer in layers:
        batches = [x + experts.forward(layer, attend(x, wait)) for x in batches]
    return batches


def overlapped(
    experts: moe_cluster.Client, layers: list[int], batches: list[np.ndarray], wait: float
) -> list[np.ndarray]:
    batches = list(batches)
    in_flight = [experts.submit(layers[0], attend(x, wait)) for x in batches]
    for layer in layers[1:]:
        for n, answer in enumerate(in_flight):
            batches[n] = batches[n] + answer.result()
            in_flight[n] = experts.submit(layer, attend(batches[n], wait))
    return [x + answer.result() for x, answer in zip(batches, in_flight, strict=True)]


with moe_cluster.Client(sys.argv[1]) as experts:
    infos = experts.describe().layers
    layers = [infos[n % len(infos)].layer for n in range(24)]
    batches = list(np.random.default_rng(0).normal(size=(2, 32, infos[0].hidden)).astype(np.float32))
    times, results = [time.perf_counter()], []
    for schedule in (in_turn, in_turn, overlapped):  # the first pass, with no wait, times the experts
        wait = (times[1] - times[0]) / (2 * len(layers)) if results else 0
        results.append(schedule(experts, layers, batches, wait))
        times.append(time.perf_counter())
    _, serial, together = np.diff(times)
    difference = np.abs(np.subtract(results[1], results[2])).max() / np.abs(results[1]).max()
    print(f"in turn {serial:.2f} s, overlapped {together:.2f} s: {serial / together:.2f}x")
    print(f"the answers differ by {difference:.1g}")

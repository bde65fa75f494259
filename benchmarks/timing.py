"""Times rivals in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SETTLE_SECONDS = 0.05  # for the last rival's threads to stop spinning


def medians(rivals: Mapping[str, Callable[[int], Any]], calls: int, rounds: int = 5) -> dict[str, float]:
    """Median seconds of each rival, called with a number that counts up: a way to rotate weights and inputs."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(rounds):
        for name, call in rivals.items():
            time.sleep(_SETTLE_SECONDS)
            call(turn * (calls + 1))
            for number in range(turn * (calls + 1) + 1, (turn + 1) * (calls + 1)):
                started = time.perf_counter()
                call(number)
                samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")

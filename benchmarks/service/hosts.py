"""The front-end's own cost for a step, with hosts that compute nothing. `python -m benchmarks.service.hosts`"""

import asyncio
import itertools
import multiprocessing
import statistics
import time
from contextlib import suppress
from typing import Any

import numpy as np

from benchmarks.service.rig import rows
from benchmarks.timing import print_table
from moe_cluster.serving.channel import FrontEnd, HostEnd, Vitals
from moe_cluster.wire.steps import HostRole, ShardResult, Step

HOSTS, DEVICES_PER_HOST, HIDDEN, SLOTS = (2, 4, 8, 16, 32, 64), 4, 64, 256
_KEY = b"benchmark"


def be_hosts(hosts: int, pipe: Any) -> None:
    """All of them, in turn: each sends its rows straight back."""
    shards, layout = hosts * DEVICES_PER_HOST, [(HIDDEN, rows(1, HIDDEN).dtype)]
    runs = (tuple(range(first, first + DEVICES_PER_HOST)) for first in range(0, shards, DEVICES_PER_HOST))
    ends = [HostEnd("127.0.0.1", _KEY, HostRole(shards, run, run), lambda *_: layout) for run in runs]
    pipe.send([end.endpoint for end in ends])
    load = np.zeros(SLOTS, np.int32)
    with suppress(ConnectionError):
        for end in itertools.cycle(ends):
            *_, given = end.receive()
            end.answer({shard: ShardResult(x, load, load[:0]) for shard, (x,) in given.items()}, Vitals(0, 0, 0, 0, 0))


async def measure() -> dict[int, float]:
    """Processor seconds of this process for a step of one token on every device."""
    spawn, channels = multiprocessing.get_context("spawn"), {}
    for hosts in HOSTS:
        ours, theirs = spawn.Pipe()
        spawn.Process(target=be_hosts, args=(hosts, theirs), daemon=True).start()
        channels[hosts] = FrontEnd(ours.recv(), _KEY)
    seconds: dict[int, list[float]] = {hosts: [] for hosts in HOSTS}
    for _ in range(7):
        for hosts, channel in channels.items():
            x, started = rows(hosts * DEVICES_PER_HOST, HIDDEN), time.process_time()
            for _ in range(50):
                y, *_ = await channel.run(Step(0, "router", len(x)), [x])
            seconds[hosts].append((time.process_time() - started) / 50)
            if y.tobytes() != x.tobytes():
                raise SystemExit(f"rows came back changed from {hosts} hosts")
    for channel in channels.values():
        channel.close("done")
    return {hosts: statistics.median(values) for hosts, values in seconds.items()}


def main() -> None:
    seconds = asyncio.run(measure())
    print_table(
        ["Hosts", *map(str, seconds)], [["Front-end µs a step", *(f"{1e6 * s:,.0f}" for s in seconds.values())]]
    )
    each, fixed = np.polyfit(list(seconds), list(seconds.values()), 1, w=1 / np.array(list(seconds.values())))
    print(f"about {1e6 * fixed:.0f} µs, and {1e6 * each:.0f} for each host")


if __name__ == "__main__":
    main()

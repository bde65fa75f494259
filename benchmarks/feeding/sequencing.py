"""Rank 0's processor time for a step, among real hosts that compute nothing.

Rank 0 has a process, and all other hosts share another. Every host has one new row for each device in every step.
"""

import asyncio
import math
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.feeding.clocks import DEVICES, Clocks, Usage
from benchmarks.feeding.servers import KEY
from benchmarks.service.rig import rows
from moe_cluster.calls import Call, Description, LayerInfo, Limits
from moe_cluster.serving.host.engine import Devices
from moe_cluster.serving.host.scheduler import Scheduler
from moe_cluster.serving.host.server import HostServer
from moe_cluster.serving.host.spec import Addresses, HostSpec, IngressOptions
from moe_cluster.serving.host.tree import parent_of
from moe_cluster.serving.jobs import Job
from moe_cluster.spec import ExpertSpec, LayerSpec, MeshShape, Routing
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.direct import WHOLE, Envelope
from moe_cluster.wire.steps import HostRole, ShardResult

_HIDDEN, _SLOTS = 64, 256
_SPAWN = multiprocessing.get_context("spawn")


class Host:
    """A real host, with a client that sends its next rows as soon as it has its answer."""

    def __init__(self, rank: int, hosts: int) -> None:
        shards, load = hosts * DEVICES, np.zeros(_SLOTS, np.int32)
        own = tuple(range(rank * DEVICES, (rank + 1) * DEVICES))

        def start(_: object, given: Any) -> Any:
            return {shard: ShardResult(pieces[0][0], load, load[:0]) for shard, pieces in given.items()}.copy

        info = LayerInfo.of(0, LayerSpec(_HIDDEN, _SLOTS, Routing(8), ExpertSpec(64)))
        description = Description("", "", (info,), (shards, 2048 * shards), Limits())
        spec = HostSpec(IngressOptions(KEY), description, MeshShape(attn_dp=shards), {0: load}, hosts, KEY)
        devices = Devices(rank, HostRole(shards, own, own), start)
        self.server = HostServer(spec, devices, Addresses("127.0.0.1", None), pb.Host)
        self._x = rows(DEVICES, _HIDDEN)

    def send(self) -> None:
        self.server.engine.add(Job(0, Call(0, "router", (self._x,)), Envelope(0), 0, math.inf, self._answered))

    def _answered(self, _: Job, reply: Any) -> None:
        if reply.y.tobytes() != self._x.tobytes():
            raise ValueError("rows came back changed")
        self.send()


class Waiter(Scheduler):
    """It starts a step only once every host's news is in, which is the most news that a step can cost."""

    def __init__(self, hosts: int) -> None:
        super().__init__([0], 2048)
        self._shares = hosts * WHOLE

    def choose(self, backlog: Any, number: int, now: float) -> Any:
        super().choose(backlog, number, now)
        ((kind, waiting),) = backlog.items()
        return kind if waiting.shares == self._shares else now + 1


def be_followers(hosts: int, root: Endpoint) -> None:
    async def follow() -> None:
        others = {rank: Host(rank, hosts) for rank in range(1, hosts)}
        endpoints = {0: root} | {rank: host.server.endpoints.own for rank, host in others.items()}
        for host in others.values():
            host.send()
        await asyncio.gather(*(host.server.serve(endpoints[parent_of(rank)]) for rank, host in others.items()))

    asyncio.run(follow())


def be_root(hosts: int, seconds: float) -> Usage:
    root, clocks = Host(0, hosts), Clocks()
    root.server._sequencer._scheduler = Waiter(hosts)  # type: ignore[attr-defined]
    threading.Thread(target=asyncio.run, args=(root.server.serve(None),), daemon=True).start()
    others = _SPAWN.Process(target=be_followers, args=(hosts, root.server.endpoints.own))
    others.start()
    try:
        root.send()
        for _ in range(1200):
            time.sleep(0.1)
            if root.server.engine.steps > 10:
                break
        before, first = clocks.read(), root.server.engine.steps
        time.sleep(seconds)
        after, steps = clocks.read(), root.server.engine.steps - first
    finally:
        others.kill()
    if not steps:
        raise ValueError("the steps have stopped")
    return Usage.between(before, after, steps, steps, 0)


def measure(hosts: int, seconds: float) -> Usage:
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        return pool.submit(be_root, hosts, seconds).result()

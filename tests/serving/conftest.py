"""A real gRPC server on loopback, in front of a replica that needs no device."""

import asyncio
import threading

import numpy as np
import pytest

from moe_cluster import Client, Description, LayerInfo, Limits
from moe_cluster.planning.buckets import bucket_ladder
from moe_cluster.serving.replica import Geometry
from moe_cluster.serving.server import Server
from moe_cluster.spec import ExpertSpec, LayerSpec, MeshShape, Routing

SPEC = LayerSpec(hidden=16, num_experts=8, routing=Routing(3), experts=ExpertSpec(16), dtype="float32")
LIMITS = Limits(max_message_bytes=1 << 18, max_request_tokens=3000, max_queued_bytes=1 << 20)


def rows(tokens, seed=0):
    return np.random.default_rng(seed).normal(size=(tokens, SPEC.hidden)).astype(np.float32)


class Adder:
    """Answers `x + layer`, records its steps, and holds each until `open` is set."""

    def __init__(self):
        self.steps, self.failure, self.open = [], None, threading.Event()
        self.open.set()

    async def run(self, step, arrays):
        self.steps.append(step)
        await asyncio.to_thread(self.open.wait)
        if self.failure:
            raise self.failure
        return arrays[0] + np.float32(step.layer), np.zeros((1, 8), np.int32)

    def status(self):
        return {"state": "ready", "generation": 1}


class Front:
    def __init__(self):
        self.replica, self.loop = Adder(), asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.run(self._start())
        self.address = self.server.address
        self.client = Client(self.address, timeout=60)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def traffic(self):
        return self.client.status()["traffic"]

    async def _start(self):
        buckets = bucket_ladder(SPEC.routing.top_k, MeshShape(), 128)
        self.description = Description("tiny", "test", tuple(LayerInfo.of(n, SPEC) for n in (1, 3)), buckets, LIMITS)
        self.server = Server("127.0.0.1", 0, LIMITS)
        await self.server.start("tiny", self.replica)
        await self.server.open(self.description, Geometry(MeshShape(), buckets, 1, np.arange(8)))


@pytest.fixture
def front():
    front = Front()
    yield front
    front.replica.open.set()
    front.client.close()
    front.run(front.server.stop())
    front.loop.call_soon_threadsafe(front.loop.stop)

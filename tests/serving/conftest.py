"""A real gRPC server on loopback, in front of a replica that needs no device."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from moe_cluster import AsyncClient, Client, Description, LayerInfo, Limits
from moe_cluster.planning.buckets import bucket_ladder
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.serving.access import Access
from moe_cluster.serving.server import Ports, Server
from moe_cluster.spec import ExpertSpec, LayerSpec, MeshShape, Routing
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.frames import write_frame
from tests.service import wait_until

SPEC = LayerSpec(hidden=16, num_experts=8, routing=Routing(3), experts=ExpertSpec(16), dtype="float32")
LIMITS = Limits(max_message_bytes=1 << 18, max_request_tokens=3000, max_queued_bytes=2 << 20)


def rows(tokens, seed=0):
    return np.random.default_rng(seed).normal(size=(tokens, SPEC.hidden)).astype(np.float32)


class Adder:
    """Answers `x + layer`, records its steps, and holds each until `open` is set."""

    def __init__(self):
        self.steps, self.open = [], threading.Event()
        self.ready, self.placements, self.failure = True, {}, lambda step, x: None
        self.open.set()

    async def run(self, step, arrays):
        self.steps.append(SimpleNamespace(**step._asdict(), tokens=len(arrays[0])))
        await asyncio.to_thread(self.open.wait)
        if failure := self.failure(step, arrays[0]):
            raise failure
        return arrays[0] + np.float32(step.layer), np.zeros((1, 8), np.int32), np.zeros(0, np.int32)

    async def trace(self, until):
        await until()
        return [b"rank 0"]

    def status(self):
        return pb.Replica(state="ready", generation=1)


class Front:
    def __init__(self, replicas=1, ports=Ports(), limits=LIMITS, access=Access()):
        self.replicas, self.loop = [Adder() for _ in range(replicas)], asyncio.new_event_loop()
        self.replica = self.replicas[0]
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.run(self._start(ports, limits, access))
        self.address = self.server.address
        self.client = Client(self.address, timeout=60)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def traffic(self):
        return self.run(self._status())["traffic"]

    def set_ready(self, ready, replica=0):
        self.replicas[replica].ready = ready
        self.run(self.server.refresh())

    def close(self):
        for replica in self.replicas:
            replica.open.set()
        self.client.close()
        self.run(self.server.stop())
        self.loop.call_soon_threadsafe(self.loop.stop)

    async def _status(self):
        return self.server.status()

    async def _start(self, ports, limits, access):
        buckets = bucket_ladder(SPEC.routing.top_k, MeshShape(), 128)
        self.description = Description("tiny", "test", tuple(LayerInfo.of(n, SPEC) for n in (1, 3)), buckets, limits)
        self.server = Server(ports, limits, access)
        await self.server.start("tiny", self.replicas)
        await self.server.open(
            self.description, ServiceLayout(MeshShape(), buckets, 1, dict.fromkeys((1, 3), np.arange(8)))
        )


def hold(front):
    """Keeps the mesh busy, so that what follows has to queue."""
    front.replica.open.clear()
    blocker = front.client.submit(1, rows(1))
    wait_until(lambda: front.replica.steps)
    return blocker


def request(id, layer, x):
    return pb.ForwardRequest.FromString(write_frame(pb.ForwardRequest(id=id, layer=layer), {"x": x}))


@pytest.fixture
def make_front():
    made = []
    yield lambda *arguments, **options: made.append(Front(*arguments, **options)) or made[-1]
    for front in made:
        front.close()


@pytest.fixture
def front(make_front):
    return make_front()


@pytest.fixture(params=["forward", "submit", "async"])
def call(request):
    """`call(address, client's options)` is a `forward` through each of the three ways in."""

    def bind(address, **options):
        async def asynchronous(*arguments, **keywords):
            async with AsyncClient(address, **options) as client:
                return await client.forward(*arguments, **keywords)

        def forward(*arguments, **keywords):
            if request.param == "async":
                return asyncio.run(asynchronous(*arguments, **keywords))
            with Client(address, **options) as client:
                if request.param == "submit":
                    return client.submit(*arguments, **keywords).result()
                return client.forward(*arguments, **keywords)

        return forward

    return bind

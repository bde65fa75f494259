"""A real front-end on loopback, with replicas that need no device."""

import asyncio
import threading

import numpy as np
import pytest
import uvloop

from moe_cluster import AsyncClient, Client, Limits
from moe_cluster.balancing.rebalancer import RebalancePolicy
from moe_cluster.planning.buckets import bucket_ladder
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.serving.frontend.access import Access
from moe_cluster.serving.frontend.server import Ports, Server
from moe_cluster.serving.host.spec import IngressOptions
from moe_cluster.spec import Choices, MeshShape
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.messages import write_message
from tests.service import wait_until
from tests.serving.hosts import SPEC, Adder, Weights

LIMITS = Limits(max_message_bytes=1 << 18, max_request_tokens=3000, max_queued_bytes=2 << 20)


def rows(tokens, seed=0):
    return np.random.default_rng(seed).normal(size=(tokens, SPEC.hidden)).astype(np.float32)


class Front:
    def __init__(self, replicas=1, ports=Ports(), limits=LIMITS, access=Access(), transport="auto", **options):
        """`options` are `hosts` in each replica, `layers`, `hosts_listen`, and those of `IngressOptions`."""
        self.transport, self.loop, self.updates = transport, uvloop.new_event_loop(), {}
        self.hosts_listen = options.pop("hosts_listen", "127.0.0.1")
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.run(self._start(replicas, ports, limits, access, **options))
        self.address, self.replica, self._clients = self.server.address, self.replicas[0], []
        self.client = self.connect(timeout=60)

    def connect(self, **options):
        self._clients.append(Client(self.address, **{"transport": self.transport} | options))
        return self._clients[-1]

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def traffic(self):
        return self.run(self.server.status())["traffic"]

    def set_ready(self, ready, replica=0):
        if ready != self.replicas[replica].ready:
            self.run(self.replicas[replica].start() if ready else self.replicas[replica].stop())

    def stop(self):
        self.run(self.server.stop())
        for replica in self.replicas:
            replica.open.set()
            self.run(replica.stop())

    def close(self):
        for client in self._clients:
            client.close()
        self.stop()
        self.run(asyncio.sleep(0))
        self.loop.call_soon_threadsafe(self.loop.stop)

    # The server asks these for its weights.

    choices = Choices()

    def open(self, request):
        return self.updates[request.model]

    def keep(self, version):
        pass

    async def await_others(self, version):
        pass

    async def _start(self, replicas, ports, limits, access, hosts=1, layers=(1, 3), weights=None, **options):
        mesh = MeshShape(attn_dp=hosts)
        buckets = bucket_ladder(SPEC.routing.top_k, mesh, 128)
        self.weights = Weights.of(layers, **weights or {}).read()
        self.description = self.weights.describe(buckets, limits)
        self.layout = ServiceLayout(mesh, buckets, 1, dict.fromkeys(layers, np.arange(8)))
        self.server = Server(ports, limits, access)
        ingress = IngressOptions(self.server.key, access.encrypts_rows, **options)
        self.replicas = [Adder(self, hosts, ingress) for _ in range(replicas)]
        await self.server.start("tiny", self.replicas)
        for replica in self.replicas:
            await replica.start()
        await self.server.open(self.weights, self.layout, RebalancePolicy(), self)


def hold(front):
    """Keeps the mesh busy, so that what follows has to queue."""
    front.replica.open.clear()
    blocker = front.client.submit(1, rows(1))
    wait_until(lambda: front.replica.steps)
    return blocker


def request(id, layer, x):
    return pb.ForwardRequest.FromString(write_message(pb.ForwardRequest(id=id, layer=layer), {"x": x}))


@pytest.fixture(params=["direct", "grpc"])
def transport(request):
    """Every test that has a server runs over both. One that does not use our client overrides this with `ONCE`."""
    return request.param


ONCE = pytest.mark.parametrize("transport", ["auto"])


@pytest.fixture
def make_front(transport):
    made = []
    yield lambda *arguments, **options: made.append(Front(*arguments, transport=transport, **options)) or made[-1]
    for front in made:
        front.close()


@pytest.fixture
def front(make_front):
    return make_front()


@pytest.fixture(params=["forward", "submit", "async"])
def call(request, transport):
    """`call(address, client's options)` is a `forward` through each of the three ways in."""

    def bind(address, **options):
        options.setdefault("transport", transport)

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

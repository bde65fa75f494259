"""A replica that needs no device: real hosts on loopback, whose steps answer `x + layer`."""

import asyncio
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from moe_cluster import CheckpointError, UnavailableError
from moe_cluster.calls import Origin, TensorSample
from moe_cluster.checkpoint import Model
from moe_cluster.serving.frontend.gang_link import GangLink
from moe_cluster.serving.host.engine import Devices
from moe_cluster.serving.host.server import HostServer
from moe_cluster.serving.host.spec import Addresses, HostSpec
from moe_cluster.serving.host.tree import parent_of
from moe_cluster.spec import Choices, ExpertSpec, LayerSpec, MeshShape, Routing
from moe_cluster.transport.handshake import new_key
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.rows import cast, screen
from moe_cluster.wire.steps import HostRole, ShardResult

SPEC = LayerSpec(hidden=16, num_experts=8, routing=Routing(3), experts=ExpertSpec(16), dtype="float32")


@dataclass(frozen=True, eq=False)
class Weights(Model):
    """Its layers add `shift` more. Those in `broken` cannot be read. If it is `vanishing`, no restart can load it."""

    shift: int = 0
    broken: tuple = ()
    vanishing: bool = False
    samples: bytes = b"\0" * 4

    @classmethod
    def of(cls, layers, shift=0, name="tiny", **options):
        return cls(name, "test", dict.fromkeys(layers, SPEC), None, shift=shift, **options)

    @property
    def origin(self):
        return Origin(self.name, samples=(TensorSample("0.norm", "F32", (1,), self.samples),))

    def read_hashes(self, layer):
        if layer in self.broken:
            raise CheckpointError("a.safetensors")
        return np.array([1 + self.shift], np.uint64)

    def read(self):
        return self.as_read({layer: self.read_hashes(layer) for layer in self.specs}, Choices())


class Adder:
    """It records its steps, and holds each until `open` is set. `failure` says whether a step kills its hosts."""

    def __init__(self, front, hosts, options):
        self.steps, self.open, self.failure = [], threading.Event(), lambda step, x: None
        self.restarts_itself, self.link, self.placements, self.generation = False, None, {}, 0
        self.model, self.changing, self.load_error = front.weights, asyncio.Lock(), ""
        self.has_room, self.staged, self.on_stage = True, [], lambda layer: asyncio.sleep(0)
        self._front, self._hosts, self._options, self._tasks = front, hosts, options, []
        self.open.set()

    @property
    def ready(self):
        return self.link is not None

    async def start(self):
        self.generation, self.staged, self._shift, key = self.generation + 1, [], self.model.shift, new_key()
        description = self._describe()
        mesh, placements = MeshShape(attn_dp=self._hosts), self._front.layout.placements
        spec = HostSpec(self._options, description, mesh, placements, self._hosts, key)
        self.servers = [
            HostServer(spec, self._devices(rank), Addresses("127.0.0.1", self._front.hosts_listen), pb.Host)
            for rank in range(self._hosts)
        ]
        endpoints = [server.endpoints for server in self.servers]
        self._tasks = [
            asyncio.create_task(self._serve(server, endpoints[parent_of(rank)].own if rank else None))
            for rank, server in enumerate(self.servers)
        ]
        link = await GangLink.open(f"gang-{id(self)}-{self.generation}", endpoints, key)
        await link.swap_in(0)
        self.link = link
        await self._front.server.refresh()

    async def stop(self, reason="the test stopped it"):
        link, self.link = self.link, None
        if link:
            link.close(reason)
        for task in self._tasks:
            task.cancel()
        await self._front.server.refresh()

    async def stage(self, model, layer):
        await self.on_stage(layer)
        if not self.link:
            raise UnavailableError("the hosts were lost")
        self.staged += [layer] * self.has_room
        return [model.read_hashes(layer)]

    async def discard(self):
        self.staged = []

    async def commit(self, version):
        was_ready, self.model, self.load_error = self.ready, version, ""
        if was_ready and self.staged == list(version.specs):
            self._shift = version.shift
            for server in self.servers:
                server.describe_as(self._describe())
        elif was_ready or self.restarts_itself:
            self.restart("it loads new weights")

    def restart(self, reason):
        async def restart():
            await self.stop(reason)
            if self.model.vanishing:
                self.load_error, self.restarts_itself = "a.safetensors is gone", True
            else:
                await self.start()

        if self.link:
            self.link.close(reason)
        self._restart = asyncio.create_task(restart())

    def _describe(self):
        return self.model.describe(self._front.layout.buckets, self._front.description.limits)

    async def trace(self, until):
        await until()
        return [b"rank 0"]

    def status(self):
        return pb.Replica(state="ready" if self.ready else "restarting", generation=1)

    async def _serve(self, server, parent):
        try:
            await server.serve(parent)
        except Exception as error:
            self._tasks.remove(asyncio.current_task())
            await self.stop(str(error))
            if self.restarts_itself:
                await self.start()

    def _devices(self, rank):
        def start(step, shards):
            if not shards:  # As in a collective, it waits for the hosts that have rows.
                return dict if step.dtype is None else lambda: self.open.wait() and {}
            x, *routing = map(np.concatenate, zip(*shards[rank], strict=True))
            shift = self._shift
            self.steps.append(SimpleNamespace(**step._asdict(), tokens=len(x), rank=rank))

            def collect():
                self.open.wait()
                if failure := self.failure(step, x):
                    raise failure
                (rows, *_), bad = screen(np, [cast(x, np.dtype(np.float32)), *routing], step.source, 8)
                y = cast(rows + np.float32(step.layer + shift), x.dtype)
                pairs, bad_rows = np.zeros(8, np.int32), np.flatnonzero(bad).tolist()
                return {rank: ShardResult(y, pairs, pairs[:0], bad_rows)}

            return collect

        return Devices(rank, HostRole(self._hosts, (rank,), (rank,)), start)

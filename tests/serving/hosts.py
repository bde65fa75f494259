"""A replica that needs no device: real hosts on loopback, whose steps answer `x + layer`."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np

from moe_cluster.serving.frontend.gang_link import GangLink
from moe_cluster.serving.frontend.replica import Origin
from moe_cluster.serving.host.batch import Resident
from moe_cluster.serving.host.engine import Devices
from moe_cluster.serving.host.server import HostServer
from moe_cluster.serving.host.spec import Addresses, HostSpec
from moe_cluster.serving.host.tree import parent_of
from moe_cluster.spec import MeshShape
from moe_cluster.transport.handshake import new_key
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.rows import cast, screen
from moe_cluster.wire.steps import HostRole, ShardResult


class Weights:
    """Stands for a `Model`. Its layers add `shift` more, and their digest says so."""

    def __init__(self, infos, shift=0, name="tiny", broken=()):
        self.name, self.shift, self.broken = name, shift, broken
        self.infos = tuple(type(info)(**vars(info) | {"weights_digest": f"{shift:016}"}) for info in infos)

    def layer_infos(self):
        return self.infos

    def require_same_shapes(self, other):
        pass

    def same_source(self, other, layer):
        return self.shift == other.shift


class Adder:
    """It records its steps, and holds each until `open` is set. `failure` says whether a step kills its hosts."""

    def __init__(self, front, hosts, options):
        self.steps, self.open, self.failure = [], threading.Event(), lambda step, x: None
        self.restarts_itself, self.link, self.placements, self.generation = False, None, {}, 0
        self.origins = {info.layer: Origin(front.weights, info) for info in front.description.layers}
        self._front, self._hosts, self._options, self._tasks = front, hosts, options, []
        self.open.set()

    @property
    def ready(self):
        return self.link is not None

    async def start(self):
        self.generation, self._version, key = self.generation + 1, 0, new_key()
        self._shifts = {0: {layer: origin.model.shift for layer, origin in self.origins.items()}}
        layers = tuple(origin.info for origin in self.origins.values())
        description = type(self._front.description)(**vars(self._front.description) | {"layers": layers})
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

    async def replace(self, origin, unchanged):
        layer = origin.info.layer
        if layer in origin.model.broken:
            raise self._front.broken_error
        if self.link and not unchanged:
            self._shifts[self._version + 1] = self._shifts[self._version] | {layer: origin.model.shift}
            self._version += 1
            for server in self.servers:
                server.engine.prepared = {self._version: Resident(origin.info, self._front.layout.placements[layer])}
            await self.link.swap_in(self._version)
        self.origins[layer] = origin

    async def trace(self, until):
        await until()
        return [b"rank 0"]

    def status(self):
        return pb.Replica(state="ready", generation=1)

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
            shift = self._shifts[step.version][step.layer]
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

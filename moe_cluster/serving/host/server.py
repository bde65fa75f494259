"""A host's ports: for its clients, its front-end, and its neighbours in the tree."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from moe_cluster.balancing.tally import Tally
from moe_cluster.calls import Description
from moe_cluster.errors import ClusterError
from moe_cluster.monitoring.meters import Meters
from moe_cluster.serving.host.batch import Resident
from moe_cluster.serving.host.engine import Devices, Engine
from moe_cluster.serving.host.queue import FairQueue
from moe_cluster.serving.host.scheduler import Scheduler
from moe_cluster.serving.host.spec import CHILD, ORDERS, PORTS, ROWS, Addresses, HostEndpoints, HostSpec
from moe_cluster.serving.host.tree import Follower, Leader, Sequencer, children_of
from moe_cluster.serving.ingress import Ingress
from moe_cluster.serving.sessions import DirectSession, RelaySession
from moe_cluster.transport.blocking import BlockingConnection
from moe_cluster.transport.buffers import BufferPool
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.transport.frames import Receiver
from moe_cluster.transport.handshake import Ticket
from moe_cluster.transport.listening import Listener, bind
from moe_cluster.transport.threaded import ThreadedConnection
from moe_cluster.wire import direct, hosts_pb2
from moe_cluster.wire import moe_pb2 as pb

_DIAL_SECONDS = 60.0


@dataclass(frozen=True)
class _Control:
    """Receives one type of frame, on a connection without which the host cannot go on."""

    type: int
    on_frame: Callable[[int, Any], object]
    on_end: Callable[[], object]

    def admits(self, type: int, id: int, size: int) -> bool:
        return type == self.type

    def receive(self, type: int, id: int, payload: Any) -> None:
        self.on_frame(id, payload)

    def ended(self) -> None:
        self.on_end()


class HostServer:
    def __init__(self, spec: HostSpec, devices: Devices, addresses: Addresses, vitals: Callable[[], pb.Host]) -> None:
        """It needs no event loop until `serve`."""
        assert spec.description.limits
        self._spec = spec
        self._limits = spec.description.limits
        self._vitals = vitals
        self._children = len(children_of(devices.rank, spec.hosts))
        self._subtree_whole: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._awaited: list[tuple[int, Callable[[], object]]] = []  # versions, and the reports that wait for them
        self._awaited_lock = threading.Lock()
        self._buffers = BufferPool(self._limits.max_queued_bytes // 8)
        self._meters = Meters()
        self._tally = Tally(spec.mesh)
        self._sequencer = _make_sequencer(spec, devices)
        layers = _residents(spec.description, spec.placements)
        self.engine = Engine(devices, self._sequencer, layers, self._meters, self._tally, self._on_version, self._end)

        route = pb.Route(room=devices.role.room(spec.description.buckets[-1]))
        self._public = _listen_to_clients(spec, addresses.public) if addresses.public and route.room else None
        if self._public:
            _, port, certificate = self._public.endpoint
            route.MergeFrom(pb.Route(ip=addresses.advertised, port=port, certificate=certificate))
        is_far = bool(addresses.advertised)  # from the front-end's machine
        tls = spec.options.tls or (is_far and spec.options.tls_between_machines)
        self._own = Listener(bind(addresses.own, 0), spec.gang_key, tls)
        self.endpoints = HostEndpoints(self._own.endpoint, route)

    async def serve(self, parent: Endpoint | None) -> None:
        """Returns once the front-end or a neighbour in the tree has gone, and raises what a step raised."""
        self._ingress = Ingress(self._limits, self._meters, self.engine)
        self._ingress.serve(self._spec.description)
        work = [self._ingress.keep_deadlines(), self._own.serve(self._welcome_own, self._buffers), self._join(parent)]
        if self._public:
            work.append(self._public.serve(self._welcome_client, self._buffers))
        tasks = [asyncio.create_task(one) for one in work]
        for task in tasks:
            task.add_done_callback(lambda done: None if done.cancelled() else self._end(done.exception()))
        self.engine.start()
        try:
            await asyncio.wrap_future(self._ended)
        finally:
            self.engine.close()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def describe_as(self, description: Description) -> None:
        """Once new weights have been swapped in, and before any call is let go on."""
        with self.engine.lock:
            placements = {layer: resident.placement for layer, resident in self.engine.layers.items()}
            self.engine.layers = _residents(description, placements)
        self._ingress.serve(description)

    async def _join(self, parent: Endpoint | None) -> None:
        """A host joins its parent once its own subtree is whole, so the first step reaches every host."""
        if self._children:
            await asyncio.wrap_future(self._subtree_whole)
        sequencer, loop = self._sequencer, asyncio.get_running_loop()
        if isinstance(sequencer, Leader):
            self.engine.change(partial(sequencer.run_empty_step, 0))
            await loop.create_future()
        assert isinstance(sequencer, Follower) and parent
        ticket, deadline = Ticket.issue(self._spec.gang_key, CHILD), time.monotonic() + _DIAL_SECONDS
        dialed = await asyncio.to_thread(BlockingConnection, parent, ticket, deadline)
        connection = ThreadedConnection(dialed.socket, loop, self._buffers)
        connection.receiver = self._to_sequencer(direct.STEP, sequencer.receive_step)
        connection.start()
        self.engine.change(partial(sequencer.follow, connection))
        try:
            await loop.create_future()
        finally:
            connection.close()

    def _welcome_client(self, connection: ThreadedConnection, holder: int) -> Receiver:
        return DirectSession(connection, self._ingress, holder)

    def _welcome_own(self, connection: ThreadedConnection, holder: int) -> Receiver:
        if holder == ROWS:
            return RelaySession(connection, self._ingress)
        if holder == ORDERS:
            return _Control(direct.ORDER, partial(self._obey, connection), self._end)
        with self.engine.lock:
            self._sequencer.children[connection] = {}
            if len(self._sequencer.children) == self._children:
                self._subtree_whole.set_result(None)
        return self._to_sequencer(direct.NEWS, partial(self._sequencer.receive_news, connection))

    def _to_sequencer(self, type: int, receive: Callable[[int, Any], object]) -> Receiver:
        return _Control(type, lambda id, payload: self.engine.change(partial(receive, id, payload)), self._end)

    def _obey(self, connection: ThreadedConnection, id: int, payload: Any) -> None:
        order = hosts_pb2.Order.FromString(bytes(payload))
        self._ingress.admission.draining |= order.drain
        passes = self._ingress.hold(order.hold) if order.HasField("hold") else pb.Passes()
        report = partial(self._report, connection, id, order.count, passes)
        if not order.HasField("version"):
            return report()
        with self._awaited_lock:
            self._awaited.append((order.version, report))
        if isinstance(self._sequencer, Leader) and order.version > max(0, self.engine.finished_version):
            self.engine.change(partial(self._sequencer.run_empty_step, order.version))
        return self._on_version()

    def _on_version(self) -> None:
        with self._awaited_lock:
            version = self.engine.finished_version
            while self._awaited and self._awaited[0][0] <= version:
                _, report = self._awaited.pop(0)
                report()

    def _report(self, connection: ThreadedConnection, id: int, count: bool, passes: pb.Passes) -> None:
        engine, admission, vitals = self.engine, self._ingress.admission, self._vitals()
        with engine.lock:
            step, step_seconds = engine.oldest()
            layers = self._tally.take() if count else []
            traffic = self._meters.take()
            traffic.MergeFrom(pb.Traffic(queued_bytes=admission.bytes, queued_tokens=self._sequencer.queue.tokens))
            vitals.MergeFrom(pb.Host(steps=engine.steps, step_seconds=engine.step_seconds))
        report = hosts_pb2.Report(
            traffic=traffic.SerializeToString(),
            vitals=vitals.SerializeToString(),
            layers=layers,
            unanswered=admission.requests,
            step=step,
            step_seconds=step_seconds,
            slow=[event.SerializeToString() for event in self._meters.take_slow()],
            passes=passes.SerializeToString(),
        )
        connection.send(direct.REPORT, id, [report.SerializeToString()])

    def _end(self, error: BaseException | None = None) -> None:
        with suppress(InvalidStateError):  # Only the first cause counts.
            self._ended.set_exception(error) if error else self._ended.set_result(None)


def _residents(description: Description, placements: Mapping[int, np.ndarray]) -> dict[int, Resident]:
    return {info.layer: Resident(info, placements[info.layer], description.version) for info in description.layers}


def _make_sequencer(spec: HostSpec, devices: Devices) -> Sequencer:
    shards, buckets = devices.role.shards, spec.description.buckets
    queue = FairQueue(devices.rank, len(devices.role.answers), spec.options.batching)
    if devices.rank:
        return Follower(queue, shards, buckets)
    layers = [info.layer for info in spec.description.layers]
    scheduler = Scheduler(layers, buckets[-1] // shards, spec.options.convoys)
    return Leader(queue, shards, buckets, scheduler, spec.idle_seconds)


def _listen_to_clients(spec: HostSpec, ip: str) -> Listener:
    options = spec.options
    try:
        return Listener(bind(ip, options.port, PORTS if options.port else 1), options.key, options.tls)
    except OSError as error:
        where = f"{ip}, port {options.port} or the next {PORTS - 1}"
        raise ClusterError(f"a host cannot listen on {where}: {error.strerror}; see --ingress-port") from None

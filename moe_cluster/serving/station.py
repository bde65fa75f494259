"""Everything that a host does for requests: its ingress, its stepper, its sequencer, and their ports."""

import asyncio
import ipaddress
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from moe_cluster.balancing.tally import Tally
from moe_cluster.calls import Description
from moe_cluster.errors import ClusterError
from moe_cluster.monitoring.meters import Meters
from moe_cluster.serving.direct_sessions import DirectSession, RelaySession
from moe_cluster.serving.ingress import Ingress
from moe_cluster.serving.scheduler import Scheduler
from moe_cluster.serving.sequencer import Follower, Leader, Sequencer, children_of
from moe_cluster.serving.stepper import Devices, Resident, Stepper
from moe_cluster.spec import MeshShape
from moe_cluster.transport.dialing import Door, dial
from moe_cluster.transport.framing import Connection, Receiver
from moe_cluster.transport.listening import Listener, bind
from moe_cluster.transport.tickets import Pass
from moe_cluster.wire import direct, hosts_pb2
from moe_cluster.wire import moe_pb2 as pb

ROWS, ORDERS, CHILD = range(3)  # the holders of a gang's tickets: the front-end's two connections, and a child's
PORTS = 16  # that are tried from `--ingress-port` up, since a machine may have several hosts


@dataclass(frozen=True)
class IngressOptions:
    """What a service asks of all its hosts."""

    key: bytes = field(repr=False)  # It signs the clients' tickets.
    tls: bool = False
    listen: str = "127.0.0.1"  # the front-end's
    port: int = 0
    batching: bool = True
    convoys: bool = True


@dataclass(frozen=True, eq=False)
class StationSpec:
    options: IngressOptions
    description: Description
    mesh: MeshShape
    placements: Mapping[int, np.ndarray]  # of every layer
    hosts: int
    gang_key: bytes = field(repr=False)
    idle_seconds: float = 5  # after which an empty step is run, to see that the collectives still work


class Addresses(NamedTuple):
    """Where one host listens."""

    own: str  # for its front-end and its peers
    public: str | None  # for clients, if they may reach it
    advertised: str = ""  # what clients are told. Empty: the address at which they reach the front-end.


def addresses_for(listen: str, own: str, front: str) -> Addresses:
    """A host listens no more widely than the front-end. `own` and `front` are the addresses of their machines."""
    wanted = ipaddress.ip_address("127.0.0.1" if listen == "localhost" else listen)
    if own == front:
        return Addresses(own, str(wanted))
    return Addresses(own, None if wanted.is_loopback else own, own)


class Doors(NamedTuple):
    own: Door
    route: pb.Route  # It has no port if the host takes no rows from clients.


class Station:
    def __init__(
        self, spec: StationSpec, devices: Devices, addresses: Addresses, vitals: Callable[[], pb.Host]
    ) -> None:
        """It needs no event loop until `serve`."""
        self._spec, self._devices, self._vitals, options = spec, devices, vitals, spec.options
        self._listeners = [Listener(bind(addresses.own, 0), spec.gang_key, options.tls, self._welcome_own)]
        route = pb.Route(room=spec.description.buckets[-1] // devices.role.shards * len(devices.role.answers))
        if addresses.public and route.room:
            try:
                bound = bind(addresses.public, options.port, PORTS if options.port else 1)
            except OSError as error:
                self._listeners[0].close()
                where = f"{addresses.public}, port {options.port} or the next {PORTS - 1}"
                raise ClusterError(f"a host cannot listen on {where}: {error.strerror}; see --ingress-port") from None
            self._listeners.append(public := Listener(bound, options.key, options.tls, self._welcome_client))
            route.ip, route.port, route.certificate = addresses.advertised, public.door.port, public.door.certificate
        self.doors = Doors(self._listeners[0].door, route)
        self._connections: set[Connection] = set()
        self._awaited: list[tuple[int, Callable[[], object]]] = []  # versions, and the reports that wait for them

    async def serve(self, parent: Door | None) -> None:
        """Returns once the front-end or a neighbour in the tree has gone, and raises what a step raised."""
        spec, self._meters, self._tally = self._spec, Meters(), Tally(self._spec.mesh)
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        layers = {info.layer: Resident(info, spec.placements[info.layer]) for info in spec.description.layers}
        self._stepper = stepper = Stepper(self._devices, layers, self._meters, self._tally, spec.options.batching)
        assert spec.description.limits
        self._ingress = Ingress(spec.description.limits, self._meters, stepper)
        self._sequencer = self._make_sequencer()
        stepper.on_arrival, stepper.on_finish = self._sequencer.changed, self._finished
        stepper.on_swap, stepper.on_failure = self._describe, self._end
        self._describe()
        joining = asyncio.create_task(self._join(parent))
        joining.add_done_callback(self._end_if_failed)
        try:
            await self._over
        finally:
            joining.cancel()
            stepper.close()
            for listener in self._listeners:
                listener.close()
            for connection in self._connections:
                connection.close()

    def expect(self, version: int, resident: Resident) -> None:
        """From any thread: says what the runtime has prepared as `version`."""
        self._stepper.prepared = version, resident

    def obey(self, connection: Connection, id: int, order: hosts_pb2.Order) -> None:
        self._ingress.admission.draining |= order.drain
        report = partial(self._report, connection, id, order.count)
        if not order.HasField("version") or order.version <= self._stepper.finished_version:
            return report()
        self._awaited.append((order.version, report))
        if isinstance(self._sequencer, Leader):
            self._sequencer.run_empty_step(order.version)

    def _make_sequencer(self) -> Sequencer:
        spec, shards, buckets = self._spec, self._devices.role.shards, self._spec.description.buckets
        children = len(children_of(self._devices.rank, spec.hosts))
        if self._devices.rank:
            return Follower(self._stepper, shards, children)
        scheduler = Scheduler(list(self._stepper.layers), buckets[-1] // shards, spec.options.convoys)
        return Leader(self._stepper, shards, children, buckets, scheduler)

    async def _join(self, parent: Door | None) -> None:
        """A host joins its parent once its own subtree is whole, so the first step reaches every host."""
        for listener in self._listeners:
            await listener.start()
        await (sequencer := self._sequencer).complete.wait()
        if isinstance(sequencer, Follower) and parent:
            own = Pass.issue(self._spec.gang_key, CHILD)
            await dial(parent, own, lambda connection: sequencer.follow(self._keep(connection), self._end))
        sequencer.changed()
        while isinstance(sequencer, Leader):
            await asyncio.sleep(self._spec.idle_seconds)
            if not self._stepper.in_flight and time.monotonic() - sequencer.last_step_at > self._spec.idle_seconds / 2:
                sequencer.run_empty_step()

    def _welcome_own(self, connection: Connection, holder: int) -> Receiver:
        if holder == ROWS:
            return RelaySession(self._keep(connection), self._ingress)
        if holder == ORDERS:
            return _Orders(self._keep(connection), self, self._end)
        return self._sequencer.adopt(self._keep(connection), self._end)

    def _welcome_client(self, connection: Connection, holder: int) -> Receiver:
        return DirectSession(self._keep(connection), self._ingress, holder)

    def _keep(self, connection: Connection) -> Connection:
        self._connections = {connection, *(other for other in self._connections if not other.closed)}
        return connection

    def _describe(self) -> None:
        layers = tuple(resident.info for resident in self._stepper.layers.values())
        self._ingress.serve(replace(self._spec.description, layers=layers))

    def _finished(self) -> None:
        self._sequencer.finished()
        while self._awaited and self._awaited[0][0] <= self._stepper.finished_version:
            self._awaited.pop(0)[1]()

    def _report(self, connection: Connection, id: int, count: bool) -> None:
        stepper, admission, vitals, traffic = (
            self._stepper,
            self._ingress.admission,
            self._vitals(),
            self._meters.take(),
        )
        vitals.steps, vitals.step_seconds = stepper.steps, stepper.step_seconds
        traffic.queued_bytes, traffic.queued_tokens = admission.bytes, stepper.queue.tokens
        report = hosts_pb2.Report(traffic=traffic.SerializeToString(), vitals=vitals.SerializeToString())
        report.layers.extend(self._tally.take() if count else ())
        report.slow.extend(event.SerializeToString() for event in self._meters.take_slow())
        report.unanswered, (report.step, report.step_seconds) = admission.requests, stepper.oldest()
        connection.send(direct.REPORT, id, [report.SerializeToString()])

    def _end_if_failed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._end(error)

    def _end(self, error: BaseException | None = None) -> None:
        if not self._over.done():
            self._over.set_exception(error) if error else self._over.set_result(None)


class _Orders:
    def __init__(self, connection: Connection, station: Station, on_end: Callable[[], object]) -> None:
        self._connection, self._station, self.ended = connection, station, on_end

    def admits(self, type: int, id: int, size: int) -> bool:
        return type == direct.ORDER

    def receive(self, type: int, id: int, payload: Any) -> None:
        self._station.obey(self._connection, id, hosts_pb2.Order.FromString(bytes(payload)))

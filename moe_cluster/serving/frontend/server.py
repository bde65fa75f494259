"""The front-end: its gRPC and direct ports, the service, health and reflection."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moe_cluster.balancing.load import LoadCounter
from moe_cluster.balancing.rebalancer import RebalancePolicy, Rebalancer
from moe_cluster.calls import Limits
from moe_cluster.checkpoint import Model
from moe_cluster.errors import ConfigError
from moe_cluster.monitoring.meters import Meters
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.serving.frontend.access import Access
from moe_cluster.serving.frontend.fleet import Fleet
from moe_cluster.serving.frontend.handlers import SERVICE_NAME, Handlers
from moe_cluster.serving.frontend.replica import Replica
from moe_cluster.serving.frontend.strangers import Strangers
from moe_cluster.serving.frontend.updating import Updater, VersionStore
from moe_cluster.serving.sessions import DirectSession
from moe_cluster.transport.buffers import BufferPool
from moe_cluster.transport.capacity import most_connections, most_health_connections
from moe_cluster.transport.handshake import Ticket, new_key
from moe_cluster.transport.listening import Listener, bind
from moe_cluster.transport.threaded import ThreadedConnection
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import to_dict
from moe_cluster.wire.moe_pb2_dicts import StatusReplyDict

log = logging.getLogger(__name__)

LIVENESS = "liveness"  # whatever the hosts' state: or a probe would kill the front-end halfway through a restart
READINESS = ("readiness", health.OVERALL_HEALTH, SERVICE_NAME)
_GRACE_SECONDS = 1
_READING_SECONDS = 0.25  # that clients get for their last replies. They drop the hosts once the front-end has gone.
_HEALTH_MESSAGE_BYTES = 4096


@dataclass(frozen=True)
class Ports:
    host: str = "127.0.0.1"
    port: int = 0  # 0: any free one
    health_port: int | None = None  # plaintext, with nothing but health on it
    direct_port: int = 0
    own_ip: str = ""  # at which clients may reach this very front-end, if its address stands for several


class Server:
    """Make it inside the event loop."""

    def __init__(self, ports: Ports, limits: Limits, access: Access = Access()) -> None:
        self._limits, self._access = limits, access
        self._health = health.aio.HealthServicer()
        self._grpc: list[Any] = []
        self._strangers = Strangers()
        self._tasks: list[asyncio.Task[None]] = []
        self._loop = asyncio.get_running_loop()
        self.address = self._listen(
            ports.host, ports.port, limits.max_message_bytes, most_connections(), access.credentials()
        )
        self.health_address = (
            None
            if ports.health_port is None
            else self._listen(ports.host, ports.health_port, _HEALTH_MESSAGE_BYTES, most_health_connections())
        )
        self.key, self._own_ip, self._turns = new_key(), ports.own_ip, itertools.count()  # The key signs tickets.
        try:
            bound = bind("127.0.0.1" if ports.host == "localhost" else ports.host, ports.direct_port)
        except OSError:
            where = f"{ports.host}:{ports.direct_port}"
            raise ConfigError(
                f"cannot listen on {where}; choose another --direct-port, or 0 for any free one"
            ) from None
        self._direct = Listener(bound, self.key, access.encrypts_rows)

    async def start(self, model: str, replicas: Sequence[Replica], dashboard: str = "") -> None:
        """Answers health and status from now on, and other calls with `UNAVAILABLE` until `open`."""
        self._fleet = Fleet(replicas, Meters())
        about = pb.StatusReply(model=model, dashboard=dashboard)
        self._handlers = Handlers(self._fleet, self._limits, about, self._offer)
        self._grpc[0].add_generic_rpc_handlers([self._handlers.handlers(self._access, self._strangers)])
        reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), self._grpc[0])
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.refresh()
        for server in self._grpc:
            await server.start()
        direct = self._direct.serve(self._welcome, BufferPool(self._limits.max_queued_bytes // 8))
        work = direct, self._handlers.ingress.keep_deadlines(), self._strangers.watch()
        self._tasks = [asyncio.create_task(one) for one in work]

    async def open(
        self, version: Model, layout: ServiceLayout, policy: RebalancePolicy | None, versions: VersionStore
    ) -> Updater:
        """Without a `policy`, experts never move."""
        fleet, handlers = self._fleet, self._handlers
        description = version.describe(layout.buckets, self._limits)
        fleet.load = load = LoadCounter(layout, fleet.collect)
        handlers.rebalancer = Rebalancer(description, layout, load, fleet.replicas, policy) if policy else None
        handlers.updater = Updater(fleet, handlers.ingress, version, versions)
        handlers.ingress.serve(description)
        fleet.relay.serve([info.layer for info in description.layers])
        await self.refresh()
        return handlers.updater

    async def keep_balanced(self) -> None:
        """Runs until it is cancelled, if the policy is to rebalance unasked."""
        if self._handlers.rebalancer:
            await self._handlers.rebalancer.watch()

    async def refresh(self) -> None:
        """Call it whenever a replica has become ready, or ceased to be."""
        self._fleet.refresh()
        ready, states = self._fleet.gangs and not self._fleet.draining, health_pb2.HealthCheckResponse
        for name in READINESS:
            await self._health.set(name, states.SERVING if ready else states.NOT_SERVING)

    async def status(self) -> StatusReplyDict:
        """As `Client.status`."""
        return to_dict(await self._handlers.status())

    async def drain(self, seconds: float) -> None:
        """Turns new requests away, here and at the hosts, and waits until the accepted ones have their replies."""
        admission, fleet = self._handlers.ingress.admission, self._fleet
        admission.draining = fleet.draining = True
        await self.refresh()
        try:
            async with asyncio.timeout(seconds):
                while (
                    not await fleet.collect(False) or admission.requests or any(r.unanswered for r in fleet.reports())
                ):
                    await asyncio.sleep(0.02)
        except TimeoutError:
            log.warning("some requests were still unanswered after %g s; see --drain-timeout", seconds)
        if self._direct.connections:
            await asyncio.sleep(_READING_SECONDS)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(server.stop(_GRACE_SECONDS) for server in self._grpc))

    def _offer(self, client: int) -> pb.Offer:
        ticket = Ticket.issue(self.key, client)
        _, port, certificate = self._direct.endpoint
        offer = pb.Offer(
            port=port, ip=self._own_ip, certificate=certificate, ticket=ticket.public, secret=ticket.secret
        )
        offer.plaintext_rows = self._access.plaintext_rows
        offer.turn = next(self._turns)
        return offer

    def _welcome(self, connection: ThreadedConnection, client: int) -> DirectSession:
        watch = partial(self._loop.call_soon_threadsafe, self._fleet.watch, connection)
        return DirectSession(connection, self._handlers.ingress, client, watch)

    def _listen(self, host: str, port: int, message_bytes: int, connections: int, credentials: Any = None) -> str:
        server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", message_bytes),
                ("grpc.so_reuseport", 0),  # or a second server would silently share the port
                ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # our clients' keep-alive
                ("grpc.keepalive_time_ms", 60_000),  # a client that vanishes without a word gives its share back
                ("grpc.max_connection_age_ms", 300_000),  # so that clients look our name up again; calls run on
                ("grpc.max_allowed_incoming_connections", connections),
                ("grpc.server_handshake_timeout_ms", 10_000),
                ("grpc.max_connection_idle_ms", 20_000),  # Whoever has no token can keep no call of ours open.
            ]
        )
        host = f"[{host}]" if ":" in host else host
        try:
            wanted = f"{host}:{port}"
            port = server.add_secure_port(wanted, credentials) if credentials else server.add_insecure_port(wanted)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {host}:{port}; choose another --port, or 0 for any free one") from None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._grpc.append(server)
        self._strangers.guard(port, connections)
        return f"{host}:{port}"

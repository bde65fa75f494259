"""The gRPC server: its ports, the service, health and reflection."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moe_cluster.balancing.load import LoadCounter
from moe_cluster.balancing.rebalancer import RebalancePolicy, Rebalancer
from moe_cluster.calls import Description, Limits
from moe_cluster.errors import ConfigError
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.serving.access import Access
from moe_cluster.serving.batcher import Batcher
from moe_cluster.serving.forwarding import Served
from moe_cluster.serving.handlers import SERVICE_NAME, Handlers
from moe_cluster.serving.replica import Replica
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import to_dict
from moe_cluster.wire.moe_pb2_dicts import StatusReplyDict

log = logging.getLogger(__name__)

LIVENESS = "liveness"  # whatever the hosts' state: or a probe would kill the front-end halfway through a restart
READINESS = ("readiness", health.OVERALL_HEALTH, SERVICE_NAME)
_GRACE_SECONDS = 1
_HEALTH_MESSAGE_BYTES = 4096


@dataclass(frozen=True)
class Ports:
    host: str = "127.0.0.1"
    port: int = 0  # 0: any free one
    health_port: int | None = None  # plaintext, with nothing but health on it


class Server:
    """Make it inside the event loop."""

    def __init__(self, ports: Ports, limits: Limits, access: Access = Access()) -> None:
        self._limits, self._access = limits, access
        self._health = health.aio.HealthServicer()
        self._grpc: list[Any] = []
        self.address = self._listen(ports.host, ports.port, limits.max_message_bytes, access.credentials())
        self.health_address = (
            None if ports.health_port is None else self._listen(ports.host, ports.health_port, _HEALTH_MESSAGE_BYTES)
        )

    async def start(self, model: str, replicas: Sequence[Replica], dashboard: str = "") -> None:
        """Answers health and status from now on, and other calls with `UNAVAILABLE` until `open`."""
        self._replicas = replicas
        self._handlers = Handlers(replicas, self._limits, pb.StatusReply(model=model, dashboard=dashboard))
        self._grpc[0].add_generic_rpc_handlers([self._handlers.handlers(self._access)])
        reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), self._grpc[0])
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.refresh()
        for server in self._grpc:
            await server.start()

    async def open(
        self,
        description: Description,
        layout: ServiceLayout,
        policy: RebalancePolicy | None = RebalancePolicy(),
        batching: bool = True,
    ) -> None:
        """Without a `policy`, experts never move."""
        load, forwarding = LoadCounter(layout), self._handlers.forwarding
        self._handlers.rebalancer = Rebalancer(description, layout, load, self._replicas, policy) if policy else None
        forwarding.served = Served(description, Batcher(self._replicas, layout, load, forwarding.meters, batching))
        await self.refresh()

    async def keep_balanced(self) -> None:
        """Runs until it is cancelled, if the policy is to rebalance unasked."""
        if self._handlers.rebalancer:
            await self._handlers.rebalancer.watch()

    async def refresh(self) -> None:
        """Call it whenever a replica has become ready, or ceased to be."""
        forwarding, states = self._handlers.forwarding, health_pb2.HealthCheckResponse
        if forwarding.served:
            forwarding.served.batcher.replicas_changed()
        ready = forwarding.served and forwarding.served.batcher.ready and not forwarding.admission.draining
        for name in READINESS:
            await self._health.set(name, states.SERVING if ready else states.NOT_SERVING)

    def status(self) -> StatusReplyDict:
        """As `Client.status`."""
        return to_dict(self._handlers.status())

    async def drain(self, seconds: float) -> None:
        """Turns new requests away, and waits until the accepted ones have their replies."""
        admission = self._handlers.forwarding.admission
        admission.draining = True
        await self.refresh()
        try:
            await asyncio.wait_for(admission.drained(), seconds)
        except TimeoutError:
            log.warning("some requests were still unanswered after %g s; see --drain-timeout", seconds)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await asyncio.gather(*(server.stop(_GRACE_SECONDS) for server in self._grpc))

    def _listen(self, host: str, port: int, message_bytes: int, credentials: Any = None) -> str:
        server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", message_bytes),
                ("grpc.so_reuseport", 0),  # or a second server would silently share the port
                ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # our clients' keep-alive
                ("grpc.keepalive_time_ms", 60_000),  # a client that vanishes without a word gives its share back
                ("grpc.max_connection_age_ms", 300_000),  # so that clients look our name up again; calls run on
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
        return f"{host}:{port}"

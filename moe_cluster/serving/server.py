"""The gRPC server: its port, the service, health and reflection."""

import asyncio

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moe_cluster.calls import Description, Limits
from moe_cluster.errors import ConfigError
from moe_cluster.serving.batcher import Batcher
from moe_cluster.serving.load import LoadCounter
from moe_cluster.serving.replica import Geometry, Replica
from moe_cluster.serving.service import Served, Service
from moe_cluster.wire import moe_pb2, moe_pb2_grpc

SERVICE_NAME = moe_pb2.DESCRIPTOR.services_by_name["MoeCluster"].full_name
_GRACE_SECONDS = 2


class Server:
    """Make it inside the event loop."""

    def __init__(self, host: str, port: int, limits: Limits) -> None:
        self._limits = limits
        self._grpc = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", limits.max_message_bytes),
                ("grpc.so_reuseport", 0),  # or a second server would silently share the port
                ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # our clients' keep-alive
            ]
        )
        host = f"[{host}]" if ":" in host else host
        try:
            self.address = f"{host}:{self._grpc.add_insecure_port(f'{host}:{port}')}"
        except RuntimeError:
            raise ConfigError(f"cannot listen on {host}:{port}; choose another --port, or 0 for any free one") from None
        self._health = health.aio.HealthServicer()
        self._stepping: asyncio.Task[None] | None = None

    async def start(self, model: str, replica: Replica, dashboard: str = "") -> None:
        """Answers health and status from now on, and other calls with `UNAVAILABLE` until `open`."""
        self._replica = replica
        self._service = Service(lambda: {"model": model, "replicas": [replica.status()], "dashboard": dashboard})
        moe_pb2_grpc.add_MoeClusterServicer_to_server(self._service, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), self._grpc)
        await self.set_ready(False)
        await self._grpc.start()

    async def open(self, description: Description, geometry: Geometry) -> None:
        load = LoadCounter([info.layer for info in description.layers], geometry)
        batcher = Batcher(geometry.buckets, self._limits.max_queued_bytes, load)
        self._stepping = asyncio.create_task(batcher.serve(self._replica))
        self._service.served = Served(description, self._limits, batcher)
        await self.set_ready(True)

    async def set_ready(self, ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, SERVICE_NAME):
            await self._health.set(name, states.SERVING if ready else states.NOT_SERVING)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._grpc.stop(_GRACE_SECONDS)
        if self._stepping:
            self._stepping.cancel()

"""The `MoeCluster` service: which handler answers each call, and who may make it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from typing import Any

import grpc

from moe_cluster.balancing.rebalancer import Rebalancer
from moe_cluster.calls import Limits
from moe_cluster.errors import ConfigError, Error, UnavailableError
from moe_cluster.monitoring.profiling import Profiler
from moe_cluster.serving.access import Access
from moe_cluster.serving.forwarding import STARTING, Forwarding, Served
from moe_cluster.serving.replica import Replica
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import parse

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["MoeCluster"].full_name


class Handlers:
    def __init__(self, replicas: Sequence[Replica], limits: Limits, about: pb.StatusReply) -> None:
        """`about` holds the fields of the status that never change."""
        self.forwarding = Forwarding(limits)
        self.rebalancer: Rebalancer | None = None
        self._replicas, self._about = replicas, about
        self._profiler = Profiler(replicas, self.forwarding.meters)

    def handlers(self, access: Access) -> grpc.GenericRpcHandler:
        """All are declared as taking streams, which looks the same on the wire: so none is read before it is let in."""

        def guarded(handle: Callable[[Any], Awaitable[Any]], admin: bool = False) -> Any:
            async def call(_: object, context: Any) -> Any:
                try:
                    access.check(context, admin)
                    return await handle(context)
                except Error as error:
                    code, message = grpc.StatusCode[error.code], str(error)
                    error.__traceback__ = None  # it would keep a request's rows in a cycle
                context.set_code(code)
                context.set_details(message)
                return b""

            return call

        def unary(kind: Any, handle: Callable[[Any], Awaitable[Any]], admin: bool = False) -> Any:
            async def call(context: Any) -> bytes:
                return bytes((await handle(parse(kind, await context.read()))).SerializeToString())

            return grpc.stream_unary_rpc_method_handler(guarded(call, admin))

        methods = {
            "Forward": grpc.stream_unary_rpc_method_handler(guarded(self.forwarding.unary)),
            "ForwardStream": grpc.stream_stream_rpc_method_handler(guarded(self.forwarding.stream)),
            "Describe": unary(pb.DescribeRequest, self._describe),
            "Status": unary(pb.StatusRequest, self._status),
            "Profile": unary(pb.ProfileRequest, self._profiler.profile, admin=True),
            "Rebalance": unary(pb.RebalanceRequest, self._rebalance, admin=True),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    @property
    def served(self) -> Served:
        if self.forwarding.served is None:
            raise UnavailableError(STARTING)
        return self.forwarding.served

    def status(self) -> pb.StatusReply:
        forwarding = self.forwarding
        batcher = forwarding.served.batcher if forwarding.served else None
        reply = pb.StatusReply(
            replicas=[replica.status() for replica in self._replicas],
            layers=batcher.load.status() if batcher else [],
            traffic=forwarding.meters.status(),
            draining=forwarding.admission.draining,
        )
        reply.traffic.queued_bytes = forwarding.admission.bytes
        reply.traffic.queued_tokens = batcher.queued_tokens if batcher else 0
        reply.MergeFrom(self._about)
        return reply

    async def _describe(self, _: pb.DescribeRequest) -> pb.DescribeReply:
        return pb.DescribeReply(**asdict(self.served.description))

    async def _rebalance(self, request: pb.RebalanceRequest) -> pb.RebalanceReply:
        if self.forwarding.served is None:
            raise UnavailableError(STARTING)
        if self.rebalancer is None:
            raise ConfigError("this service is --deterministic, and moving experts would change its answers' last bits")
        return await self.rebalancer.rebalance(request.dry_run)

    async def _status(self, _: pb.StatusRequest) -> pb.StatusReply:
        return self.status()

"""The `MoeCluster` service: which handler answers each call, and who may make it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

import grpc

from moe_cluster.balancing.rebalancer import Rebalancer
from moe_cluster.calls import Description, Limits
from moe_cluster.errors import ConfigError, Error, UnavailableError
from moe_cluster.monitoring.profiling import Profiler
from moe_cluster.serving.frontend.access import Access
from moe_cluster.serving.frontend.fleet import Fleet
from moe_cluster.serving.frontend.grpc_sessions import StreamSession, UnarySession, address_of, client_of
from moe_cluster.serving.frontend.strangers import Strangers
from moe_cluster.serving.frontend.updating import Updater
from moe_cluster.serving.ingress import STARTING, Ingress
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import parse
from moe_cluster.wire.commits import Staged

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["MoeCluster"].full_name

_HOLD_SECONDS = 15.0  # for which calls wait for a joint update's next step, before it is given up
_SWAP_SECONDS = 60.0  # and for the other front-ends to swap


class Handlers:
    def __init__(self, fleet: Fleet, limits: Limits, about: pb.StatusReply, offer: Callable[[int], pb.Offer]) -> None:
        """`about` holds what the status says from the start. `offer` admits a client to the direct transport."""
        self.ingress = Ingress(limits, fleet.meters, fleet.relay)
        self.rebalancer: Rebalancer | None = None
        self.updater: Updater | None = None
        self._fleet, self._about, self._offer = fleet, about, offer
        self._described: tuple[Description | None, bytes] = None, b""
        self._profiler = Profiler(fleet.replicas, fleet.steps)

    def handlers(self, access: Access, strangers: Strangers) -> grpc.GenericRpcHandler:
        """All are declared as taking streams, which looks the same on the wire: so none is read before it is let in."""

        def guarded(handle: Callable[[Any], Awaitable[Any]], admin: bool = False, logs_itself: bool = False) -> Any:
            async def call(_: object, context: Any) -> Any:
                is_let_in = False
                try:
                    access.check(context, admin)
                    is_let_in = True
                    strangers.recognise(context.peer())
                    return await handle(context)
                except Error as error:
                    if not (is_let_in and logs_itself):
                        self.ingress.refusals.add(error, address_of(context.peer()))
                    code, message = grpc.StatusCode[error.code], str(error)
                    error.__traceback__ = None  # It would keep a request's rows in a cycle.
                context.set_code(code)
                context.set_details(message[:2000])  # A client drops a reply whose metadata are much longer.
                return b""

            return call

        def unary(kind: Any, handle: Callable[[Any], Awaitable[Any]], admin: bool = False) -> Any:
            async def call(context: Any) -> bytes:
                return bytes((await handle(parse(kind, await context.read()))).SerializeToString())

            return one_reply(guarded(call, admin))

        one_reply, replies = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods = {
            "Forward": one_reply(guarded(lambda context: UnarySession(self.ingress, context).run(), logs_itself=True)),
            "ForwardStream": replies(guarded(lambda context: StreamSession(self.ingress, context).run())),
            "Describe": one_reply(guarded(self._describe)),
            "Status": unary(pb.StatusRequest, lambda _: self.status()),
            "Profile": unary(pb.ProfileRequest, self._profiler.profile, admin=True),
            "Rebalance": unary(pb.RebalanceRequest, self._rebalance, admin=True),
            "Update": replies(guarded(self._update, admin=True)),
            "UpdateJointly": replies(guarded(self._update_jointly, admin=True)),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def status(self) -> pb.StatusReply:
        fleet, ingress = self._fleet, self.ingress
        await fleet.collect()
        fleet.note_slow("the front-end", fleet.meters.take_slow())
        reply = pb.StatusReply(
            replicas=[replica.status() for replica in fleet.replicas],
            layers=fleet.load.status() if fleet.load else [],
            traffic=fleet.meters.status(),
            draining=ingress.admission.draining,
            slowest=fleet.slow.recent(),
        )
        at_hosts = [pb.Traffic.FromString(report.traffic) for report in fleet.reports()]
        reply.traffic.queued_bytes = ingress.admission.bytes + sum(host.queued_bytes for host in at_hosts)
        reply.traffic.queued_tokens = fleet.relay.queued_tokens + sum(host.queued_tokens for host in at_hosts)
        reply.MergeFrom(self._about)
        if self.updater:
            reply.MergeFrom(self.updater.status())
        if served := ingress.description:
            reply.model = served.model
            for layer in reply.layers:
                layer.weights_digest = served.layer(layer.layer).weights_digest
        return reply

    def _served(self) -> Description:
        if self.ingress.description is None:
            raise UnavailableError(STARTING)
        return self.ingress.description

    async def _describe(self, context: Any) -> bytes:
        request, served = parse(pb.DescribeRequest, await context.read()), self._served()
        if self._described[0] is not served:  # With its samples, it takes milliseconds to write.
            self._described = served, pb.DescribeReply(**asdict(served)).SerializeToString()
        reply = pb.DescribeReply.FromString(self._described[1])
        if request.direct:
            reply.offer.CopyFrom(self._offer(client_of(context.peer())))
        return reply.SerializeToString()

    async def _rebalance(self, request: pb.RebalanceRequest) -> pb.RebalanceReply:
        self._served()
        if self.rebalancer is None:
            raise ConfigError("this service is --deterministic, and moving experts would change its answers' last bits")
        return await self.rebalancer.rebalance(request.dry_run)

    async def _update(self, context: Any) -> None:
        request = parse(pb.UpdateRequest, await context.read())
        await self._updater().update(request, lambda progress: context.write(progress.SerializeToString()))
        await self._updater().await_followers()

    async def _update_jointly(self, context: Any) -> None:
        async def reply(**fields: Any) -> None:
            await context.write(pb.UpdateStepReply(**fields).SerializeToString())

        async def conduct(staged: Staged) -> None:
            await reply()
            seconds = None  # The others may take any time to stage. There is a limit only once calls are waiting.
            while (data := await asyncio.wait_for(context.read(), seconds)) is not grpc.aio.EOF:
                step = parse(pb.UpdateStep, data)
                seconds = _HOLD_SECONDS if step.hold else _SWAP_SECONDS
                if step.hold:
                    await reply(passes=await staged.hold())
                elif step.swap:
                    await staged.swap()
                    await reply()
                else:
                    await staged.release()
                    return await reply()
            return None

        request = parse(pb.UpdateStep, await context.read()).stage
        await self._updater().update(request, lambda progress: reply(progress=progress), conduct)
        await self._updater().await_followers()

    def _updater(self) -> Updater:
        if self.updater is None:
            raise UnavailableError(STARTING)
        return self.updater

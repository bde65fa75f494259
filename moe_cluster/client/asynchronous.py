"""The asyncio client. Its concurrent `forward` calls share one stream."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from moe_cluster.arrays import like
from moe_cluster.calls import Description, Inputs, Limits
from moe_cluster.client.calling import DEFAULT_TIMEOUT, Attempts, Outgoing, for_the_wire, is_small, joined, requests_for
from moe_cluster.client.servers import Servers, Upstream
from moe_cluster.client.streams import AsyncStream
from moe_cluster.errors import UnavailableError
from moe_cluster.transport.credentials import Tls
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import read_description, to_dict
from moe_cluster.wire.frames import Frame
from moe_cluster.wire.moe_pb2_dicts import RebalanceReplyDict, StatusReplyDict


class AsyncClient:
    """`Client`'s twin. It belongs to the event loop in which it is first used."""

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        token: str | None = None,
        tls: Tls | None = None,
        retries: bool = True,
        fp8: bool = False,
    ) -> None:
        self._servers = Servers(address, token, tls)
        self.address, self.timeout, self.retries = ",".join(self._servers.addresses), timeout, retries
        self.fp8 = fp8
        self._limits: Limits | None = None
        self._readers: set[asyncio.Task[None]] = set()

    async def describe(self) -> Description:
        return read_description(await self._call("Describe", pb.DescribeRequest(), self._attempts()))

    async def status(self) -> StatusReplyDict:
        return to_dict(await self._call("Status", pb.StatusRequest(), self._attempts()))

    async def rebalance(self, *, dry_run: bool = False, timeout: float | None = None) -> RebalanceReplyDict:
        return to_dict(await self._call("Rebalance", pb.RebalanceRequest(dry_run=dry_run), self._attempts(timeout)))

    async def forward(
        self,
        layer: int,
        x: Any,
        *,
        router_logits: Any = None,
        topk_ids: Any = None,
        topk_weights: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """As `Client.forward`. Cancelling the task withdraws the request."""
        attempts, given = self._attempts(timeout), Inputs.of(x, router_logits, topk_ids, topk_weights)
        inputs = for_the_wire(given, self.fp8)
        if self._limits is None and not is_small(inputs):
            reply = await self._call("Describe", pb.DescribeRequest(), attempts.afresh())
            self._limits = read_description(reply).limits
        replies = [await self._send(part) for part in requests_for(layer, inputs, self._limits, attempts)]
        return like(x, joined(replies, given.x.dtype))

    async def close(self) -> None:
        self._servers.mark_closed()
        for server in self._servers.opened:
            await server.channel.close()
        await asyncio.gather(*self._readers, return_exceptions=True)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _attempts(self, timeout: float | None = None) -> Attempts:
        return Attempts(self.timeout if timeout is None else timeout, self._servers, self.retries)

    async def _call(self, method: str, request: Any, attempts: Attempts) -> Any:
        async def once(server: Upstream) -> Any:
            with server.our_errors():
                return await getattr(server.stub, method)(request, timeout=attempts.left(), metadata=server.metadata)

        return await self._retrying(once, attempts)

    def _send(self, request: Outgoing) -> Awaitable[Frame]:
        def once(server: Upstream) -> Awaitable[Frame]:
            if server.stream is None or server.stream.retired:
                server.stream = AsyncStream(server)
                self._readers.add(server.stream.task)
                server.stream.task.add_done_callback(self._readers.discard)
            return server.stream.send(request)

        return self._retrying(once, request.attempts)

    async def _retrying(self, once: Callable[[Upstream], Awaitable[Any]], attempts: Attempts) -> Any:
        if not self._servers.opened and not self._servers.closed:
            self._servers.open(grpc.aio)
        while True:
            try:
                return await once(self._servers.pick())
            except UnavailableError as error:
                await asyncio.sleep(attempts.pause_after(error))

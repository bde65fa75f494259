"""The asyncio client. Its concurrent `forward` calls share one stream."""

import asyncio
from typing import Any

import grpc

from moe_cluster.arrays import like
from moe_cluster.calls import Description, Inputs, Limits
from moe_cluster.errors import CancelledError
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.calling import (
    DEFAULT_TIMEOUT,
    Deadline,
    channel_options,
    is_small,
    joined,
    our_errors,
    requests_for,
)
from moe_cluster.wire.codec import read_description, to_dict
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub
from moe_cluster.wire.streams import AsyncStream


class AsyncClient:
    """`Client`'s twin. It belongs to the event loop in which it is first used."""

    def __init__(self, address: str, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        self.address, self.timeout = address, timeout
        self._channel: Any = None
        self._limits: Limits | None = None
        self._stream: AsyncStream | None = None
        self._closed = False

    async def describe(self) -> Description:
        with our_errors(self.address):
            return read_description(await self._stub().Describe(pb.DescribeRequest(), timeout=self.timeout))

    async def status(self) -> dict[str, Any]:
        with our_errors(self.address):
            return to_dict(await self._stub().Status(pb.StatusRequest(), timeout=self.timeout))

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
        deadline = Deadline(self.timeout if timeout is None else timeout)
        inputs, replies = Inputs.of(x, router_logits, topk_ids, topk_weights).flat(), []
        try:
            async with asyncio.timeout(deadline.left()):
                if self._limits is None and not is_small(inputs):
                    self._limits = (await self.describe()).limits
                for request in requests_for(layer, inputs, self._limits):
                    request.timeout_seconds = deadline.left()
                    if self._stream is None or self._stream.failure:
                        self._stream = AsyncStream(self._stub(), self.address)
                    replies.append(await self._stream.send(request))
        except TimeoutError:
            raise deadline.error() from None
        return like(x, joined(replies))

    async def close(self) -> None:
        self._closed = True
        if self._stream:
            await self._stream.close()
        if self._channel:
            await self._channel.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _stub(self) -> Any:
        if self._closed:
            raise CancelledError("the client was closed")
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(self.address, channel_options(self.address))
        return MoeClusterStub(self._channel)

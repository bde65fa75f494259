"""The asyncio client."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from moe_cluster.calls import Description
from moe_cluster.client.attempts import Attempts
from moe_cluster.client.core import Core, OnProgress, OnReply
from moe_cluster.client.settings import DEFAULT_TIMEOUT, Dialing, Transport
from moe_cluster.client.versions import Versions
from moe_cluster.transport.credentials import Tls
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.moe_pb2_dicts import RebalanceReplyDict, StatusReplyDict, UpdateProgressDict


class AsyncClient:
    """Has `Client`'s arguments and methods. Use it in one event loop at a time."""

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        token: str | None = None,
        tls: Tls | None = None,
        retries: bool = True,
        fp8: bool = False,
        transport: Transport = "auto",
        pin: bool = False,
    ) -> None:
        dialing = Dialing.of(address, token, tls, transport)
        self.address, self.timeout, self.retries, self.fp8 = ",".join(dialing.addresses), timeout, retries, fp8
        self._current = Core(dialing, Versions(pin))
        self._loop: asyncio.AbstractEventLoop | None = None  # in which the current core lives
        self._pid, self._of_parents = os.getpid(), list[Core]()  # Freeing those would disturb the parent's connections.

    async def describe(self) -> Description:
        return await self._core().describe(self._attempts())

    async def status(self) -> StatusReplyDict:
        return await self._core().call("Status", pb.StatusRequest(), self._attempts())

    async def rebalance(self, *, dry_run: bool = False, timeout: float | None = None) -> RebalanceReplyDict:
        return await self._core().call("Rebalance", pb.RebalanceRequest(dry_run=dry_run), self._attempts(timeout))

    async def update(
        self,
        model: str | os.PathLike[str],
        *,
        adapter: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        timeout: float | None = float("inf"),
        on_progress: OnProgress = None,
    ) -> list[UpdateProgressDict]:
        request = pb.UpdateRequest(model=os.fspath(model), adapter=os.fspath(adapter or ""), revision=revision)
        return await self._core().update(request, self._attempts(timeout), on_progress)

    async def pin(self) -> Description:
        return await self._core().pin(self._attempts())

    async def forward(
        self,
        layer: int,
        x: Any,
        *,
        router_logits: Any = None,
        topk_ids: Any = None,
        topk_weights: Any = None,
        timeout: float | None = None,
        on_reply: OnReply = None,
    ) -> Any:
        """As `Client.forward`. Cancelling the task withdraws the request."""
        core, attempts = self._core(), self._attempts(timeout)
        call = core.enter(asyncio.current_task(), layer, x, (router_logits, topk_ids, topk_weights), self.fp8, on_reply)
        reply = None
        try:
            reply = await core.forward(call, attempts)
        finally:
            core.leave(call, reply)
        return call.answer(reply)

    async def close(self) -> None:
        await self._core().close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _core(self) -> Core:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._loop:
                self._current = self._next_core(self._current)
            self._loop = loop
        return self._current

    def _next_core(self, old: Core) -> Core:
        if self._pid != os.getpid():
            self._pid, self._of_parents, core = os.getpid(), [*self._of_parents, old], old.successor()
        else:
            core = Core(old.dialing, old.versions)
            core.pool.passes = old.pool.passes
            for upstream in old.pool.upstreams:  # Its sockets close when it is collected, since its loop cannot.
                upstream.channel.close()
        core.closed = old.closed
        return core

    def _attempts(self, timeout: float | None = None) -> Attempts:
        addresses = len(self._current.dialing.addresses)
        return Attempts(self.timeout if timeout is None else timeout, addresses, self.retries)

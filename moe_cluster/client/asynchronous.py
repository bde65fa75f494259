"""The asyncio client."""

import asyncio
import os
from typing import Any

from moe_cluster.calls import Description
from moe_cluster.client.attempts import Attempts
from moe_cluster.client.base import BaseClient
from moe_cluster.client.core import Core, OnProgress, OnReply
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.moe_pb2_dicts import RebalanceReplyDict, StatusReplyDict, UpdateProgressDict


class AsyncClient(BaseClient):
    """Has `Client`'s arguments and methods. Use it in one event loop at a time."""

    async def describe(self) -> Description:
        return await Core.describe(*self._begin())

    async def status(self) -> StatusReplyDict:
        return await Core.call(*self._begin(), "Status", pb.StatusRequest())

    async def rebalance(self, *, dry_run: bool = False, timeout: float | None = None) -> RebalanceReplyDict:
        return await Core.call(*self._begin(timeout), "Rebalance", pb.RebalanceRequest(dry_run=dry_run))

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
        return await Core.update(*self._begin(timeout), request, on_progress)

    async def pin(self) -> Description:
        return await Core.pin(*self._begin())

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
        core, attempts = self._begin(timeout)
        call = core.enter(asyncio.current_task(), layer, x, (router_logits, topk_ids, topk_weights), self.fp8, on_reply)
        return await core.answer(call, attempts, taken=True)

    async def close(self) -> None:
        if not self._closed:
            core, _ = self._begin()
            self._closed = True
            await core.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _begin(self, timeout: float | None = None) -> tuple[Core, Attempts]:
        core, attempts = super()._begin(timeout)
        core.move_to(asyncio.get_running_loop())
        return core, attempts

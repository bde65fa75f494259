"""`Profile`: traces the next few steps on every host."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Protocol

from moe_cluster.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from moe_cluster.wire import moe_pb2 as pb

_MOST_STEPS, _USUAL_SECONDS, _MOST_SECONDS = 1000, 10, 60


class Traceable(Protocol):
    """What the profiler needs of a replica."""

    @property
    def ready(self) -> bool: ...

    async def trace(self, until: Callable[[], Awaitable[None]]) -> list[bytes]:
        """Profiles every host until then. Returns a zip file for each rank."""


class Profiler:
    def __init__(self, replicas: Sequence[Traceable], count_steps: Callable[[], Awaitable[int]]) -> None:
        self._replicas, self._count_steps = replicas, count_steps
        self._capture: asyncio.Task[pb.ProfileReply] | None = None

    async def profile(self, request: pb.ProfileRequest) -> pb.ProfileReply:
        if not 1 <= request.steps <= _MOST_STEPS:
            raise InvalidArgumentError(f"steps: expected 1 to {_MOST_STEPS}, got {request.steps}")
        if not 0 <= request.max_seconds <= _MOST_SECONDS:
            raise InvalidArgumentError(f"max_seconds: expected 0 to {_MOST_SECONDS}, got {request.max_seconds}")
        if self._capture and not self._capture.done():
            raise ResourceExhaustedError("a profile is being taken; a host can take only one at a time")
        seconds, over = request.max_seconds or _USUAL_SECONDS, asyncio.Event()
        self._capture = asyncio.create_task(self._run(request.steps, seconds, over))
        try:
            return await asyncio.shield(self._capture)
        finally:  # If the caller has gone, the capture goes on only to stop the hosts' traces.
            over.set()

    async def _run(self, steps: int, seconds: float, over: asyncio.Event) -> pb.ProfileReply:
        ready = {number: replica for number, replica in enumerate(self._replicas) if replica.ready}
        if not ready:
            raise UnavailableError("no replica is ready")
        reply = pb.ProfileReply()

        async def enough() -> None:
            first = await self._count_steps()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not over.is_set() and await self._count_steps() < first + steps:
                        await asyncio.sleep(0.005)
            reply.steps = max(reply.steps, await self._count_steps() - first)

        results = await asyncio.gather(*(replica.trace(enough) for replica in ready.values()), return_exceptions=True)
        for number, zips in zip(ready, results, strict=True):
            if isinstance(zips, BaseException):
                raise zips
            reply.traces.extend(pb.Trace(replica=number, rank=rank, zip=data) for rank, data in enumerate(zips))
        return reply

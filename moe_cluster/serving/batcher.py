"""The one sequencer: decides what every step holds, and gives each caller its rows back.

Nothing waits for a batch to fill. Requests merge because they arrive while the step before them runs.
"""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moe_cluster.calls import Call
from moe_cluster.errors import DeadlineExceededError, Error, InternalError, ResourceExhaustedError
from moe_cluster.planning.buckets import bucket_for
from moe_cluster.serving.load import LoadCounter
from moe_cluster.serving.replica import Replica
from moe_cluster.spec import Source
from moe_cluster.steps import Step

log = logging.getLogger(__name__)

_REQUEST_OVERHEAD = 2048  # bytes of bookkeeping, so that tiny requests are bounded too


class Answer(NamedTuple):
    y: np.ndarray
    queue_seconds: float
    compute_seconds: float


@dataclass
class Traffic:
    requests: int = 0
    steps: int = 0
    tokens: int = 0
    padding_tokens: int = 0
    queued_bytes: int = 0


@dataclass(eq=False)
class _Request:
    call: Call
    future: asyncio.Future[Answer]
    arrived: float = field(default_factory=time.monotonic)
    taken: int = 0  # tokens that have been put in a step
    parts: list[np.ndarray] = field(default_factory=list)
    queue_seconds: float = 0
    compute_seconds: float = 0


class Batcher:
    def __init__(self, buckets: tuple[int, ...], max_queued_bytes: int, load: LoadCounter) -> None:
        self.traffic, self.load = Traffic(), load
        self._buckets, self._max_queued_bytes = buckets, max_queued_bytes
        # One queue for each kind of step, in the order of their turns.
        self._queues: dict[tuple[int, Source], deque[_Request]] = {}
        self._work = asyncio.Event()

    def submit(self, call: Call, timeout: float | None) -> asyncio.Future[Answer]:
        """Cancelling the future withdraws whatever is not yet in a step."""
        loop = asyncio.get_running_loop()
        request = _Request(call, loop.create_future())
        size = sum(array.nbytes for array in call.arrays) + _REQUEST_OVERHEAD
        if self.traffic.queued_bytes + size > self._max_queued_bytes:
            raise ResourceExhaustedError(
                f"the queue is full (max_queued_bytes is {self._max_queued_bytes}); retry soon"
            )
        self.traffic.requests += 1
        if call.tokens == 0:
            request.future.set_result(Answer(call.arrays[0], 0, 0))
            return request.future
        timer = None if timeout is None else loop.call_later(timeout, _expire, request)

        def finish(_: object) -> None:
            self.traffic.queued_bytes -= size
            if timer:
                timer.cancel()
            if request.taken < call.tokens:
                self._withdraw(request)

        self.traffic.queued_bytes += size
        request.future.add_done_callback(finish)
        self._queues.setdefault((call.layer, call.source), deque()).append(request)
        self._work.set()
        return request.future

    async def serve(self, replica: Replica) -> None:
        """Runs steps until it is cancelled."""
        while True:
            while not self._queues:
                self._work.clear()
                await self._work.wait()
            if pieces := self._take():
                await self._run(replica, pieces)

    def _take(self) -> list[tuple[_Request, slice]]:
        kind = next(iter(self._queues))
        queue, pieces, room = self._queues.pop(kind), [], self._buckets[-1]
        while queue and room:
            request = queue.popleft()
            if request.future.done():
                continue
            count = min(room, request.call.tokens - request.taken)
            pieces.append((request, slice(request.taken, request.taken + count)))
            request.taken += count
            room -= count
            if request.taken < request.call.tokens:
                queue.append(request)  # behind the others, so that a long prompt does not hold up single tokens
        if queue:
            self._queues[kind] = queue
        return pieces

    async def _run(self, replica: Replica, pieces: list[tuple[_Request, slice]]) -> None:
        first, started = pieces[0][0].call, time.monotonic()
        columns = zip(*([array[rows] for array in request.call.arrays] for request, rows in pieces), strict=True)
        arrays = [column[0] if len(column) == 1 else np.concatenate(column) for column in columns]
        step = Step(first.layer, first.source, bucket_for(len(arrays[0]), self._buckets), len(arrays[0]))
        try:
            y, load = await replica.run(step, arrays)
        except Exception as error:
            if not isinstance(error, Error):
                log.exception("a step failed")
            for request, _ in pieces:
                _fail(
                    request, error if isinstance(error, Error) else InternalError("a step failed; see the server's log")
                )
            return
        self.load.add(step.layer, load)
        self.traffic.steps += 1
        self.traffic.tokens += step.tokens
        self.traffic.padding_tokens += step.bucket - step.tokens
        seconds, start = time.monotonic() - started, 0
        for request, rows in pieces:
            request.parts.append(y[start : (start := start + rows.stop - rows.start)])
            request.compute_seconds += seconds
            if rows.start == 0:
                request.queue_seconds = started - request.arrived
            if rows.stop == request.call.tokens and not request.future.done():
                whole = request.parts[0] if rows.start == 0 else np.concatenate(request.parts)
                request.future.set_result(Answer(whole, request.queue_seconds, request.compute_seconds))

    def _withdraw(self, request: _Request) -> None:
        kind = request.call.layer, request.call.source
        if request in (queue := self._queues.get(kind, deque())):
            queue.remove(request)
            if not queue:
                del self._queues[kind]


def _expire(request: _Request) -> None:
    _fail(request, DeadlineExceededError("the deadline passed before the answer was ready"))


def _fail(request: _Request, error: Error) -> None:
    if not request.future.done():
        request.future.set_exception(error)

"""The one sequencer: decides what every step holds and which replica runs it, and gives each caller its rows back.

Nothing waits for a batch to fill. Requests merge because they arrive while the step before them runs.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moe_cluster.balancing.load import LoadCounter
from moe_cluster.calls import Call
from moe_cluster.errors import DeadlineExceededError, Error, InternalError, UnavailableError
from moe_cluster.monitoring.meters import Meters
from moe_cluster.planning.buckets import bucket_for
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.serving.queue import Answer, Caller, FairQueue, Piece, Request
from moe_cluster.serving.replica import Replica, StepLost
from moe_cluster.wire.steps import Step

log = logging.getLogger(__name__)

# A lost step is rerun whole. If it is lost again its requests run one by one, and one that is lost then is failed.
_MOST_LOSSES = 3
_SMALL_STEP = 16  # tokens
_RESTARTING = "the hosts are restarting"


@dataclass(eq=False)
class _Lane:
    replica: Replica
    running: deque[int] = field(default_factory=deque)  # the tokens of each step in flight
    last_finished: float = 0


class Batcher:
    def __init__(
        self, replicas: Sequence[Replica], layout: ServiceLayout, load: LoadCounter, meters: Meters, merge: bool
    ) -> None:
        self.load, self._meters, self._layout = load, meters, layout
        self._lanes = [_Lane(replica) for replica in replicas]
        self._queue = FairQueue(merge)
        self._reruns: deque[tuple[list[Piece], int]] = deque()  # with the times that they were lost

    @property
    def ready(self) -> bool:
        return any(lane.replica.ready for lane in self._lanes)

    @property
    def queued_tokens(self) -> int:
        return sum(self._queue.tokens.values())

    def submit(self, call: Call, caller: Caller) -> asyncio.Future[Answer]:
        """Cancelling the future withdraws whatever is not yet in a step."""
        if caller.impatient and not self.ready:
            raise UnavailableError(_RESTARTING)
        loop = asyncio.get_running_loop()
        request = Request(call, caller, future := loop.create_future())
        self._meters.requests += 1
        if call.tokens == 0:
            future.set_result(Answer(call.arrays[0], 0, 0))
            return future
        self._queue.add(request)
        self._dispatch()
        timer = None if caller.timeout is None else loop.call_later(caller.timeout, self._expire, request)

        def finish(_: object) -> None:
            if timer:
                timer.cancel()
            self._queue.withdraw(request)

        future.add_done_callback(finish)
        return future

    def replicas_changed(self) -> None:
        if self.ready:
            return self._dispatch()
        for request in (*self._queue.requests(), *(piece.request for pieces, _ in self._reruns for piece in pieces)):
            if request.caller.impatient:
                _fail(request, UnavailableError(_RESTARTING))

    def _dispatch(self) -> None:
        largest = self._layout.buckets[-1]
        while self._reruns or self._queue:
            lanes = [lane for lane in self._lanes if lane.replica.ready and len(lane.running) < 2]
            if not lanes:
                return
            lane = min(lanes, key=lambda lane: (sum(lane.running), lane.last_finished))
            # A full step gains nothing by waiting, so its rows travel while the step before it is computed.
            if lane.running and (self._reruns or self._queue.tokens[self._queue.next_kind] < largest):
                return
            pieces, losses = self._reruns.popleft() if self._reruns else (self._queue.take(largest), 0)
            if pieces := [piece for piece in pieces if not piece.request.future.done()]:
                self._start(lane, pieces, losses)

    def _start(self, lane: _Lane, pieces: list[Piece], losses: int) -> None:
        (layer, source), started = pieces[0].request.kind, time.monotonic()
        columns = zip(*([array[rows] for array in request.call.arrays] for request, rows in pieces), strict=True)
        arrays = [column[0] if len(column) == 1 else np.concatenate(column) for column in columns]
        step = Step(layer, source, bucket_for(len(arrays[0]), self._layout.buckets))
        tokens = len(arrays[0])
        placement = lane.replica.placements.get(layer, self._layout.placements[layer])

        def finish(result: asyncio.Future[Any]) -> None:
            now = time.monotonic()
            seconds, lane.last_finished = now - max(started, lane.last_finished), now
            lane.running.remove(tokens)
            if result.cancelled():
                return
            try:
                y, pairs, sampled = result.result()
                (self.load.add_later if tokens <= _SMALL_STEP else self.load.add)(layer, pairs, sampled, placement)
            except StepLost as error:
                self._rerun(pieces, losses + error.suspect, error)
            except Exception:
                log.exception("a step failed")
                for request, _ in pieces:
                    _fail(request, InternalError("a step failed; see the server's log"))
            else:
                self._count(step, tokens, seconds)
                self._deliver(pieces, y, started)
            self.replicas_changed()

        lane.running.append(tokens)
        asyncio.ensure_future(lane.replica.run(step, arrays)).add_done_callback(finish)

    def _count(self, step: Step, tokens: int, seconds: float) -> None:
        meters = self._meters
        meters.steps += 1
        meters.tokens += tokens
        meters.padding_tokens += step.bucket - tokens
        meters.step_seconds.add(seconds)

    def _deliver(self, pieces: list[Piece], y: np.ndarray, started: float) -> None:
        now, end = time.monotonic(), 0
        for request, rows in pieces:
            start, end = end, end + rows.stop - rows.start
            request.parts[rows.start] = y[start:end]
            request.answered += end - start
            request.compute_seconds += now - started
            if rows.start == 0:
                request.queue_seconds = started - request.arrived
            if request.answered == request.call.tokens and not request.future.done():
                parts = [request.parts.pop(first) for first in sorted(request.parts)]
                whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
                request.future.set_result(Answer(whole, request.queue_seconds, request.compute_seconds))
                self._meters.queue_seconds.add(request.queue_seconds)
                self._meters.total_seconds.add(now - request.arrived)

    def _rerun(self, pieces: list[Piece], losses: int, error: StepLost) -> None:
        if losses >= _MOST_LOSSES:
            log.error("a request for layer %d has lost its hosts %d times", pieces[0].request.call.layer, losses)
            for request, _ in pieces:
                _fail(request, InternalError(f"this request lost its hosts {losses} times, and is given up: {error}"))
            return
        self._meters.rerun_steps += 1
        parts = [[piece] for piece in pieces] if losses == _MOST_LOSSES - 1 else [pieces]
        self._reruns.extend((part, losses) for part in parts)

    def _expire(self, request: Request) -> None:
        when = "before the answer was ready" if self.ready else f"while {_RESTARTING}"
        _fail(request, DeadlineExceededError(f"the deadline passed {when}"))


def _fail(request: Request, error: Error) -> None:
    if not request.future.done():
        request.future.set_exception(error)

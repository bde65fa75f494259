"""The requests that wait for a step, and whose turn it is.

Clients take turns to choose a step's kind, and the others fill what room is left. So however much one client queues,
another waits for one of its steps at the most.
"""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moe_cluster.calls import Call
from moe_cluster.spec import Source

_OVERLOAD_SECONDS = 1.0

Kind = tuple[int, Source]  # requests of one layer and routing source can share a step


class Caller(NamedTuple):
    client: str = ""
    timeout: float | None = None
    impatient: bool = False  # would rather fail than wait for a restart


class Answer(NamedTuple):
    y: np.ndarray
    queue_seconds: float
    compute_seconds: float


@dataclass(eq=False, slots=True)
class Request:
    call: Call
    caller: Caller
    future: asyncio.Future[Answer]
    arrived: float = field(default_factory=time.monotonic)
    taken: int = 0  # tokens that have been put in a step
    answered: int = 0
    parts: dict[int, np.ndarray] = field(default_factory=dict)  # by first row: replicas finish in any order
    queue_seconds: float = 0
    compute_seconds: float = 0

    @property
    def kind(self) -> Kind:
        return self.call.layer, self.call.source


class Piece(NamedTuple):
    request: Request
    rows: slice


@dataclass(eq=False, slots=True)
class _ClientQueues:
    by_kind: OrderedDict[Kind, OrderedDict[Request, None]] = field(default_factory=OrderedDict)
    overloaded_until: float = 0


class FairQueue:
    def __init__(self, merge: bool) -> None:
        self._merge = merge
        self._clients: OrderedDict[str, _ClientQueues] = OrderedDict()
        self.tokens: dict[Kind, int] = {}

    def __bool__(self) -> bool:
        return bool(self._clients)

    def requests(self) -> list[Request]:
        return [request for own in self._clients.values() for queue in own.by_kind.values() for request in queue]

    def add(self, request: Request) -> None:
        if (own := self._clients.get(request.caller.client)) is None:
            own = self._clients[request.caller.client] = _ClientQueues()
        own.by_kind.setdefault(request.kind, OrderedDict())[request] = None
        self.tokens[request.kind] = self.tokens.get(request.kind, 0) + request.call.tokens

    def withdraw(self, request: Request) -> None:
        if request.taken == request.call.tokens:
            return
        now, timeout = time.monotonic(), request.caller.timeout
        if timeout and now - request.arrived > 0.8 * timeout:  # expired, by our clock or its client's
            self._clients[request.caller.client].overloaded_until = now + _OVERLOAD_SECONDS
        self._advance(request, request.call.tokens - request.taken)

    @property
    def next_kind(self) -> Kind:
        return next(iter(next(iter(self._clients.values())).by_kind))

    def take(self, room: int) -> list[Piece]:
        """The next step's rows."""
        kind, now, pieces = self.next_kind, time.monotonic(), []
        for client in [client for client, own in self._clients.items() if kind in own.by_kind]:
            self._clients.move_to_end(client)
            own = self._clients[client]
            own.by_kind.move_to_end(kind)
            queue = own.by_kind[kind]
            while queue and room:
                # Once its requests expire in the queue, the oldest would all be answered just too late.
                request = next(reversed(queue) if now < own.overloaded_until else iter(queue))
                if request.future.done():
                    self.withdraw(request)
                    continue
                count = min(room, request.call.tokens - request.taken)
                pieces.append(Piece(request, slice(request.taken, request.taken + count)))
                queue.move_to_end(request)  # any rest goes behind, so that a long prompt does not hold up single tokens
                self._advance(request, count)
                room = room - count if self._merge else 0
            if not room:
                break
        return pieces

    def _advance(self, request: Request, count: int) -> None:
        kind = request.kind
        request.taken += count
        self.tokens[kind] -= count
        if request.taken < request.call.tokens:
            return
        by_kind = self._clients[request.caller.client].by_kind
        del by_kind[kind][request]
        if not by_kind[kind]:
            del by_kind[kind]
        if not by_kind:
            del self._clients[request.caller.client]

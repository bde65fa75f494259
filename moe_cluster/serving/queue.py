"""The jobs that wait on one host, and whose turn it is.

Each client asks for one kind of step at a time, and takes its kinds in rotation. Those that asked for a step's kind
fill it first, the longest-waiting first, and the others' rows of that kind ride along in what room is left.
"""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moe_cluster.serving.backlog import NO_TURN, Backlog, Kind, Waiting
from moe_cluster.serving.jobs import Job
from moe_cluster.wire.direct import ALONE_AFTER, WHOLE

_OVERLOAD_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Entry:
    """A job's way through its steps."""

    job: Job
    kind: Kind
    left: int  # tokens that are not yet in a step
    parts: list[np.ndarray] = field(default_factory=list)  # of its answer
    queue_seconds: float = 0
    compute_seconds: float = 0


class Piece(NamedTuple):
    entry: Entry
    start: int
    stop: int


@dataclass(eq=False, slots=True)
class _ClientQueues:
    turn: int  # the step since which it has waited for its first kind
    by_kind: OrderedDict[Kind, OrderedDict[Entry, None]] = field(default_factory=OrderedDict)
    overloaded_until: float = 0


class FairQueue:
    def __init__(self, rank: int, shards: int, merge: bool) -> None:
        """`shards` is the number of token shards that this host fills."""
        self.entries: dict[Job, Entry] = {}
        self._rank, self._shards, self._merge = rank, shards, merge
        self._number = 0  # of the last step
        self._clients: OrderedDict[int, _ClientQueues] = OrderedDict()  # by turn
        self._totals: dict[Kind, list[int]] = {}  # tokens and shares

    @property
    def tokens(self) -> int:
        return sum(tokens for tokens, _ in self._totals.values())

    def add(self, job: Job) -> None:
        call, envelope = job.call, job.envelope
        kind = Kind(call.layer, call.source, not self._merge or envelope.losses >= ALONE_AFTER)
        self.entries[job] = entry = Entry(job, kind, call.tokens)
        if (own := self._clients.get(envelope.client)) is None:
            own = self._clients[envelope.client] = _ClientQueues(self._number)
        own.by_kind.setdefault(kind, OrderedDict())[entry] = None
        totals = self._totals.setdefault(kind, [0, 0])
        totals[0] += entry.left
        totals[1] += envelope.share

    def withdraw(self, job: Job) -> None:
        if entry := self.entries.get(job):
            now = time.monotonic()
            if now - job.arrived > 0.8 * (job.deadline - job.arrived):  # It expired, by our clock or its client's.
                self._clients[job.envelope.client].overloaded_until = now + _OVERLOAD_SECONDS
            self._advance(entry, entry.left)

    def backlog(self) -> Backlog:
        turns: dict[Kind, int] = {}
        for own in self._clients.values():
            turns.setdefault(next(iter(own.by_kind)), own.turn)
        backlog = {}
        for kind, (tokens, shares) in self._totals.items():
            if kind.alone:
                tokens, shares = _next_of(self._in_order(kind)[0][1], kind).left, WHOLE
            backlog[kind] = Waiting(-(-tokens // self._shards), shares, turns.get(kind, NO_TURN), self._rank)
        return backlog

    def take(self, kind: Kind, room: int, number: int) -> list[Piece]:
        """This host's rows for step `number`."""
        self._number, pieces = number, list[Piece]()
        for client, own in self._in_order(kind) if kind in self._totals else ():
            if not room:
                break
            if next(iter(own.by_kind)) == kind:
                own.turn = number
                own.by_kind.move_to_end(kind)
                self._clients.move_to_end(client)
            queue = own.by_kind[kind]
            while queue and room:
                entry = _next_of(own, kind)
                count, start = min(room, entry.left), entry.job.call.tokens - entry.left
                pieces.append(Piece(entry, start, start + count))
                queue.move_to_end(entry)  # Any rest goes behind, so that a long prompt does not hold up single tokens.
                self._advance(entry, count)
                room = 0 if kind.alone else room - count
        return pieces

    def _in_order(self, kind: Kind) -> list[tuple[int, _ClientQueues]]:
        waiting = [pair for pair in self._clients.items() if kind in pair[1].by_kind]
        return waiting if len(waiting) == 1 else sorted(waiting, key=lambda pair: next(iter(pair[1].by_kind)) != kind)

    def _advance(self, entry: Entry, count: int) -> None:
        kind, envelope, totals = entry.kind, entry.job.envelope, self._totals[entry.kind]
        entry.left -= count
        totals[0] -= count
        if entry.left:
            return
        totals[1] -= envelope.share
        by_kind = self._clients[envelope.client].by_kind
        del by_kind[kind][entry], self.entries[entry.job]
        if not totals[0]:
            del self._totals[kind]
        if not by_kind[kind]:
            del by_kind[kind]
        if not by_kind:
            del self._clients[envelope.client]


def _next_of(own: _ClientQueues, kind: Kind) -> Entry:
    """Once a client's requests expire in the queue, its newest go first: the oldest would be answered too late."""
    overloaded = own.overloaded_until and time.monotonic() < own.overloaded_until
    return next(reversed(own.by_kind[kind]) if overloaded else iter(own.by_kind[kind]))

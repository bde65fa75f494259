"""The jobs that wait on one host, and whose turn it is.

Each client asks for one kind of step at a time, and takes its kinds in rotation. Those that asked for a step's kind
fill it first, the longest-waiting first, and the others' rows of that kind ride along in what room is left.
"""

import heapq
import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moe_cluster.serving.host.backlog import NO_TURN, Backlog, Kind, Waiting
from moe_cluster.serving.jobs import Job
from moe_cluster.wire.codec import CODES
from moe_cluster.wire.direct import ALONE_AFTER, OVERLOAD_SECONDS, WHOLE
from moe_cluster.wire.steps import Rows


@dataclass(eq=False, slots=True)
class Entry:
    """A job's way through its steps."""

    job: Job
    kind: Kind
    left: int  # tokens that are not yet in a step
    parts: list[np.ndarray] = field(default_factory=list)  # of its answer
    kept: int = 0  # how many of those are from earlier steps
    bad_token: int | None = None
    queue_seconds: float = 0
    compute_seconds: float = 0


class Piece(NamedTuple):
    entry: Entry
    start: int
    stop: int

    def rows(self) -> Rows:
        entry, start, stop = self
        arrays = entry.job.call.arrays
        return arrays if stop - start == len(arrays[0]) else [array[start:stop] for array in arrays]


@dataclass(eq=False, slots=True)
class _ClientQueues:
    turn: int  # the step since which it has waited for its first kind
    by_kind: dict[Kind, dict[Entry, None]]
    overloaded_until: float = 0


class FairQueue:
    def __init__(self, rank: int, shards: int, merge: bool) -> None:
        """`shards` is the number of token shards that this host fills."""
        self.entries: dict[Job, Entry] = {}
        self.tokens = 0
        self._rank = rank
        self._shards = shards
        self._merge = merge
        self._number = 0  # of the last step
        self._clients: dict[int, _ClientQueues] = {}  # by turn
        self._totals: dict[Kind, list[int]] = {}  # tokens and shares

    @property
    def rows(self) -> int:
        """That a token shard would get, if all kinds could share a step."""
        return -(-self.tokens // (self._shards or 1))

    def add(self, job: Job) -> tuple[int, int]:
        """Returns the rows of its kind that a token shard would get, before and after."""
        call, envelope = job.call, job.envelope
        alone = not self._merge or envelope.losses >= ALONE_AFTER
        kind = Kind(call.layer, call.source, CODES[call.arrays[0].dtype], alone)
        self.entries[job] = entry = Entry(job, kind, call.tokens)
        if (own := self._clients.get(envelope.client)) is None:
            own = self._clients[envelope.client] = _ClientQueues(self._number, {})
        own.by_kind.setdefault(kind, {})[entry] = None
        totals = self._totals.setdefault(kind, [0, 0])
        before = totals[0]
        totals[0] += entry.left
        totals[1] += envelope.share
        self.tokens += entry.left
        return -(-before // self._shards), -(-totals[0] // self._shards)

    def withdraw(self, job: Job) -> None:
        if entry := self.entries.get(job):
            now = time.monotonic()
            if now - job.arrived > 0.8 * (job.deadline - job.arrived):  # It expired, by our clock or its client's.
                self._clients[job.envelope.client].overloaded_until = now + OVERLOAD_SECONDS
            self._advance(entry, entry.left)

    def backlog(self) -> Backlog:
        turns: dict[Kind, int] = {}
        for own in self._clients.values():
            turns.setdefault(next(iter(own.by_kind)), own.turn)
        backlog = {}
        for kind, (tokens, shares) in self._totals.items():
            if kind.alone:
                tokens, shares = _next_of(self._in_order(kind)[0][1], kind, 1)[0].left, WHOLE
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
                own.by_kind[kind] = own.by_kind.pop(kind)
                self._clients[client] = self._clients.pop(client)
            queue = own.by_kind[kind]
            for entry in _next_of(own, kind, room):
                if not room:
                    break
                count, start = min(room, entry.left), entry.job.call.tokens - entry.left
                pieces.append(Piece(entry, start, start + count))
                if count < entry.left:  # The rest goes behind, so that a long prompt does not hold up single tokens.
                    queue[entry] = queue.pop(entry)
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
        self.tokens -= count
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


def _next_of(own: _ClientQueues, kind: Kind, count: int) -> list[Entry]:
    """In order of arrival, unless the client is overloaded."""
    if own.overloaded_until and time.monotonic() < own.overloaded_until:
        return heapq.nlargest(count, own.by_kind[kind], key=lambda entry: entry.job.deadline)
    return list(itertools.islice(own.by_kind[kind], count))

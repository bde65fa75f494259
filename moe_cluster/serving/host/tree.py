"""Gives all hosts of a gang the same steps in the same order. It sees counts, and never a row.

The hosts form a tree, with rank 0 at its root. News of what waits goes up, and only from a host whose news differs from
what its parent can work out. Step headers go down. So no host speaks with more than five others, however large the
slice, and a lone host sends nothing at all. Everything here runs under the engine's lock.
"""

import math
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from moe_cluster.planning.buckets import bucket_for
from moe_cluster.serving.host.backlog import Backlog, Kind, merged, read_backlog, subtract_step, write_backlog
from moe_cluster.serving.host.queue import FairQueue
from moe_cluster.serving.host.scheduler import Scheduler
from moe_cluster.serving.jobs import Job
from moe_cluster.transport.frames import Connection
from moe_cluster.wire.direct import NEWS, STEP

FAN_OUT = 4
NOBODY = -1

_HEADER = struct.Struct("<iBB?IIi")
_NEWS_GAP = 2e-4  # seconds, in which a host gathers its children's news before it speaks again
_REMEMBERED = 256  # steps. News that is older than these is taken as it is, which may cost an empty step.


class Header(NamedTuple):
    """Names a step. Each host fills its own token shards, with as many rows of that kind as it has and as fit."""

    number: int
    kind: Kind
    bucket: int
    version: int  # of the resident layers
    rank: int  # of the one host that fills a step which is not shared. `NOBODY` fills an empty step.


class Sequencer(ABC):
    """The part that every host has: its children's news, and passing steps down to them."""

    def __init__(self, queue: FairQueue, shards: int, buckets: Sequence[int]) -> None:
        """`shards` is the number of token shards in the mesh."""
        self.queue = queue
        self.buckets = tuple(buckets)
        self.children: dict[Connection, Backlog] = {}  # what waits in the whole subtree of each
        self._shards = shards
        self._full_rows = buckets[-1] // shards
        self._number = 0  # of the last step
        self._recent: deque[Header] = deque(maxlen=_REMEMBERED)

    @abstractmethod
    def advance(self, in_flight: int, now: float) -> Header | float:
        """Returns a step that this host must now run, or else when to be called again. Call it on any change too."""

    @abstractmethod
    def finished(self, now: float) -> None:
        """This host has finished its oldest step."""

    def add(self, job: Job) -> bool:
        """Queues it. Returns whether that could change the kind or bucket of the step after one that is running."""
        before, after = self.queue.add(job)
        return not before or self._size_class(before) != self._size_class(after)

    def receive_news(self, child: Connection, seen: int, payload: Any) -> None:
        """`seen` is the last step that the child had seen. Later ones were on their way to it."""
        self.children[child] = backlog = read_backlog(payload)
        for back in range(min(len(self._recent), self._number - seen), 0, -1):
            self._subtract(backlog, self._recent[-back])

    def _size_class(self, rows: int) -> int:
        """No bucket ends between rows of one class. A full step is a class of its own."""
        return -1 if rows >= self._full_rows else (rows - 1).bit_length()

    def _backlog(self) -> Backlog:
        own = self.queue.backlog()
        return merged([own, *self.children.values()]) if self.children else own

    def _pass_down(self, header: Header) -> Header:
        self._number = header.number
        if self.children:
            self._recent.append(header)
            payload = [_HEADER.pack(*header.kind.to_numbers(), *header[2:])]
            for child, backlog in self.children.items():
                child.send(STEP, header.number, payload)
                self._subtract(backlog, header)
        return header

    def _subtract(self, backlog: Backlog, header: Header) -> None:
        if header.rank != NOBODY:
            subtract_step(backlog, header.kind, header.bucket // self._shards, header.number)


class Follower(Sequencer):
    """On every host but rank 0. It receives its parent's steps."""

    def __init__(self, queue: FairQueue, shards: int, buckets: Sequence[int]) -> None:
        super().__init__(queue, shards, buckets)
        self._parent: Connection | None = None
        self._headers: deque[Header] = deque()
        self._told: Backlog = {}  # what the parent believes
        self._quiet_until = 0.0

    def follow(self, parent: Connection) -> None:
        self._parent = parent

    def receive_step(self, number: int, payload: Any) -> None:
        *kind, bucket, version, rank = _HEADER.unpack(payload)
        self._headers.append(Header(number, Kind.from_numbers(*kind), bucket, version, rank))

    def advance(self, in_flight: int, now: float) -> Header | float:
        if self._headers:
            header = self._headers.popleft()
            self._subtract(self._told, header)
            return self._pass_down(header)
        backlog = self._backlog()
        # While a step runs, the parent needs only what could change the next one's kind or bucket, or start it.
        is_known = self._outline(backlog) == self._outline(self._told) if in_flight else backlog == self._told
        if is_known or self._parent is None:
            return math.inf
        if now < self._quiet_until:
            return self._quiet_until
        self._told = backlog
        self._quiet_until = now + _NEWS_GAP if self.children else 0
        self._parent.send(NEWS, self._number, [write_backlog(backlog)])
        return math.inf

    def finished(self, now: float) -> None:
        pass

    def _outline(self, backlog: Backlog) -> dict[Kind, tuple[int, int]]:
        return {kind: (self._size_class(waiting.rows), waiting.turn) for kind, waiting in backlog.items()}


class Leader(Sequencer):
    """On rank 0. It chooses the steps, from the first call of `run_empty_step` on."""

    def __init__(
        self, queue: FairQueue, shards: int, buckets: Sequence[int], scheduler: Scheduler, idle_seconds: float
    ) -> None:
        """After `idle_seconds` without a step it runs an empty one, to see that the collectives still work."""
        super().__init__(queue, shards, buckets)
        self._scheduler = scheduler
        self._idle_seconds = idle_seconds
        self._version = 0
        self._wants_empty_step = False
        self._running: deque[Header] = deque()
        self._idle_until = math.inf

    def run_empty_step(self, version: int) -> None:
        """It passes through every collective. With a new version, all hosts swap in the layer that they prepared."""
        self._version = version
        self._wants_empty_step = True

    def advance(self, in_flight: int, now: float) -> Header | float:
        if in_flight > 1:
            return math.inf
        number = self._number + 1
        if self._wants_empty_step or (not in_flight and now >= self._idle_until):
            self._wants_empty_step = False
            empty = Kind(self._scheduler.first_layer, "router", alone=True)
            return self._start(Header(number, empty, self.buckets[0], self._version, NOBODY))
        # A full step gains nothing by waiting, so its rows travel while the step before it is computed.
        if not self._number or (in_flight and not self._may_overlap()):
            return math.inf
        backlog = self._backlog()
        if not backlog:
            return self._idle_until
        kind = self._scheduler.choose(backlog, number, now)
        if not isinstance(kind, Kind):
            return math.inf if in_flight else kind
        rows, _, _, rank = backlog[kind]
        if in_flight and (kind.alone or rows < self._full_rows):
            return math.inf
        self._scheduler.started(kind, backlog, now)
        bucket = bucket_for(min(rows, self._full_rows) * self._shards, self.buckets)
        return self._start(Header(number, kind, bucket, self._version, rank))

    def finished(self, now: float) -> None:
        self._idle_until = now + self._idle_seconds
        if self._running.popleft().rank != NOBODY:
            self._scheduler.finished(now)

    def _may_overlap(self) -> bool:
        running = self._running[-1]
        if running.kind.alone and running.rank != NOBODY:  # This request may crash hosts, so it runs alone.
            return False
        below = [waiting.rows for backlog in self.children.values() for waiting in backlog.values()]
        return max([self.queue.rows, *below]) >= self._full_rows

    def _start(self, header: Header) -> Header:
        self._running.append(header)
        return self._pass_down(header)


def parent_of(rank: int) -> int:
    return (rank - 1) // FAN_OUT


def children_of(rank: int, hosts: int) -> range:
    return range(min(hosts, FAN_OUT * rank + 1), min(hosts, FAN_OUT * rank + FAN_OUT + 1))

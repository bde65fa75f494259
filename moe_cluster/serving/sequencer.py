"""Gives all hosts of a gang the same steps in the same order. It sees counts, and never a row.

The hosts form a tree, with rank 0 at its root. News of what waits goes up, and only from a host whose news differs from
what its parent can work out. Step headers go down. So no host speaks with more than five others, however large the
slice, and a lone host sends nothing at all.
"""

import asyncio
import struct
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from moe_cluster.planning.buckets import bucket_for
from moe_cluster.serving.backlog import Backlog, Kind, merged, read_backlog, subtract_step, write_backlog
from moe_cluster.serving.scheduler import Scheduler
from moe_cluster.spec import SOURCES
from moe_cluster.transport.framing import Connection
from moe_cluster.wire.direct import NEWS, STEP

FAN_OUT = 4
NOBODY = -1

_HEADER = struct.Struct("<iB?IIi")
_NEWS_GAP = 2e-4  # seconds, in which a host gathers its children's news before it speaks again
_REMEMBERED = 256  # steps. News that is older than these is taken as it is, which may cost an empty step.


class Header(NamedTuple):
    """Names a step. Each host fills its own token shards, with as many rows of that kind as it has and as fit."""

    number: int
    kind: Kind
    bucket: int
    version: int  # of the resident layers
    rank: int  # of the one host that fills a step which is not shared. `NOBODY` fills an empty step.


class Steps(Protocol):
    """What the sequencer needs of its own host."""

    @property
    def in_flight(self) -> int: ...

    def backlog(self) -> Backlog: ...

    def run(self, header: Header) -> None: ...


class Sequencer(ABC):
    """The part that every host has: its children's news, and passing steps down to them."""

    def __init__(self, steps: Steps, shards: int, children: int) -> None:
        """`shards` is the number of token shards in the mesh."""
        self.complete = asyncio.Event()  # All its children have joined.
        self.children: list[Child] = []
        self.recent: deque[Header] = deque(maxlen=_REMEMBERED)
        self.shards, self._steps, self._expected = shards, steps, children
        self._number = 0  # of the last step
        self._loop = asyncio.get_running_loop()
        if not children:
            self.complete.set()

    def adopt(self, connection: Connection, on_end: Callable[[], object]) -> "Child":
        self.children.append(child := Child(connection, self, on_end))
        if len(self.children) == self._expected:
            self.complete.set()
        return child

    @abstractmethod
    def changed(self) -> None:
        """Call it when what waits has changed."""

    def finished(self) -> None:
        """Call it when this host has finished its oldest step."""
        self.changed()

    def _backlog(self) -> Backlog:
        own = self._steps.backlog()
        return merged([own, *(child.backlog for child in self.children)]) if self.children else own

    def _run(self, header: Header) -> None:
        self._number = header.number
        if self.children:
            self.recent.append(header)
            (layer, source, alone), rest = header.kind, header[2:]
            payload = [_HEADER.pack(layer, SOURCES.index(source), alone, *rest)]
            for child in self.children:
                child.connection.send(STEP, header.number, payload)
                _subtract(child.backlog, header, self.shards)
        self._steps.run(header)


class Child:
    """Receives the news of a child's whole subtree."""

    def __init__(self, connection: Connection, parent: Sequencer, on_end: Callable[[], object]) -> None:
        self.connection, self._parent, self.ended = connection, parent, on_end
        self.backlog: Backlog = {}

    def admits(self, type: int, id: int, size: int) -> bool:
        return type == NEWS

    def receive(self, type: int, id: int, payload: Any) -> None:
        """`id` is the last step that the child had seen. Later ones were on their way to it."""
        self.backlog, recent = read_backlog(payload), self._parent.recent
        for back in range(min(len(recent), recent[-1].number - id) if recent else 0, 0, -1):
            _subtract(self.backlog, recent[-back], self._parent.shards)
        self._parent.changed()


class Follower(Sequencer):
    """On every host but rank 0. It receives its parent's steps."""

    def __init__(self, steps: Steps, shards: int, children: int) -> None:
        super().__init__(steps, shards, children)
        self._parent: Connection | None = None
        self._told: Backlog = {}  # what the parent believes
        self._will_tell, self._quiet_until = False, 0.0

    def follow(self, parent: Connection, on_end: Callable[[], object]) -> "Follower":
        self._parent, self.ended = parent, on_end
        self.changed()
        return self

    def changed(self) -> None:
        if self._parent and not self._will_tell:
            self._will_tell = True
            self._loop.call_at(self._quiet_until, self._tell, self._parent)

    def admits(self, type: int, id: int, size: int) -> bool:
        return type == STEP

    def receive(self, type: int, id: int, payload: Any) -> None:
        layer, source, alone, *rest = _HEADER.unpack(payload)
        self._run(header := Header(id, Kind(layer, SOURCES[source], alone), *rest))
        _subtract(self._told, header, self.shards)
        self.changed()

    def _tell(self, parent: Connection) -> None:
        self._will_tell = False
        if (backlog := self._backlog()) != self._told:
            self._told = backlog
            self._quiet_until = time.monotonic() + _NEWS_GAP if self.children else 0
            parent.send(NEWS, self._number, [write_backlog(backlog)])


class Leader(Sequencer):
    """On rank 0. It chooses the steps."""

    def __init__(self, steps: Steps, shards: int, children: int, buckets: Sequence[int], scheduler: Scheduler) -> None:
        super().__init__(steps, shards, children)
        self._buckets, self._scheduler = tuple(buckets), scheduler
        self._version, self._wants_empty_step = 0, False
        self._scheduled: deque[bool] = deque()  # for each step in flight, whether the scheduler chose it
        self._look: asyncio.TimerHandle | None = None
        self._looks_at_once = False
        self._last_was_alone = False  # Such a step may be on trial for killing its hosts, so none may run beside it.
        self.last_step_at = time.monotonic()

    def run_empty_step(self, version: int | None = None) -> None:
        """It passes through every collective. With a new version, all hosts swap in the layer that they prepared."""
        self._version, self._wants_empty_step = self._version if version is None else version, True
        self.changed()

    def changed(self) -> None:
        # A timer that is already due runs after the loop has read its sockets, so all that has arrived is seen.
        if not self._looks_at_once:
            if self._look:
                self._look.cancel()
            self._looks_at_once, self._look = True, self._loop.call_at(0, self._choose)

    def finished(self) -> None:
        self.last_step_at = now = time.monotonic()
        if self._scheduled.popleft():
            self._scheduler.finished(now)
        self.changed()

    def _choose(self) -> None:
        self._look, self._looks_at_once, number = None, False, self._number + 1
        if (in_flight := self._steps.in_flight) > 1 or not self.complete.is_set():
            return
        if self._wants_empty_step:
            self._wants_empty_step = False
            self._scheduled.append(False)
            kind = Kind(self._scheduler.first_layer, "router", alone=True)
            return self._run(Header(number, kind, self._buckets[0], self._version, NOBODY))
        if not (backlog := self._backlog()):
            return
        chosen = self._scheduler.choose(backlog, number, now := time.monotonic())
        if not isinstance(chosen, Kind):
            self._look = None if in_flight else self._loop.call_at(chosen, self._choose)
            return
        tokens = min(backlog[chosen].rows * self.shards, self._buckets[-1])
        # A full step gains nothing by waiting, so its rows travel while the step before it is computed.
        if in_flight and (chosen.alone or tokens < self._buckets[-1] or self._last_was_alone):
            return
        self._scheduler.started(chosen, backlog, now)
        self._scheduled.append(True)
        self._last_was_alone = chosen.alone
        self._run(Header(number, chosen, bucket_for(tokens, self._buckets), self._version, backlog[chosen].rank))
        if self._steps.in_flight == 1:
            self.changed()


def parent_of(rank: int) -> int:
    return (rank - 1) // FAN_OUT


def children_of(rank: int, hosts: int) -> range:
    return range(min(hosts, FAN_OUT * rank + 1), min(hosts, FAN_OUT * rank + FAN_OUT + 1))


def _subtract(backlog: Backlog, header: Header, shards: int) -> None:
    if header.rank != NOBODY:
        subtract_step(backlog, header.kind, header.bucket // shards, header.number)

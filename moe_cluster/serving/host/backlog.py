"""What the sequencer knows of the requests that wait: counts for each kind of step, and never a row."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from moe_cluster.spec import SOURCES, Source
from moe_cluster.wire.direct import WHOLE

NO_TURN = (1 << 63) - 1

_ENTRY = struct.Struct("<iBB?qqqi")  # a `Kind`, and its `Waiting`


class Kind(NamedTuple):
    """Requests of one kind can share a step."""

    layer: int
    source: Source
    dtype: int = 0  # of x, as the protocol numbers it. 0 is the layer's own.
    alone: bool = False  # Each of these requests must have a step to itself.

    def to_numbers(self) -> tuple[int, int, int, bool]:
        return self.layer, SOURCES.index(self.source), self.dtype, self.alone

    @classmethod
    def from_numbers(cls, layer: int, source: int, dtype: int, alone: bool) -> "Kind":
        return cls(layer, SOURCES[source], dtype, alone)


class Waiting(NamedTuple):
    """The requests of one kind, at one ingress or at several."""

    rows: int  # the most that any one token shard would get
    shares: int
    turn: int  # the step at which the longest-waiting client began to wait for this kind, or `NO_TURN`
    rank: int  # of the host where that client waits


Backlog = dict[Kind, Waiting]


def merged(backlogs: Iterable[Backlog]) -> Backlog:
    whole: Backlog = {}
    for backlog in backlogs:
        for kind, new in backlog.items():
            if (old := whole.get(kind)) is None:
                whole[kind] = new
                continue
            first = new if new.turn < old.turn else old
            rows = first.rows if kind.alone else max(old.rows, new.rows)
            whole[kind] = Waiting(rows, old.shares + new.shares, first.turn, first.rank)
    return whole


def subtract_step(backlog: Backlog, kind: Kind, shard_rows: int, number: int) -> None:
    """Makes a backlog that was counted before step `number` say what that step leaves."""
    if (waiting := backlog.pop(kind, None)) and waiting.rows > shard_rows and not kind.alone:
        backlog[kind] = Waiting(waiting.rows - shard_rows, WHOLE, number, waiting.rank)


def write_backlog(backlog: Backlog) -> bytes:
    return b"".join([_ENTRY.pack(*kind.to_numbers(), *waiting) for kind, waiting in backlog.items()])


def read_backlog(payload: Any) -> Backlog:
    return {Kind.from_numbers(*entry[:4]): Waiting(*entry[4:]) for entry in _ENTRY.iter_unpack(payload)}

"""One host's part of one step: which rows go to which token shard, and whose each row of the answer is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moe_cluster.calls import LayerInfo
from moe_cluster.errors import Error
from moe_cluster.serving.host.queue import Entry, Piece
from moe_cluster.serving.host.tree import Header
from moe_cluster.serving.jobs import Job
from moe_cluster.wire.codec import DTYPES
from moe_cluster.wire.direct import Reply
from moe_cluster.wire.rows import bad_value
from moe_cluster.wire.steps import ShardResult, Shards, Step


class Resident(NamedTuple):
    """A layer as a host holds it."""

    info: LayerInfo
    placement: np.ndarray
    model_version: int


@dataclass(eq=False, slots=True)
class Batch:
    header: Header
    resident: Resident
    pieces: list[Piece]
    by_shard: dict[int, list[Piece]]  # the same rows, cut where a shard ends
    tokens: int
    started: float

    @classmethod
    def of(cls, header: Header, resident: Resident, pieces: list[Piece], shards: Sequence[int], now: float) -> "Batch":
        """Deals the rows evenly to `shards`."""
        tokens = sum([stop - start for _, start, stop in pieces])
        by_shard: dict[int, list[Piece]] = {}
        unfilled, room = iter(shards), 0
        for entry, start, stop in pieces:
            while start < stop:
                if not room:
                    by_shard[next(unfilled)] = filling = []
                    room = -(-tokens // len(shards))
                count = min(room, stop - start)
                filling.append(Piece(entry, start, start + count))
                start += count
                room -= count
        return cls(header, resident, pieces, by_shard, tokens, now)

    @property
    def step(self) -> Step:
        _, kind, bucket, version, _ = self.header
        return Step(kind.layer, kind.source, bucket, version, DTYPES.get(kind.dtype))

    def shards(self) -> Shards:
        return {shard: [piece.rows() for piece in pieces] for shard, pieces in self.by_shard.items()}

    def hand_out(self, results: Mapping[int, ShardResult], now: float) -> list[tuple[Job, Reply | Error]]:
        """Returns the jobs that this step ends. Weights are never swapped while a job is between two steps."""
        for shard, pieces in self.by_shard.items():
            self._add_parts(pieces, results[shard])
        outcomes: list[tuple[Job, Reply | Error]] = []
        info, _, version = self.resident
        for entry, start, stop in self.pieces:
            job = entry.job
            entry.compute_seconds += now - self.started
            if start == 0:
                entry.queue_seconds = self.started - job.arrived
            if job.done:
                continue
            if entry.bad_token is not None:
                outcomes.append((job, bad_value(info, job.call, entry.bad_token)))
            elif stop == job.call.tokens:
                seconds = entry.queue_seconds, entry.compute_seconds
                outcomes.append((job, Reply(entry.parts, *seconds, info.weights_digest, version)))
            else:
                _set_aside(entry, stop - start, self.tokens)
        return outcomes

    def _add_parts(self, pieces: list[Piece], result: ShardResult) -> None:
        first = 0  # of a piece's rows, in the shard
        for entry, start, stop in pieces:
            end = first + stop - start
            entry.parts.append(result.y[first:end])
            if result.bad_rows and entry.bad_token is None:
                entry.bad_token = next((start + row - first for row in result.bad_rows if first <= row < end), None)
            first = end


def _set_aside(entry: Entry, rows: int, step_rows: int) -> None:
    """For a job that needs more steps. A few of its rows must not keep a whole step's answer alive until then."""
    if 2 * rows < step_rows:
        entry.parts[entry.kept :] = [part.copy() for part in entry.parts[entry.kept :]]
    entry.kept = len(entry.parts)
    if entry.job.on_step:
        entry.job.on_step(False)

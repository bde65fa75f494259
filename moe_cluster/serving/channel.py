"""The step channel: one connection from the front-end to each host, carrying raw bytes.

    to a host:  header, then each array of each shard that it needs
    from it:    header, then y of each shard that it answers for, then their pairs, then their sampled slots

A connection must begin with its gang's random key. So a host takes no step from anyone else, an earlier
generation included.
"""

import asyncio
import functools
import struct
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moe_cluster.serving.replica import StepLost
from moe_cluster.spec import SOURCES, Source
from moe_cluster.transport.link import HostLink, LoopLink
from moe_cluster.wire.steps import HostRole, ShardResult, Step, StepResult, shard_rows

_STEP = struct.Struct("<QiIIII4x")  # number, layer, source, bucket, version, tokens
_DONE = struct.Struct("<QQQQdQQ")  # number, slots, and the host's `Vitals`
_IDLE_SECONDS = 5.0

RowLayouts = Callable[[int, Source], Sequence[tuple[int, np.dtype]]]  # It takes a layer and a source.


@dataclass(frozen=True)
class Endpoint:
    ip: str
    port: int
    role: HostRole

    @property
    def address(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"


class Vitals(NamedTuple):
    """Fields of a `Host` message."""

    compiles: int
    steps: int
    step_seconds: float
    memory_used: int
    memory_limit: int


class HostEnd:
    def __init__(self, ip: str, key: bytes, role: HostRole, layouts: RowLayouts) -> None:
        self._layouts, self._number = layouts, 0
        self._link = HostLink(ip, key)
        self.endpoint = Endpoint(ip, self._link.port, role)

    def receive(self) -> tuple[Step, int, dict[int, list[np.ndarray]]]:
        """Returns a step, its tokens, and our shards' rows. Raises `ConnectionError` once the front-end has gone."""
        message, role = self._link.receive(), self.endpoint.role
        number, layer, source, *sizes, tokens = _STEP.unpack_from(message)
        self._number += 1
        if number != self._number:
            raise RuntimeError(f"step {number} arrived where {self._number} was due")
        step, offset = Step(layer, SOURCES[source], *sizes), _STEP.size
        shards: dict[int, list[np.ndarray]] = {shard: [] for shard in role.needs}
        for shard, arrays in shards.items():
            rows = shard_rows(tokens, step.bucket // role.shards, shard)
            for width, dtype in self._layouts(layer, step.source):
                arrays.append(np.ndarray((rows.stop - rows.start, width), dtype, message, offset))
                offset += arrays[-1].nbytes
        return step, tokens, shards

    def answer(self, results: Mapping[int, ShardResult], vitals: Vitals) -> None:
        own = [results[shard] for shard in self.endpoint.role.answers]
        header = _DONE.pack(self._number, len(own[0].pairs) if own else 0, *vitals)
        self._link.send([header, *[_raw(array) for arrays in zip(*own, strict=True) for array in arrays]])


@dataclass(eq=False, slots=True)
class _InFlight:
    number: int
    edges: list[int]  # the first row of each shard, and the end
    x: np.ndarray
    result: asyncio.Future[StepResult]
    replies: dict[int, memoryview] = field(default_factory=dict)  # by rank


class FrontEnd:
    """Lives in the event loop. Steps are answered in the order in which they were sent."""

    def __init__(self, endpoints: Sequence[Endpoint], key: bytes) -> None:
        self.vitals: dict[int, Vitals] = {}  # by rank, as of the last step
        self._roles = [endpoint.role for endpoint in endpoints]
        self._loop, self._number = asyncio.get_running_loop(), 0
        self._in_flight: deque[_InFlight] = deque()
        self._since = time.monotonic()  # When the running step began, or the channel went idle.
        self._links = [
            LoopLink((endpoint.ip, endpoint.port), key, functools.partial(self._receive, rank))
            for rank, endpoint in enumerate(endpoints)
        ]

    def run(self, step: Step, arrays: Sequence[np.ndarray]) -> asyncio.Future[StepResult]:
        self._number += 1
        if not self._in_flight:
            self._since = time.monotonic()
        shards, tokens = self._roles[0].shards, len(arrays[0])
        edges = [min(shard * (step.bucket // shards), tokens) for shard in range(shards + 1)]
        self._in_flight.append(sent := _InFlight(self._number, edges, arrays[0], self._loop.create_future()))
        header = _STEP.pack(self._number, step.layer, SOURCES.index(step.source), *step[2:], tokens)
        raw = [(_raw(array), array.shape[1] * array.itemsize) for array in arrays]
        for link, role in zip(self._links, self._roles, strict=True):
            link.send([header, *[data[edges[s] * row : edges[s + 1] * row] for s in role.needs for data, row in raw]])
        return sent.result

    async def watch(self, timeout: float, heartbeat: Callable[[], object]) -> str:
        """Returns why, once a step has overrun. When there is none it calls `heartbeat`, which must run one."""
        idle = min(_IDLE_SECONDS, timeout / 4)
        while True:
            waited = time.monotonic() - self._since
            if self._in_flight and waited >= timeout:
                late = [rank for rank in range(len(self._roles)) if rank not in self._in_flight[0].replies]
                cuts = "".join(f"; host {rank}: {why}" for rank in late if (why := self._links[rank].failure))
                return f"step {self._in_flight[0].number} overran {timeout:g} s, waiting for hosts {late}{cuts}"
            if not self._in_flight and waited >= idle:
                heartbeat()
            else:
                await asyncio.sleep(min(idle, (timeout if self._in_flight else idle) - waited))

    def close(self, reason: str) -> None:
        for place, step in enumerate(self._in_flight):
            if not step.result.done():
                step.result.set_exception(StepLost(reason, suspect=place == 0))
        self._in_flight.clear()
        for link in self._links:
            link.close()

    def _receive(self, rank: int, message: memoryview) -> None:
        number, _, *vitals = _DONE.unpack_from(message)
        self.vitals[rank] = Vitals(*vitals)
        self._in_flight[number - self._in_flight[0].number].replies[rank] = message
        while self._in_flight and len(self._in_flight[0].replies) == len(self._roles):
            self._since = time.monotonic()
            if not (step := self._in_flight.popleft()).result.done():
                step.result.set_result(self._joined(step))

    def _joined(self, sent: _InFlight) -> StepResult:
        """As `join_results`, but on bytes: an array for each shard would be half of what a host costs us."""
        edges, width, shards = sent.edges, sent.x.shape[1], len(sent.edges) - 1
        ys, pairs, samples, row = {}, {}, {}, width * sent.x.itemsize
        for rank, role in enumerate(self._roles):
            message, end = sent.replies[rank], _DONE.size
            for shard in role.answers:
                ys[shard] = message[end : (end := end + (edges[shard + 1] - edges[shard]) * row)]
            size = 4 * _DONE.unpack_from(message)[1]
            for shard in role.answers:
                pairs[shard] = message[end : (end := end + size)]
            samples[rank] = message[end:]
        y = np.ndarray((edges[-1], width), sent.x.dtype, _in_order(ys))
        by_shard = np.frombuffer(_in_order(pairs), np.int32).reshape(shards, -1)
        return StepResult(y, by_shard, np.frombuffer(_in_order(samples), np.int32))


def _in_order(parts: Mapping[int, memoryview]) -> bytes | memoryview:
    filled = [parts[shard] for shard in range(len(parts)) if parts[shard]]
    return filled[0] if len(filled) == 1 else b"".join(filled)


def _raw(array: np.ndarray) -> memoryview:
    """bfloat16 does not offer the buffer protocol."""
    return array.ravel().view(np.uint8).data

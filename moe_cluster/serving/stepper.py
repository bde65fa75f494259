"""Runs a host's steps: takes their rows from the queue, has them computed, and gives each job its own back."""

import asyncio
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from moe_cluster.balancing.tally import Tally
from moe_cluster.calls import LayerInfo, row_layout
from moe_cluster.errors import WeightsChangedError
from moe_cluster.monitoring.meters import Meters
from moe_cluster.monitoring.slowness import SLOW_SECONDS
from moe_cluster.serving.jobs import Job
from moe_cluster.serving.queue import FairQueue, Piece
from moe_cluster.serving.sequencer import NOBODY, Header
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.direct import Reply
from moe_cluster.wire.steps import Collect, HostRole, ShardResult, Step

Shards = Mapping[int, Sequence[np.ndarray]]


class Resident(NamedTuple):
    """A layer as a host holds it."""

    info: LayerInfo
    placement: np.ndarray


@dataclass(frozen=True)
class Devices:
    """What a stepper needs of its host's runtime."""

    rank: int
    role: HostRole
    start: Callable[[Step, Shards], Collect]
    quick_seconds: float = 0  # A step that takes less is run in the event loop. 0 if steps wait for other hosts.


@dataclass(eq=False, slots=True)
class _Running:
    header: Header
    pieces: list[Piece]
    resident: Resident
    started: float
    results: dict[int, ShardResult] | None = None


class Stepper:
    """An ingress's `Outlet`, and a sequencer's `Steps`."""

    ready = True

    def __init__(
        self, devices: Devices, layers: Mapping[int, Resident], meters: Meters, tally: Tally, merge: bool
    ) -> None:
        self.queue = FairQueue(devices.rank, len(devices.role.answers), merge)
        self.backlog, self.layers = self.queue.backlog, dict(layers)
        self.prepared: tuple[int, Resident] | None = None  # for the step that first names this version; any thread
        self.finished_version = -1
        self.steps, self.step_seconds = 0, 0.0  # for clients, since this host started
        self.on_arrival: Callable[[], object] = list
        self.on_finish: Callable[[], object] = list
        self.on_swap: Callable[[], object] = list
        self.on_failure: Callable[[BaseException], object] = repr
        self._devices, self._meters, self._tally = devices, meters, tally
        self._version, self._finished_at = 0, 0.0
        self._running: deque[_Running] = deque()
        self._seconds: dict[int, float] = {}  # by bucket: of its last step
        self._loop = asyncio.get_running_loop()
        self._work: queue.SimpleQueue[tuple[_Running, Step, Shards] | None] = queue.SimpleQueue()
        self._starting = threading.Lock()
        for _ in range(2):  # One starts the next step while the other waits for the last one's answers.
            threading.Thread(target=self._compute, name="moe-steps", daemon=True).start()

    @property
    def in_flight(self) -> int:
        return len(self._running)

    def oldest(self) -> tuple[int, float]:
        """The number of the oldest step in flight, and for how long it has run."""
        if not self._running:
            return 0, 0
        return self._running[0].header.number, time.monotonic() - max(self._running[0].started, self._finished_at)

    def add(self, job: Job) -> None:
        self.queue.add(job)
        self.on_arrival()

    def withdraw(self, job: Job) -> None:
        self.queue.withdraw(job)
        self.on_arrival()

    def run(self, header: Header) -> None:
        number, kind, bucket, version, rank = header
        if version > self._version:
            self._swap(version)
        role, resident = self._devices.role, self.layers[kind.layer]
        room = 0 if kind.alone and rank != self._devices.rank else bucket // role.shards * len(role.answers)
        pieces = self.queue.take(kind, room, number)
        for entry, _, _ in pieces if kind.alone else ():
            if entry.job.on_step:
                entry.job.on_step(True)
        self._running.append(running := _Running(header, pieces, resident, time.monotonic()))
        step, shards = Step(kind.layer, kind.source, bucket, version), self._shards(running)
        if len(self._running) > 1 or self._seconds.get(bucket, math.inf) >= self._devices.quick_seconds:
            return self._work.put((running, step, shards))
        try:
            results = self._devices.start(step, shards)()
        except Exception as error:
            self.on_failure(error)
        else:
            self._finish(running, results)

    def close(self) -> None:
        for _ in range(2):
            self._work.put(None)

    def _swap(self, version: int) -> None:
        """No answer mixes two sets of weights: a job that is partly done begins again."""
        assert self.prepared and self.prepared[0] == version
        self._version, new = version, self.prepared[1]
        layer, digest = new.info.layer, new.info.weights_digest
        old, self.layers[layer] = self.layers[layer], new
        self.on_swap()
        for job in list(self.queue.entries) if digest != old.info.weights_digest else ():
            if job.call.layer != layer or (entry := self.queue.entries.get(job)) is None:
                continue
            if job.envelope.digest:
                job.finish(job, WeightsChangedError.of(layer, job.envelope.digest, digest))
            elif entry.left < job.call.tokens:
                self.queue.withdraw(job)
                self.queue.add(job)

    def _shards(self, running: _Running) -> Shards:
        """The rows, dealt evenly to the shards that this host answers for. Its other shards get theirs in the step."""
        role, pieces = self._devices.role, running.pieces
        if not pieces:
            layout = row_layout(running.resident.info, running.header.kind.source)
            return dict.fromkeys(role.needs, tuple(np.zeros((0, width), dtype) for width, dtype in layout))
        columns = [[array[start:stop] for array in entry.job.call.arrays] for entry, start, stop in pieces]
        arrays = columns[0] if len(columns) == 1 else [np.concatenate(column) for column in zip(*columns, strict=True)]
        if len(role.needs) == 1:
            return {role.needs[0]: arrays}
        size = -(-len(arrays[0]) // len(role.answers))
        rows = {shard: slice(index * size, (index + 1) * size) for index, shard in enumerate(role.answers)}
        return {shard: [array[rows.get(shard, slice(0))] for array in arrays] for shard in role.needs}

    def _compute(self) -> None:
        while self._compute_one():
            pass

    def _compute_one(self) -> bool:
        try:
            with self._starting:  # Steps must start in order.
                if (work := self._work.get()) is None:
                    return False
                collect = self._devices.start(*work[1:])
            tell: Callable[[], object] = partial(self._finish, work[0], collect())
        except Exception as error:
            tell = partial(self.on_failure, error)
        try:
            self._loop.call_soon_threadsafe(tell)
        except RuntimeError:  # The station has stopped.
            return False
        return True

    def _finish(self, running: _Running, results: dict[int, ShardResult]) -> None:
        running.results = results
        while self._running and (results := self._running[0].results) is not None:  # type: ignore[assignment]
            running, now = self._running.popleft(), time.monotonic()
            seconds, self._finished_at = now - max(running.started, self._finished_at), now
            self.finished_version = running.header.version
            tokens = self._deliver(running, results, now) if running.pieces else 0
            if running.header.rank != NOBODY:
                self._count(running.header, tokens, seconds)
            self.on_finish()

    def _deliver(self, running: _Running, results: dict[int, ShardResult], now: float) -> int:
        ys = [results[shard].y for shard in self._devices.role.answers]
        y, end = ys[0] if len(ys) == 1 else np.concatenate(ys), 0
        info, placement = running.resident
        for entry, start, stop in running.pieces:
            job, end = entry.job, end + stop - start
            entry.parts.append(y[end - (stop - start) : end])
            entry.compute_seconds += now - running.started
            if start == 0:
                entry.queue_seconds = running.started - job.arrived
            if stop == job.call.tokens:
                whole = entry.parts[0] if start == 0 else np.concatenate(entry.parts)
                job.finish(job, Reply(whole, entry.queue_seconds, entry.compute_seconds, info.weights_digest))
            elif job.on_step:
                job.on_step(False)
        self._tally.add(info.layer, placement, results)
        return end

    def _count(self, header: Header, tokens: int, seconds: float) -> None:
        role, meters = self._devices.role, self._meters
        self.steps, self.step_seconds, self._seconds[header.bucket] = (
            self.steps + 1,
            self.step_seconds + seconds,
            seconds,
        )
        meters.tokens += tokens
        meters.padding_tokens += header.bucket // role.shards * len(role.answers) - tokens
        if self._devices.rank == 0:
            meters.steps += 1
            meters.step_seconds.add(seconds)
            if seconds > SLOW_SECONDS:
                event = pb.Slow(kind="step", id=header.number, seconds=seconds, compute_seconds=seconds)
                event.layer, event.tokens, event.bucket = header.kind.layer, tokens, header.bucket
                meters.note_slow(event)

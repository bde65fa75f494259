"""A host's loop: receive, schedule, gather, run, reply. It handles descriptors of rows, and never their bytes.

    connection threads          the engine thread            helpers
    read a request ───────────▶ gather ─▶ launch ──────────▶ one for each shard copies its rows
    write its reply ◀─────────────────────────────────────── the collector waits for the answers

Whichever thread changes what waits also schedules, under one lock, so a request wakes the engine only to start a step.
One thread launches, since XLA keeps the order of launches only within a thread. The collector frees it to launch a
second step behind a long one. Each change of thread costs as much as a small step, so a quick one is collected by the
thread that launched it; and on a lone device, that is the thread that read the request.
"""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from moe_cluster.balancing.tally import Tally
from moe_cluster.monitoring.meters import Meters
from moe_cluster.serving.host.batch import Batch, Resident
from moe_cluster.serving.host.queue import FairQueue
from moe_cluster.serving.host.tree import NOBODY, Header, Sequencer
from moe_cluster.serving.jobs import Job
from moe_cluster.wire.steps import Collect, HostRole, ShardResult, Shards, Step

_QUICK_SECONDS = 0.01
_QUICK_VALUES = 1 << 18  # in this host's rows. With more, replying takes long enough to be worth another thread.


@dataclass(frozen=True)
class Devices:
    """What an engine needs of its host's runtime."""

    rank: int
    role: HostRole
    start: Callable[[Step, Shards], Collect]
    lone: bool = False  # The mesh is one device, so any thread may launch.


class Engine:
    """An ingress's `Executor`. It calls `on_version` once a step has run with moved experts, and stops on a failure."""

    ready = True

    def __init__(
        self,
        devices: Devices,
        sequencer: Sequencer,
        layers: Mapping[int, Resident],
        meters: Meters,
        tally: Tally,
        on_version: Callable[[], object],
        on_failure: Callable[[Exception], object],
    ) -> None:
        self.lock = threading.Lock()  # It guards the queue, the sequencer, the tally and the steps in flight.
        self.layers = dict(layers)
        self.prepared: dict[int, tuple[int, np.ndarray]] = {}  # a layer and its placement, by the version that has them
        self.finished_version = -1
        self.steps = 0  # for clients, since this host started
        self.step_seconds = 0.0
        self._devices = devices
        self._sequencer = sequencer
        self._queue: FairQueue = sequencer.queue
        self._meters = meters
        self._tally = tally
        self._on_version = on_version
        self._on_failure = on_failure
        self._in_flight: deque[Batch] = deque()
        self._unlaunched: deque[Batch] = deque()  # the newest of those
        self._launching = False  # A thread is at it.
        self._closed = False
        self._finished_at = 0.0
        self._last_seconds: dict[int, float] = {}  # by bucket
        self._wakes_at = math.inf
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._to_collect: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    def start(self) -> None:
        threading.Thread(target=self._run, name="moe-engine", daemon=True).start()
        threading.Thread(target=self._run_collector, name="moe-collector", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._wake_ups.put(None)
        self._to_collect.put(None)

    def add(self, job: Job, more: bool = False) -> None:
        with self.lock:
            matters_now = not job.done and self._sequencer.add(job)
            if self._in_flight and not matters_now:  # The end of a step schedules anyway.
                return None
            if more:
                return self._wake_ups.put(None)
            due = self._schedule()
            batch = self._claim() if self._devices.lone and self._has_quick_step() else None
            self._wake_if_due(due)
        if batch:
            self._launch(batch)
        return None

    def withdraw(self, job: Job) -> None:
        self.change(lambda: self._queue.withdraw(job))

    def change(self, change: Callable[[], object]) -> None:
        """Makes a change to the queue or the sequencer, and whatever steps follow from it."""
        with self.lock:
            change()
            self._wake_if_due(self._schedule())

    def oldest(self) -> tuple[int, float]:
        """Under the lock: the number of the oldest step in flight, and for how long it has run."""
        if not self._in_flight:
            return 0, 0
        batch = self._in_flight[0]
        return batch.header.number, time.monotonic() - max(batch.started, self._finished_at)

    def _run(self) -> None:
        try:
            while not self._closed:
                with self.lock:
                    self._wakes_at = self._schedule()
                    batch = self._claim()
                if batch:
                    self._launch(batch)
                else:
                    self._sleep()
        except Exception as error:
            self._fail(error)

    def _schedule(self) -> float:
        """Takes the rows for every step that is due. Returns when to look again, if nothing changes until then."""
        while True:
            now = time.monotonic()
            header = self._sequencer.advance(len(self._in_flight), now)
            if not isinstance(header, Header):
                return header
            if header.version in self.prepared:
                layer, placement = self.prepared.pop(header.version)
                self.layers[layer] = self.layers[layer]._replace(placement=placement)
            role, kind = self._devices.role, header.kind
            is_anothers = kind.alone and header.rank != self._devices.rank
            pieces = self._queue.take(kind, 0 if is_anothers else role.room(header.bucket), header.number)
            batch = Batch.of(header, self.layers[kind.layer], pieces, role.answers, now)
            self._in_flight.append(batch)
            self._unlaunched.append(batch)

    def _launch(self, batch: Batch) -> None:
        try:
            if batch.header.kind.alone and batch.pieces and (on_step := batch.pieces[0].entry.job.on_step):
                on_step(True)
            collect = self._devices.start(batch.step, batch.shards())
        except Exception as error:
            return self._fail(error)
        if self._is_quick(batch):
            self._reply(batch, collect, is_quick=True)
        else:
            self._to_collect.put(lambda: self._reply(batch, collect, is_quick=False))
        with self.lock:
            self._launching = self._closed
            self._wake_if_due(math.inf)
        return None

    def _reply(self, batch: Batch, collect: Collect, is_quick: bool) -> None:
        """A long step makes way for the next before it replies. A quick one's callers are better answered first."""
        try:
            results = collect()
            with self.lock:
                outcomes = batch.hand_out(results, time.monotonic())
                self._count(batch, results)
            if not is_quick:
                self.change(self._retire)
            for job, outcome in outcomes:
                job.finish(job, outcome)
            if is_quick:
                self.change(self._retire)
            if batch.header.version > self.finished_version:
                self.finished_version = batch.header.version
                self._on_version()
        except Exception as error:
            self._fail(error)

    def _retire(self) -> None:
        self._in_flight.popleft()
        self._sequencer.finished(time.monotonic())

    def _count(self, batch: Batch, results: Mapping[int, ShardResult]) -> None:
        now = time.monotonic()
        seconds = now - max(batch.started, self._finished_at)
        self._finished_at = now
        number, kind, bucket, _, rank = batch.header
        if rank == NOBODY:
            return
        self.steps += 1
        self.step_seconds += seconds
        self._last_seconds[bucket] = seconds
        self._tally.add(kind.layer, batch.resident.placement, results)
        self._meters.filled(batch.tokens, self._devices.role.room(bucket))
        if self._devices.rank == 0:
            self._meters.stepped(number, kind.layer, batch.tokens, bucket, seconds)

    def _claim(self) -> Batch | None:
        """The next step to launch, unless another thread is launching."""
        if self._launching or not self._unlaunched:
            return None
        self._launching = True
        return self._unlaunched.popleft()

    def _has_quick_step(self) -> bool:
        return bool(self._unlaunched) and self._is_quick(self._unlaunched[0])

    def _is_quick(self, batch: Batch) -> bool:
        """A full step never is, since another may follow it at once."""
        bucket = batch.header.bucket
        is_short = self._last_seconds.get(bucket, math.inf) < _QUICK_SECONDS
        is_small = self._devices.lone or batch.tokens * batch.resident.info.hidden <= _QUICK_VALUES
        return is_short and is_small and bucket < self._sequencer.buckets[-1] and batch is self._in_flight[0]

    def _wake_if_due(self, due: float) -> None:
        if due < self._wakes_at or (self._unlaunched and not self._launching):
            self._wakes_at = min(due, self._wakes_at)
            self._wake_ups.put(None)

    def _sleep(self) -> None:
        seconds = min(self._wakes_at - time.monotonic(), 3600)
        try:
            self._wake_ups.get(timeout=max(0, seconds))
            while not self._wake_ups.empty():
                self._wake_ups.get()
        except queue.Empty:
            pass

    def _run_collector(self) -> None:
        while reply := self._to_collect.get():
            reply()
            del reply  # It holds the step's rows.

    def _fail(self, error: Exception) -> None:
        self._launching = True  # for good
        self.close()
        self._on_failure(error)

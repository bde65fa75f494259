"""An ingress's running counts. They cost an addition each; whoever exports them reads `status`."""

import bisect
import threading
import time
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from typing import Any

from moe_cluster.monitoring.slowness import SLOW_SECONDS, slowest
from moe_cluster.wire import moe_pb2 as pb

_BOUNDS = (*(mantissa * 10.0**power for power in range(-4, 2) for mantissa in (1, 2.5, 5)), 100.0)


@dataclass
class Histogram:
    bounds: tuple[float, ...] = tuple(round(bound, 6) for bound in _BOUNDS)
    counts: list[int] = field(default_factory=lambda: [0] * (len(_BOUNDS) + 1))
    sum: float = 0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, seconds)] += 1
        self.sum += seconds


@dataclass
class Meters:
    requests: int = 0
    steps: int = 0
    tokens: int = 0
    padding_tokens: int = 0
    rerun_steps: int = 0
    relayed_tokens: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)  # by status code, so no client can add a label
    queue_seconds: Histogram = field(default_factory=Histogram)
    step_seconds: Histogram = field(default_factory=Histogram)
    total_seconds: Histogram = field(default_factory=Histogram)

    def __post_init__(self) -> None:
        self._slow: list[pb.Slow] = []  # since they were last taken
        self._lock = threading.Lock()

    def accepted(self) -> None:
        with self._lock:
            self.requests += 1

    def refused(self, code: str) -> None:
        with self._lock:
            self.outcomes[code] += 1

    def answered(self, queue_seconds: float, total_seconds: float) -> None:
        with self._lock:
            self.outcomes["OK"] += 1
            self.queue_seconds.add(queue_seconds)
            self.total_seconds.add(total_seconds)

    def filled(self, tokens: int, room: int) -> None:
        """On every host, for its own part of a step."""
        with self._lock:
            self.tokens += tokens
            self.padding_tokens += room - tokens

    def stepped(self, number: int, layer: int, tokens: int, bucket: int, seconds: float) -> None:
        """On one host, for the whole step."""
        with self._lock:
            self.steps += 1
            self.step_seconds.add(seconds)
        if seconds > SLOW_SECONDS:
            event = pb.Slow(kind="step", id=number, layer=layer, tokens=tokens, bucket=bucket)
            event.seconds = event.compute_seconds = seconds
            self.note_slow(event)

    def note_slow(self, event: pb.Slow) -> None:
        event.ended_at = time.time()
        with self._lock:
            self._slow = slowest([*self._slow, event])

    def take_slow(self) -> list[pb.Slow]:
        with self._lock:
            slow, self._slow = self._slow, []
        return slow

    def take(self) -> pb.Traffic:
        """On a host: returns the counts, and begins again from zero."""
        with self._lock:
            counted = replace(self)
            vars(self).update(Meters()._counts())
        return counted.status()

    def add(self, traffic: pb.Traffic) -> None:
        """At the front-end: adds what a host has counted."""
        with self._lock:
            self.outcomes.update({outcome.code: outcome.count for outcome in traffic.outcomes})
            for name, ours in self._counts().items():
                theirs = getattr(traffic, name)
                if isinstance(ours, Histogram):
                    ours.counts = [a + b for a, b in zip(ours.counts, theirs.counts, strict=True)]
                    ours.sum += theirs.sum
                elif isinstance(ours, int):
                    setattr(self, name, ours + theirs)

    def status(self) -> pb.Traffic:
        with self._lock:
            counts = self._counts()
            counts |= {name: vars(one) for name, one in counts.items() if isinstance(one, Histogram)}
            counts["outcomes"] = [pb.Outcome(code=code, count=count) for code, count in sorted(self.outcomes.items())]
            return pb.Traffic(**counts)

    def _counts(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

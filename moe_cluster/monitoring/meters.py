"""An ingress's running counts. They cost an addition each; whoever exports them reads `status`."""

import bisect
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from moe_cluster.monitoring.slowness import slowest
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
    slow: list[pb.Slow] = field(default_factory=list)  # since they were last taken

    def note_slow(self, event: pb.Slow) -> None:
        event.ended_at = time.time()
        self.slow = slowest([*self.slow, event])

    def take_slow(self) -> list[pb.Slow]:
        slow, self.slow = self.slow, []
        return slow

    def answered(self, queue_seconds: float, total_seconds: float) -> None:
        self.outcomes["OK"] += 1
        self.queue_seconds.add(queue_seconds)
        self.total_seconds.add(total_seconds)

    def take(self) -> pb.Traffic:
        """On a host: returns the counts, and begins again from zero."""
        traffic = self.status()
        vars(self).update(vars(Meters(slow=self.slow)))
        return traffic

    def add(self, traffic: pb.Traffic) -> None:
        """At the front-end: adds what a host has counted."""
        self.outcomes.update({outcome.code: outcome.count for outcome in traffic.outcomes})
        for name, ours in vars(self).items():
            theirs: Any = getattr(traffic, name, None)
            if isinstance(ours, Histogram):
                ours.counts = [a + b for a, b in zip(ours.counts, theirs.counts, strict=True)]
                ours.sum += theirs.sum
            elif isinstance(ours, int):
                setattr(self, name, ours + theirs)

    def status(self) -> pb.Traffic:
        outcomes = [pb.Outcome(code=code, count=count) for code, count in sorted(self.outcomes.items())]
        fields: dict[str, Any] = {k: vars(v) if isinstance(v, Histogram) else v for k, v in vars(self).items()}
        fields["outcomes"] = outcomes
        del fields["slow"]
        return pb.Traffic(**fields)

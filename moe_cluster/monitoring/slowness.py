"""Keeps the slowest recent steps and requests for `status`, and logs them without flooding the log."""

import asyncio
import logging
import math
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import to_dict
from moe_cluster.wire.moe_pb2_dicts import SlowDict

log = logging.getLogger(__name__)

SLOW_SECONDS = 1.0
KEPT = 8
_RECENT_SECONDS = 900
_LOG_SECONDS = 10  # between two lines
_BEAT_SECONDS = 0.25


def slowest(events: Iterable[pb.Slow]) -> list[pb.Slow]:
    return sorted(events, key=lambda event: -event.seconds)[:KEPT]


class StallClock:
    """Notices when the process stands still. What arrives meanwhile lies unread, where no clock of ours sees it."""

    def __init__(self) -> None:
        self._beat_at, self._last_gap = time.monotonic(), 0.0
        self._beat()

    def missed(self, now: float) -> float:
        """For how long the loop stood still, if that was until just now."""
        gap = now - self._beat_at
        gap = self._last_gap if gap < _BEAT_SECONDS / 5 else gap
        return gap if gap > SLOW_SECONDS else 0

    def _beat(self) -> None:
        now, beat = time.monotonic(), weakref.WeakMethod(self._beat)  # It ends with its owner.
        self._beat_at, self._last_gap = now, now - self._beat_at
        asyncio.get_running_loop().call_later(_BEAT_SECONDS, lambda: (beat() or list)())


@dataclass
class SlowLog:
    _kept: list[pb.Slow] = field(default_factory=list)
    _logged_at: float = -math.inf

    def add(self, events: list[pb.Slow]) -> None:
        """Logs the slowest of them, unless another was logged just before."""
        self._kept = slowest([*self.recent(), *events])
        if (now := time.monotonic()) - self._logged_at >= _LOG_SECONDS:
            self._logged_at = now
            log.warning("slow %s", describe(to_dict(slowest(events)[0])))

    def recent(self) -> list[pb.Slow]:
        return [event for event in self._kept if time.time() - event.ended_at < _RECENT_SECONDS]


def describe(event: SlowDict) -> str:
    """One line. No text in it comes from a client."""
    what = "{kind} {id} at {seen_at}: {seconds:.2f} s, layer {layer}, {tokens:,} tokens".format(**event)
    if event["kind"] == "step":
        spent = "of this host's, in a bucket of {bucket:,}".format(**event)
        return f"{what} {spent}{_late(event)}"
    parts = {
        "unread_seconds": "up to {:.2f} s unread",
        "queue_seconds": "{:.2f} s queued",
        "compute_seconds": "{:.2f} s in steps",
    }
    times = [text.format(seconds) for name, text in parts.items() if (seconds := dict(event)[name])]
    sender = event["client"] and f" from {event['client']}"
    return f"{what} of {event['bytes']:,} bytes{sender}, {', '.join([event['outcome'], *times])}{_late(event)}"


def _late(event: SlowDict) -> str:
    return f"; late: {', '.join(event['late_hosts'])}" if event["late_hosts"] else "; no host was late"

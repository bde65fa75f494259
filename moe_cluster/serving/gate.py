"""Holds a host's calls back during a commit, and remembers the passes that it has seen."""

import threading
import time
from collections import deque

from moe_cluster.serving.jobs import Job
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.hosts_pb2 import HOLD_NEW_PASSES, HOLD_NONE, Hold
from moe_cluster.wire.passes import GAP_SECONDS, Mark

_MOST_ANSWERS = 1 << 15  # which is more than a host gives in a second


class Gate:
    def __init__(self) -> None:
        self._hold: Hold = HOLD_NONE
        self._held: dict[Job, None] = {}
        self._answers: deque[tuple[float, Mark]] = deque(maxlen=_MOST_ANSWERS)
        self._lock = threading.Lock()

    def holds(self, job: Job) -> bool:
        """If it does, `set` returns the job later."""
        if not self._hold:
            return False
        with self._lock:
            passes = not self._hold or (self._hold == HOLD_NEW_PASSES and job.envelope.mark.continues)
            if not passes:
                self._held[job] = None
            return not passes

    def set(self, hold: Hold) -> list[Job]:
        """Returns the jobs that may now go on."""
        with self._lock:
            self._hold = hold
            released = [] if hold else list(self._held)
            if released:
                self._held.clear()
            return released

    def leave(self, job: Job) -> None:
        """The job has its outcome."""
        if not job.done and (not self._hold or self._held.pop(job, True)):
            self._answers.append((time.monotonic(), job.envelope.mark))

    def passes(self, unanswered: list[Job]) -> pb.Passes:
        seen = pb.Passes(busy=any(job not in self._held for job in unanswered))
        since = time.monotonic() - GAP_SECONDS
        marks = list[Mark]()
        for answered_at, mark in reversed(self._answers.copy()):
            if answered_at < since:
                break
            marks.append(mark)
        seen.ended.extend({mark.id for mark in marks if mark.ends})
        seen.open.extend({mark.id for mark in marks if mark.id}.difference(seen.ended))
        return seen

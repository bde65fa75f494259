"""Logs the requests that are refused, without letting a client flood the log."""

import logging
import math
import threading
import time
from collections import Counter

from moe_cluster.errors import CancelledError, DeadlineExceededError, Error

log = logging.getLogger(__name__)

_LOG_SECONDS = 10  # between two lines for one status, so that a flood of one kind hides no other


class RefusalLog:
    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}  # by status code
        self._unlogged: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, error: Error, client: str) -> None:
        """From any thread. A request that its client gave up was not refused."""
        if isinstance(error, CancelledError | DeadlineExceededError):
            return
        now = time.monotonic()
        with self._lock:
            if now - self._logged_at.get(error.code, -math.inf) < _LOG_SECONDS:
                self._unlogged[error.code] += 1
                return
            self._logged_at[error.code] = now
            others = self._unlogged.pop(error.code, 0)
        since = f" (and {others:,} more since the last such line)" if others else ""
        log.warning("refused a request from %s with %s%s: %.400r", client, error.code, since, str(error))

"""A call's deadline, and the pauses between its tries."""

import logging
import random
import time
from collections.abc import Callable

from moe_cluster.errors import DeadlineExceededError, Error

log = logging.getLogger(__name__)

_FOR_EVER = 365 * 86400.0  # gRPC wants a finite time.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_WARN_AT = 6  # pauses in a row, which is two or three seconds


class Meanwhile:
    """The caller's own work, for when its rows are away. It runs once, and its failure is not taken for the call's."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = [work]
        self._error: Exception | None = None

    def run(self) -> None:
        try:
            if self._work:
                self._work.pop()()
        except Exception as error:
            self._error = error

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error


class Attempts:
    __slots__ = ("_addresses", "_timeout", "deadline", "failures", "losses", "meanwhile", "retries", "turn")

    def __init__(self, timeout: float | None, addresses: int, retries: bool) -> None:
        self._timeout = _FOR_EVER if timeout is None else min(timeout, _FOR_EVER)
        self.deadline = time.monotonic() + self._timeout
        self._addresses, self.retries = addresses, retries
        self.failures = 0  # in a row
        self.losses = 0  # of the hosts that its rows were sent straight to
        self.turn: int | None = None  # It picks the address and the replica, and is taken once.
        self.meanwhile: Meanwhile | None = None

    def left(self) -> float:
        if not (seconds := self.deadline - time.monotonic()) > 0:
            raise self.error()
        return seconds

    def error(self) -> DeadlineExceededError:
        return DeadlineExceededError(f"no answer within {self._timeout:g} s")

    @property
    def looking_round(self) -> bool:
        """A request looks round for a server that is ready, and only then waits at one."""
        return self.retries and self.failures <= self._addresses

    def pause_after(self, error: Error) -> float:
        """Counts the failure, and returns the seconds until the next try. Raises `error` if there is to be none."""
        self.failures += 1
        pauses = self.failures - self._addresses  # Each address is first tried at once.
        pause = random.uniform(0.5, 1) * min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(pauses, 10)) * (pauses > 0)
        # A try that the deadline cuts short would hide the cause behind `DeadlineExceededError`.
        time_to_try = _FIRST_PAUSE + min(pause, 0.25)
        if not self.retries or time.monotonic() + pause + time_to_try >= self.deadline:
            raise error
        if pauses == _WARN_AT:
            log.warning("%s; trying until the call's %g s are up", error, self._timeout)
        return pause

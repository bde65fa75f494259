"""The event loop on which every blocking client of a process has its core, and the ways to wait for it.

A calling thread takes no lock that this loop needs. So a Ctrl-C, wherever it lands, cannot stop later calls.
"""

import asyncio
import logging
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from moe_cluster.client.attempts import Attempts
from moe_cluster.errors import ConfigError
from moe_cluster.wire.passes import PassCall

log = logging.getLogger(__name__)

T = TypeVar("T")

_GRACE_SECONDS = 1.0  # past a deadline, for the loop to say what became of the call


class Background:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.callbacks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()  # of futures; they may block
        self.thread = threading.Thread(target=self.loop.run_forever, name="moe-cluster-client", daemon=True)
        self._tasks: set[asyncio.Task[Any]] = set()
        self.thread.start()
        threading.Thread(target=self._call_back, name="moe-cluster-callbacks", daemon=True).start()

    def start(
        self, work: Callable[[], Awaitable[T]], finish: Callable[[T | Exception], object]
    ) -> Callable[[], object]:
        """`finish` gets the result or the error, in the loop. Returns what cancels the work, from any thread."""
        started: list[asyncio.Task[None]] = []

        async def run() -> None:
            try:
                outcome: T | Exception = await work()
            except Exception as error:
                outcome = error
            finish(outcome)

        def start() -> None:
            started.append(task := self.loop.create_task(run()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(started.remove)

        self.loop.call_soon_threadsafe(start)
        return lambda: self.loop.call_soon_threadsafe(lambda: [task.cancel() for task in started])

    def run(self, work: Callable[[], Awaitable[T]], attempts: Attempts) -> T:
        """Blocks until the work is done."""
        if threading.current_thread() is self.thread:
            raise ConfigError("`on_reply` and `on_progress` must not make blocking calls on a client")
        outcomes: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()
        cancel = self.start(work, outcomes.put)
        try:
            if attempts.meanwhile:
                attempts.meanwhile.run()
            outcome = outcomes.get(timeout=max(0, attempts.deadline - time.monotonic()) + _GRACE_SECONDS)
        except BaseException as error:
            cancel()
            raise attempts.error() if isinstance(error, queue.Empty) else error from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _call_back(self) -> None:
        while True:
            try:
                self.callbacks.get()()
            except Exception:
                log.exception("a future's callback failed")


class Submission(Future[Any]):
    """The future of a call that runs in the background."""

    def __init__(self, background: Background, work: Callable[[], Awaitable[Any]], place: PassCall) -> None:
        super().__init__()
        self._place = place
        self._background = background
        self._cancel = background.start(work, self._settle)

    def result(self, timeout: float | None = None) -> Any:
        answer = super().result(timeout)
        self._place.taken = True
        return answer

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._cancel()
        return cancelled

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        def call(future: Future[Any]) -> None:
            if threading.current_thread() is self._background.thread:
                self._background.callbacks.put(lambda: fn(future))
            else:
                fn(future)

        super().add_done_callback(call)

    def _settle(self, outcome: Any, pause: float = 1e-4) -> None:
        """Never waits for the future's lock: an interrupted `result` may have left it held for good."""
        if not self._condition.acquire(blocking=False):
            if pause < 60:
                self._background.loop.call_later(pause, self._settle, outcome, 1.5 * pause)
            return
        try:
            with suppress(InvalidStateError):  # It was cancelled.
                self.set_exception(outcome) if isinstance(outcome, Exception) else self.set_result(outcome)
        finally:
            self._condition.release()


# By process id. A child keeps its parent's entry: freeing it would disturb sockets that the two share.
_BY_PROCESS: dict[int, Background] = {}


def background() -> Background:
    if (found := _BY_PROCESS.get(pid := os.getpid())) is None:
        made = Background()
        if (found := _BY_PROCESS.setdefault(pid, made)) is not made:  # Another thread was quicker.
            made.loop.call_soon_threadsafe(made.loop.stop)
    return found

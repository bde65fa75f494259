"""Threads that are started when there is work, and end when there has been none for a while."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

from moe_cluster.errors import one_line

log = logging.getLogger(__name__)

_IDLE_SECONDS = 30.0


class Workers:
    """Unlike a `ThreadPoolExecutor`, it makes no future for each task, and never holds up the process's exit."""

    def __init__(self, name: str, most: int) -> None:
        self.busy = 0  # tasks that are running or waiting
        self._name = name
        self._most = most
        self._threads = 0
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()

    def submit(self, task: Callable[[], object]) -> None:
        with self._lock:
            self.busy += 1
            grows = self._threads < min(self.busy, self._most)
            self._threads += grows
        self._tasks.put(task)
        if not grows:
            return
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        except RuntimeError:
            with self._lock:
                self._threads -= 1
                if not self._threads:
                    raise
                self._most = self._threads
            log.warning("this process is out of threads, so %s goes on with %d", self._name, self._most)

    def run_all(self, tasks: Sequence[Callable[[], object]]) -> None:
        """Runs them side by side, and waits for all."""
        errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def run(task: Callable[[], object]) -> None:
            try:
                task()
            except Exception as error:
                errors.put(error)
            else:
                errors.put(None)

        for task in tasks:
            self.submit(partial(run, task))
        if error := next(filter(None, [errors.get() for _ in tasks]), None):
            raise error

    def _work(self) -> None:
        while True:
            try:
                self._tasks.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._threads > self.busy:
                        self._threads -= 1
                        return
                continue
            except Exception as error:
                log.exception("a task of %s failed: %s", self._name, one_line(error))
            with self._lock:
                self.busy -= 1

"""The listening end of a connection. Its bytes move on threads of their own, so that many cores can carry them.

While a connection is in use, one thread reads it and another writes its large frames. One that is idle, or whose peer
is slow, is parked in an event loop, where it has neither a thread nor a buffer.
"""

import asyncio
import os
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_cluster.transport.buffers import BufferPool
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.transport.frames import SMALL, Connection, frame
from moe_cluster.transport.streams import WRITE_SECONDS, PlainStream, TlsStream
from moe_cluster.transport.workers import Workers

_MOST_WAITING = 512  # threads that may wait for their peers. With more at work, a connection is parked at once.
_IDLE_READS = 8  # in a row that bring nothing, after which a connection is parked
_MOST_UNSENT = 4096  # frames. Past this, a peer that reads none is not read either.
_PAUSE_SECONDS = 0.05  # until such a peer is looked at again
_MOST_RUNS = 512  # in one system call

_workers = Workers("moe-connection", _MOST_WAITING + 64)


@dataclass(slots=True)
class _Unsent:
    runs: list[Any]
    sent: Callable[[], object] | None
    borrowed_at: float | None  # since when its runs have been views of the sender's memory; None once they are copies

    def copy(self) -> None:
        """A view keeps a whole step's answer alive, which only a peer that reads promptly may do."""
        if self.borrowed_at is not None:
            self.runs = _copied(self.runs)
            self.borrowed_at = None


class ThreadedConnection(Connection):
    """Any thread may send on it or close it. Its receiver is called by one thread at a time."""

    def __init__(
        self,
        connected: socket.socket,
        loop: asyncio.AbstractEventLoop,
        buffers: BufferPool,
        on_end: Callable[["ThreadedConnection"], object] | None = None,
    ) -> None:
        """Set `receiver`, and then call `start`."""
        super().__init__(buffers.take)
        self._socket = connected
        self.peer = "a closed connection"
        with suppress(OSError):
            self.peer = Endpoint(*connected.getpeername()[:2]).address
        self._stream = TlsStream(connected) if isinstance(connected, ssl.SSLSocket) else PlainStream(connected)
        self._loop = loop
        self._on_end = on_end
        self._unsent: deque[_Unsent] = deque()  # While it has any, one thread is the writer.
        self._reading = True  # until the receiver has been told of the end
        self._lock = threading.Lock()

    def start(self) -> None:
        self._park(self._loop.add_reader, self._loop.remove_reader, self._read)

    def send(self, type: int, id: int, parts: Sequence[Any] = (), sent: Callable[[], object] | None = None) -> None:
        """Never waits. `sent` is called once the frame has left, or the connection has closed."""
        runs = frame(type, id, parts)
        is_small = len(runs) == 1
        borrowed_at = None if is_small else time.monotonic()
        if borrowed_at and self._blocked_since is not None:
            runs, borrowed_at = _copied(runs), None
        with self._lock:
            if is_small and not self._unsent and not self.closed:
                with suppress(OSError):  # The writer meets it again.
                    _drop(runs, self._stream.write(runs, wait=False))
            if runs:
                self._unsent.append(_Unsent(runs, sent, borrowed_at))
                if len(self._unsent) == 1:
                    _workers.submit(self._write)
                return
        if sent:
            sent()

    def close(self) -> None:
        """The reader and the writer then find the socket ended, and clear up."""
        with self._lock, suppress(OSError):
            self.closed = True
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # not TLS's own, which is for one thread

    def close_after(self, seconds: float) -> None:
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, self.close)

    def _read(self) -> None:
        then = self._end
        try:
            with suppress(OSError):
                then = self._read_while_in_use()
        finally:
            then()

    def _pause(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.call_later, _PAUSE_SECONDS, _workers.submit, self._read)

    def _read_while_in_use(self) -> Callable[[], None]:
        """Returns what to do next."""
        scratch = memoryview(bytearray(SMALL))
        idle_reads = 0
        while not self.closed:
            wait = _workers.busy <= _MOST_WAITING
            if idle_reads >= (_IDLE_READS if wait else 1):
                return self.start
            if len(self._unsent) > _MOST_UNSENT:
                return self._pause
            try:
                count = self._stream.read(self.missing or scratch, wait, whole=self.missing is not None)
            except BlockingIOError:
                idle_reads += 1
                continue
            if not count:
                break
            idle_reads = 0
            self.advance(scratch, count)
        return self._end

    def _end(self) -> None:
        self.close()
        self.missing = self._arriving = None
        self.receiver.ended()
        with self._lock:
            self._reading = False
            self._close_if_unused()
        if self._on_end:
            self._on_end(self)

    def _write(self) -> None:
        """Writes frames until none is left, or the peer has stopped reading."""
        is_last = False
        while not is_last:
            unsent = self._unsent[0]
            try:
                while unsent.runs and not self.closed:
                    if unsent.borrowed_at and time.monotonic() - unsent.borrowed_at > WRITE_SECONDS:
                        self._copy_unsent()
                    _drop(unsent.runs, self._stream.write(unsent.runs[:_MOST_RUNS], _workers.busy <= _MOST_WAITING))
                    self._blocked_since = None
            except BlockingIOError:
                self._copy_unsent()
                self._blocked_since = self._blocked_since or time.monotonic()
                self._park(self._loop.add_writer, self._loop.remove_writer, self._write)
                return
            except OSError:
                self.close()
            with self._lock:
                self._unsent.popleft()
                is_last = not self._unsent
                self._close_if_unused()
            if unsent.sent:
                unsent.sent()

    def _copy_unsent(self) -> None:
        with self._lock:
            waiting = list(self._unsent)
        for unsent in waiting:
            unsent.copy()

    def _close_if_unused(self) -> None:
        """Only then may the descriptor be given to another connection."""
        if not self._reading and not self._unsent:
            self._socket.close()

    def _park(self, add: Callable[..., object], remove: Callable[..., object], resume: Callable[[], None]) -> None:
        descriptor = self._socket.fileno()

        def ready() -> None:
            remove(descriptor)
            _workers.submit(resume)

        def watch() -> None:
            add(descriptor, ready)
            os.set_blocking(descriptor, self._socket.getblocking())  # uvloop makes whatever it watches non-blocking.

        with suppress(RuntimeError):  # The loop has closed, so the process is ending.
            self._loop.call_soon_threadsafe(watch)


def _drop(runs: list[Any], count: int) -> None:
    """Forgets the bytes that have been written."""
    while runs and count >= len(runs[0]):
        count -= len(runs.pop(0))
    if count:
        runs[0] = memoryview(runs[0])[count:]


def _copied(runs: list[Any]) -> list[Any]:
    return [np.frombuffer(run, np.uint8).copy().data for run in runs]  # NumPy copies without the GIL.

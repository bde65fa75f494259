"""Frames on a TCP or TLS connection, in an event loop. A frame is its size, its type, an id, and then its payload."""

import asyncio
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

PREFIX = struct.Struct("<IIQ")  # the payload's size, the type, the id
SMALL = 32 << 10  # bytes, up to which copying a frame costs less than another system call

_SLICE = 256 << 10  # bytes that asyncio is given at a time. It copies whatever the socket does not take.
_SLOWEST = 500e3  # bytes a second. A frame that arrives more slowly counts as stalled.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class Receiver(Protocol):
    def admits(self, type: int, id: int, size: int) -> bool:
        """Sees a frame's prefix before any memory is set aside for it. If it returns False, the frame is skipped."""

    def receive(self, type: int, id: int, payload: Any) -> None:
        """Gets an admitted frame. The payload is a writable buffer, and is the receiver's to keep."""

    def ended(self) -> object:
        """The connection has closed."""


class Connection(asyncio.BufferedProtocol):
    def __init__(self, make_receiver: Callable[["Connection"], Receiver]) -> None:
        self.closed = False
        self.most_unsent = 0  # If it is set, the peer is not read while more pieces than this wait to be sent.
        self._buffer = memoryview(bytearray(2 * SMALL))
        self._filled = 0  # of the buffer, or of the large payload if there is one
        self._large: memoryview | None = None
        self._arriving: tuple[int, int, int] | None = None  # the prefix of a frame that was admitted
        self._arriving_since = 0.0
        self._to_skip = 0
        self._unsent: deque[Any] = deque()  # runs of bytes, and callbacks to make once those before them have gone
        self._blocked_since: float | None = None
        self._make_receiver = make_receiver

    def send(self, type: int, id: int, parts: Sequence[Any] = (), sent: Callable[[], object] | None = None) -> None:
        """`parts` are runs of bytes, which must not change until `sent` is called. A closed connection calls it too."""
        size = sum(map(len, parts))
        if not self.closed and (size > SMALL or self._blocked_since is not None):
            self._unsent += (
                PREFIX.pack(size, type, id),
                *[memoryview(part) for part in parts],
                *([sent] if sent else []),
            )
            return self._flush()
        if not self.closed:
            self._transport.write(b"".join([PREFIX.pack(size, type, id), *parts]))
        if sent:
            sent()

    def stalled_seconds(self, now: float) -> float:
        """For how long the peer has neither read what waits for it nor finished the frame that it began."""
        reading = 0 if self._blocked_since is None else now - self._blocked_since
        return max(reading, now - self._arriving_since - self._filled / _SLOWEST if self._arriving else 0)

    def close(self, flush: bool = False) -> None:
        """The receiver hears of it before this returns. With `flush`, what asyncio already holds is still sent."""
        if not self.closed:
            self._transport.close() if flush else self._transport.abort()
            self.connection_lost(None)

    # asyncio calls the methods below.

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        with suppress(OSError):  # The peer may have gone already.
            tune(transport.get_extra_info("socket"))
        self.receiver = self._make_receiver(self)

    def connection_lost(self, _: Exception | None) -> None:
        if self.closed:
            return
        self.closed, self._large = True, None
        while self._unsent:
            if callable(piece := self._unsent.popleft()):
                piece()
        self.receiver.ended()

    def pause_writing(self) -> None:
        self._blocked_since = time.monotonic()

    def resume_writing(self) -> None:
        self._blocked_since = None
        self._flush()

    def get_buffer(self, _: int) -> memoryview:
        return (self._buffer if self._large is None else self._large)[self._filled :]

    def buffer_updated(self, count: int) -> None:
        self._filled += count
        if self._large is None:
            self._read_frames()
        elif self._filled == len(self._large) and self._arriving:
            (_, type, id), payload = self._arriving, self._large
            self._arriving, self._large, self._filled = None, None, 0
            self.receiver.receive(type, id, payload)

    def _read_frames(self) -> None:
        buffer, start, end = self._buffer, 0, self._filled
        while not self.closed:
            if self._to_skip:
                skipped = min(self._to_skip, end - start)
                start, self._to_skip = start + skipped, self._to_skip - skipped
            if self._arriving is None:
                if end - start < PREFIX.size:
                    break
                size, type, id = PREFIX.unpack_from(buffer, start)
                start += PREFIX.size
                if not self.receiver.admits(type, id, size):
                    self._to_skip = size
                    continue
                self._arriving, self._arriving_since = (size, type, id), time.monotonic()
            size, type, id = self._arriving
            if start + size > end:
                if size > SMALL:
                    self._large, self._filled = room_for(size), end - start
                    self._large[: end - start] = buffer[start:end]
                    return
                break
            self._arriving, start = None, start + size
            self.receiver.receive(type, id, bytearray(buffer[start - size : start]))
        self._filled = end - start
        if start and self._filled:
            buffer[: self._filled] = buffer[start:end]

    def _flush(self) -> None:
        """Sends what the socket will take."""
        while self._unsent and self._blocked_since is None and not self._transport.is_closing():
            if callable(piece := self._unsent.popleft()):
                piece()
                continue
            if len(piece) > _SLICE:
                self._unsent.appendleft(piece[_SLICE:])
            self._transport.write(piece[:_SLICE])
        if self.most_unsent and not self._transport.is_closing():
            if len(self._unsent) > self.most_unsent:
                self._transport.pause_reading()
            elif not self._transport.is_reading():
                self._transport.resume_reading()


def room_for(size: int) -> memoryview:
    """A buffer that is not zeroed, so that its pages cost nothing until bytes arrive."""
    return np.empty(size, np.uint8).data


def tune(connection: Any) -> None:
    """Small frames leave at once, and a peer that vanishes without a word is noticed within a minute."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # macOS lacks the first.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

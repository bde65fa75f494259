"""Cuts a stream of bytes into frames. A frame is its payload's size, its type, an id, and then the payload."""

import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

PREFIX = struct.Struct("<IIQ")  # the payload's size, the type, the id
SMALL = 32 << 10  # bytes, up to which copying a frame costs less than another system call

_SLOWEST = 500e3  # bytes a second. A frame that arrives more slowly counts as stalled.


class Receiver(Protocol):
    def admits(self, type: int, id: int, size: int) -> bool:
        """Sees a frame's prefix before any memory is set aside for it. If it returns False, the frame is skipped."""

    def receive(self, type: int, id: int, payload: Any) -> None:
        """Gets an admitted frame. The payload is a writable buffer, and is the receiver's to keep."""

    def ended(self) -> None:
        """The connection has closed."""


def unzeroed(size: int) -> memoryview:
    """Its pages cost nothing until bytes arrive."""
    return np.empty(size, np.uint8).data


class Connection(ABC):
    """A shell reads into `missing` if that is set, and else into a scratch buffer. Then it calls `advance`."""

    receiver: Receiver

    def __init__(self, allocate: Callable[[int], memoryview] = unzeroed) -> None:
        self.closed = False
        self.missing: memoryview | None = None  # the rest of a payload that has begun to arrive
        self.has_more = False  # Further bytes came with the frame that is being received.
        self._allocate = allocate
        self._arriving: tuple[int, int, memoryview] | None = None  # that payload, with its type and id
        self._arriving_since = 0.0
        self._blocked_since: float | None = None  # when the peer stopped taking what is sent
        self._partial_prefix = b""
        self._to_skip = 0

    @abstractmethod
    def send(self, type: int, id: int, parts: Sequence[Any] = ()) -> None:
        """`parts` are runs of bytes, which must not change until they have left."""

    @abstractmethod
    def close(self) -> None: ...

    def stalled_seconds(self, now: float) -> float:
        """For how long the peer has neither read what waits for it nor finished the frame that it began."""
        blocked_since, arriving, missing = self._blocked_since, self._arriving, self.missing
        seconds = 0.0 if blocked_since is None else now - blocked_since
        if arriving and missing:
            arrived = len(arriving[2]) - len(missing)
            seconds = max(seconds, now - self._arriving_since - arrived / _SLOWEST)
        return seconds

    def advance(self, scratch: memoryview, count: int) -> None:
        """Gives the receiver the frames that `count` new bytes complete."""
        if self.missing is None:
            self._read_frames(scratch[:count])
        elif count < len(self.missing):
            self.missing = self.missing[count:]
        elif arrived := self._arriving:
            self.missing = self._arriving = None
            self.has_more = False
            self.receiver.receive(*arrived)

    def _read_frames(self, data: memoryview) -> None:
        if self._partial_prefix:
            data = memoryview(self._partial_prefix + data)
        start = self._to_skip
        while start + PREFIX.size <= len(data) and not self.closed:
            size, type, id = PREFIX.unpack_from(data, start)
            begun = data[start + PREFIX.size : start + PREFIX.size + size]
            start += PREFIX.size + size
            if not self.receiver.admits(type, id, size):
                continue
            if len(begun) == size:
                self.has_more = start < len(data)
                self.receiver.receive(type, id, bytearray(begun))
                continue
            payload = self._allocate(size)
            payload[: len(begun)] = begun
            self._arriving_since = time.monotonic()
            self._arriving = type, id, payload
            self.missing = payload[len(begun) :]
            start = len(data)
        self._to_skip = max(0, start - len(data))
        self._partial_prefix = bytes(data[start:])


def frame(type: int, id: int, parts: Sequence[Any]) -> list[Any]:
    """The runs of bytes to write: one, if the frame is small. Otherwise all but the first part stay uncopied."""
    size = sum(map(len, parts))
    prefix = PREFIX.pack(size, type, id)
    if size <= SMALL:
        return [b"".join([prefix, *parts])]
    return [prefix + parts[0], *parts[1:]]

"""A socket, plain or TLS, that one thread may read while another writes.

Both kinds wait only if they are told to, and then not for long. They raise `BlockingIOError` if no byte has moved.
"""

import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Sequence
from typing import Any

READ_SECONDS = 0.25  # A frame's progress shows only when a read returns, and one that shows none counts as stalled.
WRITE_SECONDS = 0.02

_TLS_READ = 4 << 20
_TLS_SLICE = 256 << 10  # bytes that the reader or the writer moves, while the other waits
_DONT_WAIT, _WAIT_ALL = int(socket.MSG_DONTWAIT), int(socket.MSG_WAITALL)


class PlainStream:
    """The kernel does the waiting, so a payload of any size takes one call, without the GIL."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        connected.setblocking(True)
        for option, seconds in ((socket.SO_RCVTIMEO, READ_SECONDS), (socket.SO_SNDTIMEO, WRITE_SECONDS)):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(round(seconds * 1e6), 10**6)))

    def read(self, into: memoryview, wait: bool, whole: bool) -> int:
        """Returns 0 at the end of the stream. With `whole`, it tries to fill the buffer."""
        flags = _WAIT_ALL if whole else 0
        return self._socket.recv_into(into, 0, flags if wait else _DONT_WAIT)

    def write(self, runs: Sequence[Any], wait: bool) -> int:
        return self._socket.sendmsg(runs, (), 0 if wait else _DONT_WAIT)


class TlsStream:
    """OpenSSL takes one thread at a time, so the waiting is done outside it. The first read makes its handshake."""

    def __init__(self, connected: ssl.SSLSocket) -> None:
        self._socket = connected
        self._read: Any = connected.read
        self._lock = threading.Lock()
        connected.setblocking(False)

    def read(self, into: memoryview, wait: bool, whole: bool) -> int:
        filled = 0
        wanted = min(len(into), _TLS_READ) if whole else 1
        until = time.monotonic() + READ_SECONDS
        while filled < wanted:
            try:
                with self._lock:
                    turn_ends = min(wanted, filled + _TLS_SLICE)
                    while filled < turn_ends:  # Each call gives one record, of 16 KiB at most.
                        count = self._read(len(into), into[filled:])
                        if not count:
                            return filled
                        filled += count
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                if not (wait and self._poll(select.POLLIN, until - time.monotonic())):
                    return _moved(filled)
        return filled

    def write(self, runs: Sequence[Any], wait: bool) -> int:
        """After a write that blocked, OpenSSL must be given the same bytes again. The caller's next runs begin so."""
        written = 0
        for whole in runs:
            run = memoryview(whole)
            while run:
                try:
                    with self._lock:
                        count = self._socket.write(run[:_TLS_SLICE])
                except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                    if wait and self._poll(select.POLLOUT, WRITE_SECONDS):
                        continue
                    return _moved(written)
                written += count
                run = run[count:]
        return written

    def _poll(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, event)
        return seconds > 0 and bool(poller.poll(1e3 * seconds))


def _moved(count: int) -> int:
    if not count:
        raise BlockingIOError
    return count

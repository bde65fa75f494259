"""A connection that its caller reads and writes itself, so that a call wakes no other thread."""

import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from moe_cluster.transport.endpoint import Endpoint, tune
from moe_cluster.transport.frames import SMALL, Connection, frame
from moe_cluster.transport.handshake import REFUSED, Handshake, Ticket, as_caller


class BlockingConnection(Connection):
    """For one thread at a time. Each method raises `OSError`, which is `TimeoutError` once `deadline` has passed."""

    def __init__(self, endpoint: Endpoint, ticket: Ticket, deadline: float) -> None:
        """Shakes hands. The caller then sets `receiver`."""
        super().__init__()
        self.deadline = deadline
        self._scratch = memoryview(bytearray(SMALL))
        self.socket = socket.create_connection((endpoint.ip, endpoint.port), self._seconds_left())
        try:
            tune(self.socket)
            if endpoint.tls:
                self.socket = endpoint.tls.wrap_socket(self.socket)
            holders: list[int | None] = []
            self.receiver = Handshake(self, as_caller(self, ticket), holders.append)
            while not holders:
                self.read()
        except BaseException:
            self.socket.close()
            raise

    def send(self, type: int, id: int, parts: Sequence[Any] = ()) -> None:
        for run in frame(type, id, parts):
            self.socket.settimeout(self._seconds_left())
            self.socket.sendall(run)

    def read(self) -> None:
        """Waits for some bytes, and gives the receiver any frames that they complete."""
        self.socket.settimeout(self._seconds_left())
        count = self.socket.recv_into(self.missing or self._scratch)
        self.advance(self._scratch, count)
        if self.closed or not count:
            raise ConnectionResetError(REFUSED if isinstance(self.receiver, Handshake) else "the connection was closed")

    def interrupt(self) -> None:
        """From any thread: makes the one that is using it fail at once."""
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # not TLS's own, which is for one thread

    def close(self) -> None:
        self.closed = True
        self.socket.close()

    def _seconds_left(self) -> float:
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError
        return min(seconds, 2e6)  # The system counts milliseconds in 32 bits.

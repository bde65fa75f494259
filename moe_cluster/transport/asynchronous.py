"""The calling end of a connection, in an event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from moe_cluster.transport.endpoint import Endpoint, tune
from moe_cluster.transport.frames import SMALL, Connection, Receiver, frame
from moe_cluster.transport.handshake import REFUSED, Handshake, Ticket, as_caller

R = TypeVar("R", bound=Receiver)

_SLICE = 1 << 20  # bytes that asyncio is given at a time. It copies whatever the socket does not take.


async def dial(endpoint: Endpoint, ticket: Ticket, make_receiver: Callable[[Connection], R]) -> R:
    """Raises `OSError` if the listener cannot be reached, or is not the one that issued the ticket."""
    loop = asyncio.get_running_loop()
    opened: asyncio.Future[R | None] = loop.create_future()

    def done(holder: int | None) -> None:
        receiver = None
        if holder is not None:
            connection.receiver = receiver = make_receiver(connection)
        if not opened.done():
            opened.set_result(receiver)

    connection = AsyncConnection(ticket, done)
    await loop.create_connection(lambda: connection, endpoint.ip, endpoint.port, ssl=endpoint.tls)
    try:
        receiver = await opened
        if receiver is None or connection.closed:
            raise ConnectionResetError(REFUSED)
    except BaseException:
        connection.close()
        raise
    return receiver


class AsyncConnection(Connection, asyncio.BufferedProtocol):
    def __init__(self, ticket: Ticket, done: Callable[[int | None], object]) -> None:
        super().__init__()
        self._ticket = ticket
        self._done = done
        self._scratch = memoryview(bytearray(SMALL))
        self._unsent: deque[Any] = deque()

    def send(self, type: int, id: int, parts: Sequence[Any] = ()) -> None:
        if not self.closed:
            self._unsent += frame(type, id, parts)
            self._flush()

    def close(self) -> None:
        """The receiver hears of it before this returns."""
        self._transport.abort()
        self.connection_lost(None)

    def _flush(self) -> None:
        while self._unsent and self._blocked_since is None and not self._transport.is_closing():
            run = self._unsent.popleft()
            if len(run) > _SLICE:
                run = memoryview(run)
                self._unsent.appendleft(run[_SLICE:])
            self._transport.write(run[:_SLICE])

    # asyncio calls the methods below.

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        with suppress(OSError):  # The peer may have gone already.
            tune(transport.get_extra_info("socket"))
        self.receiver = Handshake(self, as_caller(self, self._ticket), self._done)

    def connection_lost(self, _: Exception | None) -> None:
        if not self.closed:
            self.closed = True
            self._unsent.clear()
            self.receiver.ended()

    def pause_writing(self) -> None:
        self._blocked_since = time.monotonic()

    def resume_writing(self) -> None:
        self._blocked_since = None
        self._flush()

    def get_buffer(self, _: int) -> memoryview:
        return self.missing or self._scratch

    def buffer_updated(self, count: int) -> None:
        self.advance(self._scratch, count)

"""Opens direct connections: in an event loop, or for a thread that reads and writes the socket itself."""

import asyncio
import functools
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from moe_cluster.transport.framing import PREFIX, SMALL, Connection, Receiver, room_for, tune
from moe_cluster.transport.tickets import CHALLENGE, HELLO, LONGEST_FRAME, PROOF, Greeting, Pass, Refused

R = TypeVar("R", bound=Receiver)


class Door(NamedTuple):
    """Where a listener is."""

    ip: str
    port: int
    certificate: str = ""  # If there is one, the listener speaks TLS, and must show this very certificate.

    @property
    def address(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"


async def dial(door: Door, own: Pass, make_receiver: Callable[[Connection], R]) -> R:
    """Raises `OSError` if the listener cannot be reached, or is not the one that issued the pass."""
    loop, tls = asyncio.get_running_loop(), _trusting(door.certificate) if door.certificate else None
    opened: asyncio.Future[R] = loop.create_future()
    greeting = Greeting(own)

    def connect() -> Connection:
        return Connection(lambda connection: _Greeter(connection, greeting, make_receiver, opened))

    try:
        _, connection = await loop.create_connection(connect, door.ip, door.port, ssl=tls)
    except BaseException:
        opened.cancel()
        raise
    try:
        connection.send(HELLO, 0, [greeting.hello])
        return await opened
    except BaseException:
        connection.close()
        raise


class _Greeter:
    """Receives until the listener has proved itself."""

    def __init__(
        self, connection: Connection, greeting: Greeting, make: Callable[[Connection], R], opened: asyncio.Future[R]
    ) -> None:
        self._connection, self._greeting, self._make, self._opened = connection, greeting, make, opened

    def admits(self, type: int, id: int, size: int) -> bool:
        if type != CHALLENGE or size > LONGEST_FRAME or self._opened.done():
            self._connection.close()
        return not self._connection.closed

    def receive(self, type: int, id: int, payload: Any) -> None:
        try:
            self._connection.send(PROOF, 0, [self._greeting.proof(bytes(payload))])
        except Refused:
            return self._connection.close()
        self._connection.receiver = receiver = self._make(self._connection)
        if not self._opened.done():
            self._opened.set_result(receiver)

    def ended(self) -> None:
        if not self._opened.done():
            self._opened.set_exception(Refused("another program answers there, or it refused the ticket"))


class BlockingConnection:
    """For one thread at a time. Each method raises `OSError`, which is `TimeoutError` once `deadline` has passed."""

    def __init__(self, door: Door, own: Pass, deadline: float) -> None:
        self._buffer = memoryview(bytearray(PREFIX.size + SMALL))
        self._socket = socket.create_connection((door.ip, door.port), max(1e-3, deadline - time.monotonic()))
        try:
            tune(self._socket)
            if door.certificate:
                self._socket = _trusting(door.certificate).wrap_socket(self._socket)
            greeting = Greeting(own)
            self.send(HELLO, 0, [greeting.hello], deadline)
            self.send(PROOF, 0, [greeting.proof(bytes(self.receive(LONGEST_FRAME, deadline)[2]))], deadline)
        except BaseException:
            self._socket.close()
            raise

    def send(self, type: int, id: int, parts: Sequence[Any], deadline: float) -> None:
        prefix = PREFIX.pack(size := sum(map(len, parts)), type, id)
        for part in [b"".join([prefix, *parts])] if size <= SMALL else [prefix + parts[0], *parts[1:]]:
            self._until(deadline)
            self._socket.sendall(part)

    def receive(self, most: int, deadline: float) -> tuple[int, int, Any]:
        """The type, id and payload of the one frame that is due, whose payload may have `most` bytes."""
        filled = 0
        while filled < PREFIX.size:
            filled += self._read(self._buffer[filled:], deadline)
        size, type, id = PREFIX.unpack_from(self._buffer)
        if size > most or (filled := filled - PREFIX.size) > size:
            raise Refused("the peer sent more than was asked for")
        begun = self._buffer[PREFIX.size : PREFIX.size + filled]
        if filled == size:
            return type, id, bytearray(begun)
        payload = room_for(size)
        payload[:filled] = begun
        while filled < size:
            filled += self._read(payload[filled:], deadline)
        return type, id, payload

    def interrupt(self) -> None:
        """From any thread: makes the one that is using it fail at once."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # not TLS's own, which is for one thread

    def close(self) -> None:
        self._socket.close()

    def _read(self, into: memoryview, deadline: float) -> int:
        self._until(deadline)
        if not (count := self._socket.recv_into(into)):
            raise ConnectionResetError("the connection was closed")
        return count

    def _until(self, deadline: float) -> None:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(min(seconds, 2e6))  # The system counts milliseconds in 32 bits.


@functools.lru_cache(maxsize=256)
def _trusting(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # It is the only certificate that is trusted, so its name adds nothing.
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=certificate)
    return context

"""Messages over one TCP connection, whose first bytes are a key. A message is its length, and then its bytes.

Plain sockets, because a messaging library's threads would be woken four times a step, which doubles a small one.
"""

import asyncio
import hmac
import itertools
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<Q")
_LARGE = 64 << 10  # bytes, from which a transfer is worth a thread of its own
_MOST_PARTS = 512  # of one `sendmsg`
_KEY_SECONDS = 10.0


class HostLink:
    """The blocking end. It listens until someone shows the key, and reads nothing more from anyone else."""

    def __init__(self, ip: str, key: bytes) -> None:
        self._listener = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
        self.port: int = self._listener.getsockname()[1]
        self._admitted = threading.Event()
        self._helpers = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._arriving: Future[Any] | None = None
        self._leaving: Future[None] | None = None
        threading.Thread(target=self._accept, args=(key,), daemon=True).start()

    def receive(self) -> Any:
        """After a large message, the next arrives while the caller works. Raises `ConnectionError` at the end."""
        if not self._admitted.is_set():
            self._admitted.wait()
        message = self._arriving.result() if self._arriving else self._read()
        self._arriving = self._helpers[0].submit(self._read) if len(message) >= _LARGE else None
        return message

    def send(self, parts: Sequence[Any]) -> None:
        """A large message leaves while the caller works, so its parts must not change."""
        if self._leaving:
            self._leaving.result()
            self._leaving = None
        if (size := sum(map(len, parts))) < _LARGE:
            self._connection.sendall(b"".join([_LENGTH.pack(size), *parts]))
        else:
            self._leaving = self._helpers[1].submit(self._write, deque([_LENGTH.pack(size), *parts]))

    def _read(self) -> Any:
        (size,) = _LENGTH.unpack(_fill(self._connection, bytearray(_LENGTH.size)))
        return _fill(self._connection, _room(size))

    def _write(self, parts: deque[Any]) -> None:
        while parts:
            _send_some(self._connection, parts)

    def _accept(self, key: bytes) -> None:
        with self._listener:
            while not self._admitted.is_set():
                with suppress(OSError):
                    threading.Thread(target=self._admit, args=(self._listener.accept()[0], key), daemon=True).start()

    def _admit(self, connection: socket.socket, key: bytes) -> None:
        connection.settimeout(_KEY_SECONDS)
        with suppress(OSError):
            if hmac.compare_digest(_fill(connection, bytearray(len(key))), key) and not self._admitted.is_set():
                connection.settimeout(None)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._connection = connection
                self._admitted.set()
                with suppress(OSError):
                    self._listener.shutdown(socket.SHUT_RDWR)  # ends the wait in `accept`
                return
        connection.close()


class LoopLink:
    """The end in the event loop. If the connection fails it falls silent, and `failure` says why."""

    def __init__(self, address: tuple[str, int], key: bytes, deliver: Callable[[Any], None]) -> None:
        self.failure = ""
        self._loop, self._deliver = asyncio.get_running_loop(), deliver
        self._outgoing: deque[Any] = deque([key])
        self._length = memoryview(bytearray(_LENGTH.size))
        self._incoming, self._filled = self._length, 0
        self._socket = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.connect_ex(address)
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._loop.add_writer(self._socket.fileno(), self._write_more)

    def send(self, parts: Sequence[Any]) -> None:
        """`parts` are runs of bytes, which are not copied and must not change."""
        if self.failure:
            return
        waiting = bool(self._outgoing)
        self._outgoing += _LENGTH.pack(sum(map(len, parts))), *parts
        if not waiting and not self._write():
            self._loop.add_writer(self._socket.fileno(), self._write_more)

    def close(self, why: str = "closed") -> None:
        if not self.failure:
            self.failure = why
            self._outgoing.clear()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _write(self) -> bool:
        """Whether nothing is left."""
        try:
            _send_some(self._socket, self._outgoing)
        except BlockingIOError:
            pass
        except OSError as error:
            self.close(str(error))
        return not self._outgoing

    def _write_more(self) -> None:
        if self._write() and not self.failure:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        while True:
            try:
                self._filled += _receive_some(self._socket, self._incoming[self._filled :])
            except BlockingIOError:
                return
            except OSError as error:
                return self.close(str(error))
            if self._filled < len(whole := self._incoming):
                return
            self._filled = 0
            if whole is not self._length:
                self._incoming = self._length
                return self._deliver(whole)
            self._incoming = _room(*_LENGTH.unpack(whole))


def _room(size: int) -> memoryview:
    return memoryview(bytearray(size)) if size < _LARGE else np.empty(size, np.uint8).data  # not zeroed


def _fill(connection: socket.socket, buffer: Any) -> Any:
    left = memoryview(buffer)
    while left:
        left = left[_receive_some(connection, left) :]
    return buffer


def _receive_some(connection: socket.socket, buffer: memoryview) -> int:
    if not (count := connection.recv_into(buffer)):
        raise ConnectionError("the connection was closed")
    return count


def _send_some(connection: socket.socket, parts: deque[Any]) -> None:
    """Takes off `parts` what has gone."""
    sent = connection.sendmsg(itertools.islice(parts, _MOST_PARTS))
    while parts and sent >= len(parts[0]):
        sent -= len(parts.popleft())
    if sent:
        parts[0] = memoryview(parts[0])[sent:]

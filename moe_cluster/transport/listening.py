"""Accepts direct connections, and hands on those that show a good ticket."""

import asyncio
import datetime
import errno
import socket
import ssl
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from moe_cluster.transport.capacity import most_connections
from moe_cluster.transport.dialing import Door
from moe_cluster.transport.framing import Connection, Receiver
from moe_cluster.transport.tickets import CHALLENGE, HELLO, LONGEST_FRAME, PROOF, Challenge, Refused

_HANDSHAKE_SECONDS = 10.0
_MOST_STRANGERS = 128  # connections that have shown no ticket yet. Past this, the oldest is closed.

Welcome = Callable[[Connection, int], Receiver]  # It is given the ticket's holder too.


class Listener:
    def __init__(self, bound: socket.socket, key: bytes, tls: bool, welcome: Welcome) -> None:
        self.key, self.welcome, self._socket = key, welcome, bound
        self.strangers: dict[socket.socket, asyncio.Task[None]] = {}
        self._tls: ssl.SSLContext | None = None
        ip, port, *_ = bound.getsockname()
        self.door = Door(ip, port)
        if tls:
            self._tls, certificate = _self_signed()
            self.door = Door(ip, port, certificate)
        self._accepting: asyncio.Task[None] | None = None
        self._open: set[socket.socket] = set()

    async def start(self) -> None:
        self._socket.listen(1024)
        self._socket.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    def close(self) -> None:
        """Connections that were handed on stay open."""
        if self._accepting and self._socket.fileno() >= 0:
            self._accepting.get_loop().remove_reader(self._socket)
            self._accepting.cancel()
        self._socket.close()
        for stranger in list(self.strangers):
            self.turn_away(stranger)

    def turn_away(self, stranger: socket.socket) -> None:
        """Whatever is reading it, TLS's handshake or the doorman, then finds it closed."""
        self.strangers.pop(stranger, None)
        with suppress(OSError):
            stranger.shutdown(socket.SHUT_RDWR)

    async def _accept(self) -> None:
        """asyncio's own server accepts without limit, and tells nobody of a connection before its TLS handshake."""
        loop, most = asyncio.get_running_loop(), most_connections()
        while True:
            await asyncio.sleep(0)  # Those that were turned away give their files back.
            try:
                accepted, _ = await loop.sock_accept(self._socket)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            if len(self._open) >= most or len(self._open) % 256 == 255:
                self._open = {one for one in self._open if one.fileno() >= 0}
            if self.strangers and (len(self.strangers) >= _MOST_STRANGERS or len(self._open) >= most):
                self.turn_away(next(iter(self.strangers)))
            elif len(self._open) >= most:
                accepted.close()
                continue
            self._open.add(accepted)
            self.strangers[accepted] = loop.create_task(self._greet(accepted))

    async def _greet(self, accepted: socket.socket) -> None:
        make = partial(Connection, partial(_Doorman, self, accepted))
        timeout = _HANDSHAKE_SECONDS if self._tls else None
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                make, accepted, ssl=self._tls, ssl_handshake_timeout=timeout
            )
        except OSError:
            self.strangers.pop(accepted, None)
            accepted.close()


class _Doorman:
    """Receives until the caller has proved itself."""

    def __init__(self, listener: Listener, accepted: socket.socket, connection: Connection) -> None:
        self._connection, self._listener, self._socket = connection, listener, accepted
        self._challenge: Challenge | None = None
        self._timer = asyncio.get_running_loop().call_later(_HANDSHAKE_SECONDS, connection.close)

    def admits(self, type: int, id: int, size: int) -> bool:
        if type != (PROOF if self._challenge else HELLO) or size > LONGEST_FRAME:
            self._connection.close()
        return not self._connection.closed

    def receive(self, type: int, id: int, payload: Any) -> None:
        try:
            if self._challenge is None:
                self._challenge = Challenge(self._listener.key, bytes(payload))
                return self._connection.send(CHALLENGE, 0, [self._challenge.challenge])
            holder = self._challenge.holder(bytes(payload))
        except Refused:
            return self._connection.close()
        self.ended()
        self._connection.receiver = self._listener.welcome(self._connection, holder)

    def ended(self) -> None:
        self._timer.cancel()
        self._listener.strangers.pop(self._socket, None)


def bind(ip: str, port: int, tries: int = 1) -> socket.socket:
    """Listens on the first free port of `tries` from `port` up. Port 0 is any free one."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    try:
        return socket.create_server((ip, port), family=family, dualstack_ipv6=ip == "::")
    except OSError as error:
        if tries == 1 or error.errno != errno.EADDRINUSE or port == 65535:
            raise
    return bind(ip, port + 1, tries - 1)


def _self_signed() -> tuple[ssl.SSLContext, str]:
    """A key that never leaves this process. Clients get its certificate over a connection that they already trust."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, pem = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "moe-cluster")]), serialization.Encoding.PEM
    valid = now - datetime.timedelta(days=1), now + datetime.timedelta(days=3650)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *valid)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    context, password = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), str(x509.random_serial_number()).encode()
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    with tempfile.NamedTemporaryFile() as file:  # `ssl` reads keys from files alone, so it is written encrypted.
        encrypted = serialization.BestAvailableEncryption(password)
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encrypted) + certificate)
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return context, certificate.decode()

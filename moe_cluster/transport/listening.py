"""Accepts direct connections, and hands on those that show a good ticket."""

import asyncio
import datetime
import errno
import socket
import ssl
import tempfile
from collections.abc import Callable
from contextlib import suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from moe_cluster.transport.buffers import BufferPool
from moe_cluster.transport.capacity import most_connections
from moe_cluster.transport.endpoint import Endpoint, tune
from moe_cluster.transport.frames import Receiver
from moe_cluster.transport.handshake import Handshake, as_listener
from moe_cluster.transport.threaded import ThreadedConnection

_HANDSHAKE_SECONDS = 10.0
_MOST_STRANGERS = 128  # connections that have shown no ticket yet. Past this, the oldest is closed.

Welcome = Callable[[ThreadedConnection, int], Receiver]  # It is given the ticket's holder too, on any thread.


class Listener:
    def __init__(self, bound: socket.socket, key: bytes, tls: bool) -> None:
        self._socket = bound
        self._key = key
        self._tls: ssl.SSLContext | None = None
        self.endpoint = Endpoint(*bound.getsockname()[:2])
        if tls:
            self._tls, certificate = _self_signed()
            self.endpoint = self.endpoint._replace(certificate=certificate)
        self.connections: set[ThreadedConnection] = set()
        self._strangers: dict[ThreadedConnection, None] = {}  # the oldest first

    async def serve(self, welcome: Welcome, buffers: BufferPool) -> None:
        """Runs until it is cancelled, and then closes all its connections."""
        loop = asyncio.get_running_loop()
        self._socket.listen(1024)
        self._socket.setblocking(False)
        try:
            while True:
                await asyncio.sleep(0)  # Those that were turned away give their files back.
                try:
                    accepted, _ = await loop.sock_accept(self._socket)
                except OSError:
                    await asyncio.sleep(0.1)
                    continue
                if not self._make_room():
                    accepted.close()
                    continue
                with suppress(OSError):  # The peer may have gone already.
                    self._greet(accepted, welcome, buffers)
        finally:
            self._socket.close()
            for connection in self.connections.copy():
                connection.close()

    def _make_room(self) -> bool:
        is_full = len(self.connections) >= most_connections()
        strangers = list(self._strangers)
        if strangers and (is_full or len(strangers) >= _MOST_STRANGERS):
            self._turn_away(strangers[0])
            return True
        return not is_full

    def _greet(self, accepted: socket.socket, welcome: Welcome, buffers: BufferPool) -> None:
        loop = asyncio.get_running_loop()
        tune(accepted)
        if self._tls:
            accepted = self._tls.wrap_socket(accepted, server_side=True, do_handshake_on_connect=False)
        connection = ThreadedConnection(accepted, loop, buffers, self.connections.discard)

        def done(holder: int | None) -> None:
            self._strangers.pop(connection, None)
            if holder is not None:
                connection.receiver = welcome(connection, holder)

        connection.receiver = Handshake(connection, as_listener(connection, self._key), done)
        self.connections.add(connection)
        self._strangers[connection] = None
        loop.call_later(_HANDSHAKE_SECONDS, self._turn_away, connection)
        connection.start()

    def _turn_away(self, connection: ThreadedConnection) -> None:
        if connection in self._strangers:
            self._strangers.pop(connection, None)
            connection.close()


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

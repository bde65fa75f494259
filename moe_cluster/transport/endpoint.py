"""Where a listener is, and the options that every socket gets."""

import functools
import socket
import ssl
from typing import Any, NamedTuple

_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class Endpoint(NamedTuple):
    ip: str
    port: int
    certificate: str = ""  # If there is one, the listener speaks TLS, and must show this very certificate.

    @property
    def address(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"

    @property
    def tls(self) -> ssl.SSLContext | None:
        return _trusting(self.certificate) if self.certificate else None


def tune(connection: Any) -> None:
    """Small frames leave at once, and a peer that vanishes without a word is noticed within a minute."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # macOS lacks the first.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@functools.lru_cache(maxsize=256)
def _trusting(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # It is the only certificate that is trusted, so its name adds nothing.
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=certificate)
    return context

"""What a client was made with, checked once."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from moe_cluster.errors import ConfigError
from moe_cluster.transport.credentials import Tls, parse_tokens

Transport = Literal["auto", "grpc", "direct"]

DEFAULT_TIMEOUT = 300.0
LOOPBACK = ("localhost:", "127.", "[::1]")  # how an address of this machine begins
CLOSED = "the client was closed"


@dataclass(frozen=True)
class Dialing:
    addresses: tuple[str, ...]
    transport: Transport
    metadata: tuple[tuple[str, str], ...] = field(repr=False)
    pems: tuple[bytes | None, bytes | None, bytes | None] | None = field(repr=False)  # as `Tls.read` gives them
    server_name: str | None

    @classmethod
    def of(cls, address: str | Sequence[str], token: str | None, tls: Tls | None, transport: Transport) -> "Dialing":
        addresses = tuple(part.strip() for part in (address.split(",") if isinstance(address, str) else address))
        if not addresses or not all(addresses):
            raise ConfigError(f"expected HOST:PORT, or several with commas between them; got {address!r}")
        if transport not in get_args(Transport):
            raise ConfigError(f"transport: expected one of {', '.join(get_args(Transport))}, got {transport!r}")
        metadata = () if token is None else (("authorization", f"Bearer {parse_tokens(token, 'token')[0]}"),)
        return cls(addresses, transport, metadata, tls.read() if tls else None, tls.server_name if tls else None)


def host_of(address: str) -> str:
    """Of a gRPC target, such as `moe:50051`, `[::1]:50051` or `dns:///moe:50051`."""
    return re.sub(r":\d+$", "", address.rpartition("/")[2]).strip("[]")


def is_dns_name(address: str) -> bool:
    """Whether it may stand for several machines."""
    host = re.sub(r":\d+$", "", address).strip("[]")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host != "localhost"
    return False

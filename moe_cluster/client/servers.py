"""The servers that a client may call: their channels, and whose turn it is."""

import ipaddress
import itertools
import random
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc

from moe_cluster.errors import CancelledError, ConfigError, Error, UnavailableError, error_for
from moe_cluster.transport.credentials import Tls, parse_tokens
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.frames import read_frame
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub

CLOSED = "the client was closed"
LOOPBACK = ("localhost:", "127.", "[::1]")  # how an address of this machine begins
_SHUN_SECONDS = 1.0


class Upstream:
    """One address. A DNS name may stand for several machines, which gRPC then takes in turn."""

    def __init__(self, address: str, channel: Any, metadata: tuple[tuple[str, str], ...]) -> None:
        self.address, self.channel, self.metadata = address, channel, metadata
        self.stub = MoeClusterStub(channel)
        reply, service = partial(read_frame, pb.ForwardReply), pb.DESCRIPTOR.services_by_name["MoeCluster"].full_name
        self.stub.Forward = channel.unary_unary(f"/{service}/Forward", response_deserializer=reply)
        self.stub.ForwardStream = channel.stream_stream(f"/{service}/ForwardStream", response_deserializer=reply)
        self.stream: Any = None
        self.shunned_until = 0.0
        self.closed = False

    def shun(self) -> None:
        self.shunned_until = time.monotonic() + _SHUN_SECONDS

    def error(self, error: Any) -> Error:
        """Ours, for gRPC's."""
        code, details = error.code().name, error.details() or ""
        if self.closed:
            return CancelledError(CLOSED)
        if code in ("UNAVAILABLE", "CANCELLED"):  # a server that is stopping cancels calls that it has not begun
            self.shun()
            return UnavailableError(f"{self.address}: {details}")
        return error_for(code, details)

    @contextmanager
    def our_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self.error(error) from None


class Servers:
    def __init__(self, address: str | Sequence[str], token: str | None, tls: Tls | None) -> None:
        parts = address.split(",") if isinstance(address, str) else list(address)
        self.addresses = [part.strip() for part in parts]
        if not self.addresses or not all(self.addresses):
            raise ConfigError(f"expected HOST:PORT, or several with commas between them; got {address!r}")
        self.has_choice = len(self.addresses) > 1 or _is_dns_name(self.addresses[0])
        self.opened: list[Upstream] = []
        self.closed = False
        self._metadata = () if token is None else (("authorization", f"Bearer {parse_tokens(token, 'token')[0]}"),)
        self._credentials, self._server_name = None, tls and tls.server_name
        if tls:
            ca, cert, key = tls.read()
            self._credentials = grpc.ssl_channel_credentials(ca, key, cert)
        self._turns = itertools.count(random.randrange(len(self.addresses)))

    def open(self, api: Any) -> None:
        """`api` is `grpc` or `grpc.aio`. A channel connects when it is first used."""
        for address in self.addresses:
            options = _channel_options(address)
            if self._server_name:
                options.append(("grpc.ssl_target_name_override", self._server_name))
            channel = (
                api.secure_channel(address, self._credentials, options)
                if self._credentials
                else api.insecure_channel(address, options)
            )
            self.opened.append(Upstream(address, channel, self._metadata))

    def pick(self) -> Upstream:
        """They take turns, but for those that have just failed."""
        if self.closed:
            raise CancelledError(CLOSED)
        now = time.monotonic()
        if good := [server for server in self.opened if server.shunned_until <= now]:
            return good[next(self._turns) % len(good)]
        return min(self.opened, key=lambda server: server.shunned_until)

    def mark_closed(self) -> None:
        self.closed = True
        for server in self.opened:
            server.closed = True


def _channel_options(address: str) -> list[tuple[str, Any]]:
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.lb_policy_name", "round_robin" if _is_dns_name(address) else "pick_first"),
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),  # a replaced pod has a new address
        ("grpc.keepalive_time_ms", 20_000),  # a server that vanishes without a word fails its calls too
        ("grpc.http2.max_pings_without_data", 0),  # even while they wait for a restart
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 2_000),
        ("grpc.use_local_subchannel_pool", 1),  # a new client does not inherit an old one's back-off
        ("grpc.enable_retries", 0),  # we do it, and gRPC's would keep a copy of what a stream has sent
        ("grpc.enable_http_proxy", int(not address.startswith(LOOPBACK))),
    ]


def _is_dns_name(address: str) -> bool:
    host = re.sub(r":\d+$", "", address).strip("[]")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host != "localhost"
    return False

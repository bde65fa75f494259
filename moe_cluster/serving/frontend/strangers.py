"""Keeps room for clients on the gRPC ports, where anyone may hold a connection open by health or reflection.

gRPC limits the number of connections, but cannot close a chosen one. So their sockets are found, and shut down.
"""

import asyncio
import ipaddress
import logging
import math
import os
import socket
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import psutil

from moe_cluster.serving.frontend.grpc_sessions import address_of

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_LOG_SECONDS = 10
_FULL = 0.75  # of a port's limit


class Strangers:
    """A stranger is a connection that has made no call which was let in."""

    def __init__(self) -> None:
        self._limits: dict[int, int] = {}  # of connections, by port
        self._known: dict[str, float] = {}  # when each peer last called, by gRPC's name for it
        self._seen: dict[Any, None] = {}  # the connections at the last look, the oldest first
        self._logged_at = -math.inf

    def guard(self, port: int, most_connections: int) -> None:
        self._limits[port] = most_connections

    def recognise(self, peer: str) -> None:
        self._known[peer] = time.monotonic()

    async def watch(self) -> None:
        """Runs until it is cancelled."""
        process = psutil.Process()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            began = time.monotonic()
            with suppress(OSError, psutil.Error):  # A look needs files of its own, and the next one may get them.
                files = process.num_fds()
                may_be_full = files > _FULL * min(self._limits.values()) or len(self._known) > 2 * files
                if may_be_full and not await asyncio.to_thread(self._look, process, began):
                    await asyncio.sleep(min(1, 20 * (time.monotonic() - began)))  # With many files a look is slow.

    def _look(self, process: psutil.Process, began: float) -> bool:
        """Returns whether a port is crowded by strangers."""
        present = {one: None for one in process.net_connections("tcp") if one.raddr and one.laddr.port in self._limits}
        earlier = {one: None for one in self._seen if one in present}  # A new one may be about to make its call.
        self._seen = earlier | present
        peers = {_address(*one.raddr) for one in present}
        known = set()
        for name, called_at in self._known.copy().items():
            parts = urlsplit(f"//{address_of(name)}")
            peer = _address(parts.hostname or "::", parts.port or 0)
            if peer in peers or called_at >= began:
                known.add(peer)
            else:
                del self._known[name]
        is_crowded = False
        for port, most in self._limits.items():
            here = [one for one in self._seen if one.laddr.port == port]
            excess = len(here) - int(_FULL * most)
            strangers = [one for one in here if _address(*one.raddr) not in known][: max(0, excess)]
            is_crowded |= bool(strangers)
            if old := [one for one in strangers if one in earlier]:
                self._close(old, port)
        return is_crowded

    def _close(self, connections: list[Any], port: int) -> None:
        for one in connections:
            with suppress(OSError), socket.socket(fileno=os.dup(one.fd)) as duplicate:
                if duplicate.getpeername()[1] == one.raddr.port:  # Else the descriptor has been reused.
                    duplicate.shutdown(socket.SHUT_RDWR)
        if time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            message = "port %d is nearly full, so %d connections that are no client's were closed; the oldest from %s"
            log.warning(message, port, len(connections), connections[0].raddr.ip)


def _address(ip: str, port: int) -> tuple[object, int]:
    """The system names an IPv4 peer of a dual-stack socket in IPv6's form, and gRPC does not."""
    address = ipaddress.ip_address(ip.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, port

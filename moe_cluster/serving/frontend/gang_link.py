"""The front-end's connections to the hosts of one gang: one for relayed rows, and one for orders and reports."""

import asyncio
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from moe_cluster.client.cutting import Rotation
from moe_cluster.client.link import DirectLink
from moe_cluster.errors import UnavailableError
from moe_cluster.monitoring.slowness import StallClock
from moe_cluster.serving.host.spec import ORDERS, ROWS, HostEndpoints
from moe_cluster.transport.asynchronous import dial
from moe_cluster.transport.handshake import Ticket
from moe_cluster.wire import direct, hosts_pb2
from moe_cluster.wire import moe_pb2 as pb

_PING_SECONDS = 0.5
_LATE_SECONDS = 2 * _PING_SECONDS
_SILENT_SECONDS = 2.0  # after which a host may be frozen, and clients are sent to other replicas


@dataclass(eq=False)
class HostLink:
    rows: DirectLink
    orders: DirectLink
    route: pb.Route
    report: hosts_pb2.Report = field(default_factory=hosts_pb2.Report)  # its last
    heard_at: float = field(default_factory=time.monotonic)
    late_until: float = -math.inf  # when its last long silence ended
    awaited: dict[int, asyncio.Future[hosts_pb2.Report]] = field(default_factory=dict)  # by the order's id


class GangObserver(Protocol):
    def count(self, host: str, report: hosts_pb2.Report) -> None: ...

    def refresh(self) -> None:
        """The gang has been lost, has fallen silent, or has been heard again."""


class GangLink:
    def __init__(self, name: str, hosts: Sequence[HostLink]) -> None:
        self.name = name
        self.hosts = hosts
        takers = [host for host in hosts if host.route.room]  # Other hosts' token shards are filled by these.
        self.takers = Rotation(takers, takers[0].route.room)
        self.observer: GangObserver | None = None  # until the service opens
        self.failure = ""  # Once this is set, the gang is lost.
        self.silent = self.overran = False
        self.relayed_tokens = 0  # that it has yet to answer
        self.steps = 0
        self._ids = itertools.count(1)
        self._lost = asyncio.Event()
        self._stalls = StallClock()
        self._ranks = {link: rank for rank, host in enumerate(hosts) for link in (host.rows, host.orders)}
        for host in hosts:
            host.route.gang = name
            host.rows.observer = host.orders.observer = self

    @classmethod
    async def open(cls, name: str, hosts: Sequence[HostEndpoints], key: bytes) -> "GangLink":
        """Raises `UnavailableError` if a host cannot be reached."""
        dials = (dial(host.own, Ticket.issue(key, holder), DirectLink) for host in hosts for holder in (ROWS, ORDERS))
        outcomes = await asyncio.gather(*dials, return_exceptions=True)
        links = [link for link in outcomes if isinstance(link, DirectLink) and not link.connection.closed]
        if len(links) < len(outcomes):
            for link in links:
                link.connection.close()
            index, cause = next((index, outcome) for index, outcome in enumerate(outcomes) if outcome not in links)
            raise UnavailableError(f"host {index // 2} cannot be reached at {hosts[index // 2].own.address}: {cause}")
        return cls(name, list(map(HostLink, links[::2], links[1::2], (host.route for host in hosts))))

    async def order(self, order: hosts_pb2.Order) -> list[hosts_pb2.Report]:
        """Returns every host's report. Raises `UnavailableError` if the gang is lost first."""
        id, payload, loop = next(self._ids), order.SerializeToString(), asyncio.get_running_loop()
        reports = [loop.create_future() for _ in self.hosts]
        if not self.failure:
            try:
                for host, report in zip(self.hosts, reports, strict=True):
                    host.awaited[id] = report
                    host.orders.connection.send(direct.ORDER, id, [payload])
                await asyncio.wait(reports)
            finally:
                for host in self.hosts:
                    host.awaited.pop(id, None)
        if self.failure:
            raise UnavailableError(self.failure)
        return [report.result() for report in reports]

    async def swap_in(self, version: int) -> None:
        """Returns once all hosts have finished a step with this version of the resident layers."""
        await self.order(hosts_pb2.Order(count=True, version=version))

    async def watch(self, timeout: float) -> str:
        """Returns why, once a connection has closed, a step has overrun, or a host has been silent for as long."""
        pause = min(_PING_SECONDS, timeout / 4)
        while not self.failure:
            for host in self.hosts:
                host.orders.connection.send(direct.ORDER, 0)
            asleep_at = time.monotonic()
            await asyncio.wait([lost := asyncio.create_task(self._lost.wait())], timeout=pause)
            lost.cancel()
            if (now := time.monotonic()) - asleep_at > pause + 1:  # It is this process that was frozen.
                for host in self.hosts:
                    host.heard_at = now
            silent = [
                rank for rank, host in enumerate(self.hosts) if now - host.heard_at > min(_SILENT_SECONDS, 3 * pause)
            ]
            slow = [rank for rank, host in enumerate(self.hosts) if host.report.step_seconds >= timeout]
            if slow or any(now - host.heard_at >= timeout + pause for host in self.hosts):
                number = max(host.report.step for host in self.hosts)
                step = f"step {number}" if number else "a step"
                self.overran = True
                self.close(f"{step} overran {timeout:g} s, waiting for hosts {silent or slow}")
            elif self.silent != (quiet := any(now - host.heard_at > _SILENT_SECONDS for host in self.hosts)):
                self.silent = quiet
                if self.observer:
                    self.observer.refresh()
        return self.failure

    def close(self, reason: str) -> None:
        if self.failure:
            return
        self.failure = reason
        self._lost.set()
        if self.observer:
            self.observer.refresh()
        for host in self.hosts:
            host.rows.connection.close()
            host.orders.connection.close()
            for future in host.awaited.values():
                future.cancel()

    def late_hosts(self, seconds: float) -> list[str]:
        """Those that have been silent for long, at any time in the last `seconds`."""
        now = time.monotonic()
        late = (now - host.late_until < seconds or self._is_late(host, now) for host in self.hosts)
        return [self._host_name(rank) for rank, is_late in enumerate(late) if is_late]

    def _is_late(self, host: HostLink, now: float) -> bool:
        return now - host.heard_at - self._stalls.missed(now) > _LATE_SECONDS

    def _host_name(self, rank: int) -> str:
        return f"{self.name}-rank{rank}"

    def link_ended(self, link: DirectLink) -> None:
        self.close(f"host {self._ranks[link]} closed its connection")

    def notice(self, link: DirectLink, type: int, id: int, payload: Any) -> None:
        rank = self._ranks[link]
        host, now = self.hosts[rank], time.monotonic()
        if self._is_late(host, now):
            host.late_until = now
        host.report, host.heard_at = hosts_pb2.Report.FromString(bytes(payload)), now
        self.steps = max(self.steps, pb.Host.FromString(host.report.vitals).steps)
        if self.observer:
            self.observer.count(self._host_name(rank), host.report)
        del host.report.layers[:]
        if future := host.awaited.get(id):
            future.set_result(host.report)

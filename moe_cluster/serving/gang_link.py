"""The front-end's connections to the hosts of one gang: one for relayed rows, and one for orders and reports."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from moe_cluster.client.link import DirectLink
from moe_cluster.errors import UnavailableError
from moe_cluster.monitoring.slowness import Pulse
from moe_cluster.serving.station import ORDERS, ROWS, Doors
from moe_cluster.transport.dialing import dial
from moe_cluster.transport.tickets import Pass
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
    awaited: dict[int, asyncio.Future[None]] = field(default_factory=dict)  # by the order's id

    @property
    def room(self) -> int:
        return self.route.room


class GangLink:
    def __init__(self, name: str, hosts: Sequence[HostLink]) -> None:
        self.name, self.hosts = name, hosts
        self.takers = [host for host in hosts if host.room]  # Other hosts' token shards are filled by these.
        self.failure = ""  # Once this is set, the gang is lost.
        self.silent = self.overran = False
        self.relayed_tokens = 0  # that it has yet to answer
        self.steps = 0
        self.on_report: Callable[[str, hosts_pb2.Report], object] = lambda *_: None  # It is given the host's name too.
        self.on_change: Callable[[], object] = list
        self._ids = itertools.count(1)
        self._lost, self._pulse = asyncio.Event(), Pulse()
        for rank, host in enumerate(hosts):
            host.route.gang = name
            host.orders.on_notice = partial(self._receive, rank)
            host.rows.on_end = host.orders.on_end = partial(self.close, f"host {rank} closed its connection")

    @classmethod
    async def open(cls, name: str, doors: Sequence[Doors], key: bytes) -> "GangLink":
        """Raises `UnavailableError` if a host cannot be reached."""
        dials = (dial(door.own, Pass.issue(key, holder), DirectLink) for door in doors for holder in (ROWS, ORDERS))
        outcomes = await asyncio.gather(*dials, return_exceptions=True)
        links = [link for link in outcomes if isinstance(link, DirectLink) and not link.connection.closed]
        if len(links) < len(outcomes):
            for link in links:
                link.connection.close()
            index, cause = next((index, outcome) for index, outcome in enumerate(outcomes) if outcome not in links)
            raise UnavailableError(f"host {index // 2} cannot be reached at {doors[index // 2].own.address}: {cause}")
        return cls(name, [HostLink(*links[2 * rank : 2 * rank + 2], door.route) for rank, door in enumerate(doors)])  # type: ignore[call-arg, arg-type]

    async def order(self, order: hosts_pb2.Order) -> None:
        """Returns once every host has reported. Raises `UnavailableError` if the gang is lost first."""
        id, payload, loop = next(self._ids), order.SerializeToString(), asyncio.get_running_loop()
        if not self.failure:
            try:
                for host in self.hosts:
                    host.awaited[id] = loop.create_future()
                    host.orders.connection.send(direct.ORDER, id, [payload])
                await asyncio.wait([host.awaited[id] for host in self.hosts])
            finally:
                for host in self.hosts:
                    host.awaited.pop(id, None)
        if self.failure:
            raise UnavailableError(self.failure)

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
                self.on_change()
        return self.failure

    def close(self, reason: str) -> None:
        if self.failure:
            return
        self.failure = reason
        self._lost.set()
        self.on_change()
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
        return now - host.heard_at - self._pulse.missed(now) > _LATE_SECONDS

    def _host_name(self, rank: int) -> str:
        return f"{self.name}-rank{rank}"

    def _receive(self, rank: int, _: int, id: int, payload: Any) -> None:
        host, now = self.hosts[rank], time.monotonic()
        if self._is_late(host, now):
            host.late_until = now
        host.report, host.heard_at = hosts_pb2.Report.FromString(bytes(payload)), now
        self.steps = max(self.steps, pb.Host.FromString(host.report.vitals).steps)
        self.on_report(self._host_name(rank), host.report)
        del host.report.layers[:]
        if future := host.awaited.get(id):
            future.set_result(None)

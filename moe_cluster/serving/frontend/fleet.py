"""The front-end's view of all its replicas: which of them take rows, and what their hosts have counted."""

import asyncio
import math
import time
import weakref
from collections.abc import Sequence

from moe_cluster.balancing.load import LoadCounter
from moe_cluster.balancing.tally import read_report
from moe_cluster.monitoring.meters import Meters
from moe_cluster.monitoring.slowness import SlowLog
from moe_cluster.serving.frontend.gang_link import GangLink
from moe_cluster.serving.frontend.relay import Relay
from moe_cluster.serving.frontend.replica import Replica
from moe_cluster.transport.frames import Connection
from moe_cluster.wire import direct, hosts_pb2
from moe_cluster.wire import moe_pb2 as pb

_REPORT_SECONDS = 0.5  # for which hosts' reports are awaited. A frozen host's last one then stands.


class Fleet:
    def __init__(self, replicas: Sequence[Replica], meters: Meters) -> None:
        self.replicas, self.meters = replicas, meters
        self.load: LoadCounter | None = None  # until the service opens
        self.gangs: list[GangLink] = []  # that take rows
        self.draining = False
        self.lost_at = -math.inf  # when a gang was last lost
        self.slow = SlowLog()
        self.relay = Relay(self)
        self._watchers: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._routes = b""
        self._live: set[GangLink] = set()

    @property
    def links(self) -> list[GangLink]:
        return [link for replica in self.replicas if (link := replica.link) and not link.failure]

    def refresh(self) -> None:
        """Call it whenever a replica has become ready, or ceased to be."""
        links = self.links if self.load else []
        if not self._live.issubset(links):
            self.lost_at = time.monotonic()
        self._live = set(links)
        for link in links:
            link.observer = self
        self.gangs = [link for link in links if not link.silent] or links
        routes = pb.Routes(hosts=[host.route for link in self.gangs for host in link.takers.hosts if host.route.port])
        if (message := routes.SerializeToString()) != self._routes:
            self._routes = message
            for connection in self._watchers:
                connection.send(direct.ROUTES, 0, [message])
        self.relay.reroute()

    def watch(self, connection: Connection) -> None:
        """Tells a client where the hosts are, now and whenever that changes."""
        self._watchers.add(connection)
        connection.send(direct.ROUTES, 0, [self._routes])

    async def collect(self, count: bool = True) -> bool:
        """Brings the meters up to date, and with `count` the experts' load too. Returns whether all hosts reported."""
        order = hosts_pb2.Order(count=count, drain=self.draining)
        orders = [asyncio.create_task(link.order(order)) for link in self.links]
        try:
            return not (orders and (await asyncio.wait(orders, timeout=_REPORT_SECONDS))[1])
        finally:
            for task in orders:
                task.exception() if task.done() else task.cancel()  # A loss is reported elsewhere.

    async def steps(self) -> int:
        await self.collect(count=False)
        return self.meters.steps

    def reports(self) -> list[hosts_pb2.Report]:
        """The last from each host that is serving."""
        return [host.report for link in self.links for host in link.hosts]

    def note_slow(self, seen_at: str, events: list[pb.Slow]) -> None:
        for event in events:
            event.seen_at = seen_at
            since = event.seconds + max(0, time.time() - event.ended_at)
            event.late_hosts.extend(name for link in self.links for name in link.late_hosts(since))
        if events:
            self.slow.add(events)

    def count(self, host: str, report: hosts_pb2.Report) -> None:
        self.note_slow(host, [*map(pb.Slow.FromString, report.slow)])
        self.note_slow("the front-end", self.meters.take_slow())
        self.meters.add(pb.Traffic.FromString(report.traffic))
        for layer in report.layers:
            assert self.load
            self.load.add(*read_report(layer))

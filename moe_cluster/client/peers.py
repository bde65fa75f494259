"""The direct connections that one offer opens: to a front-end, and to each host that it names."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from moe_cluster.calls import Inputs
from moe_cluster.client.attempts import Attempts
from moe_cluster.client.cutting import Rotation
from moe_cluster.client.link import DirectLink, Lost, Outcome
from moe_cluster.transport.asynchronous import dial
from moe_cluster.transport.blocking import BlockingConnection
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.transport.handshake import Ticket
from moe_cluster.wire import direct
from moe_cluster.wire import moe_pb2 as pb

log = logging.getLogger(__name__)

_DIAL_SECONDS = 10.0
_BLOCKING_DIAL_SECONDS = 1.0
_MOST_BLOCKING = 16  # connections to one peer. Further threads share its link.


class Peer:
    """One ingress. The event loop has a link to it, and threads that block have connections of their own."""

    def __init__(self, endpoint: Endpoint, ticket: Ticket, link: DirectLink) -> None:
        self.endpoint = endpoint
        self.link = link
        self._ticket = ticket
        # Threads share these without a lock, which an interrupt could leave held. Each operation on them is atomic.
        self._idle: list[BlockingConnection] = []
        self._in_use: set[BlockingConnection] = set()

    @property
    def busy(self) -> bool:
        return self.link.busy or bool(self._in_use)

    def exchange(self, envelope: direct.Envelope, inputs: Inputs, attempts: Attempts) -> Outcome | None:
        """Sends a request and reads its answer on the calling thread. Returns None if nothing could be sent."""
        connection = self._take_connection(attempts.deadline)
        if connection is None:
            return None
        outcomes: list[Outcome] = []
        try:
            self._in_use.add(connection)
            if not self.link.connection.closed:  # If it closes later, `close` finds this connection in use.
                connection.deadline = attempts.deadline
                connection.receiver.request(envelope, inputs, outcomes.append)  # type: ignore[attr-defined]
                if attempts.meanwhile:
                    attempts.meanwhile.run()
                while not outcomes:
                    connection.read()
        except OSError:
            pass
        finally:
            self._in_use.discard(connection)
            if outcomes and not self.link.connection.closed:
                self._idle.append(connection)
            else:
                connection.close()  # That also withdraws the request.
        return outcomes[0] if outcomes else Lost()

    def close(self) -> None:
        """Whatever waits here is lost at once."""
        self.link.connection.close()
        for connection in self._in_use.copy():
            connection.interrupt()
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take_connection(self, deadline: float) -> BlockingConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            if len(self._in_use) >= _MOST_BLOCKING:
                return None
        try:
            deadline = min(deadline, time.monotonic() + _BLOCKING_DIAL_SECONDS)
            connection = BlockingConnection(self.endpoint, self._ticket, deadline)
        except OSError:
            return None
        connection.receiver = DirectLink(connection)
        return connection


class Peers:
    """Lives in the event loop, though any thread may read `front`, `gangs` and `was_lost`."""

    def __init__(self, host: str, offer: pb.Offer, branch: int) -> None:
        self.front: Peer | None = None
        self.gangs: list[Rotation[Peer]] = []  # the hosts that can be reached, by replica
        self.failure = ""  # why the front-end cannot be
        self.was_lost = False  # The front-end was reached, and has gone.
        self.turn = offer.turn
        self.settled = asyncio.Event()  # The front-end and its first hosts have been reached, or will not be.
        self._ticket = Ticket(offer.ticket, offer.secret, branch)
        self._routes: dict[Endpoint, pb.Route] = {}
        self._hosts: dict[Endpoint, Peer] = {}  # those of them that have been reached
        self._tasks: set[asyncio.Task[None]] = set()
        self._warned = False
        ips = dict.fromkeys((host, offer.ip or host))
        self._start(self._open([Endpoint(ip, offer.port, offer.certificate) for ip in ips]))

    @property
    def busy(self) -> bool:
        return any(peer.busy for peer in (self.front, *self._hosts.values()) if peer)

    def close(self, why: str = "the connection was closed") -> None:
        peers = self.front, *self._hosts.values()
        self.failure = self.failure or why
        self.front = None
        self._routes.clear()
        self._hosts.clear()
        self._regroup()
        self.settled.set()
        for task in self._tasks:
            task.cancel()
        for peer in filter(None, peers):
            peer.close()

    def notice(self, link: DirectLink, type: int, id: int, payload: Any) -> None:
        if type != direct.ROUTES or self.front is None or link is not self.front.link:
            return
        before, here = self._routes, self.front.endpoint.ip
        routes = pb.Routes.FromString(bytes(payload)).hosts
        self._routes = {Endpoint(route.ip or here, route.port, route.certificate): route for route in routes}
        gone = [self._hosts.pop(at) for at in list(self._hosts) if self._routes.get(at) != before[at]]
        self._regroup()
        for peer in gone:
            peer.close()
        dials = [self._start(self._reach(at, route)) for at, route in self._routes.items() if before.get(at) != route]
        if not self.settled.is_set():
            asyncio.gather(*dials, return_exceptions=True).add_done_callback(lambda _: self.settled.set())

    def link_ended(self, link: DirectLink) -> None:
        if self.front and link is self.front.link:
            self.was_lost = True
            self.close()
        for endpoint, peer in list(self._hosts.items()):
            if peer.link is link:
                del self._hosts[endpoint]
                self._regroup()
                peer.close()
                self._start(self._reach(endpoint, self._routes[endpoint], pause=1))

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _dial(self, endpoint: Endpoint) -> Peer:
        async with asyncio.timeout(_DIAL_SECONDS):
            return Peer(endpoint, self._ticket, await dial(endpoint, self._ticket, partial(DirectLink, observer=self)))

    async def _open(self, endpoints: list[Endpoint]) -> None:
        failures = []

        async def attempt(endpoint: Endpoint) -> None:
            try:
                peer = await self._dial(endpoint)
            except OSError as error:
                return failures.append(f"{endpoint.address}: {str(error) or 'no answer'}")
            if self.front:
                return peer.close()
            self.front = peer
            return peer.link.connection.send(direct.WATCH, 0)

        await asyncio.gather(*map(attempt, endpoints))
        if self.front is None:
            self.close("; ".join(failures))

    async def _reach(self, endpoint: Endpoint, route: pb.Route, pause: float = 0) -> None:
        """Keeps trying for as long as the front-end names this host. If it has gone, that is known after `pause`."""
        await asyncio.sleep(pause)
        if self._routes.get(endpoint) != route:
            return
        try:
            peer = await self._dial(endpoint)
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.info("rows go through the front-end, for lack of a way to host %s: %s", endpoint.address, error)
            self._start(self._reach(endpoint, route, max(1, 3 * pause)))
            return
        if self._routes.get(endpoint) != route or endpoint in self._hosts:
            peer.close()
        else:
            self._hosts[endpoint] = peer
            self._regroup()

    def _regroup(self) -> None:
        gangs: dict[str, list[Peer]] = {}
        rooms = {route.gang: route.room for route in self._routes.values()}
        for endpoint, route in self._routes.items():
            if endpoint in self._hosts:
                gangs.setdefault(route.gang, []).append(self._hosts[endpoint])
        self.gangs = [Rotation(peers, rooms[gang], self.turn // len(gangs)) for gang, peers in gangs.items()]

"""The direct connections that one offer opens: to a front-end, and to each host that it names."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from moe_cluster.calls import Inputs
from moe_cluster.client.link import DirectLink, Lost, Outcome, read_outcome
from moe_cluster.transport.dialing import BlockingConnection, Door, dial
from moe_cluster.transport.tickets import Pass
from moe_cluster.wire import direct
from moe_cluster.wire import moe_pb2 as pb

log = logging.getLogger(__name__)

_DIAL_SECONDS = 10.0
_BLOCKING_DIAL_SECONDS = 1.0
_MOST_BLOCKING = 16  # connections to one entrance. Further threads share its link.


class Entrance:
    """One ingress. The event loop has a link to it, and threads that block have connections of their own."""

    def __init__(self, door: Door, own: Pass, link: DirectLink, room: int = 0) -> None:
        self.door, self.link, self.room, self._pass = door, link, room, own
        # Threads share these without a lock, which an interrupt could leave held. Each operation on them is atomic.
        self._idle: list[BlockingConnection] = []
        self._in_use: set[BlockingConnection] = set()

    @property
    def busy(self) -> bool:
        return self.link.busy or bool(self._in_use)

    def exchange(self, envelope: direct.Envelope, inputs: Inputs, deadline: float) -> Outcome | None:
        """Sends a request and reads its answer on the calling thread. Returns None if nothing could be sent."""
        parts = direct.write_request(envelope, inputs)
        try:
            connection = self._idle.pop()
        except IndexError:
            if len(self._in_use) >= _MOST_BLOCKING:
                return None
            try:
                limit = min(deadline, time.monotonic() + _BLOCKING_DIAL_SECONDS)
                connection = BlockingConnection(self.door, self._pass, limit)
            except OSError:
                return None
        outcome: Outcome = Lost()
        try:
            self._in_use.add(connection)
            if not self.link.connection.closed:  # If it closes later, `close` finds this connection in use.
                connection.send(direct.REQUEST, 1, parts, deadline)
                type, _, payload = connection.receive(direct.longest_reply(inputs.x), deadline)
                outcome = read_outcome(type, payload)
        except OSError:
            pass
        finally:
            self._in_use.discard(connection)
            if isinstance(outcome, Lost) or self.link.connection.closed:
                connection.close()  # That also withdraws the request.
            else:
                self._idle.append(connection)
        return outcome

    def close(self) -> None:
        """Whatever waits here is lost at once."""
        self.link.connection.close()
        for connection in self._in_use.copy():
            connection.interrupt()
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class Entrances:
    """Lives in the event loop, though any thread may read `front` and `gangs`."""

    def __init__(self, host: str, offer: pb.Offer, branch: int) -> None:
        self.front: Entrance | None = None
        self.gangs: list[list[Entrance]] = []  # the hosts that can be reached, by replica
        self.failure = ""  # why the front-end cannot be
        self.turn = offer.turn
        self.settled = asyncio.Event()  # The front-end and its first hosts have been reached, or will not be.
        self._pass = Pass(offer.ticket, offer.secret, branch)
        self._hosts: dict[tuple[str, Door], Entrance | None] = {}  # by gang and door; None until it is reached
        self._tasks: set[asyncio.Task[None]] = set()
        self._doors = [Door(ip, offer.port, offer.certificate) for ip in dict.fromkeys((host, offer.ip or host))]
        self._warned = False
        self._start(self._open())

    @property
    def busy(self) -> bool:
        return any(entrance.busy for entrance in (self.front, *self._hosts.values()) if entrance)

    def close(self, why: str = "the connection was closed") -> None:
        entrances, self.failure = (self.front, *self._hosts.values()), self.failure or why
        self.front, self.gangs, self._hosts = None, [], {}
        self.settled.set()
        for task in self._tasks:
            task.cancel()
        for entrance in filter(None, entrances):
            entrance.close()

    def _start(self, work: Any) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _open(self) -> None:
        failures = []

        async def attempt(door: Door) -> None:
            try:
                link = await asyncio.wait_for(dial(door, self._pass, DirectLink), _DIAL_SECONDS)
            except OSError as error:
                return failures.append(f"{door.address}: {str(error) or 'no answer'}")
            if self.front or link.connection.closed:
                return link.connection.close()
            self.front = Entrance(door, self._pass, link)
            link.on_notice, link.on_end = self._notice, self.close
            link.connection.send(direct.WATCH, 0)

        await asyncio.gather(*map(attempt, self._doors))
        if self.front is None:
            self.close("; ".join(failures))

    def _notice(self, type: int, _: int, payload: Any) -> None:
        if type != direct.ROUTES or self.front is None:
            return
        routes, here = pb.Routes.FromString(bytes(payload)).hosts, self.front.door.ip
        rooms = {(route.gang, Door(route.ip or here, route.port, route.certificate)): route.room for route in routes}
        before, self._hosts = self._hosts, {key: self._hosts.get(key) for key in rooms}
        self._regroup()
        for key, entrance in before.items():
            if entrance and key not in rooms:
                entrance.close()
        dials = [self._start(self._reach(key, room)) for key, room in rooms.items() if key not in before]
        if not self.settled.is_set():
            asyncio.gather(*dials, return_exceptions=True).add_done_callback(lambda _: self.settled.set())

    async def _reach(self, key: tuple[str, Door], room: int, pause: float = 1) -> None:
        """Keeps a host's entrance open for as long as the front-end names it and it can be reached."""
        try:
            link = await asyncio.wait_for(dial(key[1], self._pass, DirectLink), _DIAL_SECONDS)
        except OSError as error:
            if key in self._hosts and not self._warned:
                self._warned = True
                log.info("rows go through the front-end, for lack of a way to host %s: %s", key[1].address, error)
            self._start(self._reach_again(key, room, pause))
            return
        if self._hosts.get(key, True) or link.connection.closed:  # It is no longer named, or was reached meanwhile.
            return link.connection.close()
        entrance = self._hosts[key] = Entrance(key[1], self._pass, link, room)

        def ended() -> None:
            entrance.close()
            if self._hosts.get(key) is entrance:
                self._hosts[key] = None
                self._regroup()
                self._start(self._reach_again(key, room, 1))

        link.on_end = ended
        self._regroup()

    async def _reach_again(self, key: tuple[str, Door], room: int, pause: float) -> None:
        await asyncio.sleep(pause)  # If the host has gone, the front-end will have said so by then.
        if key in self._hosts:
            await self._reach(key, room, 3 * pause)

    def _regroup(self) -> None:
        gangs: dict[str, list[Entrance]] = {}
        for (gang, _), entrance in self._hosts.items():
            if entrance:
                gangs.setdefault(gang, []).append(entrance)
        self.gangs = list(gangs.values())

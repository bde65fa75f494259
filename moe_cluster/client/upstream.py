"""One address of a client: what is served there, and the best way in."""

import asyncio
import logging
import queue
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

from moe_cluster.calls import Description, Inputs, LayerInfo, Limits
from moe_cluster.client.attempts import Attempts
from moe_cluster.client.cutting import Part, Rotation, parts_for, queued_bytes, spread
from moe_cluster.client.grpc_link import GrpcChannel
from moe_cluster.client.link import Link, Lost, Outcome
from moe_cluster.client.peers import Peer, Peers
from moe_cluster.client.scatter import Scatter
from moe_cluster.client.settings import Dialing, host_of
from moe_cluster.client.window import SendWindow
from moe_cluster.errors import DeadlineExceededError, Error, UnavailableError
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import read_description
from moe_cluster.wire.direct import Envelope, Reply

log = logging.getLogger(__name__)

_DESCRIBE_SECONDS = 20.0
_FALL_BACK_SECONDS = 0.8  # for which a first call waits for the direct way
_OFFER_SECONDS = 300.0  # after which a new one is fetched. So a DNS name is looked up, and the direct way tried, again.
_SHUN_SECONDS = 1.0
_LOST = "the connection was lost"


class Upstream:
    """Lives in the event loop. Only `fail`, `fresh_until` and `forward_here` are for other threads too."""

    def __init__(self, address: str, dialing: Dialing) -> None:
        self.address = address
        self.channel = GrpcChannel(address, dialing)
        self.description: Description | None = None
        self.layers: dict[int, LayerInfo] = {}
        self.offered: pb.DescribeReply | None = None  # the last one with an offer; a forked child begins with it
        self.shunned_until = 0.0
        self.limits = Limits()
        # Calls that continue a pass have their own, or they would wait behind those that a commit is holding.
        self._windows = SendWindow(), SendWindow()
        self.peers: Peers | None = None
        self._fresh_until = 0.0
        self._dialing = dialing
        self._retired: set[Peers] = set()
        self._connecting: asyncio.Task[None] | None = None
        self._said = False

    @property
    def fresh_until(self) -> float:
        """When what it serves must be asked again. 0 if that must be done before it is sent anything."""
        peers = self.peers
        return 0 if peers and peers.was_lost else self._fresh_until

    def shun(self) -> None:
        """Other addresses go first for a while."""
        self.shunned_until = time.monotonic() + _SHUN_SECONDS

    def fail(self) -> None:
        self.shun()
        self._fresh_until = 0

    async def describe(self) -> None:
        self._learn(await self.channel.call("Describe", pb.DescribeRequest(), None))

    def connect(self) -> asyncio.Task[None]:
        """Learns what is served, and opens the direct way. All who wait for that share one task."""
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._connecting

    async def forward(self, envelope: Envelope, inputs: Inputs, attempts: Attempts, turn: int) -> Reply:
        """One try."""
        size, window = queued_bytes(inputs), self._windows[envelope.mark.continues]
        await window.enter(size, attempts.deadline)
        request = _Request(self, envelope._replace(losses=attempts.losses), inputs, attempts, turn)
        try:
            request.send()
            return self._reply(await request.outcome)
        finally:
            request.cancel()
            window.leave(size)

    def forward_here(self, envelope: Envelope, inputs: Inputs, attempts: Attempts, turn: int) -> Reply | None:
        """The same on the calling thread, if the way is open and the request is in one part. Otherwise None."""
        gangs = self.gangs(turn)
        if gangs and parts_for(inputs, gangs) > 1:
            return None
        peer = gangs[0].next() if gangs else self.front()
        outcome = peer.exchange(envelope, inputs, attempts) if peer else self._by_grpc(envelope, inputs, attempts)
        if isinstance(outcome, Lost):
            attempts.left()
            if not gangs:
                return self._reply(UnavailableError(_LOST))
            attempts.losses = 1
            return None
        return None if outcome is None else self._reply(outcome)

    def gangs(self, turn: int) -> list[Rotation[Peer]]:
        """Those whose hosts can be reached, from the one whose turn it is."""
        peers = self.peers
        if not (peers and (gangs := peers.gangs)):
            return []
        first = (turn + peers.turn) % len(gangs)
        return gangs[first:] + gangs[:first]

    def front(self) -> Peer | None:
        peers = self.peers
        front = peers.front if peers else None
        if front is None and self._dialing.transport == "direct":
            raise UnavailableError(f"{self.address}: the direct connection was lost")
        return front

    def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        for peers in filter(None, (self.peers, *self._retired)):
            peers.close()

    def _by_grpc(self, envelope: Envelope, inputs: Inputs, attempts: Attempts) -> Outcome | None:
        stream = self.channel.stream
        if stream is None or stream.retired:
            return None
        answers: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        id = stream.request(envelope, inputs, answers.put)
        try:
            if attempts.meanwhile:
                attempts.meanwhile.run()
            return answers.get(timeout=envelope.timeout)
        except queue.Empty:
            return Lost()
        finally:
            stream.cancel(id)

    def _reply(self, outcome: Reply | Error) -> Reply:
        if isinstance(outcome, Reply):
            return outcome
        if isinstance(outcome, UnavailableError) and not str(outcome).startswith(self.address):
            raise UnavailableError(f"{self.address}: {outcome}")
        raise outcome

    def _learn(self, reply: pb.DescribeReply) -> None:
        description = read_description(reply)
        assert description.limits
        self.limits = description.limits
        for window in self._windows:
            window.limits = self.limits
        self.layers = {info.layer: info for info in description.layers}
        self.description = description

    async def _connect(self) -> None:
        wanted = self._dialing.transport != "grpc"
        inherited = self.offered if self.description is None else None
        try:
            if inherited and not await self._accept(inherited, secrets.randbits(32)):
                self._learn(inherited)
            else:
                reply = await self.channel.call("Describe", pb.DescribeRequest(direct=wanted), _DESCRIBE_SECONDS)
                if wanted and (obstacle := await self._accept(reply)):
                    self._fall_back(obstacle)
                self._learn(reply)
        except Error as error:
            self.fail()
            if isinstance(error, DeadlineExceededError):
                raise UnavailableError(f"{self.address}: no answer") from None
            raise
        self._fresh_until = time.monotonic() + _OFFER_SECONDS

    async def _accept(self, reply: pb.DescribeReply, branch: int = 0) -> str:
        """Opens what is offered. Returns what is in the way, if anything."""
        if self._dialing.pems and not (reply.offer.certificate or reply.offer.plaintext_rows):
            self._replace(None)
            return "it would not be encrypted, since TLS ends before the service"
        peers = Peers(host_of(self.address), reply.offer, branch)
        self._retired.add(peers)  # so that `close` finds it
        with suppress(TimeoutError):
            async with asyncio.timeout(None if self._dialing.transport == "direct" else _FALL_BACK_SECONDS):
                await peers.settled.wait()
        self._retired.discard(peers)
        self._replace(peers)  # If it is only slow, it takes over once it is open.
        self.offered = reply
        return "" if peers.front else peers.failure or f"port {reply.offer.port} does not answer"

    def _fall_back(self, obstacle: str) -> None:
        message = f"{self.address}: no direct transport ({obstacle})"
        if self._dialing.transport == "direct":
            raise UnavailableError(message)
        if not self._said:
            self._said = True
            log.warning("%s; using gRPC, which is slower. transport='grpc' skips the attempt", message)

    def _replace(self, peers: Peers | None) -> None:
        """The earlier connections stay open until their requests have been answered."""
        old, self.peers = self.peers, peers
        if old:
            self._retired.add(old)
            asyncio.get_running_loop().call_later(1, self._close_if_idle, old)

    def _close_if_idle(self, old: Peers) -> None:
        if old.busy:
            asyncio.get_running_loop().call_later(1, self._close_if_idle, old)
        else:
            self._retired.discard(old)
            old.close()


class _Request(Scatter):
    """It goes straight to the hosts if it can. After a loss it goes to the front-end, which knows which are left."""

    def __init__(self, upstream: Upstream, envelope: Envelope, inputs: Inputs, attempts: Attempts, turn: int) -> None:
        super().__init__(envelope, inputs, attempts.deadline)
        self._loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[Reply | Error] = self._loop.create_future()
        self._upstream = upstream
        self._turn = turn
        self._at_hosts = self._by_grpc = False

    def route(self) -> Sequence[tuple[Link, Part]]:
        gangs = [] if self.envelope.losses else self._upstream.gangs(self._turn)
        self._at_hosts = bool(gangs)
        if gangs:
            return [(peer.link, part) for peer, part in spread(self.inputs, gangs)]
        front = self._upstream.front()
        self._by_grpc = front is None
        return [(front.link if front else self._upstream.channel.link(), Part(self.inputs))]

    def lost(self, loss: Lost) -> None:
        if not self._at_hosts:
            raise UnavailableError(_LOST)

    def deliver(self, outcome: Reply | Error) -> None:
        if self._by_grpc:  # That link delivers on a thread of its own.
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._settle, outcome)
        else:
            self._settle(outcome)

    def _settle(self, outcome: Reply | Error) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)

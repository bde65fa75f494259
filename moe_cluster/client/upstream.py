"""One address of a client: what is served there, and the best way in."""

import asyncio
import itertools
import logging
import queue
import secrets
import time
from contextlib import suppress
from functools import partial

from moe_cluster.calls import Description, Inputs, LayerInfo
from moe_cluster.client.attempts import Attempts
from moe_cluster.client.cutting import Part, spread
from moe_cluster.client.entrances import Entrance, Entrances
from moe_cluster.client.grpc_link import GrpcChannel
from moe_cluster.client.link import Link, Lost, Outcome
from moe_cluster.client.settings import Dialing, host_of
from moe_cluster.errors import ConfigError, DeadlineExceededError, Error, UnavailableError
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import read_description
from moe_cluster.wire.direct import Envelope, Reply, joined

log = logging.getLogger(__name__)

_DESCRIBE_SECONDS = 20.0
_FALL_BACK_SECONDS = 0.8  # for which a first call waits for the direct way
_OFFER_SECONDS = 300.0  # after which a new one is fetched. So a DNS name is looked up, and the direct way tried, again.
_SHUN_SECONDS = 1.0


class Upstream:
    """Lives in the event loop. Only `fail` and `forward_here` may be called from other threads."""

    def __init__(self, address: str, dialing: Dialing) -> None:
        self.address, self.channel = address, GrpcChannel(address, dialing)
        self.description: Description | None = None
        self.layers: dict[int, LayerInfo] = {}
        self.offered: pb.DescribeReply | None = None  # the last one with an offer; a forked child begins with it
        self.shunned_until = self.fresh_until = 0.0
        self._dialing = dialing
        self._entrances: Entrances | None = None
        self._retired: set[Entrances] = set()
        self._connecting: asyncio.Task[None] | None = None
        self._host_turns = itertools.count()
        self._said = False

    def fail(self) -> None:
        """Other addresses go first for a while, and this one is asked afresh what it serves."""
        self.shunned_until, self.fresh_until = time.monotonic() + _SHUN_SECONDS, 0.0

    async def describe(self, timeout: float, direct: bool = False) -> pb.DescribeReply:
        reply: pb.DescribeReply = await self.channel.call("Describe", pb.DescribeRequest(direct=direct), timeout)
        self._learn(reply)
        return reply

    def connect(self) -> asyncio.Task[None]:
        """Learns what is served, and opens the direct way. All who wait for that share one task."""
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._connecting

    async def forward(self, envelope: Envelope, inputs: Inputs, attempts: Attempts, turn: int) -> Reply | None:
        """One try. Returns None if it must be repeated at once, having lost its hosts or met two sets of weights."""
        entrances, front = self._entrances, self._front()
        sends: list[tuple[Link, Envelope, Inputs]]
        if entrances and entrances.gangs and not attempts.losses:
            parts = self._spread(inputs, entrances, attempts, turn)
            sends = [(host.link, envelope._replace(share=part.share), part.inputs) for host, part in parts]
        else:
            sends = [(front.link if front else self.channel.link(), envelope._replace(losses=attempts.losses), inputs)]
        outcomes = await _exchange(sends, from_a_thread=front is None)
        replies = [
            self._reply(outcome, attempts, at_front=not front or sends[0][0] is front.link) for outcome in outcomes
        ]
        if not all(replies):
            return None
        if (whole := joined(replies, at_once=True)) is None:  # type: ignore[arg-type]
            attempts.one_gang = True
        return whole

    def forward_here(self, envelope: Envelope, inputs: Inputs, attempts: Attempts, turn: int) -> Reply | None:
        """The same on the calling thread, if the way is open and the request is in one part. Otherwise None."""
        entrances, entrance = self._entrances, (front := self._front())
        if entrances and (parts := self._spread(inputs, entrances, attempts, turn)):
            (entrance, _), *others = parts
            if others:
                return None
        if entrance:
            outcome = entrance.exchange(envelope, inputs, attempts.deadline)
        elif (stream := self.channel.stream) and not stream.retired:
            answers: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
            id = stream.request(envelope, inputs, answers.put)
            try:
                outcome = answers.get(timeout=attempts.left())
            except queue.Empty:
                raise attempts.error() from None
            finally:
                stream.cancel(id)
        else:
            return None
        return None if outcome is None else self._reply(outcome, attempts, at_front=entrance is front)

    def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        for entrances in filter(None, (self._entrances, *self._retired)):
            entrances.close()

    def _spread(
        self, inputs: Inputs, entrances: Entrances, attempts: Attempts, turn: int
    ) -> list[tuple[Entrance, Part]]:
        if not (gangs := entrances.gangs):
            return []
        first = (turn + entrances.turn) % len(gangs)
        gangs = [gangs[first]] if attempts.one_gang else gangs[first:] + gangs[:first]
        return spread(inputs, gangs, next(self._host_turns) + entrances.turn)

    def _front(self) -> Entrance | None:
        front = self._entrances.front if self._entrances else None
        if front is None and self._dialing.transport == "direct":
            raise UnavailableError(f"{self.address}: the direct connection was lost")
        return front

    def _reply(self, outcome: Outcome, attempts: Attempts, at_front: bool) -> Reply | None:
        if isinstance(outcome, Reply):
            return outcome
        if isinstance(outcome, Lost):
            attempts.left()
            if not at_front:  # The front-end knows which hosts are left, and counts any further losses.
                attempts.losses = 1
                return None
            outcome = UnavailableError("the connection was lost")
        if isinstance(outcome, UnavailableError) and not str(outcome).startswith(self.address):
            outcome = UnavailableError(f"{self.address}: {outcome}")
        raise outcome

    def _learn(self, reply: pb.DescribeReply) -> None:
        description = read_description(reply)
        self.layers, self.description = {info.layer: info for info in description.layers}, description

    async def _connect(self) -> None:
        wanted = self._dialing.transport != "grpc"
        try:
            if (
                self.offered
                and self.description is None
                and await self._accept(self.offered, secrets.randbits(32)) == ""
            ):
                self._learn(self.offered)
            else:
                reply = await self.channel.call("Describe", pb.DescribeRequest(direct=wanted), _DESCRIBE_SECONDS)
                if wanted and (obstacle := await self._accept(reply)):
                    self._fall_back(obstacle, reply.HasField("offer"))
                self._learn(reply)
        except Error as error:
            self.fail()
            if isinstance(error, DeadlineExceededError):
                raise UnavailableError(f"{self.address}: no answer") from None
            raise
        self.fresh_until = time.monotonic() + _OFFER_SECONDS

    async def _accept(self, reply: pb.DescribeReply, branch: int = 0) -> str:
        """Opens what is offered. Returns what is in the way, if anything."""
        if not reply.HasField("offer"):
            self._replace(None)
            return "the server is an older release, which offers none"
        if self._dialing.pems and not reply.offer.certificate:
            self._replace(None)
            return "it would not be encrypted, since TLS ends before the service"
        entrances = Entrances(host_of(self.address), reply.offer, branch)
        self._retired.add(entrances)  # so that `close` finds it
        with suppress(TimeoutError):
            async with asyncio.timeout(None if self._dialing.transport == "direct" else _FALL_BACK_SECONDS):
                await entrances.settled.wait()
        self._retired.discard(entrances)
        self._replace(entrances)  # If it is only slow, it takes over once it is open.
        self.offered = reply
        return "" if entrances.front else entrances.failure or f"port {reply.offer.port} does not answer"

    def _fall_back(self, obstacle: str, offered: bool) -> None:
        message = f"{self.address}: no direct transport ({obstacle})"
        if self._dialing.transport == "direct":
            raise (UnavailableError if offered else ConfigError)(message)
        if not self._said:
            self._said = True
            log.warning("%s; using gRPC, which is slower. transport='grpc' skips the attempt", message)

    def _replace(self, entrances: Entrances | None) -> None:
        """The earlier connections stay open until their requests have been answered."""
        old, self._entrances = self._entrances, entrances

        def close_if_idle(old: Entrances) -> None:
            if old.busy:
                asyncio.get_running_loop().call_later(1, close_if_idle, old)
            else:
                self._retired.discard(old)
                old.close()

        if old:
            self._retired.add(old)
            asyncio.get_running_loop().call_later(1, close_if_idle, old)
        if entrances and entrances.front:
            entrances.front.link.on_end = partial(self._lose, entrances)

    def _lose(self, entrances: Entrances) -> None:
        entrances.close()
        if self._entrances is entrances:
            self.fail()


async def _exchange(sends: list[tuple[Link, Envelope, Inputs]], from_a_thread: bool) -> list[Outcome]:
    """Returns every outcome in order, or the first that is no reply. Whatever is still out is then withdrawn."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[list[Outcome]] = loop.create_future()
    replies: dict[int, Outcome] = {}

    def deliver(index: int, outcome: Outcome) -> None:
        replies[index] = outcome
        if done.done():
            return
        if not isinstance(outcome, Reply):
            done.set_result([outcome])
        elif len(replies) == len(sends):
            done.set_result([replies[index] for index in range(len(sends))])

    def hand_over(index: int, outcome: Outcome) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(deliver, index, outcome)

    sent = []
    try:
        for index, (link, envelope, inputs) in enumerate(sends):
            sent.append((link, link.request(envelope, inputs, partial(hand_over if from_a_thread else deliver, index))))
        return await done
    finally:
        for link, id in sent:
            link.cancel(id)

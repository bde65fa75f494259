"""The one core under `forward`, `submit` and `AsyncClient`: deadlines, retries, waves and pins."""

import asyncio
import operator
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moe_cluster.arrays import like
from moe_cluster.calls import Description, Inputs, Receipt
from moe_cluster.client.attempts import Attempts
from moe_cluster.client.cutting import wave_tokens
from moe_cluster.client.pins import Pins
from moe_cluster.client.pool import Pool, some_of
from moe_cluster.client.settings import CLOSED, Dialing, is_dns_name
from moe_cluster.client.upstream import Upstream
from moe_cluster.errors import CancelledError, Error, InvalidArgumentError, UnavailableError
from moe_cluster.wire import fp8
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import to_dict
from moe_cluster.wire.direct import Envelope, Reply, joined
from moe_cluster.wire.moe_pb2_dicts import UpdateProgressDict
from moe_cluster.wire.rows import call_from

T = TypeVar("T")
OnReply = Callable[[Receipt], object] | None
OnProgress = Callable[[UpdateProgressDict], object] | None

_ALWAYS_FITS = 32 << 10  # bytes of rows, which no service's limits refuse


class Outgoing(NamedTuple):
    """A forward call, ready to be sent."""

    layer: int
    inputs: Inputs  # flat, and as they travel
    x: Any  # as it was given
    dtype: np.dtype
    on_reply: OnReply
    routing: tuple[Any, ...]  # as it was given

    @classmethod
    def of(cls, layer: int, x: Any, routing: tuple[Any, ...], in_fp8: bool, on_reply: OnReply) -> "Outgoing":
        try:
            number = operator.index(layer)
        except TypeError:
            raise InvalidArgumentError(f"layer: expected a layer's number, got {layer!r}") from None
        inputs = Inputs.of(x, *routing).flat()
        sent = inputs._replace(x=fp8.pack(inputs.x)) if in_fp8 else inputs
        return cls(number, sent, x, inputs.x.dtype, on_reply, routing)

    def answer(self, reply: Reply) -> Any:
        if self.on_reply:
            self.on_reply(Receipt(*reply[1:]))
        return like(self.x, fp8.unpack(reply.y, self.dtype) if reply.y.dtype == fp8.FP8 else reply.y, *self.routing)


@dataclass(eq=False)
class Core:
    """Lives in one event loop. Only `forward_here` may be called from other threads."""

    dialing: Dialing
    pins: Pins

    def __post_init__(self) -> None:
        self.pool, self.closed = Pool(self.dialing), False
        self._has_choice = len(self.dialing.addresses) > 1 or is_dns_name(self.dialing.addresses[0])
        self._closing = asyncio.Event()
        self._noted: object = None

    def successor(self) -> "Core":
        """For a forked child. It shares no connection, and needs no gRPC while the offers last."""
        core = Core(self.dialing, self.pins)
        for new, old in zip(core.pool.upstreams, self.pool.upstreams, strict=True):
            new.offered = old.offered
        return core

    async def forward(self, call: Outgoing, attempts: Attempts) -> Reply:
        replies: list[Reply] = []
        sent = 0  # tokens

        async def next_wave() -> Reply | None:
            upstream, turn = await self.pool.holder(call.layer, self._turn(call, attempts))
            self._note_weights()
            wave = call.inputs.rows(sent, sent + self._most_tokens(upstream, call))
            envelope = self._envelope(call.layer, attempts)
            try:
                reply = await upstream.forward(envelope, wave, attempts, turn)
            except UnavailableError:
                upstream.fail()
                raise
            except InvalidArgumentError:  # A host counts tokens from the start of its own part.
                call_from(upstream.layers[call.layer], call.inputs)
                raise
            if reply:
                self.pins.check(call.layer, reply.digest, envelope.digest)
            return reply

        while not replies or sent < len(call.inputs.x):
            if reply := await self._retrying(next_wave, attempts):
                attempts.failures = attempts.losses = 0
                if replies and replies[0].digest != reply.digest:  # An answer is never a mix of old and new weights.
                    replies, sent, attempts.one_gang = [], 0, True
                else:
                    replies.append(reply)
                    sent += len(reply.y)
        whole = joined(replies, at_once=False)
        assert whole
        return whole

    def forward_here(self, call: Outgoing, attempts: Attempts) -> Reply | None:
        """A first try on the calling thread, which wakes no other. Returns None if `forward` must take over."""
        picked = self.pool.pick(self._turn(call, attempts), call.layer)
        if picked is None or not self.pool.is_ready(upstream := picked[0]):
            return None
        if len(call.inputs.x) > self._most_tokens(upstream, call):
            return None
        envelope = self._envelope(call.layer, attempts)
        try:
            reply = upstream.forward_here(envelope, call.inputs, attempts, picked[1])
        except UnavailableError as error:
            upstream.fail()
            if not self.closed:
                attempts.pause_after(error)  # A first failure is followed by no pause, if by any try.
            return None
        if reply:
            self.pins.check(call.layer, reply.digest, envelope.digest)
        return reply

    async def describe(self, attempts: Attempts) -> Description:
        async def ask_all() -> Description:
            tasks = [asyncio.create_task(upstream.describe(attempts.left())) for upstream in self.pool.upstreams]
            try:
                await some_of(tasks)
            finally:
                for task in tasks:
                    task.cancel()
            return self.pool.describe()

        self.pins.note(description := await self._retrying(ask_all, attempts))
        return description

    async def pin(self, attempts: Attempts) -> None:
        self.pins.move_to(await self.describe(attempts))

    async def call(self, method: str, request: Any, attempts: Attempts) -> Any:
        """A gRPC call to any one address. Returns its reply as a dict."""

        async def once() -> Any:
            upstream, _ = self.pool.pick(self.pool.turn()) or (None, 0)
            assert upstream
            try:
                return await upstream.channel.call(method, request, attempts.left())
            except UnavailableError:
                upstream.fail()
                raise

        return to_dict(await self._retrying(once, attempts))

    async def update(self, request: pb.UpdateRequest, attempts: Attempts, tell: OnProgress) -> list[UpdateProgressDict]:
        """Updates every address in turn."""
        layers: list[UpdateProgressDict] = []

        def note(message: pb.UpdateProgress) -> None:
            layers.append(to_dict(message))
            if tell:
                tell(layers[-1])

        for upstream in self.pool.upstreams:
            call = upstream.channel.call
            await self._retrying(lambda call=call: call("Update", request, attempts.left(), note), attempts)  # type: ignore[misc]
        return layers

    async def close(self) -> None:
        self.closed = True
        self._closing.set()
        for upstream in self.pool.upstreams:
            upstream.close()
        threads = [upstream.channel.close() for upstream in self.pool.upstreams]
        for _ in range(1000):  # Not for ever: gRPC may hang in a forked child.
            await asyncio.sleep(0.001)
            if not any(thread.is_alive() for thread in threads):
                break

    async def _retrying(self, once: Callable[[], Awaitable[T]], attempts: Attempts) -> T:
        """The only retry loop. The server keeps the deadline too, but not while it is frozen or out of reach."""
        try:
            async with asyncio.timeout(attempts.left()):
                while not self.closed:
                    try:
                        return await once()
                    except UnavailableError as error:
                        if not self.closed and (pause := attempts.pause_after(error)):
                            await asyncio.wait([waiter := asyncio.create_task(self._closing.wait())], timeout=pause)
                            waiter.cancel()
        except TimeoutError as error:
            raise (error if isinstance(error, Error) else attempts.error()) from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not self.closed or (task and task.cancelling()):  # Otherwise `close` ended a task that this awaited.
                raise
        raise CancelledError(CLOSED)

    def _turn(self, call: Outgoing, attempts: Attempts) -> int:
        if attempts.turn is None:
            attempts.turn = self.pool.turn(call.layer)
        return attempts.turn

    def _envelope(self, layer: int, attempts: Attempts) -> Envelope:
        return Envelope(layer, attempts.left(), self._has_choice and attempts.looking_round, self.pins.demanded(layer))

    def _most_tokens(self, upstream: Upstream, call: Outgoing) -> int:
        limits = upstream.description and upstream.description.limits
        assert limits
        if call.inputs.nbytes <= _ALWAYS_FITS:
            return limits.max_request_tokens
        return wave_tokens(call.inputs, upstream.layers[call.layer], limits)

    def _note_weights(self) -> None:
        if self._noted is not self.pool.checked:
            self._noted = self.pool.checked
            for description in filter(None, self.pool.checked):
                self.pins.note(description)

"""The one core under `forward`, `submit` and `AsyncClient`: deadlines, retries, waves and versions."""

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
from moe_cluster.client.pool import Pool
from moe_cluster.client.settings import CLOSED, Dialing, is_dns_name
from moe_cluster.client.updating import update_all
from moe_cluster.client.upstream import Upstream
from moe_cluster.client.versions import Versions
from moe_cluster.errors import CancelledError, Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError
from moe_cluster.wire import fp8
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import to_dict
from moe_cluster.wire.direct import Envelope, Reply, joined
from moe_cluster.wire.moe_pb2_dicts import UpdateProgressDict
from moe_cluster.wire.passes import PassCall, Passes
from moe_cluster.wire.rows import cast, renumbered

T = TypeVar("T")
OnReply = Callable[[Receipt], object] | None
OnProgress = Callable[[UpdateProgressDict], object] | None

_PASSING_FOR_ROWS = UnavailableError, ResourceExhaustedError  # failures after which a forward call is tried again


class Outgoing(NamedTuple):
    """A forward call, ready to be sent."""

    layer: int
    inputs: Inputs  # flat, and as they travel
    dtype: np.dtype  # of x as it was given
    restore: Callable[[np.ndarray], Any]  # It gives an answer the kind and shape that x had.
    on_reply: OnReply
    place: PassCall  # in its pass

    def answer(self, reply: Reply) -> Any:
        if self.on_reply:
            self.on_reply(Receipt(*reply[1:4]))
        return self.restore(cast(reply.y, self.dtype))


@dataclass(eq=False)
class Core:
    """Lives in one event loop. Only `enter`, `leave` and `forward_here` may be called from other threads."""

    dialing: Dialing
    versions: Versions

    def __post_init__(self) -> None:
        self.pool = Pool(self.dialing, self.versions, Passes())
        self._loop: asyncio.AbstractEventLoop | None = None
        self.closed = False
        self._has_choice = len(self.dialing.addresses) > 1 or is_dns_name(self.dialing.addresses[0])
        self._closing = asyncio.Event()
        self._updates: set[asyncio.Task[None]] = set()

    def successor(self) -> "Core":
        """For a forked child. It shares no connection, and needs no gRPC while the offers last."""
        core = Core(self.dialing, self.versions)
        for new, old in zip(core.pool.upstreams, self.pool.upstreams, strict=True):
            new.offered = old.offered
        return core

    def move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        """Another loop's sockets close when they are collected, since that loop no longer runs."""
        if self._loop not in (None, loop):
            for upstream in self.pool.upstreams:
                upstream.channel.close()
            self.pool = Pool(self.dialing, self.versions, self.pool.passes)
            self._closing = asyncio.Event()
        self._loop = loop

    def enter(
        self, caller: object, layer: int, x: Any, routing: tuple[Any, ...], in_fp8: bool, on_reply: OnReply
    ) -> Outgoing:
        """On the caller's thread. `leave` must follow."""
        try:
            number = operator.index(layer)
        except TypeError:
            raise InvalidArgumentError(f"layer: expected a layer's number, got {layer!r}") from None
        inputs = Inputs.of(x, *routing).flat()
        sent = inputs._replace(x=fp8.pack(inputs.x)) if in_fp8 else inputs
        restore = like(x, *routing)
        return Outgoing(number, sent, inputs.x.dtype, restore, on_reply, self.pool.passes.enter(number, caller))

    def leave(self, call: Outgoing, reply: Reply | None, taken: bool = True) -> None:
        self.pool.passes.leave(call.place, reply is not None, taken)

    async def answer(self, call: Outgoing, attempts: Attempts, taken: bool) -> Any:
        """`forward`, and then `leave`. `taken` says whether the caller has the answer once this returns."""
        reply = None
        try:
            reply = await self.forward(call, attempts)
        finally:
            self.leave(call, reply, taken or reply is None)
        return call.answer(reply)

    async def forward(self, call: Outgoing, attempts: Attempts) -> Reply:
        replies: list[Reply] = []
        answered_at: Upstream | None = None
        sent = 0  # tokens

        async def next_wave() -> tuple[Upstream, Reply]:
            upstream, turn = await self.pool.holder(call.layer, self._turn(call, attempts))
            limits = upstream.limits
            wave = call.inputs.rows(sent, sent + wave_tokens(call.inputs, limits))
            try:
                reply = await upstream.forward(self._envelope(call, attempts), wave, attempts, turn)
            except UnavailableError:
                upstream.fail()
                raise
            except ResourceExhaustedError:
                attempts.retries &= wave.nbytes < limits.max_message_bytes - 128  # Else one row is past the limit.
                raise
            except InvalidArgumentError as error:
                raise renumbered(error, sent) from None
            if not self._is_agreed(upstream, reply):
                await self._describe()
            return upstream, reply

        while not replies or sent < len(call.inputs.x):
            answered_at, reply = await self._retrying(next_wave, attempts, _PASSING_FOR_ROWS)
            attempts.failures = attempts.losses = 0
            is_mixed = bool(replies) and not joined([replies[0], reply], at_once=False)
            if is_mixed or not self._is_agreed(answered_at, reply):  # An answer is wholly of one version.
                replies.clear()
                sent = 0
            else:
                replies.append(reply)
                sent += reply.tokens
        whole = joined(replies, at_once=False)
        assert whole and answered_at
        call.place.require_one_version(answered_at.address, whole.version, self.versions.agreed)
        return whole

    def forward_here(self, call: Outgoing, attempts: Attempts) -> Reply | None:
        """A first try on the calling thread, which wakes no other. Returns None if `forward` must take over."""
        picked = self.pool.pick(self._turn(call, attempts), call.layer)
        if picked is None:
            return None
        upstream, turn = picked
        if not self.pool.is_ready(upstream) or len(call.inputs.x) > wave_tokens(call.inputs, upstream.limits):
            return None
        try:
            reply = upstream.forward_here(self._envelope(call, attempts), call.inputs, attempts, turn)
        except ResourceExhaustedError:  # `forward` waits for room.
            return None
        except UnavailableError as error:
            upstream.fail()
            if not self.closed:
                attempts.pause_after(error)  # Counts the failure, and raises if no retry is allowed.
            return None
        if reply is None or not self._is_agreed(upstream, reply):
            return None
        call.place.require_one_version(upstream.address, reply.version, self.versions.agreed)
        return reply

    async def describe(self, attempts: Attempts) -> Description:
        return await self._retrying(self._describe, attempts)

    async def pin(self, attempts: Attempts) -> Description:
        self.versions.move_to(whole := await self.describe(attempts))
        self.pool.passes.forget()
        return whole

    async def call(self, attempts: Attempts, method: str, request: Any) -> Any:
        """A gRPC call to any one address. Returns its reply as a dict."""

        async def once() -> Any:
            upstream, _ = self.pool.pick(self.pool.turns.current) or (None, 0)
            assert upstream
            try:
                return await upstream.channel.call(method, request, attempts.left())
            except UnavailableError:
                upstream.shun()  # Its direct connections may well be sound.
                raise

        return to_dict(await self._retrying(once, attempts))

    async def update(self, attempts: Attempts, request: pb.UpdateRequest, tell: OnProgress) -> list[UpdateProgressDict]:
        layers: list[UpdateProgressDict] = []

        def note(message: pb.UpdateProgress) -> None:
            layers.append(to_dict(message))
            if tell:
                tell(layers[-1])

        attempts.retries = False
        updating = asyncio.create_task(update_all(self.dialing, request, attempts, note))
        self._updates.add(updating)
        updating.add_done_callback(self._updates.discard)
        await self._retrying(lambda: updating, attempts)
        return layers

    async def close(self) -> None:
        self.closed = True
        self._closing.set()
        for updating in self._updates:
            updating.cancel()
        for upstream in self.pool.upstreams:
            upstream.close()
        threads = [upstream.channel.close() for upstream in self.pool.upstreams]
        for _ in range(1000):  # Not for ever: gRPC may hang in a forked child.
            await asyncio.sleep(0.001)
            if not any(thread.is_alive() for thread in threads):
                break

    async def _retrying(
        self,
        once: Callable[[], Awaitable[T]],
        attempts: Attempts,
        passing: tuple[type[Error], ...] = (UnavailableError,),
    ) -> T:
        """The only retry loop. The server keeps the deadline too, but not while it is frozen or out of reach."""
        try:
            async with asyncio.timeout(attempts.left()):
                while not self.closed:
                    try:
                        return await once()
                    except passing as error:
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
            attempts.turn = self.pool.turns.take(call.layer, self.pool.successors)
        return attempts.turn

    async def _describe(self) -> Description:
        await self.pool.refresh()
        return await self.pool.describe()

    def _is_agreed(self, upstream: Upstream, reply: Reply) -> bool:
        """Whether the reply's version is known to belong with the other addresses'. A lone address has no others."""
        if self.versions.agreed.get(upstream.address) == reply.version:
            return True
        if len(self.pool.upstreams) == 1:
            self.versions.agree({upstream.address: reply.version})
        return len(self.pool.upstreams) == 1

    def _envelope(self, call: Outgoing, attempts: Attempts) -> Envelope:
        impatient, mark = self._has_choice and attempts.looking_round, self.pool.passes.mark(call.place)
        return Envelope(call.layer, attempts.left(), impatient, self.versions.demanded(call.layer), mark=mark)

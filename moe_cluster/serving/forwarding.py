"""`Forward` and `ForwardStream`: from a message to the batcher, and from its answer to a reply."""

import asyncio
import math
from typing import Any, NamedTuple

import grpc
import numpy as np

from moe_cluster.arrays import FLOATS
from moe_cluster.calls import Description, Inputs, Limits, check_call
from moe_cluster.errors import CancelledError, Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError
from moe_cluster.monitoring.meters import Meters
from moe_cluster.serving.admission import Admission, Ticket
from moe_cluster.serving.batcher import Batcher
from moe_cluster.serving.queue import Answer, Caller
from moe_cluster.wire import fp8
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import error_reply
from moe_cluster.wire.frames import Frame, read_frame, write_frame

# Past either of these a stream is not read, so a client that reads no replies fills its own buffers and not ours.
_STREAM_REQUESTS = 1024
_STREAM_BYTES = 256 << 20
_LONGEST_TIMEOUT = 365 * 86400.0
STARTING = "the hosts are starting"


class Served(NamedTuple):
    description: Description
    batcher: Batcher


class _Accepted(NamedTuple):
    id: int
    shape: tuple[int, ...]
    dtype: np.dtype
    answer: asyncio.Future[Answer]

    def reply(self) -> bytes:
        """Raises what the request failed with."""
        if self.answer.cancelled():
            raise CancelledError("the request was cancelled")
        y, queue_seconds, compute_seconds = self.answer.result()
        if self.dtype == fp8.FP8:
            y = fp8.pack(y)
        elif y.dtype != self.dtype:
            with np.errstate(over="ignore"):  # too large for float16 is infinity, in that row alone
                y = y.astype(self.dtype)
        reply = pb.ForwardReply(id=self.id, queue_seconds=queue_seconds, compute_seconds=compute_seconds)
        return write_frame(reply, {"y": y.reshape(self.shape)})


class Forwarding:
    def __init__(self, limits: Limits) -> None:
        self.served: Served | None = None  # until the hosts are first ready
        self.admission, self.meters, self._limits = Admission(limits), Meters(), limits

    async def unary(self, context: Any) -> bytes:
        code = "CANCELLED"
        try:
            ticket = self.admission.admit(context.peer())
            context.add_done_callback(lambda _: self.admission.release(ticket))
            async with ticket.account.receiving:
                accepted = self.accept(read_frame(pb.ForwardRequest, await context.read()), ticket, context)
            # When the call's deadline passes or its client goes, gRPC cancels this task, and so the future.
            await accepted.answer
            reply, code = accepted.reply(), "OK"
            return reply
        except Error as error:
            code = error.code
            raise
        finally:
            late = code == "CANCELLED" and (left := context.time_remaining()) is not None and left < 0.05
            self.meters.outcomes["DEADLINE_EXCEEDED" if late else code] += 1

    async def stream(self, context: Any) -> None:
        with self.admission.stream(context.peer()):
            await _StreamSession(self, context).run()

    def accept(self, frame: Frame, ticket: Ticket, context: Any = None) -> _Accepted:
        """Sizes are checked while the tensors are still views of the message."""
        if self.served is None:
            raise UnavailableError(STARTING)
        request, (description, batcher) = frame.message, self.served
        if not request.timeout_seconds >= 0:
            raise InvalidArgumentError(f"timeout_seconds: expected 0 or more, got {request.timeout_seconds}")
        info, inputs = description.layer(request.layer), frame.inputs()
        x, dtype = inputs.x, FLOATS[info.dtype]
        if (tokens := math.prod(x.shape[:-1])) > (most := self._limits.max_request_tokens):
            raise ResourceExhaustedError(f"x: {tokens} tokens, but max_request_tokens is {most}")
        self.admission.charge(ticket, frame.size + _converted_bytes(inputs, dtype))
        if x.dtype == fp8.FP8:
            inputs = inputs._replace(x=fp8.unpack(x, dtype))
        timeout = request.timeout_seconds or (context and context.time_remaining())
        caller = Caller(ticket.client, min(timeout, _LONGEST_TIMEOUT) if timeout else None, request.impatient)
        return _Accepted(request.id, x.shape, x.dtype, batcher.submit(check_call(info, inputs), caller))


def _converted_bytes(inputs: Inputs, dtype: np.dtype) -> int:
    """Of the copies that `check_call` will make in the layer's own dtypes."""
    wanted = (dtype, np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.float32))
    return sum(a.size * to.itemsize for a, to in zip(inputs, wanted, strict=True) if a is not None and a.dtype != to)


class _StreamSession:
    def __init__(self, forwarding: Forwarding, context: Any) -> None:
        self._forwarding, self._context, self._client = forwarding, context, context.peer()
        self._in_flight: dict[int, asyncio.Future[Answer]] = {}
        self._tickets: set[Ticket] = set()
        self._replies: asyncio.Queue[tuple[bytes, Ticket | None] | None] = asyncio.Queue()
        self._owed = self._owed_bytes = 0  # replies not yet written
        self._written = asyncio.Event()

    async def run(self) -> None:
        await self._context.send_initial_metadata(())
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._replies.put_nowait(None))
        try:
            while not reader.done() or self._owed:
                if (finished := await self._replies.get()) is not None:
                    await self._write(*finished)
            reader.result()
        finally:
            reader.cancel()
            for answer in self._in_flight.values():
                answer.cancel()
            for ticket in self._tickets:
                self._forwarding.admission.release(ticket)

    async def _read(self) -> None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            frame = read_frame(pb.ForwardRequest, data)  # a message with no id to answer ends the stream
            if not frame.message.cancel:
                self._start(frame)
            elif answer := self._in_flight.get(frame.message.id):
                answer.cancel()
            del data, frame
            while self._owed >= _STREAM_REQUESTS or self._owed_bytes >= _STREAM_BYTES:
                self._written.clear()
                await self._written.wait()

    def _start(self, frame: Frame) -> None:
        id, ticket = frame.message.id, None
        self._owed += 1
        try:
            if id in self._in_flight:
                raise InvalidArgumentError(f"id: expected one that is not in flight on this stream, got {id}")
            self._tickets.add(ticket := self._forwarding.admission.admit(self._client))
            accepted = self._forwarding.accept(frame, ticket)
        except Error as error:
            self._refuse(id, error, ticket)
        else:
            self._in_flight[id] = accepted.answer
            accepted.answer.add_done_callback(lambda _: self._answer(accepted, ticket))
        self._owed_bytes += ticket.bytes if ticket else 0

    def _answer(self, accepted: _Accepted, ticket: Ticket | None) -> None:
        """At once, not when it can be written: until it is copied, one row keeps its whole step in memory."""
        del self._in_flight[accepted.id]
        try:
            self._replies.put_nowait((accepted.reply(), ticket))
            self._forwarding.meters.outcomes["OK"] += 1
        except Error as error:
            self._refuse(accepted.id, error, ticket)

    def _refuse(self, id: int, error: Error, ticket: Ticket | None) -> None:
        self._forwarding.meters.outcomes[error.code] += 1
        self._replies.put_nowait((error_reply(id, error).SerializeToString(), ticket))
        error.__traceback__ = None  # it would keep the rows in a cycle, for the garbage collector to find

    async def _write(self, reply: bytes, ticket: Ticket | None) -> None:
        await self._context.write(reply)
        self._owed -= 1
        if ticket:
            self._owed_bytes -= ticket.bytes
            self._tickets.remove(ticket)
            self._forwarding.admission.release(ticket)
        self._written.set()

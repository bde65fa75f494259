"""`Forward` and `ForwardStream`: from a gRPC message to the ingress, and from its answer to a reply."""

import asyncio
import hashlib
import math
import time
from collections import deque
from functools import partial
from typing import Any

import grpc

from moe_cluster.errors import CancelledError, DeadlineExceededError, Error, InvalidArgumentError, UnavailableError
from moe_cluster.serving.admission import REQUEST_OVERHEAD, Ticket
from moe_cluster.serving.ingress import Deliver, Ingress
from moe_cluster.serving.jobs import Job
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import error_reply
from moe_cluster.wire.direct import Envelope, Reply
from moe_cluster.wire.messages import Parsed, read_message, write_message

# Past either of these a stream is not read, so a client that reads no replies fills its own buffers and not ours.
_STREAM_REQUESTS = 1024
_STREAM_BYTES = 256 << 20
_SLOWEST = 50e6  # bytes a second. gRPC does not show a reply's progress, so one that takes longer counts as stalled.


def client_of(context: Any) -> int:
    """A number for the caller's connection, which its direct connections share."""
    return int.from_bytes(hashlib.blake2b(context.peer().encode(), digest_size=8).digest())


class _RpcSession:
    def __init__(self, ingress: Ingress, context: Any) -> None:
        self._ingress, self._admission, self._context = ingress, ingress.admission, context
        self.client, self.deadline = client_of(context), math.inf
        self._sent_by = math.inf  # when the reply that gRPC is sending should have left

    def stalled_seconds(self, now: float) -> float:
        return now - self._sent_by

    def _accept(self, parsed: Parsed, ticket: Ticket, timeout: float | None, deliver: Deliver) -> Job:
        request = parsed.message
        self._admission.charge(ticket, parsed.size + REQUEST_OVERHEAD)
        envelope = Envelope(request.layer, timeout or 0, request.impatient, request.weights_digest[:64])
        job = self._ingress.accept(ticket, envelope, parsed.inputs(), deliver)
        self.deadline, job.id = job.deadline, request.id
        return job

    def _sending(self, reply: bytes) -> bytes:
        self._sent_by = time.monotonic() + len(reply) / _SLOWEST
        return reply

    def _interrupted(self) -> Error:
        late = (left := self._context.time_remaining()) is not None and left < 0.05
        return DeadlineExceededError("the deadline passed") if late else CancelledError("the request was cancelled")


class UnarySession(_RpcSession):
    async def run(self) -> bytes:
        context, answer = self._context, asyncio.get_running_loop().create_future()
        try:
            self._ticket = ticket = self._admission.admit(self.client)
            context.add_done_callback(self._end)
            self._admission.watch(self)
            ticket.account.receiving = ticket.account.receiving or asyncio.Semaphore(2)
            async with ticket.account.receiving:
                parsed = read_message(pb.ForwardRequest, await context.read())
            timeout = parsed.message.timeout_seconds or context.time_remaining()
            job = self._accept(parsed, ticket, timeout, lambda got: None if answer.done() else answer.set_result(got))
        except Error as error:
            self._ingress.refused(error)
            raise
        self._ingress.start(job)
        try:
            outcome = await answer
        except asyncio.CancelledError:  # The call's deadline has passed, or its client has gone.
            self._ingress.finish(job, self._interrupted())
            raise
        if isinstance(outcome, Error):
            raise outcome
        return self._sending(_write_reply(parsed.message.id, parsed.message.x.shape[:], outcome))

    def evict(self) -> None:
        self._admission.write_off(self._ticket)

    def _end(self, _: object) -> None:
        self._admission.unwatch(self)
        self._admission.release(self._ticket)


class StreamSession(_RpcSession):
    def __init__(self, ingress: Ingress, context: Any) -> None:
        super().__init__(ingress, context)
        self._jobs: dict[int, Job] = {}
        self._replies: deque[tuple[int, bytes, Ticket | None]] = deque()  # The first is being written.
        self._held = 0  # bytes, of its tickets
        self._news, self._written = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        self._admission.open_stream(self.client)
        self._admission.watch(self)
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._news.set())
        try:
            await self._context.send_initial_metadata(())
            while not reader.done() or self._jobs or self._replies:
                if self._replies:
                    await self._write()
                else:
                    self._news.clear()
                    await self._news.wait()
            reader.result()
        finally:
            reader.cancel()
            for job in list(self._jobs.values()):
                self._ingress.finish(job, self._interrupted())
            while self._replies:
                self._release(self._replies.pop()[2])
            self._admission.unwatch(self)
            self._admission.close_stream(self.client)

    def evict(self) -> None:
        """Errors take the place of the replies that wait behind the one that is stuck."""
        stuck, *waiting = self._replies
        if stuck[2]:
            self._admission.write_off(stuck[2])
        self._replies = deque([stuck])
        for id, reply, ticket in waiting:
            if ticket:
                self._release(ticket)
                error = UnavailableError("the reply was dropped, since the client did not read those before it")
                reply = error_reply(id, error).SerializeToString()
            self._replies.append((id, reply, None))

    async def _read(self) -> None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            parsed = read_message(pb.ForwardRequest, data)  # A message with no id to answer ends the stream.
            if not parsed.message.cancel:
                self._start(parsed)
            elif job := self._jobs.get(parsed.message.id):
                self._ingress.finish(job, CancelledError("the request was cancelled"))
            del data, parsed
            while len(self._jobs) + len(self._replies) >= _STREAM_REQUESTS or self._held >= _STREAM_BYTES:
                self._written.clear()
                await self._written.wait()

    def _start(self, parsed: Parsed) -> None:
        id, ticket = parsed.message.id, None
        try:
            if id in self._jobs:
                raise InvalidArgumentError(f"id: expected one that is not in flight on this stream, got {id}")
            ticket = self._admission.admit(self.client)
            deliver = partial(self._deliver, id, parsed.message.x.shape[:8], ticket)
            self._jobs[id] = job = self._accept(parsed, ticket, parsed.message.timeout_seconds, deliver)
        except Error as error:
            if ticket:
                self._admission.release(ticket)
            self._ingress.refused(error)
            self._replies.append((id, error_reply(id, error).SerializeToString(), None))
            self._news.set()
        else:
            self._held += ticket.bytes
            self._ingress.start(job)

    def _deliver(self, id: int, shape: list[int], ticket: Ticket, outcome: Reply | Error) -> None:
        del self._jobs[id]
        if isinstance(outcome, Reply):
            self._replies.append((id, _write_reply(id, shape, outcome), ticket))
        else:
            self._release(ticket)
            self._replies.append((id, error_reply(id, outcome).SerializeToString(), None))
        self._news.set()

    async def _write(self) -> None:
        try:
            await self._context.write(self._sending(self._replies[0][1]))
        finally:
            self._sent_by = math.inf
        self._release(self._replies.popleft()[2])
        self._written.set()

    def _release(self, ticket: Ticket | None) -> None:
        if ticket:
            self._held -= ticket.bytes
            self._admission.release(ticket)


def _write_reply(id: int, shape: list[int], reply: Reply) -> bytes:
    y, queued, computed, digest = reply
    head = pb.ForwardReply(id=id, queue_seconds=queued, compute_seconds=computed, weights_digest=digest)
    return write_message(head, {"y": y.reshape(shape)})

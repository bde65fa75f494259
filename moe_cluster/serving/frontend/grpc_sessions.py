"""`Forward` and `ForwardStream`: from a gRPC message to the ingress, and from its answer to a reply."""

import asyncio
import hashlib
import math
import time
from collections import deque
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc

from moe_cluster.calls import Inputs
from moe_cluster.errors import Error, UnavailableError
from moe_cluster.serving.admission import Lease
from moe_cluster.serving.ingress import Ingress
from moe_cluster.serving.sessions import Session
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import error_reply
from moe_cluster.wire.direct import Envelope, Reply
from moe_cluster.wire.messages import Parsed, read_message, write_reply
from moe_cluster.wire.passes import Mark

# Past either of these a stream is not read, so a client that reads no replies fills its own buffers and not ours.
_STREAM_REQUESTS = 1024
_STREAM_BYTES = 256 << 20
_DROPPED = "the reply was dropped, since the client did not read those before it"
_SLOWEST = 50e6  # bytes a second. gRPC does not show a reply's progress, so one that takes longer counts as stalled.


def client_of(peer: str) -> int:
    """A number for the caller's connection, which its direct connections share."""
    return int.from_bytes(hashlib.blake2b(peer.encode(), digest_size=8).digest())


def address_of(peer: str) -> str:
    """gRPC names a peer as `ipv6:%5B::1%5D:4000`."""
    return unquote(peer).partition(":")[2]


class _RpcSession(Session):
    def __init__(self, ingress: Ingress, context: Any) -> None:
        self._peer = context.peer()
        super().__init__(ingress, client_of(self._peer))
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._sent_by = math.inf  # when the reply that gRPC is sending should have left

    @property
    def address(self) -> str:
        return address_of(self._peer)

    def stalled_seconds(self, now: float) -> float:
        return now - self._sent_by

    def _request(self, parsed: Parsed, timeout: float | None) -> tuple[Envelope, Inputs]:
        request = parsed.message
        mark = Mark(request.part_of.id, request.part_of.continues, request.part_of.ends)
        digest = request.weights_digest[:64]
        envelope = Envelope(request.layer, timeout or 0, request.impatient, digest, client=self.client, mark=mark)
        return envelope, parsed.inputs()

    def _sending(self, reply: bytes) -> bytes:
        self._sent_by = time.monotonic() + len(reply) / _SLOWEST
        return reply

    def _interrupt(self) -> None:
        """The call's own deadline has passed, or its client has gone."""
        for job in list(self._jobs.values()):
            if (left := self._context.time_remaining()) is not None:
                job.deadline = min(job.deadline, time.monotonic() + left)
            self._ingress.cancel(job)


class UnarySession(_RpcSession):
    async def run(self) -> bytes:
        context = self._context
        self._answer: asyncio.Future[Reply | Error] = self._loop.create_future()
        try:
            lease = self._admission.admit(self)
            context.add_done_callback(lambda _: self._admission.release(lease))
            lease.account.receiving = lease.account.receiving or asyncio.Semaphore(2)
            async with lease.account.receiving:
                parsed = read_message(pb.ForwardRequest, await context.read())
            self._admission.charge(lease, parsed.size)
        except Error as error:
            self._ingress.refused(error, self.address)
            raise
        timeout = parsed.message.timeout_seconds or context.time_remaining()
        self._accept(parsed.message.id, lease, partial(self._request, parsed, timeout))
        try:
            outcome = await self._answer
        finally:
            self._interrupt()
        if isinstance(outcome, Error):
            raise outcome
        return self._sending(write_reply(parsed.message.id, parsed.message.x.shape[:], outcome))

    def evict(self) -> None:
        """gRPC cannot take back a reply that it is sending."""

    def _send(self, id: int, outcome: Reply | Error, lease: Lease | None) -> None:
        if not self._answer.done():
            self._answer.set_result(outcome)


class StreamSession(_RpcSession):
    def __init__(self, ingress: Ingress, context: Any) -> None:
        super().__init__(ingress, context)
        self._replies: deque[tuple[int, bytes, Lease | None]] = deque()  # The first is being written.
        self._forms: dict[Lease, tuple[list[int], int]] = {}  # each request's shape and bytes
        self._held = 0  # the sum of those bytes
        self._news, self._written = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        self._admission.open_stream(self.client)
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
            self._interrupt()
            while self._replies:
                self._release(self._replies.pop()[2])
            self._admission.close_stream(self.client)

    def evict(self) -> None:
        self._loop.call_soon_threadsafe(self._drop_replies)

    def _drop_replies(self) -> None:
        """Errors take the place of the replies that wait behind the one that is stuck."""
        if not self._replies:
            return
        stuck, *waiting = self._replies
        self._replies = deque([stuck])
        for id, reply, lease in waiting:
            if lease:
                self._send(id, UnavailableError(_DROPPED), lease)
            else:
                self._replies.append((id, reply, None))

    async def _read(self) -> None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            self._receive(read_message(pb.ForwardRequest, data))  # A message with no id to answer ends the stream.
            del data
            while len(self._jobs) + len(self._replies) >= _STREAM_REQUESTS or self._held >= _STREAM_BYTES:
                self._written.clear()
                await self._written.wait()

    def _receive(self, parsed: Parsed) -> None:
        request = parsed.message
        if request.cancel:
            return self._cancel(request.id)
        try:
            lease = self._admit(request.id, parsed.size)
        except Error as error:
            return self._refuse(request.id, error)
        self._forms[lease] = request.x.shape[:], parsed.size
        self._held += parsed.size
        return self._accept(request.id, lease, partial(self._request, parsed, request.timeout_seconds))

    def _send(self, id: int, outcome: Reply | Error, lease: Lease | None) -> None:
        if lease and isinstance(outcome, Reply):
            self._replies.append((id, write_reply(id, self._forms[lease][0], outcome), lease))
        elif isinstance(outcome, Error):
            self._release(lease)
            self._replies.append((id, error_reply(id, outcome).SerializeToString(), None))
        self._news.set()

    async def _write(self) -> None:
        try:
            await self._context.write(self._sending(self._replies[0][1]))
        finally:
            self._sent_by = math.inf
        self._release(self._replies.popleft()[2])
        self._written.set()

    def _release(self, lease: Lease | None) -> None:
        if lease:
            self._held -= self._forms.pop(lease)[1]
            self._admission.release(lease)

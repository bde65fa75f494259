"""The client's end of `ForwardStream`: each request gets a future of its reply. One for threads, one for asyncio."""

import asyncio
import itertools
import queue
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import grpc

from moe_cluster.client.calling import TICK_SECONDS, Attempts, Outgoing
from moe_cluster.client.servers import CLOSED, Upstream
from moe_cluster.errors import CancelledError, Error, UnavailableError
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.frames import Frame

_UNAVAILABLE = grpc.StatusCode.UNAVAILABLE.value[0]
_SETTLED = KeyError, InvalidStateError, asyncio.InvalidStateError


class _Stream:
    def __init__(self, server: Upstream, outbox: Any) -> None:
        self.retired = False  # it takes no more requests, though replies may still come
        self._server, self._outbox = server, outbox
        self._failure: Error | None = None  # once set, the stream is over
        self._ids = itertools.count(1)
        self._waiting: dict[int, Any] = {}

    def _send(self, request: Outgoing, future: Any) -> int:
        data = request.encode(id := next(self._ids))
        self._waiting[id] = future
        future.add_done_callback(lambda _: self._withdraw(id) if future.cancelled() else None)
        self._outbox.put_nowait(data)
        if self._failure:  # it ended meanwhile, perhaps without seeing this request
            self._end(self._failure)
        return id

    def _withdraw(self, id: int) -> None:
        self._outbox.put_nowait(pb.ForwardRequest(id=id, cancel=True).SerializeToString())

    def _deliver(self, frame: Frame) -> None:
        reply = frame.message
        with suppress(*_SETTLED):
            future = self._waiting.pop(reply.id)
            if reply.error.code != _UNAVAILABLE:
                return future.set_result(frame)
            self._server.shun()
            self._retire()  # behind a DNS name, the next stream goes to another machine
            future.set_exception(UnavailableError(f"{self._server.address}: {reply.error.message}"))

    def _retire(self) -> None:
        self.retired = True
        self._outbox.put_nowait(None)

    def _end(self, failure: Error | None = None) -> None:
        ended = UnavailableError(f"{self._server.address}: the server ended the stream")
        self._failure = CancelledError(CLOSED) if self._server.closed else failure or ended
        self._retire()
        for id in list(self._waiting):
            with suppress(*_SETTLED):
                self._waiting.pop(id).set_exception(self._failure)


class ThreadStream(_Stream):
    def __init__(self, server: Upstream) -> None:
        super().__init__(server, queue.SimpleQueue())
        replies = server.stub.ForwardStream(iter(self._outbox.get, None), metadata=server.metadata)
        threading.Thread(target=self._read, args=(replies,), name="moe-cluster-stream", daemon=True).start()

    def send(self, request: Outgoing) -> Future[Frame]:
        future: Future[Frame] = Future()
        self._send(request, future)
        return future

    def _read(self, replies: Any) -> None:
        try:
            for reply in replies:
                self._deliver(reply)
        except grpc.RpcError as error:
            self._end(self._server.error(error))
        else:
            self._end()


class AsyncStream(_Stream):
    def __init__(self, server: Upstream) -> None:
        super().__init__(server, asyncio.Queue())
        self._call = server.stub.ForwardStream(metadata=server.metadata)
        self._deadlines: dict[int, Attempts] = {}
        self._timer: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._read())

    def send(self, request: Outgoing) -> asyncio.Future[Frame]:
        future = asyncio.get_running_loop().create_future()
        # The server keeps the deadlines too, but not while it is frozen or out of reach.
        self._deadlines[self._send(request, future)] = request.attempts
        self._timer = self._timer or future.get_loop().call_later(TICK_SECONDS, self._keep_time)
        return future

    def _keep_time(self) -> None:
        """One timer for all: one for each request would be a tenth of a small call's cost."""
        for id, attempts in list(self._deadlines.items()):
            if (future := self._waiting.get(id)) is None or future.done():
                del self._deadlines[id]
            elif attempts.expired:
                future.set_exception(attempts.error())
                self._withdraw(id)
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(TICK_SECONDS, self._keep_time) if self._deadlines else None

    async def _write(self) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader reports why
            await self._call.wait_for_connection()
            while (request := await self._outbox.get()) is not None:
                await self._call.write(request)
            await self._call.done_writing()

    async def _read(self) -> None:
        writer, failure = asyncio.create_task(self._write()), None
        try:
            async for reply in self._call:
                self._deliver(reply)
        except grpc.RpcError as error:
            # When a write meets the stream's end, grpc.aio reports INTERNAL in place of the real status.
            failure = None if error.code() == grpc.StatusCode.INTERNAL else self._server.error(error)
        finally:
            writer.cancel()
            self._end(failure)
